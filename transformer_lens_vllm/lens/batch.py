"""Prompts as ids, and where each lies in the padded tensors that users see. Padding itself never runs."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch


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
        return all(length == self.width for length in self.lengths)

    def mask(self) -> torch.Tensor:
        places = np.arange(self.width) - np.array(self.columns)[:, None]
        return torch.from_numpy((places >= 0) & (places < np.array(self.lengths)[:, None]))

    def first_rows(self) -> list[int]:
        """Where each prompt starts once the grid is flattened."""
        return [row * self.width + column for row, column in enumerate(self.columns)]

    def grown(self, extra: list[int]) -> "Padding":
        lengths = [length + more for length, more in zip(self.lengths, extra, strict=True)]
        return Padding(lengths, self.columns, max(self.width, *map(sum, zip(self.columns, lengths, strict=True))))

    def pad(self, rows: list[list[int]], filler: int) -> torch.Tensor:
        grid = np.full((len(rows), self.width), filler, dtype=np.int64)
        for line, row, column in zip(grid, rows, self.columns, strict=True):
            line[column : column + len(row)] = row
        return torch.from_numpy(grid)


@dataclass(frozen=True)
class Batch:
    rows: list[list[int]]
    padding: Padding
    side: str
    # What the user passed: "text", "chat" or "ids".
    kind: str
    # `[batch, width]`, on the CPU.
    tokens: torch.Tensor
    # Consecutive rows that are samples of one prompt.
    n_samples: int = 1

    def __len__(self) -> int:
        return len(self.rows)

    @property
    def n_prompts(self) -> int:
        return len(self.rows) // self.n_samples

    def rows_of(self, prompt: int) -> range:
        return range(prompt * self.n_samples, (prompt + 1) * self.n_samples)

    def repeated(self, times: int) -> "Batch":
        if times == 1:
            return self
        order = [row for row in range(len(self)) for _ in range(times)]
        lengths, columns = ([values[row] for row in order] for values in (self.padding.lengths, self.padding.columns))
        padding = Padding(lengths, columns, self.padding.width)
        return replace(
            self, rows=[self.rows[row] for row in order], padding=padding, tokens=self.tokens[order], n_samples=times
        )


def padding_of_mask(mask: torch.Tensor) -> Padding:
    real = mask.cpu().bool()
    padding = Padding(real.sum(dim=1).tolist(), real.int().argmax(dim=1).tolist(), real.shape[1])
    if holes := (padding.mask() != real).any(dim=1).nonzero().flatten().tolist():
        raise ValueError(
            f"attention_mask has a gap inside prompt {holes[0]}. Only padding at either end can be masked."
        )
    return padding
