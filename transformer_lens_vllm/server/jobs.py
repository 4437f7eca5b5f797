"""The one way from any route to the engine. It is in the engine's process, so its counts hold across front ends."""

import hashlib
import itertools
import threading
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from http import HTTPStatus

from msgspec.structs import replace

from .._utils.hints import nearest
from ..protocol.backend import Callback
from ..protocol.readouts import ReadoutWeights
from ..protocol.serving import EngineBackend, EngineHandle
from ..protocol.spec import Capture, JobSpec
from .connected.weights import SharedWeights
from .errors import RequestError, refusing_bad_input, require_within
from .settings import ServerSettings


class Jobs:
    """Counts users' requests, from any thread. A refusal is a `RequestError`, which has its HTTP status."""

    def __init__(self, backend: EngineBackend, settings: ServerSettings, served: Mapping[str, ReadoutWeights]) -> None:
        """`served` has the readouts' weights that all users share, by key."""
        self.backend = backend
        self.limits = settings.limits
        self.served = served
        self.weights = SharedWeights(backend)
        self.is_draining = False
        self._loras = settings.loras
        self._lock = threading.Lock()
        self._open: Counter[str] = Counter()
        self._graphs: Counter[str] = Counter()
        self._groups = itertools.count()
        self._has_owners = len(set(settings.api_keys)) > 1
        # By bridge, the requests that need the engine now. All of OpenAI's clients count as None.
        self._working: Counter[object] = Counter()

    def open(self, user: str) -> "JobGroup":
        """Start a request of several jobs. It counts as waiting until it is closed."""
        if self.is_draining:
            raise RequestError("The server is shutting down.", HTTPStatus.SERVICE_UNAVAILABLE)
        with self._lock:
            n_open = self._open[user] + 1
            what = "This key would have {} requests under way"
            require_within(self.limits, "max_waiting", n_open, what, HTTPStatus.TOO_MANY_REQUESTS, "Try again later")
            self._open[user] = n_open
            return JobGroup(self, user, next(self._groups), user if self._has_owners else None)

    def release(self, user: str) -> None:
        with self._lock:
            self._open[user] -= 1

    def n_open(self) -> int:
        with self._lock:
            return self._open.total()

    @contextmanager
    def holding_graph(self, user: str) -> Iterator[None]:
        with self._lock:
            what = "This key would hold {} autograd graphs"
            remedy = "Drop earlier results, or run their backward passes first"
            require_within(
                self.limits, "max_graphs", self._graphs[user] + 1, what, HTTPStatus.TOO_MANY_REQUESTS, remedy
            )
            self._graphs[user] += 1
        try:
            yield
        finally:
            with self._lock:
                self._graphs[user] -= 1

    def count_work(self, bridge: object, change: int) -> None:
        with self._lock:
            self._working[bridge] += change
            if not self._working[bridge]:
                del self._working[bridge]

    def others_work(self, bridge: object) -> bool:
        """Whether anyone else would wait if this bridge held the engine."""
        with self._lock:
            return len(self._working) > (bridge in self._working)

    def lora_folder(self, name: str) -> str:
        if name not in self._loras:
            raise RequestError(
                f"This server has no LoRA adapter {name!r}. Adapters are named at its start, with --lora NAME=FOLDER. "
                + nearest(name, self._loras)
            )
        return self._loras[name]


class JobGroup:
    """The jobs of one request, which share its turn in the engine."""

    def __init__(self, jobs: Jobs, user: str, number: int, owner: str | None) -> None:
        self.user = user
        self._owner = owner
        self._jobs = jobs
        self._number = number
        self._handles: list[EngineHandle] = []
        self._is_closed = False
        self._lock = threading.Lock()

    def submit(self, spec: JobSpec, callbacks: Sequence[Callback] = ()) -> EngineHandle:
        """`RequestSize` has validated the job. Its callbacks run on the thread that waits for its result."""
        own = replace(
            spec,
            captures=list(map(self._own, spec.captures)),
            loras={prompt: self._jobs.lora_folder(name) for prompt, name in spec.loras.items()},
            cache_salt=hashlib.sha256(repr((self.user, spec.cache_salt)).encode()).hexdigest(),
            group=self._number,
            owner=self._owner,
        )
        try:
            with refusing_bad_input():
                handle = self._jobs.backend.submit(own, callbacks, bool(callbacks), is_validated=True)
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
        if was_closed:
            return
        self._jobs.release(self.user)
        while self._handles:
            self._handles.pop().discard()

    def _own(self, capture: Capture) -> Capture:
        readout = capture.readout
        if readout is None or readout.weights is None:
            return capture
        weights = self._jobs.served.get(readout.weights.key)
        if weights is None:
            # Ranks keep weights by a hash that is not cryptographic, so each user has keys of their own.
            weights = replace(readout.weights, key=f"{self.user}/{readout.weights.key}")
        return replace(capture, readout=replace(readout, weights=weights))
