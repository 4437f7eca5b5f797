"""The graph lane: device tables that tell the recorded tap kernels what to do with each row."""

import numpy as np
import torch

from ..job import OutboxSink
from ..job_slice import JobSlice
from ..kernels import taps as kernels
from ..kernels.norms import Gain
from ..rows import Rows, upload
from ..step import Step
from ..transfer.host_copier import DecodeCopyBatch, HostCopier
from .program import ENTRY_SIZE, Demand, SliceProgram, TapProgram, demand_of
from .routes import Routes

_MAX_ENTRIES = 2**17
_MAX_VECTORS = 1024
_MAX_ARENA_BYTES = 256 * 2**20


class TapTables:
    """The device's copy of a step's `TapProgram`, and the arena in which the taps leave captured rows."""

    def __init__(
        self, sites: list[str], n_model_sites: int, width: int, dtype: torch.dtype, max_rows: int, copier: HostCopier
    ) -> None:
        """`sites` are this rank's. The arena is sized by the whole model's, so that it is the same on every rank."""
        self._columns = {site: column for column, site in enumerate(sites)}
        self._copier = copier
        device = copier.device
        self._device = device
        n_slots = min(max_rows * n_model_sites, _MAX_ARENA_BYTES // (width * dtype.itemsize))
        self._cells = torch.zeros(max_rows, len(sites), 2, dtype=torch.int32, device=device)
        self._entries = torch.zeros(_MAX_ENTRIES, ENTRY_SIZE, dtype=torch.int32, device=device)
        self._vectors = torch.zeros(_MAX_VECTORS, width, dtype=torch.float32, device=device)
        self._arena = torch.zeros(n_slots + 1, width, dtype=dtype, device=device)
        self._tables = kernels.Tables(self._cells, self._entries, self._vectors, self._arena)
        self._program: TapProgram | None = None
        self._copy_batch: DecodeCopyBatch | None = None
        self._parts: dict[JobSlice, SliceProgram] = {}
        self._routes: Routes | None = None
        self._armed_order: object = None
        self._armed_rows = 0

    def run_of(self, sites: list[str]) -> kernels.SiteRun:
        return kernels.SiteRun(self._columns[sites[0]], len(sites))

    def fits(self, hidden: torch.Tensor) -> bool:
        """A larger batch is a profiling run, and a wrong width is reported by the boot check."""
        return len(hidden) <= len(self._cells) and hidden.shape[1:] == self._arena.shape[1:]

    def tap(self, sites: kernels.SiteRun, hidden: torch.Tensor, residual: torch.Tensor | None, scale: float) -> None:
        kernels.tap(hidden, residual, sites, scale, self._tables)

    def tap_and_add(
        self, sites: kernels.SiteRun, hidden: torch.Tensor, residual: torch.Tensor, total: torch.Tensor
    ) -> None:
        kernels.tap_and_add(hidden, residual, total, sites, self._tables)

    def tap_and_norm(
        self,
        sites: kernels.SiteRun,
        hidden: torch.Tensor | None,
        residual: torch.Tensor,
        gain: Gain,
        total: torch.Tensor | None = None,
    ) -> tuple[torch.Tensor, torch.Tensor]:
        return kernels.tap_and_norm(gain, hidden, residual, total, sites, self._tables)

    def accept(self, step: Step) -> bool:
        """Prepare this step's program, or say that it must take the eager lane."""
        program = self._program
        if step.has_moved_on and program is not None and program.age + 1 < program.lifetime:
            program.age += 1
            return True
        self.send()
        self._program = None
        self._routes = None
        self._copy_batch = None
        self._armed_order = None
        earlier = [self._parts[each] for each in step.slices if each in self._parts]
        kept = [part for part in earlier if part.age < part.lifetime]
        self._parts = {part.job_slice: part for part in kept}
        new = [each for each in step.slices if each not in self._parts]
        if step.n_tokens > len(self._cells) or any(each.needs_eager() for each in new):
            return False
        demands = list(map(demand_of, new))
        all_demands = [Demand(0, 0, 0), *demands, *(part.demand for part in kept)]
        total = Demand(*map(sum, zip(*all_demands, strict=True)))
        if total.entries >= _MAX_ENTRIES or total.vectors > _MAX_VECTORS or total.slots >= len(self._arena):
            return False
        for each, demand in zip(new, demands, strict=True):
            self._parts[each] = SliceProgram(each, self._columns, self._arena.shape[1], demand)
        self._program = TapProgram([self._parts[each] for each in step.slices], len(self._columns))
        return True

    def arm(self, step: Step) -> None:
        """Upload the accepted program, in the runner's order of rows."""
        program = self._program
        assert program is not None
        if self._armed_order == step.request_ids:
            return
        if self._armed_order is None and program.vectors:
            entries = program.entries
            vectors = torch.cat(program.vectors)
            self._entries[: len(entries)] = upload(entries, self._device)
            self._vectors[: len(vectors)] = vectors
        self._armed_order = step.request_ids
        busy_rows = step.n_tokens if program.cells.any() else 0
        n_rows = max(busy_rows, self._armed_rows)
        if n_rows:
            cells = np.zeros((n_rows, *program.cells.shape[1:]), dtype=np.int32)
            if busy_rows:
                cells[np.concatenate([job_slice.rows.array for job_slice in step.slices])] = program.cells
            self._cells[:n_rows] = upload(cells, self._device)
        self._armed_rows = busy_rows

    def drain(self) -> DecodeCopyBatch | None:
        """Take what the taps left in the arena. The result carries the rows that go straight to the jobs' buffers."""
        program = self._program
        assert program is not None
        for captured in program.capture_slots:
            job = captured.job
            if isinstance(job.sink, OutboxSink):
                targets = Rows(captured.targets + program.age, self._device)
                for site, slots in zip(captured.sites, captured.slots, strict=True):
                    job.store(captured.capture, site, self._arena, Rows(slots, self._device), targets)
        for job_slice, capture, sites, sources in program.held_slots:
            assert job_slice.held is not None
            for site, rows in zip(sites, sources.copy_from(self._arena).chunk(len(sites)), strict=True):
                job_slice.held[capture, site] = rows
        if self._copy_batch is None or not self._copy_batch.load():
            self._routes = self._routes or Routes(program, self._arena, self._copier)
            self._copy_batch = self._routes.start_batch()
        return self._copy_batch

    def send(self) -> None:
        """Start to deliver the rows of the steps so far."""
        if self._copy_batch is not None:
            self._copy_batch.send()
