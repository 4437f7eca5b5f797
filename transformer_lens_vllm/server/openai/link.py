"""A front end's connection to the engine's process, which the choices of all its requests share."""

import asyncio
import itertools
import socket
from contextlib import suppress
from typing import Protocol

from ...transport import wire
from ..errors import RequestError, engine_gone
from ..messages import ChoiceNews, CloseRequest, News, Order, Started
from ..metrics import Metrics
from ..turns import Turns

_CHUNKS_AT_ONCE = 4


class Listener(Protocol):
    """One request."""

    def take(self, news: Started | ChoiceNews) -> None: ...

    def fail(self, error: RequestError) -> None: ...


class EngineLink:
    """Only the event loop uses it."""

    def __init__(self, metrics: Metrics) -> None:
        # Of all requests, the choices that wait for tokens.
        self.n_choices = 0
        # Of the choices that have had their first token.
        self.turns = Turns(_CHUNKS_AT_ONCE)
        self.metrics = metrics
        self._listeners: dict[int, Listener] = {}
        self._numbers = itertools.count()
        self._has_ended = False

    async def connect(self, stream: socket.socket) -> None:
        self._reader, self._writer = await asyncio.open_unix_connection(sock=stream, limit=2**22)

    async def listen(self) -> None:
        """Until the engine's process hangs up or dies."""
        try:
            with suppress(EOFError, ConnectionError):
                while True:
                    self._hand_out(await wire.read_plain(self._reader, News))
        finally:
            self._has_ended = True
            for listener in self._listeners.values():
                listener.fail(engine_gone())

    def open(self, listener: Listener) -> int:
        """The number of a new request."""
        if self._has_ended:
            raise engine_gone()
        number = next(self._numbers)
        self._listeners[number] = listener
        return number

    def send(self, order: Order) -> None:
        if not self._writer.is_closing():
            self._writer.writelines(list(wire.pieces(order)))

    def close(self, request: int) -> None:
        del self._listeners[request]
        self.send(CloseRequest(request))

    def _hand_out(self, message: News) -> None:
        self.metrics.count_tokens(sum(len(news.events) for news in message if isinstance(news, ChoiceNews)))
        for news in message:
            listener = self._listeners.get(news.request)
            if listener is not None:
                listener.take(news)
