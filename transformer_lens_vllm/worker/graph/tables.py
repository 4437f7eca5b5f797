"""The graph lane: device tables that tell the recorded tap kernels what to do with each row."""

from collections.abc import Callable
from functools import partial

import numpy as np
import torch

from ..job import RankJob
from ..rows import Rows, upload
from ..step import Step
from ..transfer.host_copier import DecodeCopyBatch, HostCopier
from ..transfer.sink import BufferSink, OutboxSink
from . import kernels
from .program import EDIT_CODES, ENTRY_SIZE, KIND, CallbackSlot, TapProgram, demand_of

_MAX_ENTRIES = 2**17
_MAX_VECTORS = 1024
_MAX_ARENA_BYTES = 256 * 2**20
# Each Python hook may cost one more replay. Beyond these, one eager step is faster.
_MAX_HOOKS = 3
_MAX_HOOKED_TOKENS = 256


class TapTables:
    """The device's copy of a step's `TapProgram`, and the arena in which the taps leave captured rows."""

    def __init__(
        self, sites: list[str], n_model_sites: int, width: int, dtype: torch.dtype, max_rows: int, copier: HostCopier
    ) -> None:
        """`sites` are this rank's. The arena is sized by the whole model's, so that it is the same on every rank."""
        self._columns = {site: column for column, site in enumerate(sites)}
        self._copier = copier
        self._device = device = copier.device
        n_slots = min(max_rows * n_model_sites, _MAX_ARENA_BYTES // (width * dtype.itemsize))
        self._cells = torch.zeros(max_rows, len(sites), 2, dtype=torch.int32, device=device)
        self._entries = torch.zeros(_MAX_ENTRIES, ENTRY_SIZE, dtype=torch.int32, device=device)
        self._vectors = torch.zeros(_MAX_VECTORS, width, dtype=torch.float32, device=device)
        self._arena = torch.zeros(n_slots + 1, width, dtype=dtype, device=device)
        self._program: TapProgram | None = None
        self._copy_batch: DecodeCopyBatch | None = None
        self._armed_order: object = None
        self._armed_rows = 0

    def launch(
        self, sites: list[str], hidden: torch.Tensor, residual: torch.Tensor | None, branch: bool, scale: float
    ) -> None:
        # A larger batch is a profiling run, and a wrong width is reported by the boot check.
        if len(hidden) <= len(self._cells) and hidden.shape[1:] == self._arena.shape[1:]:
            tables = (self._cells, self._entries, self._vectors, self._arena)
            kernels.tap(hidden, residual, self._columns[sites[0]], len(sites), branch, scale, tables)

    def accept(self, step: Step, repeatable: bool) -> bool:
        """Prepare this step's program, or say that it must take the eager lane."""
        program = self._program
        if step.has_moved_on and program is not None and program.age + 1 < program.lifetime:
            program.age += 1
            return True
        if self._copy_batch is not None:
            self._copy_batch.send()
        self._program = self._copy_batch = self._armed_order = None
        if step.n_tokens > len(self._cells) or any(job_slice.needs_eager() for job_slice in step.slices):
            return False
        if step.n_table_hooks > (_MAX_HOOKS if repeatable and step.n_tokens <= _MAX_HOOKED_TOKENS else 0):
            return False
        demand = demand_of(step.slices)
        if demand.entries >= _MAX_ENTRIES or demand.vectors > _MAX_VECTORS or demand.slots >= len(self._arena):
            return False
        self._program = TapProgram(step.slices, self._columns, self._arena.shape[1], self._device)
        return True

    def arm(self, step: Step) -> None:
        """Upload the accepted program, in the runner's order of rows."""
        program = self._program
        assert program is not None
        if self._armed_order == step.request_ids:
            return
        if self._armed_order is None and program.vectors:
            entries, vectors = np.concatenate(program.entries), torch.cat(program.vectors)
            self._entries[: len(entries)] = upload(entries, self._device)
            self._vectors[: len(vectors)] = vectors
        self._armed_order = step.request_ids
        busy_rows = step.n_tokens if program.cells.any() else 0
        if n_rows := max(busy_rows, self._armed_rows):
            cells = np.zeros((n_rows, *program.cells.shape[1:]), dtype=np.int32)
            if busy_rows:
                cells[np.concatenate([job_slice.rows.array for job_slice in step.slices])] = program.cells
            self._cells[:n_rows] = upload(cells, self._device)
        self._armed_rows = busy_rows

    def replay_around_hooks(self, step: Step, replay: Callable[[], None]) -> None:
        """A graph cannot wait for Python. So it shows a hook its rows, and runs again with any answer set there."""
        assert self._program is not None
        is_stale = True
        for slot in self._program.callback_slots:
            if is_stale:
                replay()
            is_stale = step.guarded(frozenset([slot.site]), self._ask, slot)
        if is_stale:
            replay()
        for slot in self._program.callback_slots:
            self._entries[slot.entries, KIND] = EDIT_CODES["show"]

    def drain(self) -> DecodeCopyBatch | None:
        """Take what the taps left in the arena. The result carries the rows that go straight to the jobs' buffers."""
        program = self._program
        assert program is not None
        for captured in program.capture_slots:
            if isinstance((job := captured.job_slice.job).sink, OutboxSink):
                targets = Rows(captured.job_slice.captured_tokens(captured.capture)[1], self._device)
                for site, slots in zip(captured.sites, captured.slots, strict=True):
                    job.store(captured.capture, site, self._arena, Rows(slots, self._device), targets)
        if self._copy_batch is None or not self._copy_batch.load():
            self._copy_batch = self._start_copy_batch(program)
        return self._copy_batch

    def _start_copy_batch(self, program: TapProgram) -> DecodeCopyBatch | None:
        slots, addresses, readers = [np.zeros(0, np.int64)], [np.zeros(0, np.int64)], []
        for captured in program.capture_slots:
            if isinstance(sink := (job := captured.job_slice.job).sink, BufferSink):
                _, targets = captured.job_slice.captured_tokens(captured.capture)
                if captured.capture in job.readout_weights:
                    readers.append(partial(_read_out, job, captured.capture, captured.slots[0], targets))
                    continue
                bases = np.array([sink.buffers[captured.capture][site].data_ptr() for site in captured.sites])
                slots.append(captured.slots.ravel())
                addresses.append((bases[:, None] + targets * self._arena[0].nbytes).ravel())
        if len(slots) == 1 and not readers:
            return None
        source, n_steps = self._arena[: program.n_slots + 1], program.lifetime - program.age
        return DecodeCopyBatch(self._copier, source, np.concatenate(slots), np.concatenate(addresses), readers, n_steps)

    def _ask(self, step: Step, slot: CallbackSlot) -> bool:
        """Whether the hook changed its rows."""
        rows = self._vectors[slot.vectors].to(self._arena.dtype, copy=True)
        answer = step.call_back(slot.job_slice, slot.callback, rows)
        if answer is not None:
            self._vectors[slot.vectors] = answer
            self._entries[slot.entries, KIND] = EDIT_CODES["set"]
        return answer is not None


def _read_out(job: RankJob, capture: int, slots: np.ndarray, targets: np.ndarray, arenas: torch.Tensor) -> None:
    """Compute a readout for consecutive steps at once. `targets` are the first step's."""
    steps = np.arange(len(arenas))
    sources, rows = slots[:, None] + steps * arenas.shape[1], targets[:, None] + steps
    site = job.plan.captures[capture].sites[0]
    job.store(capture, site, arenas.flatten(0, 1), Rows(sources.ravel(), job.device), Rows(rows.ravel(), job.device))
