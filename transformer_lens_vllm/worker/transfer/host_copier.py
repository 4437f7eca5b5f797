"""Moving rows from a GPU to pinned host memory, beside the forward pass."""

import threading
from collections import deque
from collections.abc import Callable, Sequence

import numpy as np
import torch

from ..rows import Rows, upload

# Device memory that rows may occupy while they wait for the link to the host.
_STAGING_BYTES = 2**30
# Below this size a copy costs more to issue than to run, and one kernel does many at once.
_SMALLEST_COPY_BYTES = 256 * 2**10
# A launch costs the host a tenth of a decode step, so the rows of many steps share one.
BATCH_STEPS = 32
BATCH_BYTES = 128 * 2**20


class HostCopier:
    """Copies on a stream of its own, and keeps each source alive until its copy has run."""

    def __init__(self, device: torch.device) -> None:
        # Only a GPU build is sure to have Triton.
        from .scatter import scatter_rows

        self._scatter_rows = scatter_rows
        self.device = device
        self._stream = torch.cuda.Stream(device)
        self._in_flight: deque[tuple[torch.cuda.Event, tuple[torch.Tensor, ...]]] = deque()
        self._bytes_in_flight = 0
        self._lock = threading.Lock()

    def deliver(self, staged: torch.Tensor, buffer: torch.Tensor, targets: Rows) -> None:
        if len(targets.runs) > 1 and staged.nbytes < _SMALLEST_COPY_BYTES * len(targets.runs):
            addresses = buffer.data_ptr() + targets.array * (staged.nbytes // len(staged))
            self.scatter(staged, np.arange(len(staged)), addresses)
            return
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            for place, first, length in targets.runs:
                buffer[first : first + length].copy_(staged[place : place + length], non_blocking=True)
        self._hold(staged)

    def scatter(self, staged: torch.Tensor, rows: np.ndarray, addresses: np.ndarray) -> torch.cuda.Event:
        """Write each of these rows of `staged` at its address, in device or in pinned host memory."""
        routes = upload(np.stack([rows, addresses], axis=1), self.device)
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            self._scatter_rows(staged, routes)
        return self._hold(staged, routes)

    def checkpoint(self) -> torch.cuda.Event:
        """An event that follows everything issued so far, on either stream."""
        self._stream.wait_stream(torch.cuda.current_stream())
        return self._stream.record_event()

    def _hold(self, *tensors: torch.Tensor) -> torch.cuda.Event:
        with self._lock:
            arrival = self._stream.record_event()
            self._in_flight.append((arrival, tensors))
            self._bytes_in_flight += tensors[0].nbytes
            while self._in_flight and (self._bytes_in_flight > _STAGING_BYTES or self._in_flight[0][0].query()):
                event, delivered = self._in_flight.popleft()
                event.synchronize()
                self._bytes_in_flight -= delivered[0].nbytes
            return arrival


class DecodeCopyBatch:
    """The rows of consecutive decode steps, each of which goes one row further into its buffer than the last.

    The steps load it. It is sent when it is full, when the batch changes, or when any thread waits for it.
    """

    def __init__(
        self,
        copier: HostCopier,
        source: torch.Tensor,
        rows: np.ndarray,
        addresses: np.ndarray,
        readers: Sequence[Callable[[torch.Tensor], None]],
        n_steps: int,
    ) -> None:
        """Loads the first of at most `n_steps`, whose `rows` of `source` go to `addresses`.

        Each of the `readers` gets every step's source when the batch is sent, and delivers what it makes of them.
        """
        n_steps = max(min(n_steps, BATCH_STEPS, BATCH_BYTES // source.nbytes), 1)
        self._copier = copier
        self._source = source
        self._rows = rows
        self._addresses = addresses
        self._readers = readers
        self._is_sent = False
        self._has_arrived = False
        self._staged = source.new_empty(n_steps, *source.shape)
        self._n_loaded = 0
        self._model_stream = torch.cuda.current_stream()
        self._lock = threading.RLock()
        self.load()

    def load(self) -> bool:
        """Copy the source, which the next step overwrites. False if the batch has been sent."""
        with self._lock:
            if self._is_sent:
                return False
            self._staged[self._n_loaded].copy_(self._source)
            self._n_loaded += 1
            if self._n_loaded == len(self._staged):
                self.send()
            return True

    def send(self) -> None:
        with self._lock:
            if self._is_sent:
                return
            steps = np.arange(self._n_loaded)[:, None]
            rows = self._rows + steps * len(self._source)
            addresses = self._addresses + steps * self._source[0].nbytes
            with torch.cuda.stream(self._model_stream):
                for reader in self._readers:
                    reader(self._staged[: self._n_loaded])
                if rows.size:
                    self._arrival = self._copier.scatter(self._staged.flatten(0, 1), rows.ravel(), addresses.ravel())
                else:
                    self._arrival = self._copier.checkpoint()
            self._is_sent = True
            del self._staged, self._readers

    def synchronize(self) -> None:
        # Each of its jobs asks.
        if not self._has_arrived:
            self.send()
            self._arrival.synchronize()
            self._has_arrived = True
