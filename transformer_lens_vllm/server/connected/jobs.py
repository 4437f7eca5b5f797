"""A connected bridge's job: from its request to the engine, and the messages that go back."""

import queue
import time
from threading import Thread

from msgspec.structs import replace

from ...protocol.backend import JobResult
from ...protocol.model_info import ModelInfo
from ...protocol.readouts import ReadoutWeights
from ...protocol.spec import Capture, JobSpec
from ...transport.messages import NO_GRADIENTS, Done, Failure, Progress, Reply, Token
from ..jobs import JobGroup, Jobs
from ..sizes import RequestSize
from .callbacks import ClientCallbacks
from .relay import RelayedChannel
from .uploads import Uploads

# A report that cannot be sent shows that the client has gone.
_SECONDS_BETWEEN_REPORTS = 0.15


class BridgeJob:
    """Making one submits it. A second thread sends its replies, so the engine never waits for a client to read."""

    def __init__(
        self, spec: JobSpec, n_callbacks: int, jobs: Jobs, group: JobGroup, uploads: Uploads, channel: RelayedChannel
    ) -> None:
        info = jobs.backend.info
        if n_callbacks and not channel.answers:
            raise ValueError("A job with Python hooks must come over the WebSocket.")
        _refuse_what_is_local(spec, info)
        spec = replace(spec, captures=[_on_server(each, group.user, uploads) for each in spec.captures])
        RequestSize(info, jobs.limits).add(spec, n_callbacks)
        self._channel = channel
        # None stands for any new tokens.
        self._outbox: queue.SimpleQueue[Reply | None] = queue.SimpleQueue()
        self._reported = time.monotonic()
        client = ClientCallbacks(self._outbox.put, channel, jobs.limits.hook_timeout)
        self._handle = group.submit(spec, client.of(spec, n_callbacks, info))
        self._streams = spec.generation is not None and spec.generation.streams

    def run(self) -> None:
        """Return once the last reply is sent, or the client has gone."""
        outbox = self._outbox
        if self._streams:
            self._handle.on_events(lambda: outbox.put(None))
        sender = Thread(target=self._send_replies, name="tl-vllm-replies", daemon=True)
        sender.start()
        try:
            outbox.put(Done(self._result()))
        except Exception as error:
            outbox.put(Failure.of(error))
        sender.join()

    def _result(self) -> JobResult:
        result = self._handle.result(self._report)
        result.captures = [{name: x.contiguous() for name, x in each.items()} for each in result.captures]
        return result

    def _report(self, n_finished: int) -> None:
        if time.monotonic() - self._reported > _SECONDS_BETWEEN_REPORTS and self._outbox.empty():
            self._reported = time.monotonic()
            self._outbox.put(Progress(n_finished))

    def _send_replies(self) -> None:
        reply = None
        try:
            while not isinstance(reply, Done | Failure):
                reply = self._outbox.get()
                for event in self._handle.take_events() if self._streams else ():
                    self._channel.send(Token(event))
                if reply is not None:
                    self._channel.send(reply)
        except ConnectionError:
            self._handle.cancel()


def _refuse_what_is_local(spec: JobSpec, info: ModelInfo) -> None:
    """What a spec may hold only where its author owns the engine."""
    if spec.gradients or spec.recompute is not None:
        raise NotImplementedError(NO_GRADIENTS)
    if spec.weights_epoch:
        raise NotImplementedError("This job was made for edited weights, and a server takes no weight edits.")
    widths = [each.width for each in (spec.padding, *(capture.padding for capture in spec.captures)) if each]
    if max(widths) > 2 * info.limits.n_ctx:
        raise ValueError(f"A padded batch can be {2 * info.limits.n_ctx} wide, twice the context. Pad it less.")
    grammar = spec.generation.sampler.structured_outputs if spec.generation else None
    if grammar and grammar.reasoning_parser_kwargs:
        raise ValueError("Only the chat route sets the reasoning parser's arguments.")


def _on_server(capture: Capture, user: str, uploads: Uploads) -> Capture:
    capture = replace(capture, device="cpu")
    readout = capture.readout
    if readout is None:
        return capture
    weights = readout.weights
    if weights is not None:
        # A key is never taken on trust.
        weights = ReadoutWeights.of(weights.tensors) if weights.tensors else uploads.get(user, weights.key)
        if weights is None:
            raise ValueError(
                "A readout's weights have been dropped, because a key's uploads together must fit in this server's "
                "--max-upload-bytes. Use fewer readouts at once."
            )
    return replace(capture, readout=replace(readout, weights=weights, head=None))
