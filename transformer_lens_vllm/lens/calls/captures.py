"""Which positions of which hooks a call keeps, and under which names."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from transformer_lens.utilities import Slice, SliceInput

from ...protocol.backend import JobResult, TokenEvent
from ...protocol.ops import Positions, lengths_of
from ...protocol.padding import Padding
from ...protocol.sites import LOGITS
from ...protocol.tokens import Ranges, TokenTable
from ..text.batch import Batch

if TYPE_CHECKING:
    from ..saes.captures import SAECapture
    from .readouts import ReadoutRequest


@dataclass(frozen=True)
class Selection:
    """Each prompt's chosen positions, and where they lie in the result."""

    positions: list[Positions]
    padding: Padding

    @classmethod
    def whole(cls, padding: Padding) -> "Selection":
        of_length = {length: Positions(0, length) for length in set(padding.lengths)}
        return cls(list(map(of_length.__getitem__, padding.lengths)), padding)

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
        keys = list(zip(map(id, indices), batch.padding.lengths, strict=True))
        known: dict[tuple[int, int], Positions] = {}
        # The first prompt of each kind.
        for prompt in sorted(dict(zip(keys[::-1], range(len(keys))[::-1], strict=True)).values()):
            index, length = indices[prompt], keys[prompt][1]
            try:
                known[keys[prompt]] = Positions.of(pick(index, length))
            except IndexError:
                raise IndexError(f"`{argument}` names {index}, and prompt {prompt} has {length} tokens.") from None
        positions = list(map(known.__getitem__, keys))
        if not any(positions):
            raise IndexError(f"`{argument}` selects no position of any prompt.")
        return cls(positions, Padding.on_side(lengths_of(positions), batch.side))

    def take(self, whole: torch.Tensor, padding: Padding) -> torch.Tensor:
        """These positions of a tensor that holds all of them."""
        taken = whole.new_zeros(len(whole), self.padding.width, *whole.shape[2:])
        tokens, places = self.tokens_of(padding)
        taken.flatten(0, 1)[places] = whole.flatten(0, 1)[np.flatnonzero(padding.mask())[tokens]]
        return taken

    def tokens_of(self, padding: Padding) -> tuple[np.ndarray, np.ndarray]:
        """Which of a batch's packed tokens these are, and the place of each in the flattened result."""
        ranges = Ranges.per_prompt(self.positions, self.padding.first_rows())
        return TokenTable.of_prompts(padding.lengths).select(ranges)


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
    # Takes the sites that lie inside SAEs.
    of_saes: "SAECapture | None"
    readouts: "ReadoutRequest"

    def at(self, event: TokenEvent) -> dict[str, torch.Tensor]:
        """The values at one streamed token."""
        found = event.activations | (self.of_saes.at(event.prompt, event.position) if self.of_saes else {})
        return {name: found[site] for name, site in self.sites.items()} | self.readouts.at(event)

    def tensors(self, result: JobResult, logits: torch.Tensor | None = None) -> dict[str, torch.Tensor]:
        """Of the hooks. `logits` stands for `unembed.hook_out`, where that was left out of the capture."""
        captured = result.captures[self.number] | (self.of_saes.result(result) if self.of_saes else {})
        if logits is not None and LOGITS in self.sites.values():
            captured = captured | {LOGITS: logits.to(self.device)}
        return {name: captured[site] for name, site in self.sites.items()}
