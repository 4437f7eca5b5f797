"""Activations of several prompts, end to end: what is streamed, and what a shard holds."""

from dataclasses import dataclass
from itertools import accumulate, chain
from typing import Self

import numpy as np
import torch
from jaxtyping import Int, Shaped
from torch import Tensor

from .corpus.prompts import RowPrompt


@dataclass(frozen=True, eq=False)
class ActivationBatch:
    """Some prompts' activations, end to end and with no padding.

    Attributes:
        activations: Each hook's values, for each token, or with `pool` for each prompt. `batch[name]` gives one.
        token_ids: The tokens that ran, or with `positions` the chosen ones.
        offsets: Prompt `i` has the tokens from `offsets[i]` to `offsets[i + 1]`.
        rows: The input's row in which each prompt began.
        positions: With the argument `positions`, that of each token in its prompt. Else None.

    Examples:
        >>> second = batch["blocks.6.hook_resid_post"][batch.offsets[1] : batch.offsets[2]]
    """

    # One entry for each token; with `pool`, one for each prompt.
    activations: dict[str, Shaped[Tensor, "entry ..."]]
    token_ids: Int[Tensor, " token"]
    offsets: Int[Tensor, " prompt+1"]
    # The row of the input that each prompt came from, counted from 0.
    rows: Int[Tensor, " prompt"]
    positions: Int[Tensor, " token"] | None = None

    @classmethod
    def of(cls, prompts: list[RowPrompt], activations: dict[str, Tensor]) -> Self:
        offsets = np.array([0, *accumulate(len(prompt.ids) for prompt in prompts)])
        ids = np.fromiter(chain.from_iterable(prompt.ids for prompt in prompts), np.int64, offsets[-1])
        rows = torch.tensor([prompt.row for prompt in prompts], device="cpu")
        flags = [prompt.chosen for prompt in prompts if prompt.chosen is not None]
        if not flags:
            return cls(activations, torch.from_numpy(ids), torch.from_numpy(offsets), rows)
        kept = np.flatnonzero(np.concatenate(flags))
        own_offsets = kept.searchsorted(offsets)
        positions = kept - offsets[:-1].repeat(np.diff(own_offsets))
        own_ids = torch.from_numpy(ids[kept])
        return cls(activations, own_ids, torch.from_numpy(own_offsets), rows, torch.from_numpy(positions))

    def __getitem__(self, name: str) -> Shaped[Tensor, "entry ..."]:
        if name not in self.activations:
            raise KeyError(f"{name!r} is not among this batch's hooks: {', '.join(self.activations)}.")
        return self.activations[name]
