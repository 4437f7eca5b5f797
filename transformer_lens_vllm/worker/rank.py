"""One rank: it follows the runner's steps, answers the client, and reports failures that vLLM would keep quiet."""

from collections import deque
from collections.abc import Callable, Hashable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import nn

from ..protocol.backend import StepCounts
from ..protocol.images import TilePlace
from ..protocol.ranks import AuditReport, RankReport
from ..protocol.sites import EMBED, FINAL, POS_EMBED, STREAM_SITES, all_sites, split_site
from ..protocol.spec import RankPlan
from ..transport.wire import PAGE_BYTES
from ..vllm_compat.names import VllmConfig, get_pp_group
from ..vllm_compat.worker.cuda_graphs import GraphMemory, graph_rows, records_prompts
from ..vllm_compat.worker.drafts import Verdict
from ..vllm_compat.worker.modules import logit_transform
from ..vllm_compat.worker.runner import Schedule
from .audit import Audit, AuditStep
from .direct.lane import DirectLane
from .drafts import Drafts
from .job import BufferSink, OutboxSink, RankJob, RowChunk, Sink
from .job_slice import JobSlice, Span
from .layout import Layout
from .readout_store import ReadoutStore
from .step import LAST_OUTPUT, AskUser, Lane, Step
from .taps.install import install_taps
from .taps.registry import TapRegistry
from .tensor_parallel import CollectiveError, PeerError, TensorParallel
from .transfer.host_copier import DecodeCopyBatch, HostCopier


class Rank:
    """One process's share of the model, with its taps and its open jobs."""

    # Set when the client connects.
    ask_user: AskUser
    on_failure: Callable[[Exception], None]
    on_job_error: Callable[[int, str], None]

    def __init__(self, config: VllmConfig, model: nn.Module, layout: Layout, number: int, device: torch.device) -> None:
        self.device = device
        self._number = number
        self._taps = TapRegistry(config, layout.overlay, device)
        self._tp = TensorParallel()
        max_rows = graph_rows(config) if device.type == "cuda" else 0
        self._piecewise = None
        if device.type == "cuda":
            from ..vllm_compat.worker.kernel_overrides import KernelOverrides
            from .cuda_graphs.piecewise import PiecewiseGraphs

            self._taps.kernels = KernelOverrides(model, self._taps)
            self._piecewise = PiecewiseGraphs(self._taps, layout.plain_attention() if max_rows else [])
        self.direct = DirectLane(model, layout, self._taps, self._tp)
        install_taps(self._taps, layout)
        self._taps.weights.find_head(model)
        self._pp_rank = get_pp_group().rank_in_group
        self._logit_transform = logit_transform(model) if "unembed" in layout.roles else (1.0, None)
        self._copier = HostCopier(device) if device.type == "cuda" else None
        self._table_sites = _table_sites(config, layout)
        if self._copier and max_rows:
            from .cuda_graphs.tables import TapTables

            sites = [site for site in all_sites(layout.blocks[-1].layer + 1) if site in self._taps.table_sites]
            self._taps.tables = TapTables(
                sites, len(self._table_sites), self._taps.d_model, self._taps.dtype, max_rows, self._copier
            )
        self.readouts = ReadoutStore(device)
        self.weights = self._taps.weights
        self._last_layer = layout.blocks[-1].layer
        self._jobs: dict[int, RankJob] = {}
        self._requests: dict[str, tuple[int, int]] = {}
        self._outbox: deque[RowChunk] = deque()
        self.layout = layout
        # The boot check puts its own kind of step here for one job.
        self._make_step: Callable[..., Step] = Step
        self._counts = StepCounts()
        self._drafts = Drafts(self._counts, self._copier) if config.speculative_config else None
        self._n_steps = 0
        self._marked_step = 0
        self.ask_user = lambda job, hook, spans, rows: None
        self.on_failure = lambda error: None

    # What the client calls. It opens a job before the job's first step, and closes it after the last.

    def describe(self) -> RankReport:
        taps = self._taps
        return RankReport(
            rank=self._number,
            pp_rank=self._pp_rank,
            tp_rank=self._tp.rank,
            device=str(self.device),
            overlay=taps.overlay,
            sites=taps.sites,
            absent=taps.absent,
            norm_eps=taps.norm_eps,
            weights=taps.weights.names(),
            shards=taps.weights.shards(),
            tied_embeddings=taps.weights.is_tied(),
            branch_scale=taps.branch_scale,
            logit_scale=self._logit_transform[0],
            logit_cap=self._logit_transform[1],
            direct=self.direct.support,
            prompt_graph_tokens=graph_rows(taps.config) if records_prompts(taps.config) else 0,
        )

    def open(self, plan: RankPlan, tensors: list[torch.Tensor], buffers: list[dict[str, torch.Tensor]] | None) -> bool:
        """Whether the client must `drain` this job's rows."""
        sink: Sink | None = None
        if self._tp.rank == 0:
            sink = OutboxSink(plan.id, self._outbox) if buffers is None else BufferSink(buffers, self._copier)
        job = RankJob(plan, tensors, sink, self._taps.sites, self._table_sites, self.device)
        for number, capture in enumerate(plan.spec.captures if sink else ()):
            if capture.readout and capture.readout.weights and capture.sites[0] in job.sites:
                job.readout_weights[number] = self.readouts[capture.readout.weights.key]
        job.on_error = partial(self.on_job_error, plan.id)
        self._jobs[plan.id] = job
        return isinstance(sink, OutboxSink) and bool(plan.spec.captures)

    def mark(self, sends: bool) -> None:
        """Note the steps so far, so that a flush need not wait for the next one. With `sends`, their rows set off."""
        self._marked_step = self._n_steps
        if sends and self._taps.tables is not None:
            self._taps.tables.send()

    def flush(self, jobs: list[int], to_mark: bool = False) -> dict[int, str]:
        """Wait for the jobs' rows. Returns what has gone wrong with any of them so far."""
        errors = {}
        if self._drafts and any(self._jobs[number].plan.takes_drafts for number in jobs):
            self._drafts.flush()
        for number in jobs:
            job = self._jobs[number]
            if isinstance(job.sink, BufferSink):
                job.sink.wait(self._marked_step if to_mark else None)
            if job.error is not None:
                errors[number] = job.error
        return errors

    def close(self, job: int) -> str | None:
        """What went wrong with the job, if anything did."""
        self.direct.close(job)
        error = self.flush([job]).get(job)
        self._jobs.pop(job).release()
        return error

    def drain(self) -> list[RowChunk]:
        """About a page's worth of captured rows, oldest first."""
        if self._drafts:
            self._drafts.deliver(waits=False)
        chunks = []
        size = 0
        while self._outbox and size < PAGE_BYTES:
            chunks.append(self._outbox.popleft())
            size += chunks[-1].values.nbytes
        return chunks

    def counts(self) -> StepCounts:
        return self._counts

    def run_direct(self, job_id: int, number: int, stage: int) -> tuple[str, str] | None:
        """Run this piece if this rank is of that pipeline stage. Returns the kind and the text of any error."""
        if stage != self._pp_rank:
            return None
        job = self._jobs[job_id]
        try:
            self._counts.early_exits += self.direct.run(job, number, self.ask_user)
        except CollectiveError:
            raise
        except PeerError:
            pass
        except Exception as error:
            return type(error).__name__, str(error)
        finally:
            # Buffers on the device are the caller's, and were filled on its own stream.
            if self._copier and isinstance(job.sink, BufferSink) and job.sink.is_on_host():
                job.sink.end_step(self._n_steps, self._copier.checkpoint())
        self._counts.eager += 1
        self._counts.direct += 1
        piece = job.plan.pieces[number]
        n_shared = sum(piece.starts)
        n_tokens = int(job.lengths[piece.prompts].sum()) - n_shared
        self._counts.tokens += n_tokens
        self._counts.shared_tokens += n_shared
        self._counts.shared_blocks += n_tokens * piece.first_layer
        return None

    def send_back(self, job: int, cut: int, gradient: torch.Tensor | None, resumes: bool) -> None:
        self.direct.autograds[job].send_back(cut, gradient, resumes)

    def gradient_reached(self, job: int) -> torch.Tensor | None:
        return self.direct.autograds[job].gradient_reached()

    def release_autograd(self, job: int) -> None:
        autograd = self.direct.autograds.pop(job, None)
        if autograd:
            autograd.end_pass()

    def begin_audit(self) -> None:
        """The next job must be one step of one prompt, with a Python hook on every site."""
        self._audit = Audit(self._taps, self.layout, self._logit_transform)
        self._make_step = partial(AuditStep, self._audit)

    def end_audit(self) -> AuditReport:
        self._make_step = Step
        return self._audit.end()

    # What the runner calls, through `follow_steps`.

    def begin_step(self, schedule: Schedule) -> None:
        for request_id in schedule.finished:
            job_id, prompt = self._requests.pop(request_id, (-1, -1))
            job = self._jobs.get(job_id)
            if job:
                job.history.forget(prompt)
        self._requests.update(schedule.new)
        self._n_steps += 1
        taps = self._taps
        if self._drafts:
            self._drafts.begin_step(schedule)
        if not taps.step.move_on(schedule.lengths, schedule.starts):
            taps.step = self._make_step(self._slices_of(schedule), schedule.lengths, self._tp, self.ask_user)
            taps.step.drafts = schedule.drafts
        taps.lane = self._choose_lane() if schedule.lengths else Lane.IDLE

    def _choose_lane(self) -> Lane:
        tables = self._taps.tables
        return Lane.GRAPH if tables is not None and tables.accept(self._taps.step) else Lane.EAGER

    def rows_ordered(self, request_ids: Sequence[str]) -> None:
        taps = self._taps
        taps.step.place(request_ids)
        if taps.lane is Lane.GRAPH and taps.tables is not None:
            taps.tables.arm(taps.step)

    def tiles_of(self, request_id: str) -> list[TilePlace]:
        job_id, prompt = self._requests.get(request_id, (-1, -1))
        job = self._jobs.get(job_id)
        return job.spec.tiles.get(prompt, []) if job else []

    def needs_eager(self) -> bool:
        return self._taps.lane is Lane.EAGER

    def needs_own_shape(self) -> bool:
        return any(job_slice.job.plan.eager for job_slice in self._taps.step.slices)

    def dispatched(self, replays_graph: bool, is_padded: bool = False) -> None:
        step = self._taps.step
        if step.slices:
            step.is_padded = is_padded
            self._counts.graph_replays += replays_graph
            self._counts.eager += not replays_graph

    def graph_pass(self) -> AbstractContextManager[None]:
        return self._taps.kernels.graph_pass() if self._taps.kernels else nullcontext()

    def run_pass(self, shape: Hashable, forward: Callable[[], Any], memory: GraphMemory, cuts_attention: bool) -> Any:
        assert self._piecewise is not None
        output = self._piecewise.run(shape, forward, memory, cuts_attention)
        if self.needs_eager() and self._taps.step.slices and self._piecewise.has_replayed:
            self._counts.eager -= 1
            self._counts.graph_replays += 1
            self._counts.piecewise += 1
        return output

    def end_forward(self) -> None:
        taps = self._taps
        step = taps.step
        tables = taps.tables if taps.lane is Lane.GRAPH else None
        taps.lane = Lane.IDLE
        self._counts.tokens += sum(job_slice.n_tokens for job_slice in step.slices)
        if LAST_OUTPUT in step.scratch and step.depth is not None:
            self._counts.early_exits += step.depth <= self._last_layer
        step.scratch.clear()
        sinks = [each.job.sink for each in step.slices if each.job.sink and each.job.captures_of]
        buffer_sinks = [sink for sink in sinks if isinstance(sink, BufferSink)]
        written: torch.cuda.Event | DecodeCopyBatch | None = None
        if tables is not None and sinks:
            written = tables.drain()
        elif self._copier and buffer_sinks:
            written = self._copier.checkpoint()
        if written:
            for sink in buffer_sinks:
                sink.end_step(self._n_steps, written)
        # The step is kept until the next, and its masks may be large.
        for job_slice in step.slices:
            job_slice.memo.clear()

    def logits_made(self, hidden: torch.Tensor, logits: torch.Tensor) -> None:
        self._taps.step.logits_made(hidden, logits)

    def drafts_judged(self, verdict: Verdict) -> None:
        assert self._drafts is not None
        self._drafts.end_step(self._taps.step.slices, verdict)

    def _slices_of(self, schedule: Schedule) -> list[JobSlice]:
        spans: dict[int, list[Span]] = {}
        for request_id, length in schedule.lengths.items():
            if request_id in self._requests:
                job_id, prompt = self._requests[request_id]
                spans.setdefault(job_id, []).append(Span(prompt, schedule.starts[request_id], length, request_id))
        before = {each.job.plan.id: each for each in self._taps.step.slices}
        slices = []
        for job_id, own in sorted(spans.items()):
            job_slice = before.get(job_id)
            drafted = self._drafts and self._drafts.slice_for(self._jobs[job_id], own, job_slice)
            if drafted:
                job_slice = drafted
            elif job_slice and job_slice.goes_on_as(own, schedule.starts):
                job_slice.move_on()
            else:
                job_slice = JobSlice.of_spans(self._jobs[job_id], own)
                self._counts.recomputed_tokens += job_slice.job.advance(job_slice.tokens.spans)
            slices.append(job_slice)
        return slices


def _table_sites(config: VllmConfig, layout: Layout) -> frozenset[str]:
    """The sites that the graph lane serves, on whichever pipeline stage they are."""
    # Behind a projection the final state has another width, and only the last stage can see whether there is one.
    in_pipeline = config.parallel_config.pipeline_parallel_size > 1
    projected = "unembed_projection" in (layout.overlay.model if in_pipeline else layout.roles)
    roles = [*STREAM_SITES, EMBED, POS_EMBED]
    if not projected:
        roles.append(FINAL)
    sites = all_sites(config.model_config.get_total_num_hidden_layers())
    return frozenset(site for site in sites if split_site(site)[1] in roles)


class ReportsFailures:
    """A worker mixin that tells the client why a step failed."""

    _lens: Rank | None

    def execute_model(self, *args: Any, **kwargs: Any) -> Any:
        return self._reporting(super().execute_model, *args, **kwargs)  # type: ignore[misc]

    def sample_tokens(self, *args: Any, **kwargs: Any) -> Any:
        return self._reporting(super().sample_tokens, *args, **kwargs)  # type: ignore[misc]

    def lens_run_direct(self, *args: int) -> tuple[str, str] | None:
        assert self._lens is not None
        return self._reporting(self._lens.run_direct, *args)

    def _reporting(self, method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        try:
            return method(*args, **kwargs)
        except Exception as error:
            if self._lens is not None:
                self._lens.on_failure(error)
            raise
