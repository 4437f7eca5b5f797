"""A step's packed rows: indices that are used on the device with no wait for it, and padded grids for attention."""

from collections.abc import Iterator
from functools import cached_property
from itertools import pairwise

import numpy as np
import torch
from jaxtyping import Shaped
from torch import Tensor

from ..protocol.tokens import ragged_range


def upload(data: np.ndarray | torch.Tensor, device: torch.device) -> torch.Tensor:
    tensor = torch.from_numpy(data) if isinstance(data, np.ndarray) else data
    if device.type == "cpu" or tensor.device.type != "cpu":
        return tensor.to(device)
    # torch's pool of pinned memory keeps the staging copy until the transfer has run.
    return tensor.pin_memory().to(device, non_blocking=True)


def token_rows(x: torch.Tensor) -> torch.Tensor:
    """A view with one row for each token. The Transformers backend has a leading batch axis of one."""
    return x[0] if x.dim() == 3 and len(x) == 1 else x


class Rows:
    """Row numbers, as a slice where they are consecutive and else as an index on the device."""

    def __init__(self, array: np.ndarray, device: torch.device) -> None:
        self.array = array
        self._device = device

    def __len__(self) -> int:
        return len(self.array)

    @cached_property
    def runs(self) -> list[tuple[int, int, int]]:
        """Stretches of consecutive rows, as (place in this list, first row, length)."""
        if not len(self):
            return []
        edges = [0, *(np.flatnonzero(np.diff(self.array) != 1) + 1).tolist(), len(self)]
        return [(start, int(self.array[start]), stop - start) for start, stop in pairwise(edges)]

    @cached_property
    def index(self) -> slice | torch.Tensor:
        first = int(self.array[0]) if len(self) else 0
        length = len(self)
        if length and self.array[-1] == first + length - 1 and (np.diff(self.array) == 1).all():
            return slice(first, first + length)
        return upload(self.array, self._device)

    def of(self, x: torch.Tensor) -> torch.Tensor:
        """These rows of `x`, which may be a view of it, or `x` itself."""
        if not isinstance(self.index, slice):
            return x.index_select(0, self.index)
        return x if self.covers(x) else x[self.index]

    def covers(self, x: torch.Tensor) -> bool:
        return isinstance(self.index, slice) and len(self.array) == x.shape[0]

    def copy_from(self, x: torch.Tensor) -> torch.Tensor:
        """These rows of `x`, in memory of their own."""
        if isinstance(self.index, slice):
            return x[self.index].clone(memory_format=torch.contiguous_format)
        return x.index_select(0, self.index).contiguous()


# One grid serves while it has at most this many places for each token.
_MOST_PADDING = 2


class Grid:
    """Some of the prompts, padded on the right with copies of their last tokens."""

    def __init__(self, members: np.ndarray, offsets: np.ndarray, lengths: np.ndarray, device: torch.device) -> None:
        self.members = members
        self.width = int(lengths[members].max())
        tokens = offsets[members, None] + np.minimum(np.arange(self.width), lengths[members, None] - 1)
        self._tokens = Rows(tokens.ravel(), device)

    def pad(self, x: Shaped[Tensor, "token ..."]) -> Shaped[Tensor, "prompt pos ..."]:
        return self._tokens.of(x).unflatten(0, (-1, self.width))


class Grids:
    """A few grids that hold each prompt once."""

    def __init__(self, lengths: np.ndarray, device: torch.device) -> None:
        is_even = lengths.max() * len(lengths) <= _MOST_PADDING * lengths.sum()
        sizes = np.zeros_like(lengths) if is_even else np.ceil(np.log2(lengths))
        offsets = lengths.cumsum() - lengths
        self._grids = [Grid(np.flatnonzero(sizes == size), offsets, lengths, device) for size in np.unique(sizes)]
        firsts = np.empty_like(lengths)
        n_places = 0
        for grid in self._grids:
            firsts[grid.members] = n_places + grid.width * np.arange(len(grid.members))
            n_places += grid.width * len(grid.members)
        self._places = Rows(ragged_range(firsts, lengths), device)

    def __iter__(self) -> Iterator[Grid]:
        return iter(self._grids)

    def join(self, padded: list[Shaped[Tensor, "prompt pos ..."]]) -> Shaped[Tensor, "token ..."]:
        """From one result for each grid back to packed tokens."""
        flat = [x.flatten(0, 1) for x in padded]
        return self._places.of(flat[0] if len(flat) == 1 else torch.cat(flat))
