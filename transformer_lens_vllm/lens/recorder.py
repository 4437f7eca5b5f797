"""Recording the same hooks over any number of calls."""

import threading
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import torch
from transformer_lens.utilities import SliceInput

from ..protocol.sites import has_key_axis
from ..protocol.tokens import Padding
from ..spans.kinds import Span


@dataclass(frozen=True)
class Recording:
    """What a recorder kept of one request, which is one row of a call's batch.

    Attributes:
        request: Its number. Requests count from 0, in the order in which their calls began.
        tokens: The prompt's ids, and any that were generated.
        activations: Hooks and readouts by name, with no batch axis or padding.
    """

    request: int
    tokens: list[int]
    activations: dict[str, torch.Tensor]


class RecordRequest(NamedTuple):
    """What a recorder keeps of each call."""

    # Name -> site.
    sites: dict[str, str]
    pos_slice: SliceInput | Span
    device: torch.device
    # Those of `bind_readouts`, which a recorder only hands back to each call.
    readouts: list[Any]


class Recorder:
    """Made by `bridge.record`. It records until it is closed, which leaving a `with` block also does."""

    def __init__(self, request: RecordRequest, open_recorders: list["Recorder"]) -> None:
        self._request = request
        self._open_recorders = open_recorders
        self._recordings: list[Recording] = []
        self._n_requests = 0
        self._lock = threading.Lock()

    def __len__(self) -> int:
        return len(self._recordings)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def collect(self) -> dict[int, Recording]:
        """Every finished request since the last `clear`, by its number."""
        in_order = sorted(self._recordings, key=lambda each: each.request)
        return {each.request: each for each in in_order}

    def clear(self) -> None:
        """Forget the requests that have been recorded."""
        self._recordings = []

    def close(self) -> None:
        """Stop recording. `collect` still works."""
        with suppress(ValueError):
            self._open_recorders.remove(self)

    def _reserve(self, n_requests: int) -> int:
        with self._lock:
            self._n_requests += n_requests
            return self._n_requests - n_requests

    def _keep(
        self, first: int, rows: list[list[int]], tensors: dict[str, torch.Tensor], places: list[Any], keys: Padding
    ) -> None:
        """`places` indexes each row's position axis, and `keys` says where its keys lie in a pattern."""
        for row, tokens in enumerate(rows):
            own_keys = slice(keys.columns[row], keys.columns[row] + keys.lengths[row])
            activations = {}
            for name, x in tensors.items():
                if has_key_axis(name):
                    activations[name] = x[row][:, places[row]][..., own_keys].clone()
                else:
                    activations[name] = x[row][places[row]].clone()
            self._recordings.append(Recording(first + row, tokens, activations))
