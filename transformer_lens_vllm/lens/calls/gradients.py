"""Calls that have a graph. Whatever may need a gradient runs in a callback, in the user's process."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Any, cast

import msgspec
import numpy as np
import torch
from torch import Tensor

from ...protocol.backend import HookCallback, Spans
from ...protocol.ops import CallbackOp, EditOp, Write
from ...protocol.tokens import TokenTable
from ..hooks.backward import GradientCallback, with_backward_hooks
from .call import Call, Restart

# Callback -> what it answered before the call turned out to need a graph.
Answers = dict[int, Tensor | None]


def until_graph_is_needed(call: Call[Any], again: Callable[[Answers], Call[Any]]) -> Call[Any]:
    """Only a hook's result can show that a call needs a graph. It then starts again, and no hook runs twice."""
    answers: Answers = {}

    def watch(number: int, spans: Spans, rows: Tensor) -> Tensor | None:
        answer = answers[number] = call.callbacks[number](spans, rows)
        if answer is not None and answer.requires_grad:
            raise Restart
        return answer

    callbacks = [partial(watch, number) for number in range(len(call.callbacks))]
    return replace(call, callbacks=list(callbacks), restart=partial(again, answers))


def with_graph(
    call: Call[Any],
    first_hooks: dict[str, int],
    backward: dict[str, list[GradientCallback]],
    answers: Answers,
    everywhere: bool,
    recompute: bool | None,
) -> Call[Any]:
    """At each site the user's writes start at `first_hooks`. With `everywhere`, each hook's activation has a graph."""
    spec, device = call.spec, torch.device(call.backend.info.device)
    writer = _Writer(call, answers, device)
    writes: dict[str, list[Write]] = {}
    callbacks: list[HookCallback] = []

    def add(site: str, own: list[Write], on_gradient: list[GradientCallback]) -> None:
        has_hook = any(isinstance(each, CallbackOp) for each in own)
        # A rank would make these one by one, and the backward pass would copy the batch's gradient for each.
        varies_by_prompt = sum(isinstance(each, EditOp) and each.prompts is not None for each in own) > 1
        if on_gradient or has_hook or varies_by_prompt or any(map(writer.is_learned, own)):
            writes.setdefault(site, []).append(CallbackOp(len(callbacks), keeps_values=not own))
            callback = partial(writer.run, own, on_gradient, everywhere and has_hook)
            vars(callback)["runs_anywhere"] = not has_hook
            callbacks.append(callback)
        elif own:
            writes.setdefault(site, []).extend(own)

    for site in dict.fromkeys([*spec.writes, *backward]):
        at_site, first = spec.writes.get(site, []), first_hooks.get(site, 0)
        add(site, at_site[:first], [])
        add(site, at_site[first:], backward.get(site, []))
    tensors = [torch.empty(0, 0, device="cpu") if x.requires_grad else x for x in spec.tensors]
    spec = msgspec.structs.replace(spec, writes=writes, tensors=tensors, gradients=True, recompute=recompute)
    return replace(call, spec=spec, callbacks=list(callbacks))


def run_writes(
    x: Tensor,
    writes: list[Write],
    tensors: Sequence[Tensor],
    table: Callable[[], TokenTable],
    run_hook: Callable[[int, Tensor], Tensor | None],
) -> Tensor:
    """What the writes make of the rows of `table`'s tokens. `x` is left as it is."""
    for group in _independent_groups(writes):
        if isinstance(group, CallbackOp):
            answer = run_hook(group.callback, x)
            x = x if answer is None else answer
        else:
            x = _edited(x, group, tensors, table())
    return x


def _independent_groups(writes: list[Write]) -> list[CallbackOp | list[EditOp]]:
    """In order, with edits that follow each other in one list while they are of different prompts."""
    groups: list[CallbackOp | list[EditOp]] = []
    # The last group's prompts, while it may grow.
    prompts: set[int] = set()
    for write in writes:
        if isinstance(write, CallbackOp):
            groups.append(write)
            prompts = set()
        elif prompts and write.prompts and prompts.isdisjoint(write.prompts):
            cast(list[EditOp], groups[-1]).append(write)
            prompts.update(write.prompts)
        else:
            groups.append([write])
            prompts = set(write.prompts or ())
    return groups


def _edited(x: Tensor, edits: list[EditOp], tensors: Sequence[Tensor], table: TokenTable) -> Tensor:
    """The batch is read once and written once, or each prompt's edit would cost a copy of it, in both passes."""
    selections = [table.edited_by(edit) for edit in edits]
    index = torch.from_numpy(np.concatenate([tokens for tokens, _ in selections])).to(x.device)
    shares = x.index_select(0, index).split([len(tokens) for tokens, _ in selections])
    on_device = {number: tensors[number].to(x.device) for number in {edit.value for edit in edits}}
    results = []
    for edit, (tokens, places), rows in zip(edits, selections, shares, strict=True):
        values = on_device[edit.value]
        value = values.flatten(0, 1)[table.value_indices(edit, tokens, places, values.shape[1])]
        part = (slice(None), *edit.feature_index)
        result = rows.clone()
        result[part] = edit.apply(rows[part], value, tensors.__getitem__)
        results.append(result)
    return x.index_put((index,), torch.cat(results))


class _Writer:
    """Runs a site's writes on the rows of the whole batch."""

    def __init__(self, call: Call[Any], answers: Answers, device: torch.device) -> None:
        self._spec = call.spec
        self._callbacks = call.callbacks
        self._answers = answers
        self._device = device

    def is_learned(self, write: Write) -> bool:
        numbers = [write.value, *write.directions()] if isinstance(write, EditOp) else []
        return any(self._spec.tensors[number].requires_grad for number in numbers)

    @torch.enable_grad()
    def run(
        self, writes: list[Write], on_gradient: list[GradientCallback], starts_graph: bool, spans: Spans, rows: Tensor
    ) -> Tensor | None:
        def forward(x: Tensor) -> Tensor:
            return run_writes(x, writes, self._spec.tensors, lambda: self._tokens, partial(self._hook, spans))

        if not rows.is_floating_point():
            return None if (answer := forward(rows)) is rows else answer
        # The backend goes on to write to the memory of its rows, and autograd may keep what an edit reads.
        x = rows.to(self._device, copy=True)
        if starts_graph and not x.requires_grad:
            x.requires_grad_()
        return with_backward_hooks(x, forward, on_gradient)

    def _hook(self, spans: Spans, number: int, x: Tensor) -> Tensor | None:
        return self._answers.pop(number) if number in self._answers else self._callbacks[number](spans, x)

    @cached_property
    def _tokens(self) -> TokenTable:
        return TokenTable.of_prompts(self._spec.padding.lengths)
