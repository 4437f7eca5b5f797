"""What a job needs on its way to the server: its readouts' weights sent ahead, and its callbacks answered."""

import secrets
import threading
from collections.abc import Callable, Sequence
from functools import partial
from itertools import chain
from typing import Any

from msgspec.structs import replace
from torch import Tensor

from ..protocol.backend import Callback, JobResult, Spans
from ..protocol.ops import CallbackOp
from ..protocol.readouts import ReadoutWeights
from ..protocol.spec import Capture, JobSpec
from ..transport.client import Client, OnOpen
from ..transport.messages import HasUpload, News, Question, RunJob, Upload
from .graph import RemoteGraph, answer_under_autograd

# Larger weights of a readout travel once, and jobs name them by their key.
_INLINE_BYTES = 2**20
_OnNews = Callable[[News], None]


class Session:
    """What the jobs of one bridge share."""

    def __init__(self, client: Client, device: str) -> None:
        self._client = client
        self._device = device
        self._name = secrets.token_hex(8)
        self._graphs: set[RemoteGraph] = set()
        self._uploading = threading.Lock()
        self._thread = threading.local()

    def is_in_hook(self) -> bool:
        return getattr(self._thread, "is_in_hook", False)

    def run(self, spec: JobSpec, callbacks: Sequence[Callback], on_news: _OnNews, on_open: OnOpen) -> JobResult:
        """Callbacks run on this thread. An error in one, or in `on_news`, cancels the job."""
        captures = [self._uploaded(capture) for capture in spec.captures]
        request = RunJob(replace(spec, captures=captures), len(callbacks), self._name)
        if spec.gradients:
            return self._run_with_graph(request, callbacks, on_news, on_open)
        return self._client.ask(request, partial(self._listen, callbacks, on_news), on_open)

    def release_graphs(self) -> None:
        for graph in self._graphs.copy():
            graph.release()

    def _run_with_graph(
        self, request: RunJob, callbacks: Sequence[Callback], on_news: _OnNews, on_open: OnOpen
    ) -> JobResult:
        for released in [each for each in self._graphs.copy() if each.is_released]:
            self._graphs.discard(released)
            released.cleanup.close()
        graph = RemoteGraph(on_open)
        autograd = graph.autograd()
        writes = chain.from_iterable(request.spec.writes.values())
        keeping = {each.callback for each in writes if isinstance(each, CallbackOp) and each.keeps_values}

        def answer(number: int, spans: Spans, rows: Tensor) -> Tensor | None:
            if not rows.is_floating_point():
                return callbacks[number](spans, rows)
            return answer_under_autograd(autograd, partial(callbacks[number], spans), rows, number in keeping)

        listen = partial(self._listen, [partial(answer, number) for number in range(len(callbacks))], on_news)
        try:
            result, graph.channel = self._client.converse(request, listen, graph.on_open, graph.cleanup)
        except BaseException:
            graph.release()
            graph.cleanup.close()
            raise
        finally:
            autograd.end()
        self._graphs.add(graph)
        return result

    def _listen(self, callbacks: Sequence[Callback], on_news: _OnNews, reply: News | Question) -> Any:
        if not isinstance(reply, Question):
            return on_news(reply)
        self._thread.is_in_hook = True
        try:
            return callbacks[reply.callback](reply.places, reply.rows.to(self._device))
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
