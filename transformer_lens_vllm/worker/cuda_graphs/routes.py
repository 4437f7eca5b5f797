"""Where the rows that the taps leave in the arena go: to the jobs' buffers, or first through a readout or a pool."""

from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from torch import Tensor

from ...protocol.readouts import VALUES
from ..job import BufferSink
from ..kernels import probes
from ..rows import Rows, upload
from ..transfer.host_copier import Arrival, DecodeCopyBatch, HostCopier
from .program import CaptureSlots, TapProgram

# The probes' kernel reads a matrix once for each token. Beyond this much for one capture, torch's product takes over.
_MOST_PROBE_BYTES = 2**24


class Routes:
    """Of one program. In each of its steps after the first, every row goes one further into its buffer."""

    def __init__(self, program: TapProgram, arena: Tensor, copier: HostCopier) -> None:
        self._program = program
        self._source = arena[: program.n_slots + 1]
        self._copier = copier
        self._batch: DecodeCopyBatch | None = None
        # Each takes the number of steps since the first, and the arenas of consecutive steps.
        self._readers: list[Callable[[int, Tensor], None]] = []
        slots = [np.zeros(0, np.int64)]
        addresses = [np.zeros(0, np.int64)]
        small_probes = []
        for captured in program.capture_slots:
            job = captured.job
            number = captured.capture
            if not isinstance(job.sink, BufferSink):
                continue
            readout = job.spec.captures[number].readout
            running = job.spec.captures[number].running
            if running and job.generates and readout is None:
                self._readers.append(partial(_pool, captured))
            elif running:
                self._readers.append(partial(_read_out, captured))
            elif readout is None:
                slots.append(captured.slots.ravel())
                addresses += [_addresses(captured, site) for site in captured.sites]
            elif _is_small_probe(captured):
                small_probes.append(captured)
            else:
                self._readers.append(partial(_read_out, captured))
        self._probes = _Probes(small_probes, arena) if small_probes else None
        self._slots = np.concatenate(slots)
        self._addresses = np.concatenate(addresses)

    def take_step(self) -> Arrival | None:
        """The program's current step has just run. The result is what to wait for, if any rows are on their way."""
        # First, because another thread may send the batch as soon as it holds this step.
        if self._probes is not None:
            self._probes.read(self._program.age)
        if self._batch is None or not self._batch.load():
            self._batch = self._start_batch()
        if self._batch is None and self._probes is not None:
            return self._copier.checkpoint()
        return self._batch

    def send(self) -> None:
        if self._batch is not None:
            self._batch.send()

    def _start_batch(self) -> DecodeCopyBatch | None:
        if not len(self._slots) and not self._readers:
            return None
        age = self._program.age
        source = self._source
        addresses = self._addresses + age * source[0].nbytes
        readers = [partial(each, age) for each in self._readers]
        return DecodeCopyBatch(self._copier, source, self._slots, addresses, readers, self._program.lifetime - age)


class _Probes:
    """Small linear readouts, of any jobs and layers. One launch serves them all."""

    def __init__(self, captures: list[CaptureSlots], arena: Tensor) -> None:
        # Each capture has a line for each of its tokens.
        table = np.array(list(map(_line_of, captures))).repeat([len(each.targets) for each in captures], axis=0)
        table[:, probes.SLOT] = np.concatenate([each.slots[0] for each in captures])
        table[:, probes.TARGET] = np.concatenate([each.targets for each in captures])
        self._table = upload(table, arena.device)
        self._most_outputs = int(table[:, probes.D_OUT].max())
        self._arena = arena

    def read(self, age: int) -> None:
        probes.probe(self._arena, self._table, age, self._most_outputs)


def _is_small_probe(captured: CaptureSlots) -> bool:
    readout = captured.job.spec.captures[captured.capture].readout
    if readout is None or readout.kind != "linear":
        return False
    weights = captured.job.readout_weights[captured.capture]
    is_plain = all(x.dtype == torch.float32 and x.is_contiguous() for x in weights.values())
    return is_plain and len(captured.targets) * weights["matrix"].nbytes <= _MOST_PROBE_BYTES


def _line_of(captured: CaptureSlots) -> list[int]:
    """Of the probes' table, without a token's slot and target. The job holds these tensors until its rows arrive."""
    weights = captured.job.readout_weights[captured.capture]
    line = [0] * probes.LINE_SIZE
    line[probes.MATRIX] = weights["matrix"].data_ptr()
    line[probes.BIAS] = weights["bias"].data_ptr()
    line[probes.BUFFER] = _buffer(captured, VALUES).data_ptr()
    line[probes.D_OUT] = weights["matrix"].shape[1]
    return line


def _buffer(captured: CaptureSlots, name: str) -> Tensor:
    """Of a site, or of a readout's part."""
    assert isinstance(captured.job.sink, BufferSink)
    return captured.job.sink.buffers[captured.capture][name]


def _addresses(captured: CaptureSlots, site: str) -> np.ndarray:
    """Of each token's row."""
    buffer = _buffer(captured, site)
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
