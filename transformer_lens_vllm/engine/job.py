"""A job inside the engine: what the loop needs of it, and how its caller waits."""

import asyncio
import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any, Literal

import torch
from vllm.lora.request import LoRARequest

from .._utils.pages import SharedTensor
from ..protocol.backend import HookCallback, Logprobs, Spans
from ..protocol.ranks import SAMPLER, RankPlan
from .direct import DirectRun
from .readouts import ReadoutUpload

# What `on_token` is given where the logits left nothing to sample.
NO_TOKEN = -1
_running_user_code = threading.local()


@dataclass
class Request:
    """One prompt, as vLLM is given it."""

    tokens: list[int]
    # Arguments of vLLM's SamplingParams. One greedy token is the cheapest way to have a prompt run.
    sampling: dict[str, Any] = field(default_factory=lambda: {"max_tokens": 1, "temperature": 0.0})
    stop_tokens: frozenset[int] = frozenset()
    lora: LoRARequest | None = None
    # Filled by the loop, where `sampling` asks for them.
    logprobs: list[Logprobs] = field(default_factory=list)
    prompt_logprobs: list[Logprobs] = field(default_factory=list)

    @property
    def most_tokens(self) -> int:
        return len(self.tokens) + self.sampling["max_tokens"]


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
    """A lowered `JobSpec`, from its submission until the ranks have let go of its buffers."""

    def __init__(
        self,
        plan: RankPlan,
        requests: list[Request],
        outputs: list[CaptureBuffers],
        tensors: list[torch.Tensor] | None = None,
        callbacks: list[HookCallback] | None = None,
        on_token: Callable[[int, int], bool] | None = None,
    ) -> None:
        """`on_token(prompt, token)` runs on the engine's thread, and ends that request by returning True."""
        self.plan = plan
        self.requests = requests
        self.outputs = outputs
        self.tensors = tensors or []
        self.on_token = on_token
        # For a job of the direct lane, whose requests serve only to name adapters.
        self.direct: DirectRun | None = None
        self.readouts: ReadoutUpload | None = None
        self.lockstep = plan.has_python_hooks() and plan.direct is None
        self.one_step_at_a_time = self.lockstep or SAMPLER in plan.writes
        self.streams = False
        self.n_finished = 0
        # As in the spec.
        self.cache_salt: str | None = None
        self.group: int | None = None
        self.done: Future[None] = Future()
        # Set by the engine.
        self.engine: object = None
        self.shared: list[dict[str, SharedTensor]] | None = None
        # Whether no rank can write to the buffers, so that the loop fills them.
        self.paged = False
        self.runs_hooks_in_caller = False
        self._callbacks = callbacks or []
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
        answer = self._answer(hook, spans, rows) if self.error is None else None
        return False if self.error is not None and self.direct else answer

    def _answer(self, hook: int, spans: Spans, rows: torch.Tensor) -> torch.Tensor | None:
        if not self.runs_hooks_in_caller or (hook >= 0 and getattr(self._callbacks[hook], "runs_anywhere", False)):
            with torch.inference_mode(False):
                return self._run(hook, spans, rows)
        run = partial(self._run_on_stream, torch.cuda.current_stream(rows.device)) if rows.is_cuda else self._run
        self._mailbox.put(lambda: self._replies.put(run(hook, spans, rows)))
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
                    answer = self.direct.call_back(self._callbacks, hook, spans, rows)
                else:
                    answer = self._callbacks[hook](spans, rows)
            # Another thread will send it, from another stream.
            return answer.cpu() if answer is not None and not rows.is_cuda else answer
        except BaseException as error:
            self.fail(error)
            return None
        finally:
            engines_in_user_code().pop()

    def wait(self, on_progress: Callable[[int], None] | None = None) -> None:
        """Block until the job is over, and raise its error. An interrupt cancels it."""
        try:
            while not self.done.done():
                with suppress(queue.Empty):
                    if task := self._mailbox.get(timeout=0.2):
                        task()
                if on_progress is not None:
                    on_progress(self.n_finished)
        except BaseException:
            self.cancel()
            raise
        self._raise_error()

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
