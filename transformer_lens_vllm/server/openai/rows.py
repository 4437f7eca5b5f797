"""A choice's captures in a front end, from the bytes that the engine has sent to the `lens` of a reply."""

import dataclasses
from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from math import prod
from typing import Any, Self

import numpy as np
import torch

from ..._utils.pages import tensor_on
from ..._utils.tensors import dtype_name, dtype_named
from ...lens.text.locating import Reply
from ...protocol.backend import TokenEvent
from ...protocol.model_info import ModelInfo
from ...protocol.sites import LOGITS, has_key_axis
from ...protocol.spec import Capture, JobSpec

# Few languages read bfloat16.
_DTYPES_OF_REPLIES = ("float32", "int64")


@dataclass(frozen=True)
class Output:
    """Tensors of a choice's `lens` that come from one capture."""

    capture: int
    # A tensor's name in the reply -> its site, or its part of the readout.
    names: dict[str, str]
    # In ascending order.
    positions: Sequence[int]
    names_positions: bool
    # For a span that reaches into the reply, whose `positions` are all that it may have.
    find: Callable[[Reply], np.ndarray] | None = None

    def found_in(self, events: list[TokenEvent], n_tokens: int, is_chunk: bool) -> Self:
        """With the positions that a reply of the first `n_tokens` of these has."""
        has_stopped = n_tokens > 0 and events[n_tokens - 1].stop_reason == "stop_token"
        # In a stream they were known beforehand, but for the stop token's.
        if self.find is None or (is_chunk and not has_stopped):
            return self
        reply = Reply([event.token for event in events[:n_tokens]], 0, has_stopped)
        return dataclasses.replace(self, positions=np.flatnonzero(self.find(reply)).tolist())


class _Rows:
    """Of one site, or of one part of a readout."""

    def __init__(self, first_position: int, shape: tuple[int, ...], dtype: str, has_keys: bool) -> None:
        self.data = bytearray()
        self._first = first_position
        self._shape = shape
        self._dtype = dtype
        self._has_keys = has_keys
        self._row_bytes = prod(shape) * dtype_named(dtype).itemsize

    def encoded(self, positions: Sequence[int]) -> dict[str, Any]:
        """An `EncodedTensor`, once msgspec has written its bytes as base64."""
        if positions and positions[-1] - positions[0] == len(positions) - 1:
            data = self._between(positions[0], positions[-1] + 1)
        else:
            data = bytearray().join(self._between(each, each + 1) for each in positions)
        shape = (len(positions), *self._shape)
        # For a probe's row, torch would take far longer than all the rest.
        if self._dtype in _DTYPES_OF_REPLIES and not self._has_keys:
            return {"dtype": self._dtype, "shape": shape, "data": data}
        x = tensor_on(data, 0, shape, self._dtype)
        if self._has_keys:
            x = x[..., : max(positions, default=-1) + 1]
        x = x.to(torch.float32 if x.is_floating_point() else torch.int64)
        return {"dtype": dtype_name(x.dtype), "shape": list(x.shape), "data": x.numpy().tobytes()}

    def _between(self, start: int, stop: int) -> bytearray:
        return self.data[(start - self._first) * self._row_bytes : (stop - self._first) * self._row_bytes]


class ReceivedRows:
    """Of a job of one prompt."""

    def __init__(self, spec: JobSpec, info: ModelInfo) -> None:
        self.n_bytes = 0
        self._captures = [_rows_of(capture, spec.n_keys, info) for capture in spec.captures]

    def extend(self, rows: list[dict[str, bytes]]) -> None:
        for own, new in zip(self._captures, rows, strict=False):
            for name, data in new.items():
                own[name].data += data
                self.n_bytes += len(data)

    def clear(self) -> None:
        self._captures = []

    def lens(self, outputs: list[Output], start: int, stop: int, is_chunk: bool) -> dict[str, Any]:
        """A choice's `lens` for these positions, which its events have passed."""
        activations = {}
        named = {}
        for output in outputs:
            own = output.positions[bisect_left(output.positions, start) : bisect_left(output.positions, stop)]
            if is_chunk and not own:
                continue
            for name, source in output.names.items():
                activations[name] = self._captures[output.capture][source].encoded(own)
                if output.names_positions:
                    named[name] = list(own)
        if named:
            return {"activations": activations, "positions": named}
        return {"activations": activations}


def _rows_of(capture: Capture, n_keys: int, info: ModelInfo) -> dict[str, _Rows]:
    contents = capture.row_contents(info, n_keys)
    if not capture.readout:
        contents[LOGITS] = ((info.d_vocab,), "float32")
        contents = {site: contents[site] for site in capture.sites}
    return {
        name: _Rows(capture.positions[0].start, shape, dtype, not capture.readout and has_key_axis(name))
        for name, (shape, dtype) in contents.items()
    }
