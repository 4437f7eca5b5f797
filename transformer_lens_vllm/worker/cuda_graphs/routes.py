"""Where the rows that the taps leave in the arena go: to the jobs' buffers, or first through a readout or a pool."""

from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from einops import rearrange
from torch import Tensor

from ...protocol.readouts import VALUES, affine
from ..job import BufferSink
from ..rows import Rows, upload
from ..transfer.host_copier import DecodeCopyBatch, HostCopier
from .program import CaptureSlots, TapProgram

# Linear readouts up to this size are copied side by side, so that one product serves them all.
_MOST_STACKED_BYTES = 2**20


class Routes:
    """Of one program. In each of its steps after the first, every row goes one further into its buffer."""

    def __init__(self, program: TapProgram, arena: Tensor, copier: HostCopier) -> None:
        self._program = program
        self._source = arena[: program.n_slots + 1]
        self._copier = copier
        # Each takes the number of steps since the first, and the arenas of consecutive steps.
        self._readers: list[Callable[[int, Tensor], None]] = []
        slots = [np.zeros(0, np.int64)]
        addresses = [np.zeros(0, np.int64)]
        alike: dict[object, list[CaptureSlots]] = {}
        for captured in program.capture_slots:
            job = captured.job
            number = captured.capture
            if not isinstance(job.sink, BufferSink):
                continue
            readout = job.spec.captures[number].readout
            matrix = job.readout_weights.get(number, {}).get("matrix")
            running = job.spec.captures[number].running
            if running and job.generates and readout is None:
                self._readers.append(partial(_pool, captured))
            elif running:
                self._readers.append(partial(_read_out, captured))
            elif readout is None:
                slots.append(captured.slots.ravel())
                addresses += [_addresses(captured, site) for site in captured.sites]
            elif readout.kind == "linear" and matrix is not None and matrix.nbytes <= _MOST_STACKED_BYTES:
                alike.setdefault((matrix.shape, matrix.dtype, captured.slots.size), []).append(captured)
            else:
                self._readers.append(partial(_read_out, captured))
        self._readers += [_StackedProbes(each, copier).read for each in alike.values()]
        self._slots = np.concatenate(slots)
        self._addresses = np.concatenate(addresses)

    def start_batch(self) -> DecodeCopyBatch | None:
        """With the program's current step, which has just run."""
        if not len(self._slots) and not self._readers:
            return None
        age = self._program.age
        source = self._source
        addresses = self._addresses + age * source[0].nbytes
        readers = [partial(each, age) for each in self._readers]
        return DecodeCopyBatch(self._copier, source, self._slots, addresses, readers, self._program.lifetime - age)


class _StackedProbes:
    """Linear readouts of one shape that each read as many tokens, of any jobs and layers."""

    def __init__(self, captures: list[CaptureSlots], copier: HostCopier) -> None:
        own = [each.job.readout_weights[each.capture] for each in captures]
        matrices, biases = (torch.stack([weights[name] for weights in own]) for name in ("matrix", "bias"))
        self._weights = {"matrix": matrices, "bias": biases[:, None]}
        self._slots = upload(np.stack([each.slots[0] for each in captures]), copier.device)
        self._addresses = np.concatenate([_addresses(each, VALUES) for each in captures])
        self._captures = captures
        self._copier = copier

    def read(self, age: int, arenas: Tensor) -> None:
        try:
            rows = rearrange(arenas[:, self._slots], "step probe token d_model -> probe (token step) d_model")
            values = affine(self._weights, rows).float().flatten(0, 1)
        except torch.OutOfMemoryError as error:
            for each in self._captures:
                each.job.fail_for_memory(each.sites[0], error)
            return
        addresses = self._addresses[:, None] + (age + np.arange(len(arenas))) * values[0].nbytes
        self._copier.scatter(values, np.arange(len(values)), addresses.ravel())


def _addresses(captured: CaptureSlots, name: str) -> np.ndarray:
    """Of each token's row, in the buffer of a site or of a readout's part."""
    assert isinstance(captured.job.sink, BufferSink)
    buffer = captured.job.sink.buffers[captured.capture][name]
    return buffer.data_ptr() + captured.targets * (buffer.nbytes // len(buffer))


def _pool(captured: CaptureSlots, age: int, arenas: Tensor) -> None:
    job, capture, sites, slots, targets = captured
    steps = np.arange(len(arenas))
    sources = slots.T[:, None] + steps[:, None] * arenas.shape[1]
    places = targets[:, None] + age + steps
    job.pool_sites(capture, sites, arenas.flatten(0, 1), Rows(sources.ravel(), job.device), places.ravel())


def _read_out(captured: CaptureSlots, age: int, arenas: Tensor) -> None:
    job, capture, sites, slots, targets = captured
    steps = np.arange(len(arenas))
    rows = Rows((targets[:, None] + age + steps).ravel(), job.device)
    for site, own in zip(sites, slots, strict=True):
        sources = own[:, None] + steps * arenas.shape[1]
        job.store(capture, site, arenas.flatten(0, 1), Rows(sources.ravel(), job.device), rows)
