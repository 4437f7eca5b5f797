"""The one loop that steps vLLM, for blocking and async calls alike. Only the engine's thread runs this."""

from collections import OrderedDict, deque
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch

from ..protocol.backend import EngineDeadError, RankError, Spans, Usage
from ..transport.rank_messages import CloseJob, DrainRows, FlushJob, MarkSteps, OpenJob
from .admission import Admission
from .direct import PassError
from .internals.core import Core
from .internals.sampling import RequestStep, has_broken_grammar, keep_logprobs
from .job import NO_TOKEN, Job
from .ranks import Link, LocalRank
from .salts import cache_salts

# Streams are read in this interpreter, and to serve more of them after each step would hold up the next.
_STREAMS_PER_STEP = 4
_LONGEST_STREAM_INTERVAL = 16


@dataclass(eq=False)
class _Run:
    """The loop's own notes on one job."""

    job: Job
    n_entered: int = 0
    opened_on: list[Link] = field(default_factory=list)
    salts: list[str | None] = field(default_factory=list)
    first_needed: list[int] = field(default_factory=list)
    # Prompt -> vLLM's id, while its request is in the engine.
    living: dict[int, str] = field(default_factory=dict)
    # vLLM's ids of requests that we ended, which a step in flight may still hold.
    aborted: set[str] = field(default_factory=set)
    # Ranks that cannot reach the job's buffers, and hold its rows until they are drained.
    paged_on: list[Link] = field(default_factory=list)
    # The turn of its latest flush, which serves every token of that turn.
    flushed_in: int = -1


@dataclass
class RankTask:
    """Work on the ranks that must not run beside a step."""

    work: Callable[[], Any]
    # Whether all earlier jobs must be over first, and all later ones wait.
    alone: bool = False
    done: Future[Any] = field(default_factory=Future)

    def run(self) -> None:
        try:
            self.done.set_result(self.work())
        except Exception as error:
            self.done.set_exception(error)


class Loop:
    """Feeds jobs' requests to vLLM, steps it, and closes the jobs that are over."""

    def __init__(self, core: Core, isolated: Callable[[], AbstractContextManager[object]]) -> None:
        self.ranks: list[Link] = []
        self.admission = Admission(core)
        self._core = core
        self._isolated = isolated
        self._runs: dict[int, _Run] = {}
        # By group, the next to have its turn first. A turn looks only at each group's first job, however many wait.
        self._waiting: dict[int | None, OrderedDict[int, _Run]] = {}
        self._started: dict[int, _Run] = {}
        self._failed: deque[int] = deque()
        # Direct jobs and tasks, which take turns with each other and with the scheduler's steps.
        self._between_steps: deque[_Run | RankTask] = deque()
        self._by_request: dict[str, tuple[_Run, int]] = {}
        self._loaded_loras: set[int] = set()
        self._salt_epoch = 0
        self._n_turns = 0
        self._marked_in = -1
        self._streamed_in = 0

    def serve_hook(self, job: int, hook: int, spans: Spans, rows: torch.Tensor) -> Any:
        run = self._runs.get(job)
        return run.job.call_back(hook, spans, rows) if run else None

    def fail_job(self, rank: int, job: int, error: str) -> None:
        # The job's blocks in the prefix cache may lack an edit.
        self.forget_prefixes()
        if run := self._runs.get(job):
            run.job.fail(RankError(f"Rank {rank}: {error}"))

    def add(self, job: Job | RankTask) -> None:
        if isinstance(job, RankTask):
            self._between_steps.append(job)
            return
        run = self._runs[job.plan.id] = _Run(job)
        if job.direct:
            self._between_steps.append(run)
        else:
            self._waiting.setdefault(job.group, OrderedDict())[job.plan.id] = run
        job.when_failed(partial(self._failed.append, job.plan.id))

    def run_alone(self, task: RankTask) -> None:
        try:
            while not self.is_idle():
                self.turn()
        finally:
            # After a crash too, so that its caller is told.
            self.add(task)
        self.turn()

    def is_idle(self) -> bool:
        return not self._runs and not self._between_steps and not self._core.is_busy()

    def has_lost_a_worker(self) -> bool:
        """Any thread may ask."""
        return self._core.has_lost_a_worker()

    def usage(self) -> Usage:
        """Any thread may ask."""
        return self._core.usage()

    def turn(self) -> None:
        """Admit, run one step, and finish whatever is over."""
        outputs, self._n_turns = [], self._n_turns + 1
        with self._isolated():
            self._drop_failed()
            if self._between_steps and not self._core.is_busy():
                self._run_between_steps(self._between_steps.popleft())
            self._admit()
            if self._core.is_busy() or any(run.living for run in self._started.values()):
                careful = any(run.living and run.job.one_step_at_a_time for run in self._started.values())
                self._prepare_streams()
                outputs = self._core.step(careful or bool(self._between_steps) or self._is_all_scheduled())
        # Outside the isolation, because a stopping criterion may call another bridge.
        for output in outputs:
            self._take_output(output)
        self._drop_failed()
        self._collect_chunks()
        for run in [run for run in self._started.values() if self._is_over(run)]:
            self._finish(run)

    def flush(self, job: int) -> None:
        """Make sure that the rows of every step that has come back are in the job's buffers, or raise."""
        if (run := self._runs[job]).flushed_in < self._n_turns:
            for rank in run.opened_on:
                if error := rank.call(FlushJob(job, self._marked_in == self._n_turns)):
                    raise RankError(f"Rank {rank.number}: {error}")
            self._collect_chunks()
            run.flushed_in = self._n_turns

    def are_streams_due(self) -> bool:
        """Whether they get their tokens in this turn. Many streams get several at a time."""
        return self._streamed_in == self._n_turns

    def forget_prefixes(self) -> None:
        """No later job may reuse what the prefix cache holds now."""
        self._salt_epoch += 1

    def cancel_all(self, error: BaseException) -> None:
        for run in list(self._runs.values()):
            run.job.fail(error)

    def abandon_all(self, error: BaseException) -> None:
        self.cancel_all(error)
        for jobs in (self._by_request, self._waiting, self._started):
            jobs.clear()
        while self._between_steps:
            if isinstance(task := self._between_steps.pop(), RankTask):
                task.done.set_exception(error)
        while self._runs:
            self._runs.popitem()[1].job.done.set_result(None)

    def _is_all_scheduled(self) -> bool:
        """Whether any further step would be empty. Such a step would hold the GIL while the caller reads its result."""
        generates = any(run.job.plan.generates for run in self._started.values())
        return not generates and self._core.has_scheduled_all_tokens()

    def _prepare_streams(self) -> None:
        streams = [run.job for run in self._started.values() if run.job.streams]
        if self._n_turns - self._streamed_in >= min(len(streams) / _STREAMS_PER_STEP, _LONGEST_STREAM_INTERVAL):
            self._streamed_in = self._n_turns
        # This turn's tokens are those of the step in flight, which a rank in this process has launched already.
        if isinstance(rank := self.ranks[0], LocalRank) and self._core.is_busy():
            rank.call(MarkSteps(self.are_streams_due() and any(job.outputs for job in streams)))
            self._marked_in = self._n_turns

    def _run_between_steps(self, run: _Run | RankTask) -> None:
        if isinstance(run, RankTask):
            run.run()
            return
        job, direct = run.job, run.job.direct
        assert direct is not None
        if job.error is not None or not (run.opened_on or self._try(run, partial(self._open, run))):
            return
        try:
            job.n_finished += direct.run_piece(self._core.ask_workers)
        except PassError as error:
            job.fail(error.args[0])
        if direct.pieces:
            self._between_steps.append(run)

    def _try(self, run: _Run, work: Callable[[], None]) -> bool:
        """An error fails the job alone."""
        try:
            work()
        except EngineDeadError:
            raise
        except Exception as error:
            run.job.fail(error)
            self._drop(run)
            return False
        return True

    def _admit(self) -> None:
        lockstep_waits = False
        for group in list(self._waiting):
            if group is not None and self.admission.is_full():
                return
            # A batch that needs room for all of it at once would never find any beside a large job.
            if not (lockstep_waits and self.admission.is_running(group)):
                lockstep_waits |= (first := self._admit_group(group)) is not None and first.lockstep

    def _admit_group(self, group: int | None) -> Job | None:
        """Returns the first of its jobs that still waits."""
        while runs := self._waiting.get(group):
            run = next(iter(runs.values()))
            job = run.job
            lockstep_is_running = any(other.living and other.job.lockstep for other in self._started.values())
            if count := self.admission.how_many(job, run.n_entered, lockstep_is_running):
                self._waiting[group] = self._waiting.pop(group)
                if not self._try(run, partial(self._enter_many, run, count)):
                    continue
            if run.n_entered < len(job.requests):
                return job
            self._stop_waiting(job)
        return None

    def _stop_waiting(self, job: Job) -> None:
        if (runs := self._waiting.get(job.group)) and runs.pop(job.plan.id, None) and not runs:
            del self._waiting[job.group]

    def _open(self, run: _Run) -> None:
        job = run.job
        self._started[job.plan.id] = run
        for lora in {request.lora.lora_int_id: request.lora for request in job.requests if request.lora}.values():
            # Loaded now, because an adapter that fails to load inside a step would end the engine.
            if lora.lora_int_id not in self._loaded_loras:
                self._core.load_lora(lora)
                self._loaded_loras.add(lora.lora_int_id)
        for rank in self.ranks:
            if job.readouts:
                job.readouts.send_to(rank)
            buffers = [output.buffers for output in job.outputs] if isinstance(rank, LocalRank) else job.shared
            if rank.call(OpenJob(job.plan, job.tensors, buffers if rank.shares_memory and not job.paged else None)):
                run.paged_on.append(rank)
            run.opened_on.append(rank)

    def _enter_many(self, run: _Run, count: int) -> None:
        if not run.n_entered:
            self._open(run)
            run.salts = cache_salts(run.job.plan, run.job.tensors, self._salt_epoch)
            run.first_needed = run.job.plan.first_needed()
        for _ in range(count):
            self._enter(run)

    def _enter(self, run: _Run) -> None:
        job_id, prompt = run.job.plan.id, run.n_entered
        request = run.job.requests[prompt]
        name = f"{job_id}.{prompt}"
        salt = f"{run.job.cache_salt}.{run.salts[prompt]}" if run.job.cache_salt else run.salts[prompt]
        self._core.add(name, request, job_id, prompt, run.first_needed[prompt], salt, run.job.lockstep)
        run.living[prompt], self._by_request[name] = name, (run, prompt)
        run.n_entered += 1
        self.admission.enter(request, run.job.group)

    def _take_output(self, output: RequestStep) -> None:
        run, prompt = self._by_request[output.request_id]
        job, tokens, finished, stopped = run.job, output.new_token_ids, output.finished, False
        if finished and has_broken_grammar(output, job.requests[prompt]):
            job.fail(ValueError(f"vLLM could not compile the grammar of prompt {prompt}, or no token could follow it."))
        keep_logprobs(output, job.requests[prompt])
        if job.on_token is not None and job.error is None:
            try:
                for token in tokens:
                    stopped = stopped or job.on_token(prompt, NO_TOKEN if output.is_unusable else token)
            except BaseException as error:
                job.fail(error)
        if finished and not tokens:
            job.fail(RuntimeError(f"vLLM ended the request of prompt {prompt} without running it."))
        if finished or stopped:
            self._end(run, [prompt], abort=not finished)
            job.n_finished += 1

    def _end(self, run: _Run, prompts: list[int], abort: bool) -> None:
        request_ids = [run.living.pop(prompt) for prompt in prompts]
        for prompt, name in zip(prompts, request_ids, strict=True):
            del self._by_request[name]
            self.admission.leave(run.job.requests[prompt], run.job.group)
        if abort:
            self._core.abort(request_ids)
            run.aborted.update(request_ids)

    def _drop_failed(self) -> None:
        while self._failed:
            if run := self._runs.get(self._failed.popleft()):
                self._drop(run)

    def _drop(self, run: _Run) -> None:
        self._stop_waiting(run.job)
        self._started[run.job.plan.id] = run
        if run.job.direct:
            run.job.direct.pieces.clear()
        if run.living:
            self._end(run, list(run.living), abort=True)

    def _is_over(self, run: _Run) -> bool:
        if run.job.direct:
            return not run.job.direct.pieces
        # Ranks must agree on what a step holds, so a job stays open until its last step has come back.
        if run.living or run.job.plan.id in self._waiting.get(run.job.group, ()):
            return False
        return not self._core.is_in_flight(run.aborted)

    def _collect_chunks(self) -> None:
        for rank in self.ranks:
            if any(rank in run.paged_on for run in self._started.values()):
                while chunks := rank.call(DrainRows()):
                    for job_id, capture, site, rows, values in chunks:
                        if job_id in self._runs:
                            buffer = self._runs[job_id].job.outputs[capture].buffers[site]
                            buffer[rows] = values.to(buffer.device)

    def _finish(self, run: _Run) -> None:
        job = run.job
        for rank in run.opened_on:
            if error := rank.call(CloseJob(job.plan.id)):
                self.fail_job(rank.number, job.plan.id, error)
        if job.direct and job.direct.graph:
            job.direct.graph.end()
        del self._runs[job.plan.id], self._started[job.plan.id]
        job.done.set_result(None)
