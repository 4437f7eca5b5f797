"""Running a Python hook on a step's rows, laid out as TransformerLens would show them."""

import warnings
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...protocol.backend import Spans
from ...protocol.sites import has_key_axis, pad_value
from ..text.codec import Batch
from .autograd_start import as_shown
from .padded_rows import PaddedRows
from .registry import AttachedHook

_NO_GRAPH = "This activation has no graph. Call bridge.requires_grad_(True) first, or use a backward hook."


def run_hook(hook: AttachedHook, activation: Tensor) -> Tensor:
    activation = as_shown(activation)
    try:
        result = hook.function(activation, hook=hook.point)
    except RuntimeError as error:
        if not activation.requires_grad and ("requires_grad=False" in str(error) or "require grad" in str(error)):
            error.add_note(_NO_GRAPH)
        raise
    return activation if result is None else checked_result(hook, result, activation)


def untupled(result: Any) -> Any:
    """torch's own backward hooks return a tuple, and so may TransformerLens'."""
    return result[0] if isinstance(result, tuple) and len(result) == 1 else result


def checked_result(hook: AttachedHook, result: object, given: Tensor) -> Tensor:
    if not isinstance(result, Tensor):
        raise TypeError(f"The hook on {hook.point.name} returned a {type(result).__name__}. Return a tensor or None.")
    if result.shape != given.shape:
        raise ValueError(
            f"The hook on {hook.point.name} got shape {tuple(given.shape)} and returned {tuple(result.shape)}. "
            "Return the same shape, or None."
        )
    return result.to(given)


def _version(x: Tensor) -> int:
    return 0 if x.is_inference() else x._version


class StepLayouts:
    """The layout of each step of one call, which its hooks share."""

    def __init__(self, batch: Batch, device: torch.device) -> None:
        self.batch = batch
        self.device = device
        self._last: tuple[int, Spans, PaddedRows] | None = None

    def of(self, step: int, spans: Spans) -> PaddedRows | None:
        """None unless the step holds each prompt whole, or after the first, each one's next token."""
        if self._last and self._last[:2] == (step, spans):
            return self._last[2]
        lengths = np.array(self.batch.padding.lengths)
        (prompts, starts, counts) = np.array(spans).T
        if step == 0 and not starts.any() and np.array_equal(counts, lengths):
            layout = PaddedRows.of(self.batch, self.device)
        elif step and (counts == 1).all() and np.array_equal(starts, lengths[prompts] + step - 1):
            # Prompts that have finished stay in the batch as padding.
            layout = PaddedRows((len(lengths), 1), prompts.copy(), self.device, None)
        else:
            return None
        self._last = step, spans, layout
        return layout


class PythonHook:
    """Called with the whole prompt once, and in generation with one position at each later step."""

    def __init__(self, hook: AttachedHook, layouts: StepLayouts, allows_gradients: bool) -> None:
        self._hook = hook
        self._layouts = layouts
        self._allows_gradients = allows_gradients
        self._n_calls = 0

    def __call__(self, spans: Spans, rows: Tensor) -> Tensor | None:
        site = self._hook.site
        layout = self._layouts.of(self._n_calls, spans)
        if layout is None:
            raise RuntimeError(
                f"vLLM split the batch that the hook on {self._hook.point.name} must see whole. "
                "Boot with enable_prefix_caching=False, or use `edits`."
            )
        rows = rows.to(self._layouts.device)
        key_axis = has_key_axis(site)
        # The rows have room for every key that the call will make.
        given = rows[..., : self._layouts.batch.padding.width + self._n_calls] if key_axis else rows
        self._n_calls += 1
        shown = layout.pad(site, given)
        version = _version(shown)
        after = run_hook(self._hook, shown)
        # Comparing waits for the device, and is worth that only for a hook that seems to have just looked.
        may_be_same = after is shown and _version(shown) == version and not given.requires_grad
        if after.requires_grad and not self._allows_gradients:
            after = after.detach()
        answer = layout.unpad(site, after)
        if not layout.is_full and self._n_calls == 1:
            self._warn_of_padding_edits(layout.padding_of(site, after.detach()) != pad_value(site), answer != given)
        if may_be_same and not answer.requires_grad and torch.equal(answer, given):
            return None
        if answer.shape == rows.shape:
            return answer
        return torch.cat([answer, rows[..., answer.shape[-1] :]], dim=-1)

    def _warn_of_padding_edits(self, at_padding: Tensor, at_tokens: Tensor) -> None:
        """Each says which numbers of its rows the hook has changed."""
        real = self._layouts.batch.mask()
        changed = torch.empty_like(real)
        changed[~real] = at_padding.reshape(len(at_padding), -1).any(dim=1).cpu()
        changed[real] = at_tokens.reshape(len(at_tokens), -1).any(dim=1).cpu()
        missed = (changed & ~real).any(dim=1) & ~(changed & real).any(dim=1)
        prompts = missed.nonzero().flatten().tolist()
        if prompts:
            warnings.warn(
                f"The hook on {self._hook.point.name} changed only padding in prompts {prompts}, which has no effect. "
                "For each prompt's last token use padding_side='left', or an edit with positions=-1.",
                stacklevel=1,
            )
