"""A connected bridge's job: from its request to the engine, and the messages that go back."""

import queue
import time
from contextlib import ExitStack, suppress
from functools import partial
from http import HTTPStatus
from threading import Lock, Thread

from msgspec.structs import replace

from ...protocol.backend import EDITED_MEANWHILE, JobResult, TokenEvent
from ...protocol.model_info import ModelInfo
from ...protocol.readouts import ReadoutWeights
from ...protocol.serving import EngineHandle
from ...protocol.spec import Capture, JobSpec
from ...transport.messages import Done, Failure, Progress, Reply, Token
from ..errors import RequestError
from ..jobs import JobGroup
from ..sizes import RequestSize
from .bridges import ConnectedBridge
from .callbacks import ClientCallbacks, SetAside
from .graphs import ServedGraph
from .relay import RelayedChannel
from .uploads import Uploads

# A report that cannot be sent shows that the client has gone.
_SECONDS_BETWEEN_REPORTS = 0.15


class BridgeJob:
    """Making one checks it. A second thread sends its replies, so the engine never waits for a client to read."""

    def __init__(
        self,
        spec: JobSpec,
        n_callbacks: int,
        bridge: ConnectedBridge,
        group: JobGroup,
        uploads: Uploads,
        channel: RelayedChannel,
    ) -> None:
        info = bridge.jobs.backend.info
        if n_callbacks and not channel.answers:
            raise ValueError("A job with Python hooks must come over the WebSocket.")
        _refuse_what_is_local(spec, info)
        if spec.weights_epoch != bridge.jobs.weights.edits.epoch:
            raise RequestError(EDITED_MEANWHILE, HTTPStatus.CONFLICT, RuntimeError.__name__)
        spec = replace(spec, captures=[_on_server(each, group.user, uploads) for each in spec.captures])
        RequestSize(info, bridge.jobs.limits).add(spec, n_callbacks)
        self._spec = spec
        self._bridge = bridge
        self._group = group
        self._channel = channel
        # None stands for any new tokens.
        self._outbox: queue.SimpleQueue[Reply | None] = queue.SimpleQueue()
        self._reported = time.monotonic()
        self._graph = ServedGraph() if spec.gradients else None
        self._client = ClientCallbacks(self._outbox.put, channel, bridge, self._graph)
        self._callbacks = self._client.of(spec, n_callbacks, info)
        self._streams = spec.generation is not None and spec.generation.streams
        self._handle: EngineHandle | None = None
        self._reading_events = Lock()
        # By capture and site, how much of the result has gone ahead.
        self._n_sent: dict[tuple[int, str], int] = {}
        self._has_left = False
        # A pass with hooks is submitted when its turn comes.
        if spec.generation or not n_callbacks:
            self._submit(prefers_pauses=False)

    def run(self) -> None:
        """Return once the last reply is sent and any graph is freed, or the client has gone."""
        with ExitStack() as cleanup:
            has_succeeded = self._run_job(cleanup)
            if has_succeeded and self._graph is not None:
                self._graph.serve(self._channel, self._bridge)

    def _run_job(self, cleanup: ExitStack) -> bool:
        sender = Thread(target=self._send_replies, name="tl-vllm-replies", daemon=True)
        sender.start()
        try:
            if self._graph is not None:
                cleanup.enter_context(self._bridge.jobs.holding_graph(self._group.user))
                cleanup.callback(self._graph.close)
            result = self._result()
            for (number, site), n_sent in self._n_sent.items():
                result.captures[number][site] = result.captures[number][site][n_sent:]
            result.captures = [{name: x.contiguous() for name, x in each.items()} for each in result.captures]
            last: Reply = Done(result)
        except Exception as error:
            last = error.failure() if isinstance(error, RequestError) else Failure.of(error)
            # The job keeps its error, and the error's frames would keep the job's tensors.
            error.__traceback__ = error.__context__ = error.__cause__ = None
        self._outbox.put(last)
        sender.join()
        return isinstance(last, Done)

    def _submit(self, prefers_pauses: bool) -> EngineHandle:
        handle = self._group.submit(replace(self._spec, prefers_pauses=prefers_pauses), self._callbacks)
        self._handle = handle
        self._client.pausing = handle.pausing
        if self._streams:
            handle.on_events(partial(self._outbox.put, None))
        return handle

    def _result(self) -> JobResult:
        if self._handle is not None:
            with self._bridge.working():
                self._handle.wait(self._report)
                # The result takes the rows that events are made of.
                for event in self._new_events():
                    self._outbox.put(Token(event))
                return self._handle.result()
        with self._bridge.turn(partial(self._report, 0)), self._bridge.working():
            # While nobody else waits, it takes the lane that it would with no hook, and so gives the same bits.
            is_shared = self._bridge.keeps_others_waiting()
            handle = self._submit(prefers_pauses=is_shared)
            self._client.may_start_again = not (is_shared or handle.pausing or self._spec.gradients)
            with suppress(SetAside):
                return handle.result(self._report)
            self._client.start_again()
            return self._submit(prefers_pauses=True).result(self._report)

    def _report(self, n_finished: int) -> None:
        if self._has_left:
            raise ConnectionError("The client has gone.")
        for rows in self._handle.take_rows() if self._handle else ():
            self._n_sent[rows.capture, rows.site] = rows.start + len(rows.values)
            self._outbox.put(rows)
        if time.monotonic() - self._reported > _SECONDS_BETWEEN_REPORTS and self._outbox.empty():
            self._reported = time.monotonic()
            self._outbox.put(Progress(n_finished))

    def _new_events(self) -> list[TokenEvent]:
        with self._reading_events:
            return self._handle.take_events() if self._handle and self._streams else []

    def _send_replies(self) -> None:
        reply = None
        try:
            while not isinstance(reply, Done | Failure):
                reply = self._outbox.get()
                for each in map(Token, self._new_events()) if reply is None else [reply]:
                    self._channel.send(each)
        except Exception as error:
            self._has_left = True
            if self._handle is not None:
                self._handle.cancel()
            with suppress(ConnectionError):
                self._channel.send(Failure.of(error))


def _refuse_what_is_local(spec: JobSpec, info: ModelInfo) -> None:
    """What a spec may hold only where its author owns the engine."""
    if spec.gradients and not spec.hooked_sites():
        raise ValueError("A job with gradients needs a callback, since only those get any.")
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
