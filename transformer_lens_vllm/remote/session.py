"""What a job needs on its way to the server: its readouts' weights sent ahead, and its callbacks answered."""

import secrets
import threading
from collections.abc import Callable, Sequence
from typing import Any

from msgspec.structs import replace

from ..protocol.backend import Callback, JobResult
from ..protocol.readouts import ReadoutWeights
from ..protocol.spec import Capture, JobSpec
from ..transport.client import Client, OnOpen
from ..transport.messages import HasUpload, Progress, Question, RunJob, Token, Upload

# Larger weights of a readout travel once, and jobs name them by their key.
_INLINE_BYTES = 2**20


class Session:
    """What the jobs of one bridge share."""

    def __init__(self, client: Client, device: str) -> None:
        self._client = client
        self._device = device
        self._name = secrets.token_hex(8)
        self._uploading = threading.Lock()
        self._thread = threading.local()

    def is_in_hook(self) -> bool:
        return getattr(self._thread, "is_in_hook", False)

    def run(
        self, spec: JobSpec, callbacks: Sequence[Callback], on_news: Callable[[Progress | Token], None], on_open: OnOpen
    ) -> JobResult:
        """Callbacks run on this thread. An error in one, or in `on_news`, cancels the job."""

        def listen(reply: Progress | Token | Question) -> Any:
            if isinstance(reply, Question):
                return self._answer(callbacks[reply.callback], reply)
            return on_news(reply)

        captures = [self._uploaded(capture) for capture in spec.captures]
        request = RunJob(replace(spec, captures=captures), len(callbacks), self._name)
        return self._client.ask(request, listen, on_open)

    def _answer(self, callback: Callback, question: Question) -> Any:
        self._thread.is_in_hook = True
        try:
            return callback(question.places, question.rows.to(self._device))
        finally:
            self._thread.is_in_hook = False

    def _uploaded(self, capture: Capture) -> Capture:
        readout = capture.readout
        if readout is None or readout.weights is None or readout.weights.nbytes <= _INLINE_BYTES:
            return capture
        key = readout.weights.key
        with self._uploading:
            if not self._client.ask(HasUpload(key)):
                self._client.ask(Upload(readout.weights.tensors))
        return replace(capture, readout=replace(readout, weights=ReadoutWeights(key, {})))
