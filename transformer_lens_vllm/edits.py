"""Edits: hook functions that the bridge recognises and runs on the device, per request, inside CUDA graphs.

They are ordinary hook functions too, so they also run on TransformerLens itself.

>>> with bridge.hooks(fwd_hooks=[("blocks.6.hook_resid_pre", edits.Add(vector, scale=4.0))]):
...     text = bridge.generate("The weather is")

`positions` is an index, a list of indices, a slice, "prompt" or "generated"; None means every position. Negative
numbers count from the end of each prompt. A value broadcasts against `activation[:, positions]`.
"""

import operator
from collections.abc import Sequence
from numbers import Real
from typing import TYPE_CHECKING, Any, Literal

import torch
from einops import rearrange
from jaxtyping import Float
from torch import Tensor

from ._utils.checks import check_int
from .protocol.ops import UNBOUNDED, EditKind, Positions, apply_edit
from .protocol.sites import has_key_axis

if TYPE_CHECKING:
    from transformer_lens.hook_points import HookPoint

__all__ = ["Add", "PerPrompt", "ProjectOut", "Scale", "Set"]

Where = int | Sequence[int] | Tensor | slice | Literal["prompt", "generated"] | None


class Edit:
    """What the four edits share. `part` narrows an edit to an index of the feature axes, such as one head."""

    def __init__(
        self, kind: EditKind, value: Tensor | float, positions: Where, scale: float = 1.0, part: tuple[int, ...] = ()
    ) -> None:
        if not isinstance(scale, Real) and not (isinstance(scale, Tensor) and scale.numel() == 1):
            raise TypeError(f"`scale` must be one number, not {scale!r}. For one for each prompt, use PerPrompt.")
        self.kind: EditKind = kind
        self.value: Tensor = torch.as_tensor(value)
        self.positions: int | list[int] | slice | str | None = _checked(positions)
        self.scale: float = float(scale)
        self.part: tuple[int, ...] = part
        self._unit_if_needed(self.value.float())

    def __repr__(self) -> str:
        return f"{type(self).__name__}(shape {tuple(self.value.shape)}, positions={self.positions!r})"

    def __call__(
        self, activation: Float[Tensor, "batch ..."], hook: "HookPoint | None" = None
    ) -> Float[Tensor, "batch ..."]:
        if self.positions == "generated":
            raise ValueError("Only a VLLMBridge knows which positions were generated. Here, give an absolute slice.")
        key_axis = has_key_axis(getattr(hook, "name", None) or "")
        edited = activation.clone()
        by_position = rearrange(edited, "batch head query key -> batch query head key") if key_axis else edited
        length = by_position.shape[1]
        picks = list(self.resolve(length, length).within(0, length)[0])
        chosen = by_position[:, picks]
        target = chosen
        for index in self.part:
            target = target.select(2, index)
        value = self.arranged(tuple(target.shape[2:]), key_axis).to(target.device)
        # From a copy, because autograd may keep the input, and the target is overwritten.
        target.copy_(apply_edit(self.kind, target.clone(), value, self.scale))
        by_position[:, picks] = chosen
        return edited

    def resolve(self, n_prompt: int, n_total: int) -> Positions:
        """Absolute positions in a sequence of `n_prompt` prompt tokens that may grow to `n_total`."""
        where = self.positions
        if where is None:
            return Positions()
        if isinstance(where, str):
            return Positions(0, n_prompt) if where == "prompt" else Positions(n_prompt, UNBOUNDED)
        if isinstance(where, slice):
            start, stop = (
                end if end is None or end >= 0 else max(n_prompt + end, 0) for end in (where.start, where.stop)
            )
            if where.step in (None, 1):
                return Positions(start or 0, UNBOUNDED if stop is None else stop)
            return Positions.of(range(n_total)[start : stop : where.step])
        indices = [where] if isinstance(where, int) else where
        for index in indices:
            if not -n_prompt <= index < n_total:
                raise IndexError(f"{self!r} names position {index}, and the sequence has {n_total} tokens.")
        picks = [index + n_prompt if index < 0 else index for index in indices]
        if len(set(picks)) < len(picks):
            raise ValueError(f"{self!r} names a position twice in a prompt of {n_prompt} tokens.")
        return Positions.of(picks)

    def arranged(self, features: tuple[int, ...], key_axis: bool) -> Tensor:
        """The value as `[batch or 1, positions or 1, *features]`, where a feature axis may also be 1."""
        value = self.value.to(torch.promote_types(self.value.dtype, torch.float32))
        rank = len(features) + 2
        if value.dim() <= rank:
            if isinstance(self.positions, int) and value.dim() < rank:
                value = value[(None,) * (rank - 1 - value.dim())].unsqueeze(1)
            else:
                value = value[(None,) * (rank - value.dim())]
                value = (
                    rearrange(value, "batch head query key -> batch query head key")
                    if key_axis and not self.part
                    else value
                )
        if value.dim() > rank or any(
            size not in (1, full) for size, full in zip(value.shape[2:], features, strict=True)
        ):
            raise ValueError(f"{self!r} does not fit an activation whose shape at one position is {features}.")
        return self._unit_if_needed(value.expand(*value.shape[:-1], features[-1]) if self._is_direction() else value)

    def _is_direction(self) -> bool:
        return self.kind in ("add_matched", "project_out")

    def _unit_if_needed(self, value: Tensor) -> Tensor:
        if not self._is_direction():
            return value
        length = value.norm(dim=-1, keepdim=True)
        if not (length.isfinite() & (length > 0)).all():
            raise ValueError(
                f"{type(self).__name__} needs a direction, and this vector's length is zero or not finite."
            )
        return value / length


class Add(Edit):
    """Add `scale * vector`. With `norm_match`, the vector is first given the length of the activation it joins."""

    def __init__(
        self, vector: Float[Tensor, "..."], scale: float = 1.0, positions: Where = None, norm_match: bool = False
    ) -> None:
        super().__init__("add_matched" if norm_match else "add", vector, positions, scale)


class Set(Edit):
    """Replace the activation with `value`."""

    def __init__(self, value: Float[Tensor, "..."] | float, positions: Where = None) -> None:
        super().__init__("set", value, positions)


class Scale(Edit):
    """Multiply by `factor`, a number or a tensor such as a `[head, 1]` mask."""

    def __init__(self, factor: Float[Tensor, "..."] | float, positions: Where = None) -> None:
        super().__init__("scale", factor, positions)


class ProjectOut(Edit):
    """Remove the component along `direction`, over the activation's last axis."""

    def __init__(self, direction: Float[Tensor, "..."], positions: Where = None) -> None:
        super().__init__("project_out", direction, positions)


class PerPrompt:
    """Give each prompt of a batch its own edit, or None.

    >>> edits.PerPrompt([edits.Add(vector, scale) for scale in (1.0, 2.0)] + [None])
    """

    def __init__(self, edits: Sequence[Edit | None]) -> None:
        self.edits = list(edits)
        for edit in self.edits:
            if edit is not None and not isinstance(edit, Edit):
                raise TypeError(f"PerPrompt takes Add, Set, Scale, ProjectOut or None for each prompt, not {edit!r}.")

    def __repr__(self) -> str:
        return f"PerPrompt({len(self.edits)} prompts)"

    def __call__(
        self, activation: Float[Tensor, "batch ..."], hook: "HookPoint | None" = None
    ) -> Float[Tensor, "batch ..."]:
        self.check_length(len(activation))
        rows = []
        for edit, row in zip(self.edits, activation.split(1), strict=True):
            # As any hook, a subclass may edit in place and return nothing.
            own = row.clone()
            result = None if edit is None else edit(own, hook=hook)
            rows.append(own if result is None else result)
        return torch.cat(rows)

    def check_length(self, n_prompts: int) -> None:
        if len(self.edits) != n_prompts:
            raise ValueError(f"PerPrompt has {len(self.edits)} entries for {n_prompts} prompts. Use None to skip one.")


def _checked(positions: Any) -> int | list[int] | slice | str | None:
    if hasattr(positions, "tolist"):
        positions = positions.tolist()
    if positions is None or positions in ("prompt", "generated"):
        return positions
    if isinstance(positions, slice):
        if positions.step is not None and positions.step < 1:
            raise ValueError(f"`positions` takes slices that run forwards, not {positions!r}.")
        return slice(
            *(end if end is None else operator.index(end) for end in (positions.start, positions.stop, positions.step))
        )
    try:
        if isinstance(positions, list | tuple | range):
            return [check_int("positions", index) for index in positions]
        return check_int("positions", positions)
    except TypeError:
        raise TypeError(f"`positions` takes indices, a slice, 'prompt' or 'generated', not {positions!r}.") from None
