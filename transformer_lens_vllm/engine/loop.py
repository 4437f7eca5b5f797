"""The one loop that steps vLLM, for blocking and async calls alike. Only the engine's thread runs this."""

from collections import OrderedDict, deque
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from functools import partial

import torch

from ..protocol.backend import Spans
from .admission import Admission
from .internals.core import Core
from .job import Job
from .ranks import EngineDeadError, Link, LocalRank
from .salts import cache_salts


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


class Loop:
    """Feeds jobs' requests to vLLM, steps it, and closes the jobs that are over."""

    def __init__(self, core: Core, isolated: Callable[[], AbstractContextManager[object]]) -> None:
        self.ranks: list[Link] = []
        self.admission = Admission(core)
        self._core = core
        self._isolated = isolated
        self._runs: dict[int, _Run] = {}
        # A turn looks only at the jobs that have started or failed, however many wait.
        self._waiting: OrderedDict[int, _Run] = OrderedDict()
        self._started: dict[int, _Run] = {}
        self._failed: deque[int] = deque()
        self._by_request: dict[str, tuple[_Run, int]] = {}
        self._loaded_loras: set[int] = set()
        self._salt_epoch = 0

    def serve_hook(self, job: int, hook: int, spans: Spans, rows: torch.Tensor) -> torch.Tensor | None:
        run = self._runs.get(job)
        return run.job.call_back(hook, spans, rows) if run else None

    def add(self, job: Job) -> None:
        self._runs[job.plan.id] = self._waiting[job.plan.id] = _Run(job)
        job.when_failed(partial(self._failed.append, job.plan.id))

    def is_idle(self) -> bool:
        return not self._runs and not self._core.is_busy()

    def turn(self) -> None:
        """Admit, run one step, and finish whatever is over."""
        outputs = []
        with self._isolated():
            self._drop_failed()
            self._admit()
            if self._core.is_busy() or any(run.living for run in self._started.values()):
                careful = any(run.living and run.job.one_step_at_a_time for run in self._started.values())
                outputs = self._core.step(careful)
        # Outside the isolation, because a stopping criterion may call another bridge.
        for output in outputs:
            self._take_output(output.request_id, output.new_token_ids, output.finished)
        self._drop_failed()
        self._collect_chunks()
        for run in [run for run in self._started.values() if self._is_over(run)]:
            self._finish(run)

    def flush(self, job: int) -> None:
        """Make sure that the rows of every step that has come back are in the job's buffers."""
        for rank in self._runs[job].opened_on:
            rank.call("flush", job)
        self._collect_chunks()

    def cancel_all(self, error: BaseException) -> None:
        for run in list(self._runs.values()):
            run.job.fail(error)

    def abandon_all(self, error: BaseException) -> None:
        self.cancel_all(error)
        for jobs in (self._by_request, self._waiting, self._started):
            jobs.clear()
        while self._runs:
            self._runs.popitem()[1].job.done.set_result(None)

    def _admit(self) -> None:
        while self._waiting:
            run = next(iter(self._waiting.values()))
            job = run.job
            lockstep_is_running = any(other.living and other.job.lockstep for other in self._started.values())
            count = self.admission.how_many(job, run.n_entered, lockstep_is_running)
            try:
                if count and not run.n_entered:
                    self._open(run)
                for _ in range(count):
                    self._enter(run)
            except EngineDeadError:
                raise
            except Exception as error:
                job.fail(error)
                self._drop(run)
                continue
            if run.n_entered < len(job.requests):
                return
            del self._waiting[job.plan.id]

    def _open(self, run: _Run) -> None:
        job = run.job
        self._started[job.plan.id] = run
        for lora in {request.lora.lora_int_id: request.lora for request in job.requests if request.lora}.values():
            # Loaded now, because an adapter that fails to load inside a step would end the engine.
            if lora.lora_int_id not in self._loaded_loras:
                self._core.load_lora(lora)
                self._loaded_loras.add(lora.lora_int_id)
        run.salts = cache_salts(job.plan, job.tensors, self._salt_epoch)
        run.first_needed = job.plan.first_needed()
        for rank in self.ranks:
            buffers = [output.buffers for output in job.outputs] if isinstance(rank, LocalRank) else job.shared
            if rank.call("open", job.plan, job.tensors, buffers if rank.shares_memory and not job.paged else None):
                run.paged_on.append(rank)
            run.opened_on.append(rank)

    def _enter(self, run: _Run) -> None:
        job_id, prompt = run.job.plan.id, run.n_entered
        request = run.job.requests[prompt]
        name = f"{job_id}.{prompt}"
        self._core.add(name, request, job_id, prompt, run.first_needed[prompt], run.salts[prompt])
        run.living[prompt], self._by_request[name] = name, (run, prompt)
        run.n_entered += 1
        self.admission.enter(request)

    def _take_output(self, name: str, tokens: list[int], finished: bool) -> None:
        run, prompt = self._by_request[name]
        job, stopped = run.job, False
        if job.on_token is not None and job.error is None:
            try:
                for token in tokens:
                    stopped = stopped or job.on_token(prompt, token)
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
            self.admission.leave(run.job.requests[prompt])
        if abort:
            self._core.abort(request_ids)
            run.aborted.update(request_ids)

    def _drop_failed(self) -> None:
        while self._failed:
            if run := self._runs.get(self._failed.popleft()):
                self._drop(run)

    def _drop(self, run: _Run) -> None:
        self._waiting.pop(run.job.plan.id, None)
        self._started[run.job.plan.id] = run
        if run.living:
            self._end(run, list(run.living), abort=True)

    def _is_over(self, run: _Run) -> bool:
        # Ranks must agree on what a step holds, so a job stays open until its last step has come back.
        return not run.living and run.job.plan.id not in self._waiting and not self._core.is_in_flight(run.aborted)

    def _collect_chunks(self) -> None:
        for rank in self.ranks:
            if any(rank in run.paged_on for run in self._started.values()):
                while chunks := rank.call("drain"):
                    for job_id, capture, site, rows, values in chunks:
                        if job_id in self._runs:
                            buffer = self._runs[job_id].job.outputs[capture].buffers[site]
                            buffer[rows] = values.to(buffer.device)

    def _finish(self, run: _Run) -> None:
        job = run.job
        for rank in run.opened_on:
            if error := rank.call("close", job.plan.id):
                job.fail(RuntimeError(f"Rank {rank.number}: {error}"))
                self._salt_epoch += 1
        del self._runs[job.plan.id], self._started[job.plan.id]
        job.done.set_result(None)
