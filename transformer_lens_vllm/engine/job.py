"""A job in the engine: its spec, the buffers that will be the user's tensors, and its progress."""

import asyncio
import queue
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property, partial
from itertools import repeat
from math import prod
from typing import Any, Literal

import torch

from .._utils.memory import require_memory
from .._utils.pages import Pages, SharedTensor, tensor_on
from .._utils.tensors import dtype_named
from ..protocol.backend import Callback, Spans
from ..protocol.model_info import ModelInfo
from ..protocol.ranks import PAUSED_ANSWER
from ..protocol.sites import ID_SITES, SAMPLER, has_key_axis
from ..protocol.spec import JobSpec, RankPlan
from ..vllm_compat.names import LoRARequest
from .page_pool import PagePool, close_all, pinned_pages, shared_pages
from .ranks import Link
from .readouts import ReadoutUpload
from .scheduling.lanes import DirectRun, pausing_callbacks
from .scheduling.request import Request, requests_of
from .scheduling.salts import Salt

# A larger tensor has pages of its own, so that keeping it keeps nothing else.
OWN_PAGES_BYTES = 16 * 2**20
_ALIGNMENT = 256
_SMALLER_CAPTURE = (
    "Ask for less with names_filter or pos_slice, pass fewer prompts, or stream with iter_activations or harvest"
)
_FEWER_LOGITS = "Pass a names_filter and return_type=None or 'loss', use positions or logit_tokens, or fewer prompts"
# What `on_token` is given where the logits left nothing to sample.
NO_TOKEN = -1
_running_user_code = threading.local()


@dataclass
class CaptureBuffers:
    """The buffers that one capture fills: `n_rows` for each of its sites."""

    n_rows: int
    device: torch.device
    buffers: dict[str, torch.Tensor] = field(default_factory=dict)


def engines_in_user_code() -> list[object]:
    """The engines whose hooks this thread is inside."""
    return _running_user_code.__dict__.setdefault("engines", [])


class Job:
    """A validated `JobSpec`, from its submission until the ranks have let go of its buffers."""

    def __init__(
        self,
        spec: JobSpec,
        info: ModelInfo,
        callbacks: Sequence[Callback],
        loras: dict[int, LoRARequest],
        is_direct: bool = False,
    ) -> None:
        """`loras` has the adapter of each prompt that has one."""
        self.spec = spec
        self.callbacks = list(callbacks)
        self.loras = {lora.lora_int_id: lora for lora in loras.values()}
        self.plan = RankPlan.of(spec, info.n_layers, is_direct)
        self.requests: list[Request] = []
        if is_direct:
            self.plan.lora_ids = _lora_ids(loras, len(spec.prompts))
            if spec.group is not None:
                self.plan.pausing = pausing_callbacks(spec, info)
        else:
            self.requests = requests_of(spec, loras)
        if info.limits.drafts:
            self.plan.takes_drafts = _takes_drafts(spec, info)
            for request in () if self.plan.takes_drafts else self.requests:
                request.drafts = repeat([])
        self.outputs: list[CaptureBuffers] = []
        for capture in spec.captures:
            # Rows that are to be reduced stay where the model is.
            device = info.device if capture.reduction else capture.device
            self.outputs.append(CaptureBuffers(capture.n_rows(), torch.device(device)))
        self.lockstep = not is_direct and bool(spec.hooked_sites())
        self.one_step_at_a_time = self.lockstep or SAMPLER in spec.writes
        self.streams = spec.generation is not None and spec.generation.streams
        self.readouts: ReadoutUpload | None = None
        # Is given a prompt's number and its next token on the engine's thread, and ends that request by returning True.
        self.on_token: Callable[[int, int], bool] | None = None

        # Set as it is submitted.
        self.engine: object = None
        self.direct: DirectRun | None = None
        self.shared: list[dict[str, SharedTensor]] | None = None
        # Whether no rank can write to the buffers, so that the loop fills them.
        self.paged = False
        self.runs_hooks_in_caller = False
        # Runs on the caller's thread, once a pass that pauses has its answer.
        self.on_answer: Callable[[], None] = lambda: None

        # Only the loop writes these.
        self.n_entered = 0
        self.n_finished = 0
        self.n_landed = 0
        self.salts: list[Salt] = []
        self.first_needed: list[int] = []
        # Prompt -> vLLM's id, while its request is in the scheduler.
        self.living: dict[int, str] = {}
        # vLLM's ids of requests that we ended, which a step in flight may still hold.
        self.aborted: set[str] = set()
        self.opened_on: list[Link] = []
        # Ranks that cannot reach the buffers, and hold its rows until they are drained.
        self.paged_on: list[Link] = []
        # The turn of its latest flush, which serves every token of that turn.
        self.flushed_in = -1

        self.done: Future[None] = Future()
        self.error: BaseException | None = None
        self._failure: Future[None] = Future()
        # Reentrant, because a garbage collection may cancel the job at any moment.
        self._fail_lock = threading.RLock()
        self._mailbox: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._replies: queue.SimpleQueue[torch.Tensor | None] = queue.SimpleQueue()
        # A rank stops waiting for its hook when the job fails.
        self.when_failed(partial(self._replies.put, None))
        # Nothing may cancel `done`: it alone says that the ranks have let go of the buffers.
        self.done.set_running_or_notify_cancel()
        mailbox = self._mailbox
        self.done.add_done_callback(lambda _: mailbox.put(None))

    def fail(self, error: BaseException) -> None:
        """Have the engine drop the job's requests. The first error is the one that the caller gets."""
        with self._fail_lock:
            if self.error is None:
                self.error = error
        with suppress(InvalidStateError):
            self._failure.set_result(None)

    def when_failed(self, notify: Callable[[], None]) -> None:
        self._failure.add_done_callback(lambda _: notify())

    def cancel(self) -> None:
        self.fail(RuntimeError("The call was cancelled."))

    def call_back(self, hook: int, spans: Spans, rows: torch.Tensor) -> torch.Tensor | Literal[False] | None:
        """Run user code for a waiting worker. In a blocking call it runs on the caller's thread, like the rest."""
        answer = None
        if self.error is None:
            answer = self._answer(hook, spans, rows)
        if self.error is not None and self.direct:
            return False
        return answer

    def _answer(self, hook: int, spans: Spans, rows: torch.Tensor) -> torch.Tensor | None:
        if hook == PAUSED_ANSWER:
            return self._replies.get()
        pauses = hook in self.plan.pausing
        runs_anywhere = hook >= 0 and getattr(self.callbacks[hook], "runs_anywhere", False)
        if not pauses and (runs_anywhere or not self.runs_hooks_in_caller):
            with torch.inference_mode(False):
                return self._run(hook, spans, rows)
        run: Callable[..., torch.Tensor | None] = self._run
        if rows.is_cuda:
            run = partial(self._run_on_stream, torch.cuda.current_stream(rows.device))
        self._mailbox.put(lambda: self._replies.put(run(hook, spans, rows)))
        if pauses:
            self._mailbox.put(self.on_answer)
            return None
        return self._replies.get()

    def _run_on_stream(self, stream: torch.cuda.Stream, hook: int, spans: Spans, rows: torch.Tensor) -> Any:
        """The rows were made on `stream`, which will read the answer."""
        own = torch.cuda.current_stream(stream.device)
        if own == stream:
            return self._run(hook, spans, rows)
        self._turn.record(stream)
        own.wait_event(self._turn)
        answer = self._run(hook, spans, rows)
        self._turn.record(own)
        stream.wait_event(self._turn)
        if answer is not None and answer.is_cuda:
            answer.record_stream(stream)
        return answer

    @cached_property
    def _turn(self) -> torch.cuda.Event:
        return torch.cuda.Event()

    def _run(self, hook: int, spans: Spans, rows: torch.Tensor) -> torch.Tensor | None:
        engines_in_user_code().append(self.engine)
        try:
            # A backward pass inside a hook stays on this thread, where a call to the waiting engine is refused.
            with torch.autograd.set_multithreading_enabled(False):
                if self.direct:
                    answer = self.direct.call_back(self.callbacks, hook, spans, rows)
                else:
                    answer = self.callbacks[hook](spans, rows)
            if answer is not None and not rows.is_cuda:
                # Another thread will send it, from another stream.
                answer = answer.cpu()
            return answer
        except BaseException as error:
            self.fail(error)
            return None
        finally:
            engines_in_user_code().pop()

    def wait(self, on_progress: Callable[[int], None] | None = None) -> None:
        """Block until the job is over, and raise its error. An interrupt cancels it."""
        self.wait_until_over(on_progress)
        self._raise_error()

    def wait_until_over(self, on_progress: Callable[[int], None] | None) -> None:
        try:
            while not self.done.done():
                with suppress(queue.Empty):
                    task = self._mailbox.get(timeout=0.2)
                    if task:
                        task()
                if on_progress is not None:
                    on_progress(self.n_finished)
        except BaseException:
            self.cancel()
            raise

    def note_landed(self) -> None:
        """The rows of the prompts that have finished are in their buffers, and the caller may want them now."""
        self.n_landed = self.n_finished
        self._mailbox.put(None)

    def release(self) -> None:
        """Once it is over: let go of its results, and of any hook's rows that nobody came for."""
        for output in self.outputs:
            output.buffers = {}
        for waiting in (self._mailbox, self._replies):
            with suppress(queue.Empty):
                while True:
                    waiting.get_nowait()
        if self.error is not None:
            # If nobody came for a hook's error, its frames and this job would keep each other, and the hook's rows.
            self.error.__traceback__ = self.error.__context__ = self.error.__cause__ = None

    async def finished(self) -> None:
        try:
            await asyncio.wrap_future(self.done)
        except BaseException:
            self.cancel()
            raise
        self._raise_error()

    def _raise_error(self) -> None:
        if self.error is not None:
            # The error's traceback will hold this job, and should not hold its memory.
            for output in self.outputs:
                output.buffers = {}
            raise self.error


def _takes_drafts(spec: JobSpec, info: ModelInfo) -> bool:
    """Python must see no rejected draft, and a pattern must keep none among its keys."""
    if spec.generation is None or spec.hooked_sites() or any(map(has_key_axis, spec.sites())):
        return False
    sampler = spec.generation.sampler
    # The CPU's sampler would give a seed other tokens, and hold to `min_tokens` for too long.
    if sampler.structured_outputs or (info.device == "cpu" and (sampler.temperature or sampler.min_tokens)):
        return False
    # Drafts are judged by the ids that the model was given.
    return spec.writes.keys().isdisjoint((SAMPLER, *ID_SITES))


def _lora_ids(loras: dict[int, LoRARequest], n_prompts: int) -> list[int]:
    ids = [0] * n_prompts
    for prompt, lora in loras.items():
        ids[prompt] = lora.lora_int_id
    return ids


@dataclass
class BufferSpec:
    """The buffer of one site, or of one part of a readout, in one capture."""

    capture: int
    site: str
    shape: tuple[int, ...]
    dtype: str

    def __post_init__(self) -> None:
        self.size = -(-prod(self.shape) * dtype_named(self.dtype).itemsize // _ALIGNMENT) * _ALIGNMENT


class Allocator:
    """Gives a job buffers that its ranks can write to directly, where there are such."""

    def __init__(
        self, info: ModelInfo, worker_device: torch.device | None, forget: Callable[[list[int]], None] | None
    ) -> None:
        """`worker_device` is that of a rank in this process. `forget` makes ranks that share our memory unmap pages."""
        self._info = info
        self._worker_device = worker_device
        self._forget = forget
        self._pool: PagePool | None = None
        if forget is not None:
            self._pool = PagePool(shared_pages, self._unshare)
        elif worker_device is not None and worker_device.type == "cuda":
            self._pool = PagePool(partial(pinned_pages, worker_device), close_all)

    def allocate(self, job: Job) -> None:
        """Fill in `job.outputs`, and `job.shared` if other processes can write to them."""
        if job.spec.generation is None:
            self._require_room_for_logits(job)
        on_host: list[BufferSpec] = []
        on_device: list[BufferSpec] = []
        needs: dict[torch.device, int] = {}
        for number, capture in enumerate(job.spec.captures):
            output = job.outputs[number]
            contents = capture.row_contents(self._info, job.spec.n_keys)
            specs = [
                BufferSpec(number, name, (output.n_rows, *shape), dtype) for name, (shape, dtype) in contents.items()
            ]
            devices = {output.device}
            if output.device.type == "cuda" and output.device == self._worker_device:
                on_device += specs
            else:
                on_host += specs
                devices.add(torch.device("cpu"))
            for device in devices:
                needs[device] = needs.get(device, 0) + sum(wanted.size for wanted in specs)
        for device, size in needs.items():
            remedy = _SMALLER_CAPTURE
            if device.type == "cuda":
                remedy += ", or pass device='cpu'"
            require_memory(size, device, "This capture", remedy, self._pool.idle_bytes if self._pool else int)
        self._allocate_plain(job, on_device, self._worker_device)
        if on_device and not job.plan.is_direct:
            # The engine's stream will write to memory that kernels on the caller's may still be using.
            torch.cuda.current_stream(self._worker_device).synchronize()
        if self._pool is None or not on_host:
            self._allocate_plain(job, on_host, torch.device("cpu"))
            return
        try:
            self._allocate_pooled(job, on_host, self._pool)
        except OSError:
            # With too little shared or pinned memory, rows travel as they do between hosts.
            job.paged = True
            self._allocate_plain(job, on_host, torch.device("cpu"))

    def close(self) -> None:
        if self._pool is not None:
            self._pool.close()

    def _require_room_for_logits(self, job: Job) -> None:
        for capture, output in zip(job.spec.captures, job.outputs, strict=True):
            size = output.n_rows * capture.row_logit_bytes(self._info)
            if size:
                require_memory(size, torch.device(self._info.device), "Holding the logits", _FEWER_LOGITS)

    def _allocate_plain(self, job: Job, specs: list[BufferSpec], device: torch.device | None) -> None:
        for wanted in specs:
            buffer = torch.empty(wanted.shape, dtype=dtype_named(wanted.dtype), device=device)
            job.outputs[wanted.capture].buffers[wanted.site] = buffer

    def _allocate_pooled(self, job: Job, specs: list[BufferSpec], pool: PagePool) -> None:
        groups = [[wanted] for wanted in specs if wanted.size >= OWN_PAGES_BYTES]
        small = [wanted for wanted in specs if wanted.size < OWN_PAGES_BYTES]
        if small:
            groups.append(small)
        leases = pool.lease([sum(wanted.size for wanted in group) for group in groups])
        shared: list[dict[str, SharedTensor]] = [{} for _ in job.outputs]
        if self._forget:
            job.shared = shared
        for group, (pages, owner) in zip(groups, leases, strict=True):
            handle = pages.handle() if self._forget else None
            offset = 0
            for wanted in group:
                job.outputs[wanted.capture].buffers[wanted.site] = tensor_on(owner, offset, wanted.shape, wanted.dtype)
                if handle:
                    shared[wanted.capture][wanted.site] = SharedTensor(handle, offset, wanted.shape, wanted.dtype)
                offset += wanted.size

    def _unshare(self, many: list[Pages]) -> None:
        if many and self._forget:
            self._forget([pages.handle().inode for pages in many])
        close_all(many)
