"""The one loop that steps vLLM, for blocking and async calls alike. Only the engine's thread runs this."""

import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Generic, TypeVar

import torch

from ...protocol.backend import EngineDeadError, RankError, Spans, Usage
from ...transport.rank_messages import CloseJob, DrainRows, FlushJobs, MarkSteps, OpenJob
from ...vllm_compat.engine.core import Core
from ...vllm_compat.engine.sampling import RequestStep, has_broken_grammar, keep_logprobs
from ..job import NO_TOKEN, Job
from ..ranks import Link, LocalRank
from .adapters import LoadedAdapters
from .admission import Admission
from .lanes import PassError
from .salts import cache_salts

_SECONDS_BETWEEN_LOOKS = 0.001
_T = TypeVar("_T")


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


class Turns(Generic[_T]):
    """Owners take turns, and each one's items keep their order."""

    def __init__(self) -> None:
        self._of_owner: dict[str | None, deque[_T]] = {}

    def __bool__(self) -> bool:
        return bool(self._of_owner)

    def add(self, owner: str | None, item: _T) -> None:
        self._of_owner.setdefault(owner, deque()).append(item)

    def add_first(self, owner: str | None, item: _T) -> None:
        """It has the next turn."""
        items = self._of_owner.pop(owner, deque())
        items.appendleft(item)
        self._of_owner = {owner: items, **self._of_owner}

    def take(self) -> _T:
        owner = next(iter(self._of_owner))
        items = self._of_owner.pop(owner)
        item = items.popleft()
        if items:
            self._of_owner[owner] = items
        return item


class Loop:
    """Feeds jobs' requests to vLLM, steps it, and closes the jobs that are over."""

    def __init__(
        self, core: Core, isolated: Callable[[], AbstractContextManager[object]], wake: Callable[[], None]
    ) -> None:
        """Any thread may call `wake`, to end the engine's wait for work."""
        self.ranks: list[Link] = []
        self.admission = Admission(core)
        self._core = core
        self._isolated = isolated
        self._wake = wake
        self._jobs: dict[int, Job] = {}
        self._started: dict[int, Job] = {}
        self._failed: deque[int] = deque()
        # Direct jobs and tasks, which take turns with each other and with the scheduler's steps.
        self._between_steps: Turns[Job | RankTask] = Turns()
        # Direct jobs that wait for a hook's answer, and those that have got it.
        self._paused: set[int] = set()
        self._answered: deque[int] = deque()
        # vLLM's id -> the job, and the number of its prompt.
        self._by_request: dict[str, tuple[Job, int]] = {}
        self._adapters = LoadedAdapters(core)
        self._salt_epoch = 0
        self._n_turns = 0
        # During a turn, the jobs that hand out rows with their tokens.
        self._streams: list[Job] = []
        self._marked_in = -1

    def serve_hook(self, job_id: int, hook: int, spans: Spans, rows: torch.Tensor) -> Any:
        job = self._jobs.get(job_id)
        if job is None:
            return None
        return job.call_back(hook, spans, rows)

    def fail_job(self, rank: int, job_id: int, error: str) -> None:
        # The job's blocks in the prefix cache may lack an edit.
        self.forget_prefixes()
        job = self._jobs.get(job_id)
        if job:
            job.fail(RankError(f"Rank {rank}: {error}"))

    def add(self, job: Job | RankTask) -> None:
        if isinstance(job, RankTask):
            self._between_steps.add(None, job)
            return
        self._jobs[job.plan.id] = job
        if job.direct:
            self._between_steps.add(job.spec.owner, job)
        else:
            self.admission.add(job)
        job.when_failed(partial(self._failed.append, job.plan.id))
        if job.plan.pausing:
            job.on_answer = partial(self._note_answer, job.plan.id)
            job.when_failed(self._wake)

    def run_alone(self, task: RankTask) -> None:
        try:
            while not self.is_idle():
                self.turn()
                if not self.has_work():
                    time.sleep(_SECONDS_BETWEEN_LOOKS)
        finally:
            # After a crash too, so that its caller is told.
            self.add(task)
        self.turn()

    def is_idle(self) -> bool:
        return not self._jobs and not self._between_steps and not self._core.is_busy()

    def has_work(self) -> bool:
        """Whether a turn would do anything. Passes that have paused give it none."""
        is_due = self._between_steps or self._answered or self._failed
        return bool(is_due) or len(self._jobs) > len(self._paused) or self._core.is_busy()

    def has_lost_a_worker(self) -> bool:
        """Any thread may ask."""
        return self._core.has_lost_a_worker()

    def usage(self) -> Usage:
        """Any thread may ask."""
        return self._core.usage()

    def turn(self) -> None:
        """Admit, run one step, and finish whatever is over."""
        self._n_turns += 1
        outputs = []
        with self._isolated():
            self._drop_failed()
            self._resume_answered()
            if self._between_steps and not self._core.is_busy():
                self._run_between_steps(self._between_steps.take())
            if self.admission.waiting:
                self.admission.admit(self._try_to_enter)
            if self._core.is_busy() or any(job.living for job in self._started.values()):
                careful = any(job.living and job.one_step_at_a_time for job in self._started.values())
                self._prepare_streams()
                outputs = self._core.step(careful or bool(self._between_steps) or self._is_all_scheduled())
        # Outside the isolation, because a stopping criterion may call another bridge.
        for output in outputs:
            self._take_output(output)
        self._streams = []
        self._drop_failed()
        self._collect_chunks()
        over = [job for job in self._started.values() if self._is_over(job)]
        for job in over:
            self._finish(job)

    def flush(self, job_id: int) -> None:
        """Make sure that the rows of every step that has come back are in the job's buffers, or raise."""
        job = self._jobs[job_id]
        if job.flushed_in == self._n_turns:
            return
        # Other streams are about to ask the same, and one request serves them all.
        jobs = {each.plan.id: each for each in self._streams if each.living and each.flushed_in != self._n_turns}
        jobs[job_id] = job
        errors: dict[int, str] = {}
        for rank in self.ranks:
            for failed, error in rank.call(FlushJobs(list(jobs), self._marked_in == self._n_turns)).items():
                errors.setdefault(failed, f"Rank {rank.number}: {error}")
        self._collect_chunks()
        for each in jobs.keys() - errors.keys():
            jobs[each].flushed_in = self._n_turns
        if job_id in errors:
            raise RankError(errors[job_id])

    def forget_prefixes(self) -> None:
        """No later job may reuse what the prefix cache holds now."""
        self._salt_epoch += 1

    def cancel_all(self, error: BaseException) -> None:
        for job in list(self._jobs.values()):
            job.fail(error)

    def abandon_all(self, error: BaseException) -> None:
        self.cancel_all(error)
        self._by_request.clear()
        self.admission.waiting.clear()
        self._started.clear()
        while self._between_steps:
            task = self._between_steps.take()
            if isinstance(task, RankTask):
                task.done.set_exception(error)
        while self._jobs:
            _, job = self._jobs.popitem()
            job.done.set_result(None)

    def _is_all_scheduled(self) -> bool:
        """Whether any further step would be empty. Such a step would hold the GIL while the caller reads its result."""
        generates = any(job.spec.generation for job in self._started.values())
        return not generates and self._core.has_scheduled_all_tokens()

    def _prepare_streams(self) -> None:
        self._streams = [job for job in self._started.values() if job.streams and job.outputs]
        # This turn's tokens are those of the step in flight, which a rank in this process has launched already.
        rank = self.ranks[0]
        if isinstance(rank, LocalRank) and self._core.is_busy():
            rank.call(MarkSteps(bool(self._streams)))
            self._marked_in = self._n_turns

    def _run_between_steps(self, job: Job | RankTask) -> None:
        if isinstance(job, RankTask):
            job.run()
            return
        assert job.direct is not None
        if job.error is not None:
            return
        if not job.opened_on and not self._try(job, partial(self._open, job)):
            return
        try:
            job.n_finished += job.direct.run_piece(self._core.ask_workers)
        except PassError as error:
            job.fail(error.args[0])
        if job.direct.is_paused:
            self._paused.add(job.plan.id)
        elif job.direct.keeps_rows():
            # So that the ranks hold the rows of one job at a time.
            self._between_steps.add_first(job.spec.owner, job)
        elif job.direct.pieces:
            self._between_steps.add(job.spec.owner, job)
            if job.spec.group is not None and job.direct.is_in_order and job.error is None:
                self._try(job, partial(self._land, job))

    def _land(self, job: Job) -> None:
        """A server sends these rows while the next piece runs. Nor do others queue behind pieces that ran ahead."""
        self.flush(job.plan.id)
        job.note_landed()

    def _note_answer(self, job_id: int) -> None:
        self._answered.append(job_id)
        self._wake()

    def _resume_answered(self) -> None:
        while self._answered:
            job_id = self._answered.popleft()
            if job_id in self._paused:
                self._paused.remove(job_id)
                job = self._jobs[job_id]
                self._between_steps.add(job.spec.owner, job)

    def _try(self, job: Job, work: Callable[[], None]) -> bool:
        """An error fails the job alone."""
        try:
            work()
        except EngineDeadError:
            raise
        except Exception as error:
            job.fail(error)
            self._drop(job)
            return False
        return True

    def _open(self, job: Job) -> None:
        self._started[job.plan.id] = job
        if job.loras:
            self._adapters.load(job.loras, {number for each in self._started.values() for number in each.loras})
        for rank in self.ranks:
            if job.readouts:
                job.readouts.send_to(rank)
            buffers = [output.buffers for output in job.outputs] if isinstance(rank, LocalRank) else job.shared
            if job.paged or not rank.shares_memory:
                buffers = None
            if rank.call(OpenJob(job.plan, job.spec.tensors, buffers)):
                job.paged_on.append(rank)
            job.opened_on.append(rank)

    def _try_to_enter(self, job: Job, count: int) -> bool:
        return self._try(job, partial(self._enter_many, job, count))

    def _enter_many(self, job: Job, count: int) -> None:
        if not job.n_entered:
            self._open(job)
            job.salts = cache_salts(job.spec, job.plan.depth, self._salt_epoch)
            job.first_needed = job.spec.first_needed()
        for _ in range(count):
            self._enter(job)

    def _enter(self, job: Job) -> None:
        prompt = job.n_entered
        request = job.requests[prompt]
        name = f"{job.plan.id}.{prompt}"
        self._core.add(name, request, job.plan.id, prompt, job.first_needed[prompt], job.salts[prompt], job.lockstep)
        self._by_request[name] = (job, prompt)
        job.living[prompt] = name
        job.n_entered += 1
        self.admission.enter(request, job)

    def _take_output(self, output: RequestStep) -> None:
        job, prompt = self._by_request[output.request_id]
        request = job.requests[prompt]
        finished = output.finished
        if finished and has_broken_grammar(output, request):
            job.fail(ValueError(f"vLLM could not compile the grammar of prompt {prompt}, or no token could follow it."))
        keep_logprobs(output, request)
        if output.is_unusable and job.salts[prompt].later:
            # Kernels multiply later values by zero, so an edit's NaN may have reached the blocks before it.
            self.forget_prefixes()
        stopped = False
        if job.on_token is not None and job.error is None:
            try:
                tokens = output.new_token_ids
                for token in [*tokens[:-1], NO_TOKEN] if output.is_unusable else tokens:
                    stopped = job.on_token(prompt, token)
                    if stopped:
                        break
            except BaseException as error:
                job.fail(error)
        if finished and not output.new_token_ids:
            job.fail(RuntimeError(f"vLLM ended the request of prompt {prompt} without running it."))
        if finished or stopped:
            self._end(job, [prompt], abort=not finished)
            job.n_finished += 1

    def _end(self, job: Job, prompts: list[int], abort: bool) -> None:
        request_ids = [job.living.pop(prompt) for prompt in prompts]
        for prompt, name in zip(prompts, request_ids, strict=True):
            del self._by_request[name]
            self.admission.leave(job.requests[prompt], job)
        if abort:
            self._core.abort(request_ids)
        # With drafts, vLLM cannot foresee the step in which a request reaches its length.
        if abort or job.plan.takes_drafts:
            job.aborted.update(request_ids)

    def _drop_failed(self) -> None:
        while self._failed:
            job = self._jobs.get(self._failed.popleft())
            if job:
                self._drop(job)

    def _drop(self, job: Job) -> None:
        self.admission.remove(job)
        self._started[job.plan.id] = job
        if job.direct:
            job.direct.pieces.clear()
            self._paused.discard(job.plan.id)
        if job.living:
            self._end(job, list(job.living), abort=True)

    def _is_over(self, job: Job) -> bool:
        if job.direct:
            return not job.direct.pieces
        if job.living or self.admission.is_waiting(job):
            return False
        # Ranks must agree on what a step holds, so a job stays open until its last step has come back.
        return not self._core.is_in_flight(job.aborted)

    def _collect_chunks(self) -> None:
        for rank in self.ranks:
            if any(rank in job.paged_on for job in self._started.values()):
                self._drain(rank)

    def _drain(self, rank: Link) -> None:
        while True:
            chunks = rank.call(DrainRows())
            if not chunks:
                return
            for job_id, capture, site, rows, values in chunks:
                if job_id in self._jobs:
                    buffer = self._jobs[job_id].outputs[capture].buffers[site]
                    buffer[rows] = values.to(buffer.device)

    def _finish(self, job: Job) -> None:
        for rank in job.opened_on:
            error = rank.call(CloseJob(job.plan.id))
            if error:
                self.fail_job(rank.number, job.plan.id, error)
        if job.direct and job.direct.autograd:
            job.direct.autograd.end()
        del self._jobs[job.plan.id]
        del self._started[job.plan.id]
        job.done.set_result(None)
