"""One rank: it follows the runner's steps, and answers the client."""

from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn
from vllm.distributed import get_pp_group

from ..plan.job import SAMPLER, JobPlan
from ..plan.report import JobReport, RankReport, StepCounts
from ..plan.sites import EMBED, FINAL, LOGITS, POS_EMBED, STREAM_SITES, all_sites, split_site
from ..plan.unembed import unembed
from ..plan.wire import PAGE_BYTES
from .courier import Courier
from .internals.graphs import graph_rows
from .internals.modules import logit_transform
from .internals.runner import Schedule
from .jobs import OpenJob
from .layout import Layout
from .shards import Shards
from .sink import Parcel, Sink
from .step import AskUser, Part, Span, Step
from .taps.install import install_taps
from .taps.rig import guarded
from .taps.stream import LAST_OUTPUT


class Rank:
    # Set when the client connects.
    ask_user: AskUser
    on_failure: Callable[[Exception], None]

    def __init__(self, config: Any, model: nn.Module, layout: Layout, number: int, device: torch.device) -> None:
        self.device = device
        self._number = number
        self._rig = install_taps(config, layout)
        self._shards = Shards()
        self._pp_rank = get_pp_group().rank_in_group
        self._logit_transform = logit_transform(model) if "unembed" in layout.roles else (1.0, None)
        self._courier = Courier(device) if device.type == "cuda" else None
        self._table_sites = _table_sites(config, layout)
        if self._courier and (max_rows := graph_rows(config)):
            from .tables import TapTables

            sites = [site for site in all_sites(layout.blocks[-1].layer + 1) if site in self._rig.table_sites]
            self._rig.tables = TapTables(
                sites, len(self._table_sites), self._rig.d_model, self._rig.dtype, max_rows, self._courier
            )
        self._last_layer = layout.blocks[-1].layer
        self._jobs: dict[int, OpenJob] = {}
        self._requests: dict[str, tuple[int, int]] = {}
        self._outbox: deque[Parcel] = deque()
        self._step: Step | None = None
        self._counts = StepCounts()
        self.ask_user = lambda job, hook, spans, rows: None
        self.on_failure = lambda error: None

    # What the client calls. It opens a job before the job's first step, and closes it after the last.

    def describe(self) -> RankReport:
        rig = self._rig
        return RankReport(
            rank=self._number,
            pp_rank=self._pp_rank,
            tp_rank=self._shards.rank,
            device=str(self.device),
            overlay=rig.overlay,
            sites=rig.sites,
            absent=rig.absent,
            norm_eps=rig.norm_eps,
            weights=rig.weights.names(),
            branch_scale=rig.branch_scale,
            logit_scale=self._logit_transform[0],
            logit_cap=self._logit_transform[1],
        )

    def open(self, plan: JobPlan, tensors: list[torch.Tensor], buffers: list[dict[str, torch.Tensor]] | None) -> bool:
        """Whether the client must `drain` this job's rows."""
        sink = Sink(plan.id, buffers, self._courier, self._outbox) if self._shards.rank == 0 else None
        self._jobs[plan.id] = OpenJob(plan, tensors, sink, self._rig.sites, self._table_sites, self.device)
        return sink is not None and buffers is None and bool(plan.captures)

    def flush(self, job: int) -> None:
        if sink := self._jobs[job].sink:
            sink.wait()

    def close(self, job: int) -> JobReport:
        self.flush(job)
        closed = self._jobs.pop(job)
        closed.release()
        return JobReport(closed.error, closed.audit)

    def drain(self) -> list[Parcel]:
        """About a page's worth of captured rows, oldest first."""
        parcels, size = [], 0
        while self._outbox and size < PAGE_BYTES:
            parcels.append(self._outbox.popleft())
            size += parcels[-1].values.nbytes
        return parcels

    def weight(self, name: str) -> tuple[torch.Tensor | None, int, int | None]:
        return self._rig.weights.read(name)

    def counts(self) -> StepCounts:
        return self._counts

    # What the runner calls, through `follow_steps`.

    def begin_step(self, schedule: Schedule, repeatable: bool) -> None:
        for request_id in schedule.finished:
            job_id, prompt = self._requests.pop(request_id, (-1, -1))
            if job := self._jobs.get(job_id):
                job.history.pop(prompt, None)
        self._requests.update(schedule.new)
        if not schedule.lengths:
            self._step = None
            return
        if self._step is None or not self._step.move_on(schedule.lengths, schedule.starts):
            self._step = Step(self._parts_of(schedule), schedule.lengths, self._shards, self.ask_user)
        tables = self._rig.tables
        self._rig.step = None if tables is not None and tables.accept(self._step, repeatable) else self._step

    def rows_ordered(self, request_ids: Sequence[str]) -> None:
        assert self._step is not None
        self._step.place(request_ids)
        if self._rig.step is None and self._rig.tables is not None:
            self._rig.tables.arm(self._step)

    def needs_eager(self) -> bool:
        return self._rig.step is not None

    def needs_own_shape(self) -> bool:
        return self._step is not None and any(part.job.plan.eager or part.job.audit for part in self._step.parts)

    def dispatched(self, replays_graph: bool, is_padded: bool = False) -> None:
        if self._step is not None and self._step.parts:
            self._step.is_padded = is_padded
            self._counts.graph_replays += replays_graph
            self._counts.eager += not replays_graph
            if self._step.n_table_hooks and not replays_graph:
                self._rig.step = self._step

    def run_graph(self, replay: Callable[[], None]) -> None:
        if self._step is not None and self._step.n_table_hooks and self._rig.tables is not None:
            self._rig.tables.replay_around_hooks(self._step, replay)
        else:
            replay()

    def end_forward(self) -> None:
        step, was_eager = self._step, self._rig.step is not None
        self._rig.step = None
        if step is None:
            return
        self._counts.tokens += sum(part.n_tokens for part in step.parts)
        if LAST_OUTPUT in step.scratch and step.depth is not None:
            self._counts.early_exits += step.depth <= self._last_layer
        step.scratch.clear()
        sinks = [part.job.sink for part in step.parts if part.job.sink and part.job.captures_of]
        if self._courier is None or not sinks:
            return
        tables = self._rig.tables
        if written := self._courier.checkpoint() if was_eager or tables is None else tables.drain():
            for sink in sinks:
                sink.end_step(written)

    def logits_made(self, hidden: torch.Tensor, logits: torch.Tensor) -> None:
        step = self._step
        if step is None or not step.parts:
            return
        if step.audit is not None:
            guarded(step, frozenset([LOGITS]), self._audit_logits, hidden, logits)
        if SAMPLER in step.sites:
            guarded(step, frozenset([SAMPLER]), Step.process_logits, logits)

    def _parts_of(self, schedule: Schedule) -> list[Part]:
        spans: dict[int, list[Span]] = {}
        for request_id, length in schedule.lengths.items():
            if request_id in self._requests:
                job_id, prompt = self._requests[request_id]
                start = schedule.starts[request_id]
                spans.setdefault(job_id, []).append(Span(request_id, prompt, start, length))
                self._counts.recomputed_tokens += self._jobs[job_id].advance(prompt, start, length)
        return [Part(self._jobs[job_id], spans[job_id], self.device) for job_id in sorted(spans)]

    def _audit_logits(self, step: Step, hidden: torch.Tensor, logits: torch.Tensor) -> None:
        """The client computes logits itself from what is captured, so check that this gives vLLM's."""
        weights = self._rig.weights
        final = step.audited_final[-1:]
        step.compare(FINAL, "it is not what the model unembeds; see `ln_final`", final, hidden)
        if self._shards.rank == 0 and weights.is_readable("unembed.W_U"):
            matrix, bias = weights.read("unembed.W_U")[0], weights.read("unembed.b_U")[0]
            assert matrix is not None
            ours = unembed(final, matrix, bias, *self._logit_transform)
            models = logits[:, : ours.shape[1]]
            # Some models forbid a few tokens here, which Hugging Face does only as it samples.
            allowed = ~models.isneginf()
            step.compare(LOGITS, "`unembed` does not give the model's logits", ours[allowed], models[allowed])


def _table_sites(config: Any, layout: Layout) -> frozenset[str]:
    """The sites that the graph lane serves, on whichever pipeline stage they are."""
    # Behind a projection the final state has another width, and only the last stage can see whether there is one.
    in_pipeline = config.parallel_config.pipeline_parallel_size > 1
    projected = "unembed_projection" in (layout.overlay.model if in_pipeline else layout.roles)
    roles = (*STREAM_SITES, EMBED, POS_EMBED, *(() if projected else (FINAL,)))
    sites = all_sites(config.model_config.get_total_num_hidden_layers())
    return frozenset(site for site in sites if split_site(site)[1] in roles)
