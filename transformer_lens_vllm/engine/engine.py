"""A booted vLLM engine on a thread of its own, so that neither Ctrl-C nor a busy event loop can cut a step short."""

import atexit
import gc
import itertools
import os
import queue
import threading
import warnings
from concurrent.futures import Future
from contextlib import ExitStack, nullcontext, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import msgspec
import torch

from .._utils.memory import return_free_memory
from ..protocol.backend import CLOSED, IN_HOOK, EngineDeadError, StepCounts
from ..protocol.model_info import ModelInfo
from ..protocol.overlay import load_overlay
from ..protocol.ranks import RankReport
from ..protocol.spec import RankPlan
from ..transport.hook_autograd import HookAutograd
from ..transport.messages import CountSteps
from ..transport.rank_messages import DescribeRank, ForgetPages, ReleaseAutogradGraph, SendGradient, TakeGradient
from ..vllm_compat.engine.core import Core
from ..vllm_compat.engine.isolation import THREAD_NAME, Isolation, undisturbed_process
from .boot import options
from .boot.check import check_boot
from .boot.configuration import Configuration, OverlayChoice
from .boot.describe import describe_lanes, describe_model
from .boot.direct_check import direct_problem
from .boot.draft_check import check_drafts
from .boot.sharing_check import check_sharing
from .boot.stages import Stage, showing_stages
from .errors import boot_error, summary, trace_of
from .job import Allocator, Job, engines_in_user_code
from .ranks import connect
from .scheduling.lanes import DirectRun, Lanes
from .scheduling.loop import Loop, RankTask

_FORKED = (
    "This process was forked from one that has a bridge, and an engine does not survive a fork. Run the model in the "
    "parent (for a DataLoader, with num_workers=0), or start the child with 'spawn' and boot a bridge in it."
)


class _CrashError(EngineDeadError):
    """The engine has stopped without being closed."""

    def __init__(self, reason: str) -> None:
        super().__init__(f"The engine has died ({reason}). Boot a new bridge.")
        self.reason = reason

    def __reduce__(self) -> tuple[type, tuple[str]]:
        return type(self), (self.reason,)


@dataclass(frozen=True)
class Runtime:
    """What a boot makes on the engine's thread, and hands over whole."""

    configuration: Configuration
    reports: list[RankReport]
    info: ModelInfo
    lanes: Lanes
    loop: Loop
    allocator: Allocator


class Engine:
    """Owns the thread on which vLLM boots, steps and shuts down, and takes jobs for it from any other."""

    def __init__(self, model: str, overlay: str | Path | OverlayChoice | None, keywords: dict[str, Any]) -> None:
        chosen = overlay
        if not isinstance(chosen, OverlayChoice):
            chosen = OverlayChoice(None if chosen is None else load_overlay(chosen))
        if Isolation.is_inherited():
            raise RuntimeError(_FORKED)
        options.check_keywords(keywords)
        self._in_process = options.executor(keywords) == "uni"
        if self._in_process and torch.distributed.is_initialized() and torch.distributed.get_world_size() > 1:
            raise RuntimeError("Inside a torch.distributed job, pass distributed_executor_backend='mp'.")
        # Whether no code of a user's runs in this process, as in a server.
        self.owns_process = False
        self._pid = os.getpid()
        self._inbox: queue.SimpleQueue[Job | RankTask | None] = queue.SimpleQueue()
        self._ids = itertools.count(1)
        self._booted: Future[Runtime] = Future()
        # Its result is the first reason to stop.
        self._stopped: Future[EngineDeadError] = Future()
        self._stop_lock = threading.Lock()
        self._thread = threading.Thread(
            target=self._run_thread, args=(model, keywords, chosen), name=THREAD_NAME, daemon=True
        )
        atexit.register(self.close)
        try:
            with undisturbed_process(*options.boot_environment(keywords)), showing_stages() as self._begin:
                self._thread.start()
                self.runtime = runtime = self._booted.result()
                self._begin(Stage.CHECK)
                ranks = runtime.loop.ranks
                check_boot(runtime.info, runtime.reports, ranks, self.run, runtime.configuration.is_inferred)
                if runtime.info.limits.drafts:
                    check_drafts(runtime.info, self.run, self.step_counts)
                support = runtime.lanes.support
                support.why_not = support.why_not or direct_problem(runtime.info, self.run, gradients=False)
                check_sharing(support, runtime.info, self.run)
        except BaseException as error:
            # An interrupted boot cannot be cut short; the thread shuts the engine down when it is through.
            self.close(wait=self._booted.done())
            if isinstance(error, EngineDeadError):
                death = self._stopped.result()
                if isinstance(death, _CrashError):
                    raise RuntimeError(f"vLLM cannot run {model} here: {death.reason}") from error.__cause__
            raise
        for notice in runtime.configuration.notices:
            warnings.warn(notice, stacklevel=4)

    def submit(self, job: Job, blocking: bool) -> None:
        """Start a job. With `blocking`, its hooks wait for the caller to be in `job.wait`."""
        if job.lockstep:
            problem = self.runtime.loop.admission.why_not_alone(job.requests)
            if problem:
                raise ValueError(problem)
        job.engine = self
        job.runs_hooks_in_caller = blocking
        job.plan.id = next(self._ids)
        job.plan.may_record = blocking or self.owns_process or not self._in_process
        with torch.inference_mode(False):
            self.runtime.allocator.allocate(job)
            if job.plan.is_direct:
                job.direct = self._direct_run(job.plan)
        try:
            with self._stop_lock:
                self.raise_if_stopped()
                self._inbox.put(job)
        except BaseException:
            # After Ctrl-C, nobody would wait for it.
            job.cancel()
            raise

    def run(self, job: Job) -> None:
        self.submit(job, blocking=True)
        job.wait()

    def _direct_run(self, plan: RankPlan) -> DirectRun:
        device = torch.device(self.runtime.info.device)
        stream = None
        if self._in_process and device.type == "cuda":
            stream = torch.cuda.current_stream(device)
        autograd = None
        if plan.spec.gradients and not self._in_process:
            autograd = HookAutograd(partial(self._send_back, plan.id), partial(self._release_autograd, plan.id))
        plan.pieces = plan.pieces or self.runtime.lanes.pieces(plan.spec)
        plan.graph_from = self.runtime.lanes.graph_from(plan.spec)
        return DirectRun(plan, self.runtime.info, stream, autograd)

    def _send_back(self, job: int, stage: int, cut: int, gradient: torch.Tensor | None, resumes: bool) -> torch.Tensor:
        """Take a gradient through the model from one hook to the one before, on ranks in other processes."""
        places = zip(self.runtime.loop.ranks, self.runtime.info.ranks, strict=True)
        ranks = [rank for rank, place in places if place.pp_rank == stage]

        def work() -> torch.Tensor | None:
            for rank in ranks:
                rank.call(SendGradient(job, cut, given if rank is ranks[0] else None, resumes))
            reached = [rank.call(TakeGradient(job)) for rank in ranks]
            return reached[0]

        self.refuse_reentry()
        given = None if gradient is None else gradient.cpu()
        return self.start(RankTask(work)).result()

    def start(self, task: RankTask) -> Future[Any]:
        with self._stop_lock:
            self.raise_if_stopped()
            self._inbox.put(task)
        return task.done

    def _release_autograd(self, job: int) -> None:
        """A garbage collection may call this on any thread, so it takes no lock."""
        self._inbox.put(RankTask(lambda: [rank.call(ReleaseAutogradGraph(job)) for rank in self.runtime.loop.ranks]))

    def step_counts(self) -> StepCounts:
        self.raise_if_stopped()
        return msgspec.structs.replace(self.runtime.loop.ranks[-1].call(CountSteps()))

    def check_workers(self) -> None:
        """Stop if a worker has died. Without this, an idle engine would learn of that from its next job."""
        if self.runtime.loop.has_lost_a_worker():
            self._stop(_CrashError("a worker's process has ended"))

    def is_stopped(self) -> bool:
        return self._stopped.done()

    def require_ready(self) -> None:
        self.refuse_reentry()
        self.raise_if_stopped()

    def is_in_hook(self) -> bool:
        return self in engines_in_user_code() or threading.current_thread() is self._thread

    def refuse_reentry(self) -> None:
        if self.is_in_hook():
            raise RuntimeError(IN_HOOK)

    def close(self, wait: bool = True) -> None:
        if os.getpid() != self._pid:
            return
        self._stop(EngineDeadError(CLOSED))
        if wait and self._thread.is_alive():
            self._thread.join()

    def _stop(self, reason: EngineDeadError) -> None:
        with self._stop_lock:
            if not self._stopped.done():
                self._stopped.set_result(reason)
            self._inbox.put(None)
        if self._booted.done() and not self._booted.exception():
            self._booted.result().loop.cancel_all(reason)

    def raise_if_stopped(self) -> None:
        if os.getpid() != self._pid:
            raise RuntimeError(_FORKED)
        if self._stopped.done():
            raise EngineDeadError(str(self._stopped.result()))

    # The rest runs on the engine's thread.

    def _run_thread(self, name: str, given: dict[str, Any], chosen: OverlayChoice) -> None:
        isolation = Isolation()
        isolation.join()
        # Whatever a boot gets as far as making is shut down again, in the reverse order.
        with ExitStack() as cleanup:
            # Last, because Python must wait for this thread: to exit while it is inside torch aborts the process.
            cleanup.callback(atexit.unregister, self.close)
            cleanup.callback(return_free_memory)
            cleanup.callback(gc.collect)
            cleanup.callback(isolation.release)
            cleanup.callback(isolation.depart)
            try:
                with isolation.entered():
                    configuration = Configuration.of(name, given, chosen, self._begin)
                    runtime = self._boot(name, configuration, isolation, cleanup)
            except BaseException as error:
                self._booted.set_exception(boot_error(error))
            else:
                self._booted.set_result(runtime)
                self._serve(runtime.loop)

    def _boot(self, name: str, configuration: Configuration, isolation: Isolation, cleanup: ExitStack) -> Runtime:
        core = Core(configuration.vllm)
        after_core = cleanup.enter_context(ExitStack())
        cleanup.callback(_shut_down, core, isolation)
        core.start(self._begin)
        loop = Loop(core, isolation.entered if self._in_process else nullcontext, partial(self._inbox.put, None))
        loop.ranks = connect(core, loop, isolation)
        for rank in loop.ranks:
            cleanup.callback(rank.disconnect)
        reports = [rank.call(DescribeRank()) for rank in loop.ranks]
        info = describe_model(name, configuration.vllm, reports, core.capacity().step_tokens)
        sharing = [] if self._in_process else [rank for rank in loop.ranks if rank.shares_memory]

        def forget(inodes: list[int]) -> None:
            for rank in sharing:
                rank.call(ForgetPages(inodes))

        allocator = Allocator(
            info, torch.device(info.device) if self._in_process else None, forget if sharing else None
        )
        after_core.callback(allocator.close)
        return Runtime(
            configuration, reports, info, describe_lanes(configuration.vllm, reports, info, core), loop, allocator
        )

    def _serve(self, loop: Loop) -> None:
        try:
            while not (self._stopped.done() and loop.is_idle()):
                self._take_jobs(loop, wait=not loop.has_work())
                loop.turn()
        except BaseException as error:
            failures = sorted(rank.failure for rank in loop.ranks if rank.failure)
            death = _CrashError(failures[0].cause if failures else summary(error))
            death.__cause__ = trace_of(error)
            self._stop(death)
        self._take_jobs(loop, wait=False)
        loop.abandon_all(self._stopped.result())

    def _take_jobs(self, loop: Loop, wait: bool) -> None:
        with suppress(queue.Empty):
            while True:
                job = self._inbox.get(block=wait)
                if isinstance(job, RankTask) and job.alone and not self._stopped.done():
                    loop.run_alone(job)
                elif job:
                    loop.add(job)
                del job
                wait = False
        if self._stopped.done():
            loop.cancel_all(self._stopped.result())


def _shut_down(core: Core, isolation: Isolation) -> None:
    keep_default_group = isolation.depart()
    with isolation.entered():
        core.shut_down(keep_default_group)
