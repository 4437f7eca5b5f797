"""Where prompts lie in the padded tensors that users see. Padding itself never runs."""

from dataclasses import dataclass
from functools import cached_property
from itertools import chain

import numpy as np
import torch
from jaxtyping import Bool, Int
from torch import Tensor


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
