"""A call's prompts as token ids."""

from dataclasses import dataclass, replace

import torch
from jaxtyping import Int
from torch import Tensor

from ...protocol.padding import Padding
from .prompts import PromptKind


@dataclass(frozen=True)
class Batch:
    """Prompts without their padding, and the padded tokens that the user knows them as."""

    rows: list[list[int]]
    padding: Padding
    side: str
    # What the user passed.
    kind: PromptKind
    # On the CPU.
    tokens: Int[Tensor, "batch pos"]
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
