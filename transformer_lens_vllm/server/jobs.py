"""The one way from any route to the engine, where a request's limits are enforced."""

import hashlib
import itertools
import threading
from collections import Counter
from collections.abc import Mapping, Sequence
from http import HTTPStatus

import msgspec

from .._utils.hints import nearest
from ..engine.backend import LocalBackend
from ..engine.handle import LocalHandle
from ..protocol.backend import Callback
from ..protocol.spec import JobSpec
from .errors import RequestError, refusing_bad_input, require_within
from .settings import ServerLimits


class Jobs:
    """Submits users' jobs, from any thread. A refusal is a `RequestError`, which has its HTTP status."""

    def __init__(self, backend: LocalBackend, limits: ServerLimits, loras: Mapping[str, str]) -> None:
        """`loras` has the folder of each adapter that requests may name."""
        self.backend = backend
        self.limits = limits
        self.loras = dict(loras)
        self._lock = threading.RLock()
        self._open: Counter[str] = Counter()
        self._groups = itertools.count()

    def open(self, user: str) -> "JobGroup":
        """Start a request of several jobs. It counts as waiting until it is closed."""
        with self._lock:
            what, status = "This key would have {} requests under way", HTTPStatus.TOO_MANY_REQUESTS
            require_within(self.limits, "max_waiting", self._open[user] + 1, what, status, "Try again later")
            self._open[user] += 1
            return JobGroup(self, user, next(self._groups))

    def release(self, user: str) -> None:
        with self._lock:
            self._open[user] -= 1

    def check_prompts(self, n_prompts: int) -> None:
        what, status = "The request has {} prompts", HTTPStatus.UNPROCESSABLE_ENTITY
        require_within(self.limits, "max_prompts", n_prompts, what, status, "Send fewer at a time")


class JobGroup:
    """The jobs of one request, which share its limits and its turn in the engine."""

    def __init__(self, jobs: Jobs, user: str, number: int) -> None:
        self._jobs = jobs
        self._user = user
        self._number = number
        self._handles: list[LocalHandle] = []
        self._n_prompts = 0
        self._is_closed = False

    def submit(self, spec: JobSpec, callbacks: Sequence[Callback] = (), blocking: bool = False) -> LocalHandle:
        jobs, backend = self._jobs, self._jobs.backend
        if self._is_closed:
            raise RequestError("The request is over.")
        self._n_prompts += len(spec.prompts)
        jobs.check_prompts(self._n_prompts)
        with refusing_bad_input():
            spec.validate(backend.info, len(callbacks))
            salt = hashlib.sha256(repr((self._user, spec.cache_salt)).encode()).hexdigest()
            loras = {prompt: self._folder(name) for prompt, name in spec.loras.items()}
            spec = msgspec.structs.replace(spec, loras=loras, cache_salt=salt, group=self._number)
            try:
                self._handles.append(backend.submit(spec, callbacks, blocking))
            except MemoryError as error:
                raise RequestError(str(error), HTTPStatus.TOO_MANY_REQUESTS) from None
        return self._handles[-1]

    def close(self) -> None:
        """Cancel whatever still runs."""
        if not self._is_closed:
            self._is_closed = True
            self._jobs.release(self._user)
        while self._handles:
            self._handles.pop().cancel()

    def _folder(self, name: str) -> str:
        if name not in (loras := self._jobs.loras):
            raise RequestError(
                f"This server has no LoRA adapter {name!r}. Adapters are named at its start, with --lora NAME=FOLDER. "
                + nearest(name, loras)
            )
        return loras[name]
