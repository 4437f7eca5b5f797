"""A job on one rank: its writes, its captures, and the sink that their rows go to."""

from bisect import bisect_right
from collections import deque
from collections.abc import Callable, Container
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from msgspec.structs import replace

from ..protocol.ops import UNBOUNDED, CallbackOp, EditOp
from ..protocol.readouts import read
from ..protocol.sites import SAMPLER, has_key_axis, split_site
from ..protocol.spec import RankPlan
from ..protocol.tokens import Ranges, SpanTable, TokenTable
from .key_history import KeyHistory
from .pooling import ReplyTotals, Written, totals_for
from .rows import Rows, upload
from .transfer.host_copier import DecodeCopyBatch, HostCopier

# The kinds of edit that the tap kernels have. Any other takes the eager lane.
TABLE_KINDS = ("add", "add_matched", "set", "scale", "project_out", "clamp")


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


class RankJob:
    """A job's plan, values and progress on one rank."""

    def __init__(
        self,
        plan: RankPlan,
        tensors: list[torch.Tensor],
        sink: Sink | None,
        local_sites: Container[str],
        table_sites: frozenset[str],
        device: torch.device,
    ) -> None:
        spec = plan.spec
        self.plan = plan
        self.spec = spec
        self.device = device
        # Only the first tensor-parallel rank has one, so that replicated values travel once.
        self.sink = sink
        self.error: str | None = None
        self.on_error: Callable[[str], None] = lambda error: None
        all_sites = spec.sites()
        self.sites = frozenset(site for site in all_sites if site in local_sites)
        if SAMPLER in spec.writes:
            self.sites |= {SAMPLER}
        # Site -> the captures that hold it.
        self.captures_of: dict[str, list[int]] = {}
        self.captured: list[Ranges] = []
        for number, capture in enumerate(spec.captures):
            for site in filter(self.sites.__contains__, capture.sites):
                self.captures_of.setdefault(site, []).append(number)
            self.captured.append(Ranges.per_prompt(capture.positions, plan.first_rows[number]))
        self.generates = spec.generation is not None
        self.lengths = np.array(spec.padding.lengths)
        self.columns = np.array(spec.padding.columns)
        self.n_keys = spec.n_keys
        # For each prompt, the first position that has never run. The latest step's prompts are `_n_moves` further.
        self._reached = np.zeros_like(self.lengths)
        self._latest_prompts = self._reached[:0]
        self._n_moves = 0
        # Whether each of those prompts goes on at such a position, and none is still being recomputed.
        self.is_caught_up = False

        # A step's lane decides its padding and its collectives, so every rank must choose the same. The choice
        # therefore looks at the whole spec, and not only at this rank's sites.
        self._table_sites = table_sites
        self._writes = [(site, write) for site, writes in spec.writes.items() for write in writes]
        self.always_eager = plan.eager or bool(spec.hooked_sites()) or any(map(has_key_axis, all_sites))
        # Numbers of writes, so that a step looks only at those of its own prompts.
        self._for_all: list[int] = []
        self._for_prompt: dict[int, list[int]] = {}
        for number, (_, write) in enumerate(self._writes):
            if isinstance(write, CallbackOp) or write.prompts is None:
                self._for_all.append(number)
            else:
                for prompt in write.prompts:
                    self._for_prompt.setdefault(prompt, []).append(number)
        self.eager_captures = [
            number for number, capture in enumerate(spec.captures) if not table_sites.issuperset(capture.sites)
        ]

        self._tensors = tensors
        self._uploaded: dict[int, torch.Tensor] = {}
        # By the number of their capture, the weights of the readouts that this rank computes.
        self.readout_weights: dict[int, dict[str, torch.Tensor]] = {}
        # By the number of their capture.
        self._totals = {
            number: totals_for(capture, plan.first_rows[number], device)
            for number, capture in enumerate(spec.captures)
            if capture.running
        }

    def fail(self, error: str) -> None:
        """Remember the first error. The job goes on, because the other ranks expect this one in their collectives."""
        if self.error is not None:
            return
        self.error = error
        # Tokens are handed out before their job is closed, so the client must know before this step comes back.
        if self.generates:
            self.on_error(error)

    def release(self) -> None:
        """The last step still refers to a closed job, and must not keep its memory alive."""
        if isinstance(self.sink, BufferSink):
            self.sink.buffers = []
        vars(self).pop("history", None)
        self.readout_weights = {}
        self._totals = {}
        # No step refers to a direct job, and its autograd graph may yet run a block again.
        if not self.plan.is_direct:
            self._tensors = []
            self._uploaded = {}

    def store(self, capture: int, site: str, x: torch.Tensor, sources: Rows, targets: Rows) -> None:
        """Send these rows of `x`, or their readout, to those rows of a capture's buffers."""
        assert self.sink is not None
        readout = self.spec.captures[capture].readout
        if readout is None and capture not in self._totals:
            self.sink.store(capture, site, x, sources, targets)
            return
        try:
            parts = {site: sources.of(x)}
            if readout is not None:
                parts = read(readout, self.readout_weights[capture], parts[site])
            for part, y in parts.items():
                self._deliver(capture, part, y, targets)
        except torch.OutOfMemoryError as error:
            self.fail_for_memory(site, error)

    def _deliver(self, capture: int, name: str, x: torch.Tensor, targets: Rows) -> None:
        """All rows of `x`, or the totals that they lead to."""
        if capture in self._totals:
            self._write(capture, self._totals[capture].add(name, x, targets.array))
        else:
            self._write(capture, ({name: x}, targets))

    def pool_sites(self, capture: int, sites: list[str], x: torch.Tensor, sources: Rows, places: np.ndarray) -> None:
        """As `store`, for all of a generation's pooled sites. `sources` has a row for each, token by token."""
        totals = self._totals[capture]
        assert isinstance(totals, ReplyTotals)
        try:
            self._write(capture, totals.add_all(sites, sources.of(x).unflatten(0, (-1, len(sites))), places))
        except torch.OutOfMemoryError as error:
            self.fail_for_memory(sites[0], error)

    def _write(self, capture: int, rows: Written | None) -> None:
        assert self.sink is not None
        if rows is None:
            return
        written, targets = rows
        every_row = Rows(np.arange(len(targets)), self.device)
        for part, y in written.items():
            self.sink.store(capture, part, y, every_row, targets)

    def fail_for_memory(self, site: str, error: torch.OutOfMemoryError) -> None:
        self.fail(f"the readout or the pool at {site} ran out of memory. Use a smaller one, or fewer prompts: {error}")

    def advance(self, spans: SpanTable) -> int:
        """Note that these positions run now, and return how many of them ran before."""
        prompts, starts, lengths, _ = spans
        self._reached[self._latest_prompts] += self._n_moves
        self._latest_prompts = prompts
        self._n_moves = 0
        reached = self._reached[prompts]
        skipped = starts > np.maximum(reached, self._needed[prompts])
        if skipped.any():
            start = starts[skipped][0]
            prompt = prompts[skipped][0]
            self.fail(f"vLLM skipped positions before {start} of prompt {prompt}, which this call captures.")
        self._reached[prompts] = np.maximum(reached, starts + lengths)
        self.is_caught_up = bool((reached <= starts + lengths).all())
        return int((reached - starts).clip(0, lengths).sum())

    def move_on(self) -> None:
        """Note that the next position of each of the same prompts runs now, for the first time."""
        self._n_moves += 1

    def writes_for(self, prompts: np.ndarray) -> list[tuple[str, EditOp | CallbackOp]]:
        """The writes that reach these prompts, in order. Their edits name no other prompt."""
        members: dict[int, list[int]] = {}
        if self._for_prompt:
            for prompt in prompts.tolist():
                for number in self._for_prompt.get(prompt, ()):
                    members.setdefault(number, []).append(prompt)
        writes = []
        for number in sorted([*self._for_all, *members]):
            site, write = self._writes[number]
            if number in members:
                write = replace(write, prompts=tuple(members[number]))
            writes.append((site, write))
        return writes

    def fits_tables(self, site: str, edit: EditOp) -> bool:
        return site in self._table_sites and edit.kind in TABLE_KINDS and not edit.feature_index

    def tensor(self, number: int) -> torch.Tensor:
        """One of the edits' tensors on the device, as `[rows, places, *features]`."""
        if number not in self._uploaded:
            # A pass may use it below its graph, and then inside.
            with torch.inference_mode(False):
                self._uploaded[number] = upload(self._tensors[number], self.device)
        return self._uploaded[number]

    def n_places(self, edit: EditOp) -> int:
        return self._tensors[edit.value].shape[1]

    def steps_alike(self, prompt: int, position: int) -> int:
        """For how many positions, from this one on, the same happens to a prompt's row."""
        edges = self._boundaries[prompt]
        return edges[bisect_right(edges, position)] - position

    @cached_property
    def history(self) -> KeyHistory:
        return KeyHistory(self.n_keys)

    @cached_property
    def roles(self) -> frozenset[str]:
        return frozenset(split_site(site)[1] for site in self.sites)

    def edits_vary_from(self, tokens: TokenTable) -> bool:
        """Whether an edit of the tables has a value of its own for one of these positions, or for a later one."""
        return bool((tokens.positions < self._varied_stops[tokens.prompts]).any())

    @cached_property
    def _varied_stops(self) -> np.ndarray:
        stops = np.zeros_like(self.lengths)
        for site, write in self._writes:
            if isinstance(write, EditOp) and self.fits_tables(site, write) and self.n_places(write) > 1:
                prompts = slice(None) if write.prompts is None else list(write.prompts)
                stops[prompts] = np.maximum(stops[prompts], min(write.positions.stop, UNBOUNDED))
        return stops

    @cached_property
    def has_values_by_position(self) -> bool:
        """Whether an edit of any lane has a value for each of its positions."""
        return any(self.n_places(write) > 1 for _, write in self._writes if isinstance(write, EditOp))

    @cached_property
    def _needed(self) -> np.ndarray:
        return np.array(self.spec.first_needed())

    @cached_property
    def _boundaries(self) -> list[list[int]]:
        shared: set[int] = {UNBOUNDED}
        own: list[set[int]] = [set() for _ in self.spec.padding.lengths]
        for _, write in self._writes:
            if isinstance(write, CallbackOp):
                continue
            boundaries = write.positions.boundaries()
            if write.prompts is None:
                shared.update(boundaries)
            for prompt in write.prompts or ():
                own[prompt].update(boundaries)
        for capture in self.spec.captures:
            for edges, positions in zip(own, capture.positions, strict=True):
                edges.update(positions.boundaries())
        return [sorted(shared | edges) for edges in own]
