"""Getting captured rows out: into the tensors that the user will get, or into an outbox that the client drains."""

from collections import deque
from typing import NamedTuple

import torch

from .courier import Consignment, Courier
from .rows import Rows


class Parcel(NamedTuple):
    job: int
    capture: int
    site: str
    rows: torch.Tensor
    values: torch.Tensor


class Sink:
    """Where one job's rows go. Without buffers, which is so on another host, they go to the outbox."""

    def __init__(
        self, job: int, buffers: list[dict[str, torch.Tensor]] | None, courier: Courier | None, outbox: deque[Parcel]
    ) -> None:
        self.buffers = buffers
        self._job = job
        self._courier = courier
        self._outbox = outbox
        self._written: torch.cuda.Event | Consignment | None = None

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

    def end_step(self, written: torch.cuda.Event | Consignment) -> None:
        self._written = written

    def wait(self) -> None:
        """Return once every row stored so far has arrived."""
        if self._written is not None:
            self._written.synchronize()
