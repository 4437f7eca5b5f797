"""One job's exchange with the server: over HTTP, or with callbacks over a WebSocket."""

import threading
from collections.abc import Callable, Generator, Iterator, Sequence
from typing import Any

from msgspec.structs import replace

from ..protocol.backend import Callback
from ..protocol.messages import Done, Failure, JobRequest, Progress, Question, Reply, Token
from ..protocol.readouts import ReadoutWeights
from ..protocol.spec import Capture, JobSpec
from .client import Client, OnOpen

# Larger weights of a readout travel once, and jobs name them by their key.
_INLINE_BYTES = 2**20


class Session:
    """What the jobs of one bridge share."""

    def __init__(self, client: Client, max_body_bytes: int, device: str) -> None:
        self._client = client
        self._max_body_bytes = max_body_bytes
        self._device = device
        self._uploading = threading.Lock()
        self._thread = threading.local()

    def is_in_hook(self) -> bool:
        return getattr(self._thread, "is_in_hook", False)

    def run(
        self, spec: JobSpec, callbacks: Sequence[Callback], on_open: OnOpen
    ) -> Generator[Progress | Token | Done, None, None]:
        """Callbacks run on the thread that iterates. To close the iterator cancels the job."""
        request = JobRequest(replace(spec, captures=list(map(self._uploaded, spec.captures))), len(callbacks))
        if not callbacks:
            with self._client.request("POST", "/jobs", request, on_open) as response:
                yield from self._replies(response.readinto)
            return
        with self._client.web_socket("/jobs", on_open) as socket:
            socket.send(request, self._max_body_bytes)
            for reply in self._replies(socket.readinto):
                if isinstance(reply, Question):
                    socket.send(self._answer(callbacks[reply.callback], *reply.arguments), self._max_body_bytes)
                else:
                    yield reply

    def _replies(self, read_into: Callable[[memoryview], int]) -> Iterator[Any]:
        reply = None
        while not isinstance(reply, Done):
            if isinstance(reply := self._client.receive(read_into, Reply), Failure):
                raise reply.exception()
            yield reply

    def _answer(self, callback: Callback, first: Any, x: Any) -> Any:
        self._thread.is_in_hook = True
        try:
            return callback(first, x.to(self._device))
        finally:
            self._thread.is_in_hook = False

    def _uploaded(self, capture: Capture) -> Capture:
        readout = capture.readout
        if readout is None or (weights := readout.weights) is None or weights.nbytes <= _INLINE_BYTES:
            return capture
        with self._uploading:
            if not self._client.ask("GET", f"/uploads/{weights.key}", bool):
                self._client.ask("POST", "/uploads", str, weights.tensors)
        return replace(capture, readout=replace(readout, weights=ReadoutWeights(weights.key, {})))
