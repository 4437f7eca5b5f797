"""Getting captured rows out: into the tensors that the user will get, or into an outbox that the client drains."""

from collections import deque
from typing import NamedTuple

import torch

from ..rows import Rows
from .host_copier import DecodeCopyBatch, HostCopier


class RowChunk(NamedTuple):
    """Captured values on their way to the client, and the buffer rows that they are for."""

    job: int
    capture: int
    site: str
    rows: torch.Tensor
    values: torch.Tensor


class OutboxSink:
    """Keeps a job's rows for the client to drain, where this rank cannot reach its buffers."""

    def __init__(self, job: int, outbox: deque[RowChunk]) -> None:
        self._job = job
        self._outbox = outbox

    def store(self, capture: int, site: str, x: torch.Tensor, sources: Rows, targets: Rows) -> None:
        values = sources.copy_from(x).cpu()
        self._outbox.append(RowChunk(self._job, capture, site, torch.from_numpy(targets.array), values))


class BufferSink:
    """Writes a job's rows straight into its buffers."""

    def __init__(self, buffers: list[dict[str, torch.Tensor]], copier: HostCopier | None) -> None:
        self.buffers = buffers
        self._copier = copier
        # Of its last two steps: the rank's count of steps, and what to wait for.
        self._written: deque[tuple[int, torch.cuda.Event | DecodeCopyBatch]] = deque(maxlen=2)

    def store(self, capture: int, site: str, x: torch.Tensor, sources: Rows, targets: Rows) -> None:
        buffer = self.buffers[capture][site]
        if buffer.shape[1:] != x.shape[1:] or buffer.dtype != x.dtype:
            raise ValueError(
                f"{site} gave {x.dtype} {tuple(x.shape[1:])}, not {buffer.dtype} {tuple(buffer.shape[1:])}"
            )
        if buffer.device == x.device:
            if targets.covers(buffer):
                buffer.copy_(sources.of(x))
            else:
                buffer[targets.index] = sources.of(x)
        else:
            assert self._copier is not None
            self._copier.deliver(sources.copy_from(x), buffer, targets)

    def is_on_host(self) -> bool:
        return any(x.is_cpu for buffers in self.buffers for x in buffers.values())

    def end_step(self, step: int, written: torch.cuda.Event | DecodeCopyBatch) -> None:
        self._written.append((step, written))

    def wait(self, last_step: int | None) -> None:
        """Return once every row so far has arrived, or those up to `last_step`, after which at most one step ran."""
        # A copy, because a step on another thread may add to them.
        for step, written in reversed(tuple(self._written)):
            if last_step is None or step <= last_step:
                written.synchronize()
                return


# Each copies at once, because later kernels overwrite what it is given.
Sink = OutboxSink | BufferSink
