"""A booted vLLM engine on a thread of its own, so that neither Ctrl-C nor a busy event loop can cut a step short."""

import atexit
import gc
import itertools
import os
import queue
import threading
import warnings
from concurrent.futures import Future
from contextlib import nullcontext, suppress
from pathlib import Path
from typing import Any

import msgspec
import torch

from ..plan.job import KEY, BootSettings
from ..plan.overlay import Overlay, OverlayError, known_overlays, load_overlay
from ..plan.pages import return_free_heap
from ..plan.report import RankReport, StepCounts
from . import internals, options
from .adapters import Adapters
from .boot_check import check_boot
from .buffers import OWN_PAGES_BYTES, Allocator, plain_copy
from .coverage import Catalogue
from .errors import boot_error, summary, trace_of
from .isolation import THREAD_NAME, Isolation, undisturbed_process
from .job import Job, engines_in_user_code
from .loop import Loop
from .ranks import EngineDeadError, connect

_CLOSED = "This bridge is closed."
_FORKED = (
    "This process was forked from one that has a bridge, and an engine does not survive a fork. Run the model in the "
    "parent (for a DataLoader, with num_workers=0), or start the child with 'spawn' and boot a bridge in it."
)
_WRITE_AN_OVERLAY = "Draft an overlay with `tl-vllm new-overlay MODEL`, and pass it as `overlay=`."


class Engine:
    def __init__(self, model: str, overlay: str | Path | None, keywords: dict[str, Any]) -> None:
        chosen = None if overlay is None else load_overlay(overlay)
        if Isolation.is_inherited():
            raise RuntimeError(_FORKED)
        options.check_keywords(keywords)
        self.in_process = options.executor(keywords) == "uni"
        if self.in_process and torch.distributed.is_initialized() and torch.distributed.get_world_size() > 1:
            raise RuntimeError("Inside a torch.distributed job, pass distributed_executor_backend='mp'.")
        self._pid = os.getpid()
        self._cause_of_death: str | None = None
        self._orders: queue.SimpleQueue[Job | None] = queue.SimpleQueue()
        self._ids = itertools.count(1)
        self._stopped: BaseException | None = None
        self._stop_lock = threading.Lock()
        self._isolation = Isolation()
        self._allocator: Allocator | None = None
        self._loop: Loop | None = None
        self._guessed_overlay = False
        self._dtype_notice: str | None = None
        booted: Future[None] = Future()
        self._thread = threading.Thread(
            target=self._live, args=(model, keywords, chosen, booted), name=THREAD_NAME, daemon=True
        )
        atexit.register(self.close)
        try:
            with undisturbed_process(*options.boot_environment(keywords)):
                self._thread.start()
                booted.result()
                self._check()
        except BaseException as error:
            # An interrupted boot cannot be cut short; the thread shuts the engine down when it is through.
            self.close(wait=booted.done())
            if isinstance(error, EngineDeadError) and self._cause_of_death:
                raise RuntimeError(f"vLLM cannot run {model} here: {self._cause_of_death}") from error.__cause__
            if isinstance(error, OverlayError) and self._guessed_overlay:
                kind = self.config.model_config.hf_config.model_type
                raise OverlayError(f"No overlay is known for {kind!r} models. {_WRITE_AN_OVERLAY}\n{error}") from None
            raise
        if self._dtype_notice:
            warnings.warn(self._dtype_notice, stacklevel=3)
        if self._guessed_overlay:
            warnings.warn(
                f"No overlay is known for this model. {self.catalogue.overlay.name!r} fits its structure and "
                "passed the boot check; compare it with Hugging Face by `tl-vllm check-overlay MODEL`.",
                stacklevel=3,
            )

    def submit(self, job: Job, blocking: bool) -> None:
        """Start a job. With `blocking`, its hooks wait for the caller to be in `job.wait`."""
        self.refuse_reentry()
        self._raise_if_stopped()
        assert self._loop is not None and self._allocator is not None
        self._loop.admission.check_alone(job)
        job.plan.id, job.engine, job.runs_hooks_in_caller = next(self._ids), self, blocking
        with torch.inference_mode(False):
            self._allocator.allocate(job)
        with self._stop_lock:
            self._raise_if_stopped()
            self._orders.put(job)

    def run(self, job: Job, show_progress: bool = True) -> None:
        try:
            self.submit(job, blocking=True)
            job.wait(show_progress)
        except BaseException:
            job.cancel()
            raise

    def results(self, job: Job) -> list[dict[str, torch.Tensor]]:
        """A finished job's buffers, each on the device that was asked for."""
        results = []
        for output in job.outputs:
            # Shared pages hold a file descriptor, too scarce a thing to spend on each small cache.
            unshares = job.shared and output.device.type == "cpu"
            results.append(
                {
                    site: plain_copy(x) if unshares and x.nbytes < OWN_PAGES_BYTES else x.to(output.device)
                    for site, x in output.buffers.items()
                }
            )
            output.buffers = {}
        return results

    def flush(self, job: Job) -> None:
        """From `job.on_token`: wait until the rows captured so far can be read."""
        assert self._loop is not None
        self._loop.flush(job)

    def weight(self, name: str) -> torch.Tensor | None:
        """A whole weight, which may be the engine's own memory. None for a bias that the model lacks."""
        self._raise_if_stopped()
        assert self._loop is not None
        first, *others = (self._loop.ranks[rank] for rank in self.catalogue.ranks_of_weight[name])
        tensor, axis, total = first.call("weight", name)
        if tensor is not None and total is not None and tensor.shape[axis] < total:
            tensor = torch.cat([tensor, *(rank.call("weight", name)[0] for rank in others)], dim=axis)
            # With fewer KV heads than ranks, neighbours hold the same head.
            tensor = tensor[(slice(None),) * axis + (slice(None, None, tensor.shape[axis] // total),)]
        return None if tensor is None else tensor.to(self.device)

    def step_counts(self) -> StepCounts:
        self._raise_if_stopped()
        assert self._loop is not None
        return msgspec.structs.replace(self._loop.ranks[-1].call("counts", returns=StepCounts))

    def is_stopped(self) -> bool:
        return self._stopped is not None

    def refuse_reentry(self) -> None:
        if self in engines_in_user_code() or threading.current_thread() is self._thread:
            raise RuntimeError(
                "A hook cannot run or close its own bridge, which is waiting for that hook. It may read weights."
            )

    def close(self, wait: bool = True) -> None:
        if os.getpid() != self._pid:
            return
        self._stop(EngineDeadError(_CLOSED))
        if wait and self._thread.is_alive():
            self._thread.join()

    def _stop(self, reason: BaseException) -> None:
        with self._stop_lock:
            self._stopped = self._stopped or reason
            self._orders.put(None)
        if loop := self._loop:
            loop.cancel_all(reason)

    def _raise_if_stopped(self) -> None:
        if os.getpid() != self._pid:
            raise RuntimeError(_FORKED)
        if self._stopped is not None:
            raise EngineDeadError(str(self._stopped))

    def _check(self) -> None:
        model = self.config.model_config
        room = min(self.n_ctx, self.step_tokens)
        self.coverage = check_boot(self.catalogue, lambda job: self.run(job, False), model.get_vocab_size(), room)

    # The rest runs on the engine's thread.

    def _live(self, model: str, given: dict[str, Any], chosen: Overlay | None, booted: Future[None]) -> None:
        core = None
        self._isolation.join()
        try:
            with self._isolation.entered():
                core = self._configure(model, given, chosen)
                self._boot(core)
        except BaseException as error:
            booted.set_exception(boot_error(error))
        else:
            booted.set_result(None)
            self._serve()
        finally:
            self._shut_down(core)

    def _configure(self, name: str, given: dict[str, Any], chosen: Overlay | None) -> internals.Core:
        engine_options, self._dtype_notice = options.engine_options(name, given)
        self.config = internals.make_config(engine_options, fit_context=given.get("max_model_len") in (None, -1))
        model = self.config.model_config
        if model.runner_type != "generate" or model.is_encoder_decoder:
            raise NotImplementedError(f"{model.model} is not a decoder-only model that generates text.")
        overlays = [chosen] if chosen else self._candidates()
        settings = BootSettings(overlays, self.in_process, options.sizes_own_kv_cache(given))
        self.config.additional_config[KEY] = msgspec.to_builtins(settings)
        return internals.Core(self.config)

    def _candidates(self) -> list[Overlay]:
        model = self.config.model_config
        kinds = {model.hf_config.model_type, model.hf_text_config.model_type}
        overlays = known_overlays()
        known = [each for each in overlays if kinds & set(each.model_types) and each.applies_to(model.hf_text_config)]
        self._guessed_overlay = not known
        return known or overlays

    def _boot(self, core: internals.Core) -> None:
        core.start()
        self._loop = loop = Loop(core, self._isolation.entered if self.in_process else nullcontext)
        loop.ranks = connect(core, loop.serve_hook, self._isolation)
        reports = [rank.call("describe", returns=RankReport) for rank in loop.ranks]
        model = self.config.model_config
        self.catalogue = Catalogue(reports, model.get_total_num_hidden_layers())
        self.n_ctx: int = model.max_model_len - 1
        self.step_tokens = core.capacity().step_tokens
        self.adapters = Adapters(self.config.lora_config)
        on_gpu = options.device_type() == "cuda" and torch.cuda.is_available()
        is_here = self.config.parallel_config.distributed_executor_backend != "ray"
        self.device = torch.device(reports[0].device if is_here else "cuda:0" if on_gpu else "cpu")
        sharing = [] if self.in_process else [rank for rank in loop.ranks if rank.shares_memory]

        def forget(inodes: list[int]) -> None:
            for rank in sharing:
                rank.call("forget", inodes)

        self._allocator = Allocator(
            self.catalogue.sites, self.device if self.in_process else None, forget if sharing else None
        )

    def _serve(self) -> None:
        loop = self._loop
        assert loop is not None
        try:
            while self._stopped is None or not loop.is_idle():
                self._take_orders(loop, wait=loop.is_idle())
                loop.turn()
        except BaseException as error:
            failures = sorted(rank.failure for rank in loop.ranks if rank.failure)
            self._cause_of_death = failures[0].cause if failures else summary(error)
            death = EngineDeadError(f"The engine has died ({self._cause_of_death}). Boot a new bridge.")
            death.__cause__ = trace_of(error)
            self._stop(death)
        self._take_orders(loop, wait=False)
        assert self._stopped is not None
        loop.abandon_all(self._stopped)

    def _take_orders(self, loop: Loop, wait: bool) -> None:
        with suppress(queue.Empty):
            while True:
                if job := self._orders.get(block=wait):
                    loop.add(job)
                wait = False
        if self._stopped is not None:
            loop.cancel_all(self._stopped)

    def _shut_down(self, core: internals.Core | None) -> None:
        for rank in self._loop.ranks if self._loop else ():
            rank.disconnect()
        self._loop = None
        keep_default_group = self._isolation.depart()
        if core is not None:
            with self._isolation.entered():
                core.shut_down(keep_default_group)
        del self._isolation
        if self._allocator is not None:
            self._allocator.close()
        gc.collect()
        return_free_heap()
        if torch.cuda.is_initialized():
            torch.cuda.empty_cache()
        # Last, because Python must wait for this thread: to exit while it is inside torch aborts the process.
        atexit.unregister(self.close)
