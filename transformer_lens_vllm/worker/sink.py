"""Getting captured rows out: into the tensors that the user will get, or into an outbox that the client drains."""

from collections import deque
from typing import NamedTuple

import numpy as np
import torch

from .rows import Rows, upload

# Device memory that rows may occupy while they wait for the link to the host.
_STAGING_BYTES = 2**30
# Below this size a copy costs more to issue than to run, and one kernel does many at once.
_SMALLEST_COPY_BYTES = 256 * 2**10


class Parcel(NamedTuple):
    job: int
    capture: int
    site: str
    rows: torch.Tensor
    values: torch.Tensor


class Courier:
    """Moves rows from a GPU to pinned host memory on a stream of its own, beside the forward pass."""

    def __init__(self, device: torch.device) -> None:
        from .kernels import scatter_rows

        self._scatter_rows = scatter_rows
        self._device = device
        self._stream = torch.cuda.Stream(device)
        self._in_flight: deque[tuple[torch.cuda.Event, tuple[torch.Tensor, ...]]] = deque()
        self._bytes_in_flight = 0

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

    def scatter(self, staged: torch.Tensor, rows: np.ndarray, addresses: np.ndarray) -> None:
        """Write each of these rows of `staged` at its address, in device or in pinned host memory."""
        routes = upload(np.stack([rows, addresses], axis=1), self._device)
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            self._scatter_rows(staged, routes)
        self._hold(staged, routes)

    def checkpoint(self) -> torch.cuda.Event:
        """An event that follows everything issued so far, on either stream."""
        self._stream.wait_stream(torch.cuda.current_stream())
        return self._stream.record_event()

    def release_delivered(self) -> None:
        while self._in_flight and (self._bytes_in_flight > _STAGING_BYTES or self._in_flight[0][0].query()):
            event, tensors = self._in_flight.popleft()
            event.synchronize()
            self._bytes_in_flight -= tensors[0].nbytes

    def _hold(self, *tensors: torch.Tensor) -> None:
        self._in_flight.append((self._stream.record_event(), tensors))
        self._bytes_in_flight += tensors[0].nbytes
        self.release_delivered()


class Sink:
    """Where one job's rows go. Without buffers, which is so on another host, they go to the outbox."""

    def __init__(
        self, job: int, buffers: list[dict[str, torch.Tensor]] | None, courier: Courier | None, outbox: deque[Parcel]
    ) -> None:
        self.buffers = buffers
        self._job = job
        self._courier = courier
        self._outbox = outbox
        self._written: torch.cuda.Event | None = None

    def store(self, capture: int, site: str, x: torch.Tensor, sources: Rows, targets: Rows) -> None:
        # Each branch copies at once, because later kernels overwrite `x` in place.
        if self.buffers is None:
            values = sources.copy_from(x).cpu()
            self._outbox.append(Parcel(self._job, capture, site, torch.from_numpy(targets.array), values))
            return
        buffer = self.buffers[capture][site]
        if buffer.shape[1:] != x.shape[1:] or buffer.dtype != x.dtype:
            raise ValueError(
                f"{site} gave {x.dtype} {tuple(x.shape[1:])}, not {buffer.dtype} {tuple(buffer.shape[1:])}"
            )
        if buffer.device == x.device:
            buffer[targets.index] = x[sources.index]
        else:
            assert self._courier is not None
            self._courier.deliver(sources.copy_from(x), buffer, targets)

    def end_step(self, written: torch.cuda.Event) -> None:
        self._written = written

    def wait(self) -> None:
        """Return once every row stored so far has arrived."""
        if self._written is not None:
            self._written.synchronize()
