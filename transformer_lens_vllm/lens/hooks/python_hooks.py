"""Running a Python hook on a step's rows, laid out as TransformerLens would show them."""

import warnings

import torch

from ...protocol.backend import Spans
from ...protocol.padding import Padding
from ...protocol.sites import has_key_axis, pad_value
from .registry import AttachedHook


def run_hook(hook: AttachedHook, activation: torch.Tensor) -> torch.Tensor:
    result = hook.function(activation, hook=hook.point)
    if result is None:
        return activation.detach()
    if not isinstance(result, torch.Tensor):
        raise TypeError(f"The hook on {hook.point.name} returned a {type(result).__name__}. Return a tensor or None.")
    if result.shape != activation.shape:
        raise ValueError(
            f"The hook on {hook.point.name} got shape {tuple(activation.shape)} and returned {tuple(result.shape)}. "
            "Return the same shape, or None."
        )
    return result.detach().to(activation)


class PythonHook:
    """Called with the whole prompt once, and in generation with one position at each later step."""

    def __init__(self, hook: AttachedHook, padding: Padding, device: torch.device) -> None:
        self._hook = hook
        self._padding = padding
        self._device = device
        self._n_calls = 0

    def __call__(self, spans: Spans, rows: torch.Tensor) -> torch.Tensor | None:
        real = self._real_places(spans)
        rows = rows.to(self._device)
        key_axis = has_key_axis(self._hook.site)
        # The rows have room for every key that the call will make.
        given = rows[..., : self._padding.width + self._n_calls] if key_axis else rows
        self._n_calls += 1

        is_full = bool(real.all())
        real = real if is_full else real.to(self._device)
        if is_full:
            before = given.unflatten(0, real.shape)
        else:
            before = given.new_full((*real.shape, *given.shape[1:]), pad_value(self._hook.site))
            before[real] = given
        shown = (before.transpose(1, 2) if key_axis else before).clone(memory_format=torch.contiguous_format)
        after = run_hook(self._hook, shown)
        after = after.transpose(1, 2) if key_axis else after
        if torch.equal(after, before):
            return None
        if not is_full and self._n_calls == 1:
            self._warn_of_padding_edits((after != before).flatten(2).any(dim=-1), real)
        answer = after.flatten(0, 1) if is_full else after[real]
        return torch.cat([answer, rows[..., answer.shape[-1] :]], dim=-1) if key_axis else answer

    def _real_places(self, spans: Spans) -> torch.Tensor:
        lengths = self._padding.lengths
        if self._n_calls == 0:
            expected = [(prompt, 0, length) for prompt, length in enumerate(lengths)]
            real = self._padding.mask()
        else:
            # Prompts that have finished stay in the batch as padding.
            expected = [(prompt, lengths[prompt] + self._n_calls - 1, 1) for prompt, _, _ in spans]
            real = torch.zeros(len(lengths), 1, dtype=torch.bool)
            real[[prompt for prompt, _, _ in spans]] = True
        if list(map(tuple, spans)) != expected:
            raise RuntimeError(
                f"vLLM split the batch that the hook on {self._hook.point.name} must see whole. "
                "Boot with enable_prefix_caching=False, or use `edits`."
            )
        return real

    def _warn_of_padding_edits(self, changed: torch.Tensor, real: torch.Tensor) -> None:
        missed = (changed & ~real).any(dim=1) & ~(changed & real).any(dim=1)
        if prompts := missed.nonzero().flatten().tolist():
            warnings.warn(
                f"The hook on {self._hook.point.name} changed only padding in prompts {prompts}, which has no effect. "
                "For each prompt's last token use padding_side='left', or an edit with positions=-1.",
                stacklevel=1,
            )
