"""A call's prompts as token ids."""

from dataclasses import dataclass, replace

import torch
from jaxtyping import Bool, Int, Shaped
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
    # The user's mask, if it hides tokens inside a prompt. `padding` then lays each prompt out with its gaps closed.
    gapped_mask: Bool[Tensor, "batch pos"] | None = None
    # False where the input is vectors, and the ids only stand in for them.
    has_ids: bool = True
    # Where each row's completion starts, if the rows hold completions too.
    completion_starts: list[int] | None = None

    def __len__(self) -> int:
        return len(self.rows)

    @property
    def n_prompts(self) -> int:
        return len(self.rows) // self.n_samples

    @property
    def prompt_lengths(self) -> list[int]:
        return self.completion_starts or self.padding.lengths

    def rows_of(self, prompt: int) -> range:
        return range(prompt * self.n_samples, (prompt + 1) * self.n_samples)

    def mask(self) -> Bool[Tensor, "batch pos"]:
        return self.padding.mask() if self.gapped_mask is None else self.gapped_mask

    def gap_order(self) -> Int[Tensor, "batch pos"]:
        """For each column of `padding`, the user's column."""
        order = torch.empty_like(self.tokens)
        users = (~self.mask()).argsort(dim=1, stable=True)
        own = (~self.padding.mask()).argsort(dim=1, stable=True)
        return order.scatter_(1, own, users)

    def gaps_closed(self, x: Shaped[Tensor, "batch pos ..."]) -> Shaped[Tensor, "batch pos ..."]:
        if self.gapped_mask is None:
            return x
        return x.expand(len(self), *x.shape[1:])[torch.arange(len(self))[:, None], self.gap_order()]

    def repeated(self, times: int) -> "Batch":
        if times == 1:
            return self
        order = [row for row in range(len(self)) for _ in range(times)]
        rows = [self.rows[row] for row in order]
        lengths = [self.padding.lengths[row] for row in order]
        columns = [self.padding.columns[row] for row in order]
        padding = Padding(lengths, columns, self.padding.width)
        return replace(self, rows=rows, padding=padding, tokens=self.tokens[order], n_samples=times)


def padding_of_mask(mask: torch.Tensor) -> Padding:
    """Each prompt starts at its first real token, and has no gaps."""
    real = mask.cpu().bool()
    return Padding(real.sum(dim=1).tolist(), real.int().argmax(dim=1).tolist(), real.shape[1])
