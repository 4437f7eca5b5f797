"""The writes of a call with gradients. Whatever may need one runs in a callback, in the user's process."""

from collections.abc import Callable, Sequence
from functools import cached_property, partial
from typing import cast

import numpy as np
import torch
from torch import Tensor

from ...protocol.backend import HookCallback, Spans
from ...protocol.ops import CallbackOp, EditOp, Write, group_writes, is_mask
from ...protocol.tokens import TokenTable
from ..hooks.backward import GradientCallback, with_backward_hooks
from .call import Restart
from .writes import Writes

# Callback -> what it answered before the call turned out to need gradients.
Answers = dict[int, Tensor | None]


def watched_writes(given: Writes, answers: Answers) -> Writes:
    """Only a hook's answer can show that a call needs gradients. It then starts again, and no hook runs twice."""

    def watch(number: int, callback: HookCallback, spans: Spans, rows: Tensor) -> Tensor | None:
        answer = callback(spans, rows)
        answers[number] = answer
        if answer is not None and answer.requires_grad:
            raise Restart
        return answer

    writes = given.blank()
    writes.at = {site: list(at_site) for site, at_site in given.at.items()}
    writes.tensors = given.tensors
    for number, callback in enumerate(given.callbacks):
        writes.add_callback(partial(watch, number, cast(HookCallback, callback)))
    return writes


def differentiable_writes(
    given: Writes,
    first_hooks: dict[str, int],
    backward: dict[str, list[GradientCallback]],
    answers: Answers,
    everywhere: bool,
) -> Writes:
    """At each site the user's writes start at `first_hooks`. With `everywhere`, every hook's input has a gradient."""
    writer = _Writer(given, answers)
    writes = given.blank()
    # Only callbacks read a learned tensor, so the backend gets an empty one in its place.
    writes.tensors = [torch.empty(0, 0, device="cpu") if x.requires_grad else x for x in given.tensors]

    def add(site: str, own: list[Write], on_gradient: list[GradientCallback]) -> None:
        has_hook = any(isinstance(each, CallbackOp) for each in own)
        # A rank would make these one by one, and the backward pass would copy the batch's gradient for each.
        varies_by_prompt = sum(isinstance(each, EditOp) and each.prompts is not None for each in own) > 1
        # Masks it makes at once, and a callback would need the scores.
        varies_by_prompt &= not all(map(is_mask, own))
        if on_gradient or has_hook or varies_by_prompt or any(map(writer.is_learned, own)):
            callback = partial(writer.run, own, on_gradient, everywhere and has_hook)
            vars(callback)["runs_anywhere"] = not has_hook
            writes.add_callback_at(site, callback, keeps_values=not own)
        else:
            for write in own:
                writes.add(site, write)

    for site in dict.fromkeys([*given.at, *backward]):
        at_site = given.at.get(site, [])
        first = first_hooks.get(site, 0)
        add(site, at_site[:first], [])
        add(site, at_site[first:], backward.get(site, []))
    return writes


def run_writes(
    x: Tensor,
    writes: list[Write],
    tensors: Sequence[Tensor],
    table: Callable[[], TokenTable],
    run_hook: Callable[[int, Tensor], Tensor | None],
) -> Tensor:
    """What the writes make of the rows of `table`'s tokens. `x` is left as it is."""
    for group in group_writes(writes):
        if isinstance(group, CallbackOp):
            answer = run_hook(group.callback, x)
            if answer is not None:
                x = answer
        else:
            x = _edited(x, group, tensors, table())
    return x


def _edited(x: Tensor, edits: list[EditOp], tensors: Sequence[Tensor], table: TokenTable) -> Tensor:
    """The batch is read once and written once, or each prompt's edit would cost a copy of it, in both passes."""
    selections = [table.edited_by(edit) for edit in edits]
    edited_tokens = [tokens for tokens, _ in selections]
    index = torch.from_numpy(np.concatenate(edited_tokens)).to(x.device)
    shares = x.index_select(0, index).split(list(map(len, edited_tokens)))
    on_device = {number: tensors[number].to(x.device) for number in {edit.value for edit in edits}}
    results = []
    for edit, (tokens, places), rows in zip(edits, selections, shares, strict=True):
        values = on_device[edit.value]
        value_indices = table.value_indices(edit, tokens, places, values.shape[1])
        value = values.flatten(0, 1)[value_indices]
        part = (slice(None), *edit.feature_index)
        result = rows.clone()
        result[part] = edit.apply(rows[part], value, tensors.__getitem__)
        results.append(result)
    return x.index_put((index,), torch.cat(results))


class _Writer:
    """Runs a site's writes on the rows of the whole batch."""

    def __init__(self, writes: Writes, answers: Answers) -> None:
        self._tensors = writes.tensors
        self._callbacks = cast(list[HookCallback], writes.callbacks)
        self._lengths = writes.layouts.batch.padding.lengths
        self._device = writes.layouts.device
        self._answers = answers

    def is_learned(self, write: Write) -> bool:
        if not isinstance(write, EditOp):
            return False
        return any(self._tensors[number].requires_grad for number in (write.value, *write.directions()))

    @torch.enable_grad()
    def run(
        self,
        writes: list[Write],
        on_gradient: list[GradientCallback],
        starts_autograd: bool,
        spans: Spans,
        rows: Tensor,
    ) -> Tensor | None:
        def forward(x: Tensor) -> Tensor:
            return run_writes(x, writes, self._tensors, lambda: self._tokens, partial(self._hook, spans))

        if not rows.is_floating_point():
            answer = forward(rows)
            return None if answer is rows else answer
        # The backend goes on to write to the memory of its rows, and autograd may keep what an edit reads.
        x = rows.to(self._device, copy=True)
        if starts_autograd and not x.requires_grad:
            x.requires_grad_()
        return with_backward_hooks(x, forward, on_gradient)

    def _hook(self, spans: Spans, number: int, x: Tensor) -> Tensor | None:
        if number in self._answers:
            return self._answers.pop(number)
        return self._callbacks[number](spans, x)

    @cached_property
    def _tokens(self) -> TokenTable:
        return TokenTable.of_prompts(self._lengths)
