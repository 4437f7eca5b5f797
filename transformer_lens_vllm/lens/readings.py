"""Which positions of which hooks a call keeps, and how its buffers become the user's tensors."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from transformer_lens.utilities import Slice

from ..engine.job import Output
from ..plan.job import Capture, Positions
from ..plan.sites import FINAL, LOGITS, has_key_axis
from .batch import Batch, Padding
from .python_hooks import pad_value


@dataclass(frozen=True)
class Selection:
    """Each prompt's chosen positions, and where they lie in the result."""

    positions: list[Positions]
    padding: Padding

    @classmethod
    def whole(cls, padding: Padding) -> "Selection":
        return cls([Positions(0, length) for length in padding.lengths], padding)

    @classmethod
    def sliced(cls, batch: Batch, pos_slice: Any) -> "Selection":
        """`pos_slice` counts from each prompt's own ends."""
        if pos_slice is None:
            return cls.whole(batch.padding)
        return cls._picked(batch, [Slice.unwrap(pos_slice).slice] * len(batch), "pos_slice")

    @classmethod
    def per_prompt(cls, batch: Batch, positions: Any) -> "Selection":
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


def pick(index: Any, length: int) -> Sequence[int]:
    """What the `slice` attribute of TransformerLens' `Slice` selects among `length` positions."""
    if isinstance(index, slice):
        return range(length)[index]
    return np.atleast_1d(np.arange(length)[index]).tolist() if np.size(index) else []


class Reading:
    def __init__(self, sites: dict[str, str], selection: Selection, device: torch.device) -> None:
        """`sites` maps the names that the user will see to sites."""
        self.sites = sites
        self.selection = selection
        self.device = device
        captured = list(dict.fromkeys(FINAL if site == LOGITS else site for site in sites.values()))
        self.capture = Capture(captured, selection.positions, selection.padding.first_rows())
        self.output = Output(len(selection.positions) * selection.padding.width, device)
        # Filled in when the job is over.
        self.buffers: dict[str, torch.Tensor] = {}

    def tensors(
        self, to_logits: Callable[[torch.Tensor], torch.Tensor], reached: Padding | None = None
    ) -> dict[str, torch.Tensor]:
        """`reached` is the part of the selection that a generation really filled."""
        planned = self.selection.padding
        padding = reached or planned
        pads = None if padding.is_full else (~padding.mask()).nonzero(as_tuple=True)

        def finish(site: str, x: torch.Tensor) -> torch.Tensor:
            if pads is not None:
                x[pads] = pad_value(site)
            return x.transpose(1, 2) if has_key_axis(site) else x

        shaped = {}
        for site, buffer in self.buffers.items():
            x = buffer.unflatten(0, (len(planned.lengths), planned.width))
            if padding.width < planned.width:
                # A copy, so that the room that was kept for tokens never made is let go.
                x = x[:, : padding.width, ..., : padding.width if has_key_axis(site) else None].clone()
            shaped[site] = finish(site, x)
        if LOGITS in self.sites.values():
            shaped[LOGITS] = finish(LOGITS, to_logits(shaped[FINAL]).to(self.device))
        self.buffers = {}
        return {name: shaped[site] for name, site in self.sites.items()}
