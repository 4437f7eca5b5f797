"""Where a pass's tokens lie: in the padded tensors that users see, and among the rows that run."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from typing import NamedTuple, Self

import numpy as np
import torch
from jaxtyping import Bool, Int
from torch import Tensor

from .ops import EditOp, Positions

_POSITION_BITS = 32


@dataclass(frozen=True)
class Padding:
    """Row `i` of a `[batch, width]` grid is real from `columns[i]` for `lengths[i]` places."""

    lengths: list[int]
    columns: list[int]
    width: int

    @classmethod
    def on_side(cls, lengths: list[int], side: str) -> "Padding":
        width = max(lengths)
        return cls(lengths, [width - length if side == "left" else 0 for length in lengths], width)

    @cached_property
    def is_full(self) -> bool:
        return set(self.lengths) <= {self.width}

    def holds(self, lengths: list[int]) -> bool:
        """Whether rows of these lengths lie inside the grid."""
        if self.lengths != lengths or len(self.columns) != len(lengths):
            return False
        kinds = set(zip(self.columns, lengths, strict=True))
        return all(0 <= column <= self.width - length for column, length in kinds)

    def mask(self) -> Bool[Tensor, "batch pos"]:
        places = np.arange(self.width) - np.array(self.columns)[:, None]
        return torch.from_numpy((places >= 0) & (places < np.array(self.lengths)[:, None]))

    def first_rows(self) -> list[int]:
        """Where each prompt starts once the grid is flattened."""
        return (np.arange(len(self.columns)) * self.width + self.columns).tolist()

    def grown(self, extra: list[int]) -> "Padding":
        lengths = [length + more for length, more in zip(self.lengths, extra, strict=True)]
        return Padding(lengths, self.columns, max(self.width, *map(sum, zip(self.columns, lengths, strict=True))))

    def pad(self, rows: list[list[int]], filler: int) -> Int[Tensor, "batch pos"]:
        grid = np.full((len(rows), self.width), filler, dtype=np.int64)
        grid[self.mask().numpy()] = np.fromiter(chain.from_iterable(rows), np.int64)
        return torch.from_numpy(grid)


class SpanTable(NamedTuple):
    """Each prompt's tokens in a pass: its first position, their number, and where they start among all."""

    prompts: np.ndarray
    starts: np.ndarray
    lengths: np.ndarray
    offsets: np.ndarray


class Ranges(NamedTuple):
    """Ranges of positions, in the order of their prompts, each with the place that its first position has."""

    prompts: np.ndarray
    starts: np.ndarray
    stops: np.ndarray
    places: np.ndarray

    @classmethod
    def shared(cls, positions: Positions, prompts: np.ndarray) -> Self:
        """The same positions of each prompt, with places from 0."""
        own = np.array(positions.runs(), dtype=np.int64)
        return cls(prompts.repeat(len(own)), *np.tile(own, (len(prompts), 1)).T)

    @classmethod
    def per_prompt(cls, positions: Sequence[Positions], first_places: Sequence[int]) -> Self:
        distinct = {each: number for number, each in enumerate(dict.fromkeys(positions))}
        tables = list(map(Positions.runs, distinct))
        sizes = np.array(list(map(len, tables)))
        kinds = np.array(list(map(distinct.__getitem__, positions)))
        table = np.array([each for own in tables for each in own], dtype=np.int64)
        starts, stops, places = table[ragged_range((sizes.cumsum() - sizes)[kinds], sizes[kinds])].T
        prompts = np.arange(len(positions)).repeat(sizes[kinds])
        return cls(prompts, starts, stops, places + np.array(first_places)[prompts])

    def between(self, first: int, last: int) -> "Ranges":
        """Those of these prompts and of all in between."""
        own = slice(*self.prompts.searchsorted([first, last + 1]))
        return Ranges(*(column[own] for column in self))


class TokenTable:
    """The prompt and the position of each token, ordered by both."""

    def __init__(self, prompts: np.ndarray, positions: np.ndarray) -> None:
        self.prompts = prompts
        self.positions = positions

    @classmethod
    def of_spans(cls, prompts: np.ndarray, starts: np.ndarray, lengths: np.ndarray) -> Self:
        return cls(prompts.repeat(lengths), ragged_range(starts, lengths))

    @classmethod
    def of_prompts(cls, lengths: Sequence[int], first: int = 0) -> Self:
        """Whole prompts, numbered from `first`."""
        return cls.of_spans(first + np.arange(len(lengths)), np.zeros(len(lengths), np.int64), np.array(lengths))

    def __len__(self) -> int:
        return len(self.prompts)

    @cached_property
    def spans(self) -> SpanTable:
        offsets = np.flatnonzero(np.diff(self.prompts, prepend=-1))
        return SpanTable(self.prompts[offsets], self.positions[offsets], np.diff(offsets, append=len(self)), offsets)

    def select(self, ranges: Ranges) -> tuple[np.ndarray, np.ndarray]:
        """The tokens that lie in these ranges, and the place of each."""
        prompts = ranges.prompts << _POSITION_BITS
        firsts = self._keys.searchsorted(prompts + ranges.starts)
        counts = np.maximum(self._keys.searchsorted(prompts + ranges.stops) - firsts, 0)
        tokens = ragged_range(firsts, counts)
        return tokens, self.positions[tokens] + (ranges.places - ranges.starts).repeat(counts)

    def edited_by(self, edit: EditOp) -> tuple[np.ndarray, np.ndarray]:
        prompts = self.spans.prompts if edit.prompts is None else np.array(edit.prompts, dtype=np.int64)
        return self.select(Ranges.shared(edit.positions, prompts))

    def value_indices(self, edit: EditOp, tokens: np.ndarray, places: np.ndarray, n_places: int) -> np.ndarray | slice:
        """What these tokens read of the edit's value, once its rows and places are one axis."""
        if n_places == 1 and not edit.by_prompt:
            return slice(edit.row + edit.offset, edit.row + edit.offset + 1)
        return _flat_indices(edit.row + self.prompts[tokens] * edit.by_prompt, edit.offset, places, n_places)

    def edited_by_group(self, edits: Sequence[EditOp], n_places: int) -> tuple[np.ndarray, np.ndarray]:
        """The tokens and `value_indices` of edits that share a value and `by_prompt`, and name different prompts."""
        edit_of = {prompt: edit for edit in edits for prompt in edit.prompts or ()}
        prompts = np.array(sorted(edit_of))
        own = [edit_of[prompt] for prompt in prompts.tolist()]
        ranges = Ranges.per_prompt([edit.positions for edit in own], [0] * len(own))
        tokens, places = self.select(ranges._replace(prompts=prompts[ranges.prompts]))
        owners = self.prompts[tokens]
        rows, offsets = np.array([(edit.row, edit.offset) for edit in own])[prompts.searchsorted(owners)].T
        return tokens, _flat_indices(rows + owners * edits[0].by_prompt, offsets, places, n_places)

    @cached_property
    def _keys(self) -> np.ndarray:
        return (self.prompts << _POSITION_BITS) + self.positions


def ragged_range(starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """Each `range(start, start + length)`, end to end."""
    return np.arange(lengths.sum()) + (starts - lengths.cumsum() + lengths).repeat(lengths)


def _flat_indices(rows: np.ndarray, offsets: np.ndarray | int, places: np.ndarray, n_places: int) -> np.ndarray:
    return rows * n_places + offsets + places * (n_places > 1)
