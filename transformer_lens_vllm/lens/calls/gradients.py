"""Calls that have a graph. Whatever may need a gradient runs in a callback, in the user's process."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import msgspec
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
        if on_gradient or has_hook or any(map(writer.is_learned, own)):
            writes.setdefault(site, []).append(CallbackOp(len(callbacks), keeps_values=not own))
            callback = partial(writer.run, own, on_gradient, bool(on_gradient) or (everywhere and has_hook))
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


def edited(x: Tensor, edit: EditOp, tensors: Sequence[Tensor], table: TokenTable) -> Tensor:
    """A copy of the rows of `table`'s tokens, with the edit made."""
    (tokens, places), values = table.edited_by(edit), tensors[edit.value]
    value = values.to(x.device).flatten(0, 1)[table.value_indices(edit, tokens, places, values.shape[1])]
    where: tuple[Tensor | int, ...] = (torch.from_numpy(tokens).to(x.device), *edit.feature_index)
    result = x.clone()
    result[where] = edit.apply(x[where], value, tensors.__getitem__)
    return result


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
            for write in writes:
                x = self._edit(write, x) if isinstance(write, EditOp) else self._hook(write.callback, spans, x)
            return x

        if not rows.is_floating_point():
            return None if (answer := forward(rows)) is rows else answer
        # The backend goes on to write to the memory of its rows, and autograd may keep what an edit reads.
        x = rows.to(self._device, copy=True)
        if starts_graph and not x.requires_grad:
            x.requires_grad_()
        return with_backward_hooks(x, forward, on_gradient)

    def _hook(self, number: int, spans: Spans, x: Tensor) -> Tensor:
        answer = self._answers.pop(number) if number in self._answers else self._callbacks[number](spans, x)
        return x if answer is None else answer

    def _edit(self, edit: EditOp, x: Tensor) -> Tensor:
        return edited(x, edit, self._spec.tensors, self._tokens)

    @cached_property
    def _tokens(self) -> TokenTable:
        return TokenTable.of_prompts(self._spec.padding.lengths)
