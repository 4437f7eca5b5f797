"""Waiting for a job that a server runs."""

import asyncio
import socket
from collections.abc import AsyncIterator, Callable, Generator, Sequence
from concurrent.futures import Executor, Future, InvalidStateError, wait
from contextlib import suppress
from typing import Any

from torch import Tensor

from .._utils.feed import Feed
from ..protocol.backend import Callback, JobResult, TokenEvent
from ..protocol.serving import EarlyRows
from ..protocol.spec import JobSpec
from ..transport.messages import News, Token
from .session import Session

_SECONDS_BETWEEN_REPORTS = 0.2


class RemoteHandle:
    """The `JobHandle` of a remote job. With no `threads`, the job starts in `result`, on the caller's thread."""

    def __init__(
        self, session: Session, spec: JobSpec, callbacks: Sequence[Callback], threads: Executor | None
    ) -> None:
        self._session = session
        self._spec = spec
        self._callbacks = callbacks
        self._has_thread = threads is not None
        self.done: Future[JobResult] = Future()
        # Only `fail` may end it early.
        self.done.set_running_or_notify_cancel()
        self._socket: socket.socket | None = None
        self._n_finished = 0
        self._events: Feed[TokenEvent] = Feed()
        if threads is not None:
            threads.submit(self._run)

    def result(self, on_progress: Callable[[int], None] | None = None) -> JobResult:
        if not self._has_thread:
            self._run(on_progress)
        while wait([self.done], _SECONDS_BETWEEN_REPORTS).not_done:
            if on_progress is not None:
                on_progress(self._n_finished)
        return self.done.result()

    def __await__(self) -> Generator[Any, None, JobResult]:
        try:
            return (yield from asyncio.wrap_future(self.done).__await__())
        except BaseException:
            self.cancel()
            raise

    def events(self) -> AsyncIterator[TokenEvent]:
        return self._events.until(self.done)

    def cancel(self) -> None:
        self.fail(RuntimeError("The call was cancelled."))

    def fail(self, error: BaseException) -> None:
        """The first error is the one that the caller gets. The server drops a job whose connection has ended."""
        with suppress(InvalidStateError):
            self.done.set_exception(error)
        self._hang_up_if_done()

    def _hang_up_if_done(self) -> None:
        if self.done.done() and self._socket is not None:
            with suppress(OSError):
                self._socket.shutdown(socket.SHUT_RDWR)

    def _on_open(self, opened: socket.socket) -> None:
        self._socket = opened
        self._hang_up_if_done()

    def _run(self, on_progress: Callable[[int], None] | None = None) -> None:
        # By capture and site.
        early: dict[tuple[int, str], Tensor] = {}

        def on_news(news: News) -> None:
            if isinstance(news, EarlyRows):
                _take_rows(early, news)
                return
            if isinstance(news, Token):
                self._events.add(self._placed_event(news.event))
                return
            self._n_finished = news.n_finished
            if on_progress is not None:
                on_progress(news.n_finished)

        if self.done.done():
            return
        try:
            result = self._session.run(self._spec, self._callbacks, on_news, self._on_open)
            for (number, site), whole in early.items():
                rest = result.captures[number][site]
                whole[len(whole) - len(rest) :] = rest
                result.captures[number][site] = whole
            result.captures = [self._placed(number, tensors) for number, tensors in enumerate(result.captures)]
            self.done.set_result(result)
        except BaseException as error:
            self.fail(error)

    def _placed(self, capture: int, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        return {name: x.to(self._spec.captures[capture].device) for name, x in tensors.items()}

    def _placed_event(self, event: TokenEvent) -> TokenEvent:
        for number, capture in enumerate(self._spec.captures):
            if capture.streamed and capture.readout:
                event.readouts[number] = self._placed(number, event.readouts[number])
            elif capture.streamed:
                event.activations |= self._placed(number, {site: event.activations[site] for site in capture.sites})
        return event


def _take_rows(early: dict[tuple[int, str], Tensor], rows: EarlyRows) -> None:
    key = (rows.capture, rows.site)
    if key not in early:
        early[key] = rows.values.new_empty(rows.length, *rows.values.shape[1:])
    early[key][rows.start : rows.start + len(rows.values)] = rows.values
