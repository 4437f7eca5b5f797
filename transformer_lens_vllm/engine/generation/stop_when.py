"""Ending each reply at the first of its tokens where a readout is above a threshold."""

from collections.abc import Callable

import numpy as np

from ...protocol.readouts import INDICES, VALUES
from ...protocol.spec import StopRule
from ..job import CaptureBuffers
from ..scheduling.request import Request


class ReadoutWatch:
    """Looks at a readout's buffers, and cuts back a reply that has run past the token that fired."""

    def __init__(
        self, rule: StopRule, output: CaptureBuffers, first_rows: list[int], period: int, flush: Callable[[], None]
    ) -> None:
        """To look is to wait for the device, so it does that only once in `period` tokens, and at a reply's end."""
        self._rule = rule
        self._output = output
        self._first_rows = first_rows
        self._period = period
        self._flush = flush
        self._n_checked = [0] * len(first_rows)

    def check(self, prompt: int, request: Request, is_last: bool) -> None:
        """Call this when all of the request's tokens have run."""
        start = self._n_checked[prompt]
        stop = len(request.generated)
        period = 1 if is_last else self._period
        if stop - start < period:
            return
        self._flush()
        self._n_checked[prompt] = stop
        first = self._first_rows[prompt]
        for step in np.flatnonzero(self._fires(slice(first + start, first + stop))):
            if request.stop_after(start + int(step) + 1, "stop_when"):
                return

    def _fires(self, rows: slice) -> np.ndarray:
        buffers = self._output.buffers
        index = self._rule.index
        is_above = buffers[VALUES].numpy()[rows] > self._rule.above
        if index is not None and INDICES in buffers:
            is_above &= buffers[INDICES].numpy()[rows] == index
        elif index is not None:
            is_above = is_above[..., index]
        return is_above.reshape(len(is_above), -1).max(axis=1)
