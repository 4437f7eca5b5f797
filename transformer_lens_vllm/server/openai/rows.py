"""A choice's captures in a front end, as far as the engine has sent them."""

from collections import defaultdict
from functools import cached_property
from math import prod

from torch import Tensor

from ..._utils.pages import tensor_on
from ..._utils.tensors import dtype_named
from ...protocol.model_info import ModelInfo
from ...protocol.sites import LOGITS, has_key_axis
from ...protocol.spec import JobSpec


class ReceivedRows:
    """Of a job of one prompt."""

    def __init__(self, spec: JobSpec, info: ModelInfo) -> None:
        self.n_bytes = 0
        self._spec = spec
        self._info = info
        self._data: list[dict[str, bytearray]] = [defaultdict(bytearray) for _ in spec.captures]

    def extend(self, rows: list[dict[str, bytes]]) -> None:
        for own, new in zip(self._data, rows, strict=False):
            for name, data in new.items():
                own[name] += data
                self.n_bytes += len(data)

    def clear(self) -> None:
        for own in self._data:
            own.clear()

    def rows(self, number: int, start: int, stop: int) -> dict[str, Tensor]:
        """A capture's sites, or its readout's parts, at positions that an event has passed."""
        capture = self._spec.captures[number]
        first = capture.positions[0].start
        rows = {}
        for name, shape, dtype, size in self._layouts[number]:
            data = self._data[number][name][(start - first) * size : (stop - first) * size]
            rows[name] = tensor_on(data, 0, (stop - start, *shape), dtype)
            if not capture.readout and has_key_axis(name):
                rows[name] = rows[name][..., :stop]
        return rows

    @cached_property
    def _layouts(self) -> list[list[tuple[str, tuple[int, ...], str, int]]]:
        """For each capture's tensors: the name, and one row's shape, dtype and bytes."""
        layouts = []
        for capture in self._spec.captures:
            contents = capture.row_contents(self._info, self._spec.n_keys)
            if not capture.readout:
                contents[LOGITS] = ((self._info.d_vocab,), "float32")
                contents = {site: contents[site] for site in capture.sites}
            own = contents.items()
            layouts.append(
                [(name, shape, dtype, prod(shape) * dtype_named(dtype).itemsize) for name, (shape, dtype) in own]
            )
        return layouts
