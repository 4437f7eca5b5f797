"""Which positions of which hooks a call keeps, and under which names."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from transformer_lens.utilities import Slice, SliceInput

from ...protocol.backend import JobResult
from ...protocol.ops import Positions
from ...protocol.padding import Padding
from ...protocol.sites import LOGITS
from ..text.batch import Batch


@dataclass(frozen=True)
class Selection:
    """Each prompt's chosen positions, and where they lie in the result."""

    positions: list[Positions]
    padding: Padding

    @classmethod
    def whole(cls, padding: Padding) -> "Selection":
        return cls([Positions(0, length) for length in padding.lengths], padding)

    @classmethod
    def sliced(cls, batch: Batch, pos_slice: SliceInput) -> "Selection":
        """`pos_slice` counts from each prompt's own ends."""
        if pos_slice is None:
            return cls.whole(batch.padding)
        return cls._picked(batch, [Slice.unwrap(pos_slice).slice] * len(batch), "pos_slice")

    @classmethod
    def per_prompt(cls, batch: Batch, positions: Sequence[int | Sequence[int]]) -> "Selection":
        if not hasattr(positions, "__len__") or len(positions) != len(batch):
            raise ValueError(
                f"`positions` needs an entry for each of {len(batch)} prompts. For one rule, use pos_slice."
            )
        return cls._picked(batch, [Slice.unwrap(each).slice for each in positions], "positions")

    @classmethod
    def _picked(cls, batch: Batch, indices: list[Any], argument: str) -> "Selection":
        positions = []
        for prompt, (index, length) in enumerate(zip(indices, batch.padding.lengths, strict=True)):
            try:
                positions.append(Positions.of(pick(index, length)))
            except IndexError:
                raise IndexError(f"`{argument}` names {index}, and prompt {prompt} has {length} tokens.") from None
        if not any(positions):
            raise IndexError(f"`{argument}` selects no position of any prompt.")
        return cls(positions, Padding.on_side(list(map(len, positions)), batch.side))

    def take(self, whole: torch.Tensor, padding: Padding) -> torch.Tensor:
        """These positions of a tensor that holds all of them."""
        taken = whole.new_zeros(len(whole), self.padding.width, *whole.shape[2:])
        for row, positions in enumerate(self.positions):
            picks = [padding.columns[row] + position for position in positions.within(0, padding.width)[0]]
            taken[row, self.padding.columns[row] :][: len(picks)] = whole[row, picks]
        return taken


def pick(index: int | slice | np.ndarray, length: int) -> Sequence[int]:
    """What the `slice` attribute of TransformerLens' `Slice` selects among `length` positions."""
    if isinstance(index, slice):
        return range(length)[index]
    return np.atleast_1d(np.arange(length)[index]).tolist() if np.size(index) else []


@dataclass(frozen=True)
class CaptureRequest:
    """One capture of a job, with the names under which the user will see its sites."""

    number: int
    sites: dict[str, str]
    selection: Selection
    device: torch.device

    def tensors(self, result: JobResult, logits: torch.Tensor | None = None) -> dict[str, torch.Tensor]:
        """`logits` stands for `unembed.hook_out`, where that was left out of the capture."""
        captured = result.captures[self.number]
        if logits is not None and LOGITS in self.sites.values():
            captured = captured | {LOGITS: logits.to(self.device)}
        return {name: captured[site] for name, site in self.sites.items()}
