"""Packed tokens as padded batches, for attention alone. Prompts of very different lengths get different grids."""

from collections.abc import Iterator

import numpy as np
import torch
from jaxtyping import Shaped
from torch import Tensor

from ..protocol.tokens import ragged_range
from .rows import Rows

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
