"""The one way from any route to the engine, where a request's limits are enforced."""

import hashlib
import itertools
import threading
from collections import Counter
from collections.abc import Mapping, Sequence
from http import HTTPStatus

from msgspec.structs import replace

from .._utils.hints import nearest
from ..protocol.backend import Backend, Callback, JobHandle
from ..protocol.spec import Capture, JobSpec
from ..protocol.validation import validate_job
from .errors import RequestError, refusing_bad_input, require_within
from .openai.catalogue import SERVED
from .settings import ServerLimits
from .sizes import captured_bytes


class Jobs:
    """Counts users' requests, from any thread. A refusal is a `RequestError`, which has its HTTP status."""

    def __init__(self, backend: Backend, limits: ServerLimits, loras: Mapping[str, str]) -> None:
        """`loras` has the folder of each adapter that requests may name."""
        self.backend = backend
        self.limits = limits
        self.loras = dict(loras)
        self.is_draining = False
        self._lock = threading.RLock()
        self._open: Counter[str] = Counter()
        self._groups = itertools.count()

    def open(self, user: str) -> "JobGroup":
        """Start a request of several jobs. It counts as waiting until it is closed."""
        if self.is_draining:
            raise RequestError("The server is shutting down.", HTTPStatus.SERVICE_UNAVAILABLE)
        with self._lock:
            n_open = self._open[user] + 1
            what = "This key would have {} requests under way"
            require_within(self.limits, "max_waiting", n_open, what, HTTPStatus.TOO_MANY_REQUESTS, "Try again later")
            self._open[user] = n_open
            return JobGroup(self, user, next(self._groups))

    def release(self, user: str) -> None:
        with self._lock:
            self._open[user] -= 1

    def n_open(self) -> int:
        with self._lock:
            return self._open.total()

    def check_prompts(self, n_prompts: int) -> None:
        what = "The request has {} prompts"
        status = HTTPStatus.UNPROCESSABLE_ENTITY
        require_within(self.limits, "max_prompts", n_prompts, what, status, "Send fewer at a time")


class JobGroup:
    """The jobs of one request, which share its limits and its turn in the engine."""

    def __init__(self, jobs: Jobs, user: str, number: int) -> None:
        self.user = user
        self._jobs = jobs
        self._number = number
        self._handles: list[JobHandle] = []
        self._n_prompts = 0
        self._n_bytes = 0
        self._is_closed = False
        self._lock = threading.Lock()

    def admit(self, spec: JobSpec, n_callbacks: int = 0) -> JobSpec:
        """Validate a job, which nothing does again, and count it towards the limits. Returns what to submit."""
        jobs = self._jobs
        info = jobs.backend.info
        self._n_prompts += len(spec.prompts)
        jobs.check_prompts(self._n_prompts)
        with refusing_bad_input():
            validate_job(spec, info, n_callbacks)
            self._n_bytes += captured_bytes(spec, info)
        what = "The request would capture at least {} bytes"
        status = HTTPStatus.UNPROCESSABLE_ENTITY
        remedy = "Ask for fewer hooks, positions, prompts or new tokens"
        require_within(jobs.limits, "max_capture_bytes", self._n_bytes, what, status, remedy)
        return replace(
            spec,
            captures=list(map(self._own, spec.captures)),
            loras={prompt: self._folder(name) for prompt, name in spec.loras.items()},
            cache_salt=hashlib.sha256(repr((self.user, spec.cache_salt)).encode()).hexdigest(),
            group=self._number,
        )

    def submit(self, admitted: JobSpec, callbacks: Sequence[Callback] = ()) -> JobHandle:
        """It allocates the results, so call it off the event loop."""
        try:
            with refusing_bad_input():
                handle = self._jobs.backend.submit(admitted, callbacks, is_validated=True)
        except MemoryError as error:
            raise RequestError(str(error), HTTPStatus.TOO_MANY_REQUESTS) from error
        with self._lock:
            if not self._is_closed:
                self._handles.append(handle)
                return handle
        handle.discard()
        raise RequestError("The request is over.")

    def close(self) -> None:
        """Cancel whatever still runs, and free the results."""
        with self._lock:
            was_closed = self._is_closed
            self._is_closed = True
        if not was_closed:
            self._jobs.release(self.user)
        while self._handles:
            self._handles.pop().discard()

    def _own(self, capture: Capture) -> Capture:
        """Ranks keep weights by a hash that is not cryptographic, so each user has keys of their own."""
        readout = capture.readout
        if readout is None or readout.weights is None or readout.weights.key.startswith(SERVED):
            return capture
        weights = replace(readout.weights, key=f"{self.user}/{readout.weights.key}")
        return replace(capture, readout=replace(readout, weights=weights))

    def _folder(self, name: str) -> str:
        loras = self._jobs.loras
        if name not in loras:
            raise RequestError(
                f"This server has no LoRA adapter {name!r}. Adapters are named at its start, with --lora NAME=FOLDER. "
                + nearest(name, loras)
            )
        return loras[name]
