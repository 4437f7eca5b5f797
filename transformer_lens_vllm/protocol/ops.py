"""Positions in a prompt, and the writes that a job makes at them."""

from collections.abc import Sequence
from typing import Literal

import torch
from jaxtyping import Float
from msgspec import Struct
from torch import Tensor

UNBOUNDED = 2**31

EditKind = Literal["add", "add_matched", "set", "scale", "project_out"]


class Positions(Struct, frozen=True, array_like=True):
    """Absolute positions in one request: the range `start:stop`, or `picks` in their own order."""

    start: int = 0
    stop: int = UNBOUNDED
    picks: tuple[int, ...] | None = None

    @classmethod
    def of(cls, positions: Sequence[int]) -> "Positions":
        if not positions:
            return cls(0, 0)
        if isinstance(positions, range) and positions.step == 1:
            return cls(positions.start, positions.stop)
        start, stop = min(positions), max(positions) + 1
        picks = tuple(positions)
        return cls(start, stop, None if picks == tuple(range(start, stop)) else picks)

    def __len__(self) -> int:
        return max(self.stop - self.start, 0) if self.picks is None else len(self.picks)

    def is_sound(self) -> bool:
        """Whether no position is negative, and `start:stop` spans any picks."""
        return self.start >= 0 and (self.picks is None or self == Positions.of(self.picks))

    def within(self, start: int, stop: int) -> tuple[Sequence[int], Sequence[int]]:
        """The positions that lie in `start:stop`, and the place of each among all the positions."""
        if self.picks is None:
            first, last = max(start, self.start), min(stop, self.stop)
            return range(first, last), range(first - self.start, last - self.start)
        places = [place for place, position in enumerate(self.picks) if start <= position < stop]
        return [self.picks[place] for place in places], places

    def boundaries(self) -> list[int]:
        """Where membership can change from one position to the next."""
        if self.picks is None:
            return [self.start, self.stop]
        return [edge for position in self.picks for edge in (position, position + 1)]


class EditOp(Struct, frozen=True, tag=True):
    """One declarative change to a site.

    `value` indexes the job's tensors, each `[rows, places, *features]`. The edit reads row `row`; with more than one
    place, its n-th position reads place `offset + n`. `feature_index` narrows it, for instance to one head.
    """

    kind: EditKind
    value: int
    positions: Positions = Positions()
    prompts: tuple[int, ...] | None = None
    scale: float = 1.0
    row: int = 0
    offset: int = 0
    feature_index: tuple[int, ...] = ()


class CallbackOp(Struct, frozen=True, tag=True):
    """Hand the site's rows to the job's callback of this number, and go on with its answer."""

    callback: int


Write = EditOp | CallbackOp


def apply_edit(
    kind: EditKind, x: Float[Tensor, "..."], value: Float[Tensor, "..."], scale: float
) -> Float[Tensor, "..."]:
    """The arithmetic of every edit. For `add_matched` and `project_out`, `value` has unit length."""
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    value = value.to(wide)
    if kind == "add":
        edited = wide + scale * value
    elif kind == "add_matched":
        edited = wide + scale * wide.norm(dim=-1, keepdim=True) * value
    elif kind == "set":
        edited = value.expand_as(wide)
    elif kind == "scale":
        edited = wide * value
    else:
        edited = wide - (wide * value).sum(-1, keepdim=True) * value
    return edited.to(x.dtype)
