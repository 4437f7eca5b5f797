"""Between the packed rows that the model runs and the padded tensors that users see."""

from functools import cached_property
from typing import Self

import numpy as np
import torch
from jaxtyping import Int, Shaped
from torch import Tensor

from ...protocol.sites import has_key_axis, pad_value
from ..text.codec import Batch


class PaddedRows:
    """Where some rows lie in a `[batch, pos]` grid. Both ways have a gradient."""

    def __init__(
        self, shape: tuple[int, int], places: np.ndarray, device: torch.device, keys: Int[Tensor, "token key"] | None
    ) -> None:
        """`keys` is for a batch with gaps: the user's column of each of a row's keys."""
        self.shape = shape
        self.is_full = len(places) == shape[0] * shape[1]
        self._places = None if self.is_full else torch.from_numpy(places).to(device)
        self._keys = None if keys is None else keys.to(device)[:, None]

    @classmethod
    def of(cls, batch: Batch, device: torch.device) -> Self:
        return cls((len(batch), batch.padding.width), np.flatnonzero(batch.mask()), device, key_columns(batch))

    def pad(
        self, site: str, rows: Shaped[Tensor, "token ..."], filler: float | None = None
    ) -> Shaped[Tensor, "batch ..."]:
        """In memory of its own."""
        key_axis = has_key_axis(site)
        if key_axis and self._keys is not None:
            rows = torch.empty_like(rows).scatter(-1, self._keys.expand_as(rows), rows)
        if self._places is not None:
            size = self.shape[0] * self.shape[1], *rows.shape[1:]
            padded = rows.new_full(size, pad_value(site) if filler is None else filler)
            # `index_copy_` would keep the rows for its backward, and taps go on to write to them.
            rows = padded.index_put_((self._places,), rows)
        # Batched gradients have no `unflatten` or `flatten`.
        x = rows.reshape(*self.shape, *rows.shape[1:])
        return (x.transpose(1, 2) if key_axis else x).clone(memory_format=torch.contiguous_format)

    def padding_of(self, site: str, x: Shaped[Tensor, "batch ..."]) -> Shaped[Tensor, "place ..."]:
        """The rows that `unpad` leaves out, prompt by prompt."""
        by_position = x.transpose(1, 2) if has_key_axis(site) else x
        return by_position[self._is_padding]

    @cached_property
    def _is_padding(self) -> tuple[Tensor, ...]:
        assert self._places is not None
        flags = self._places.new_ones(self.shape[0] * self.shape[1], dtype=torch.bool).index_fill_(0, self._places, 0)
        return flags.view(self.shape).nonzero(as_tuple=True)

    def unpad(self, site: str, x: Shaped[Tensor, "batch ..."]) -> Shaped[Tensor, "token ..."]:
        key_axis = has_key_axis(site)
        if key_axis:
            x = x.transpose(1, 2)
        rows = x.reshape(self.shape[0] * self.shape[1], *x.shape[2:])
        if self._places is not None:
            rows = rows.index_select(0, self._places)
        if key_axis and self._keys is not None:
            rows = rows.gather(-1, self._keys.expand_as(rows))
        return rows


def key_columns(batch: Batch) -> Int[Tensor, "token key"] | None:
    if batch.gapped_mask is None:
        return None
    return batch.gap_order().repeat_interleave(torch.tensor(batch.padding.lengths), dim=0)
