"""Positions in a prompt, and the writes that a job makes at them."""

from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Generic, Literal, NamedTuple, TypeVar, get_args

import torch
from jaxtyping import Float
from msgspec import Struct
from torch import Tensor

UNBOUNDED = 2**31

EditKind = Literal["add", "add_matched", "set", "scale", "project_out", "clamp", "matmul", "mask"]
# A tensor, or its number among a job's tensors.
_Vector = TypeVar("_Vector")
_Other = TypeVar("_Other")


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
        start = min(positions)
        stop = max(positions) + 1
        picks = tuple(positions)
        is_range = len(picks) == stop - start and picks == tuple(range(start, stop))
        return cls(start, stop, None if is_range else picks)

    def __len__(self) -> int:
        return max(self.stop - self.start, 0) if self.picks is None else len(self.picks)

    def is_sound(self) -> bool:
        """Whether no position is negative or past all bounds, and `start:stop` spans any picks."""
        if self.picks is None:
            return self.start >= 0 and self.stop > -UNBOUNDED
        return self.start >= 0 and self.stop < UNBOUNDED and self == Positions.of(self.picks)

    def within(self, start: int, stop: int) -> tuple[Sequence[int], Sequence[int]]:
        """The positions that lie in `start:stop`, and the place of each among all the positions."""
        if self.picks is None:
            first = max(start, self.start)
            last = min(stop, self.stop)
            return range(first, last), range(first - self.start, last - self.start)
        places = [place for place, position in enumerate(self.picks) if start <= position < stop]
        return [self.picks[place] for place in places], places

    def below(self, stop: int) -> Sequence[int]:
        """The positions that a sequence of this length has."""
        positions, _ = self.within(0, stop)
        return positions

    def boundaries(self) -> list[int]:
        """Where membership can change from one position to the next."""
        if self.picks is None:
            return [self.start, self.stop]
        return [edge for start, stop, _ in self.runs() for edge in (start, stop)]

    def runs(self) -> list[tuple[int, int, int]]:
        """The start and the stop of each stretch of consecutive positions, and the place of its first."""
        if self.picks is None:
            return [(min(self.start, UNBOUNDED), min(self.stop, UNBOUNDED), 0)]
        picks = self.picks
        firsts = [place for place in range(len(picks)) if not place or picks[place] != picks[place - 1] + 1]
        return [(picks[first], picks[stop - 1] + 1, first) for first, stop in pairwise([*firsts, len(picks)])]

    def in_order(self) -> "Positions":
        """Ascending, and each once."""
        return self if self.picks is None else Positions.of(sorted(set(self.picks)))


def choosing_positions(prompt_lengths: list[int], n_new: int) -> list[Positions]:
    """In each prompt, those whose logits choose its new tokens."""
    return [Positions(length - 1, length - 1 + n_new) for length in prompt_lengths]


def lengths_of(positions: Sequence[Positions]) -> list[int]:
    """Most prompts of a batch share theirs, and `len` is slow."""
    length_of = {each: len(each) for each in set(positions)}
    return list(map(length_of.__getitem__, positions))


class Bounds(NamedTuple, Generic[_Vector]):
    """A clamp holds `x @ read` between these. With no `read`, it reads along its own value."""

    read: _Vector | None
    low: float
    high: float


class Condition(NamedTuple, Generic[_Vector]):
    """An edit acts only where `x @ direction > above`."""

    direction: _Vector
    above: float


def directions_of(bounds: Bounds[_Vector] | None, conditions: Sequence[Condition[_Vector]]) -> list[_Vector]:
    """The tensors along which an edit reads, beside its value."""
    read = [] if bounds is None or bounds.read is None else [bounds.read]
    return read + [each.direction for each in conditions]


def map_directions(
    convert: Callable[[_Vector], _Other], bounds: Bounds[_Vector] | None, conditions: Sequence[Condition[_Vector]]
) -> tuple[Bounds[_Other] | None, tuple[Condition[_Other], ...]]:
    """The same bounds and conditions, with each direction in another form, such as its number."""
    new_bounds: Bounds[_Other] | None = None
    if bounds is not None:
        read = None if bounds.read is None else convert(bounds.read)
        new_bounds = Bounds(read, bounds.low, bounds.high)
    new_conditions = [Condition(convert(direction), above) for direction, above in conditions]
    return new_bounds, tuple(new_conditions)


class EditOp(Struct, frozen=True, tag=True):
    """One declarative change to a site.

    `value` indexes the job's tensors, each `[rows, places, *features]`. The edit reads row `row`, or with
    `by_prompt` row `row + prompt`. With more than one place, its n-th position reads place `offset + n`.
    `feature_index` narrows it, for instance to one head. The tensors of `bounds` and `conditions` have one row and
    one place. A "mask" is an edit of attention scores with one place, whose value is not 0 at the keys that it hides.
    """

    kind: EditKind
    value: int
    positions: Positions = Positions()
    prompts: tuple[int, ...] | None = None
    scale: float = 1.0
    row: int = 0
    offset: int = 0
    feature_index: tuple[int, ...] = ()
    by_prompt: bool = False
    bounds: Bounds[int] | None = None
    conditions: tuple[Condition[int], ...] = ()

    def directions(self) -> list[int]:
        return directions_of(self.bounds, self.conditions)

    def apply(self, x: Float[Tensor, "token ..."], value: Tensor, tensor: Callable[[int], Tensor]) -> Tensor:
        """`value` is what these tokens read of its value. `tensor` gives one of the job's tensors."""
        bounds, conditions = map_directions(lambda number: tensor(number)[0], self.bounds, self.conditions)
        return apply_edit(self.kind, x, value, self.scale, bounds, conditions)


class CallbackOp(Struct, frozen=True, tag=True):
    """Hand the site's rows to the job's callback of this number, and go on with its answer."""

    callback: int
    # Its answer has the values that it was given, and differs only in its gradient.
    keeps_values: bool = False


Write = EditOp | CallbackOp


def is_mask(write: Write) -> bool:
    return isinstance(write, EditOp) and write.kind == "mask"


def group_writes(
    writes: Sequence[Write], are_alike: Callable[[EditOp, EditOp], bool] = lambda first, edit: True
) -> list[list[EditOp] | CallbackOp]:
    """In order, with neighbouring edits in one list while they are of different prompts, and alike."""
    groups: list[list[EditOp] | CallbackOp] = []
    group: list[EditOp] = []
    # The last group's prompts, while it may grow.
    taken: set[int] = set()
    for write in writes:
        if isinstance(write, CallbackOp):
            groups.append(write)
            taken = set()
        elif taken and write.prompts and taken.isdisjoint(write.prompts) and are_alike(group[0], write):
            group.append(write)
            taken.update(write.prompts)
        else:
            group = [write]
            groups.append(group)
            taken = set(write.prompts or ())
    return groups


def apply_edit(
    kind: EditKind,
    x: Float[Tensor, "..."],
    value: Float[Tensor, "..."],
    scale: float | Tensor,
    bounds: Bounds[Tensor] | None = None,
    conditions: Sequence[Condition[Tensor]] = (),
) -> Float[Tensor, "..."]:
    """The arithmetic of every edit. For `add_matched` and `project_out`, `value` has unit length."""
    if kind == "mask":
        return _knocked_out(x, value.to(x.device) != 0)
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
    elif kind == "clamp":
        assert bounds is not None
        level = _along(wide, value if bounds.read is None else bounds.read)
        edited = wide + (level.clamp(bounds.low, bounds.high) - level) * value
    elif kind == "matmul":
        edited = torch.einsum("...hd,hde->...he", wide, value[0])
    elif kind == "project_out":
        edited = wide - _along(wide, value) * value
    else:
        raise ValueError(f"There is no edit of the kind {kind!r}. The kinds are {', '.join(get_args(EditKind))}.")
    for direction, above in conditions:
        edited = torch.where(_along(wide, direction) > above, edited, wide)
    return edited.to(x.dtype)


def _knocked_out(scores: Tensor, masked: Tensor) -> Tensor:
    """A row that loses its last key is -inf throughout. Else it would attend to those that have the least number."""
    seen = scores > torch.finfo(scores.dtype).min
    loses_all = seen.any(dim=-1, keepdim=True) & ~(seen & ~masked).any(dim=-1, keepdim=True)
    return scores.masked_fill((masked & seen) | loses_all, -torch.inf)


def _along(x: Tensor, direction: Tensor) -> Tensor:
    return (x * direction.to(x)).sum(-1, keepdim=True)
