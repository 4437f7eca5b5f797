"""A front end's connection to the engine's process, which the choices of all its requests share."""

import asyncio
import itertools
import socket
from contextlib import suppress
from typing import Protocol

from ...transport import wire
from ..errors import RequestError, engine_gone
from ..messages import ChoiceNews, CloseRequest, News, Order, Started


class Listener(Protocol):
    """One request."""

    def take(self, news: Started | ChoiceNews) -> None: ...

    def fail(self, error: RequestError) -> None: ...


class EngineLink:
    """Only the event loop uses it."""

    def __init__(self) -> None:
        # Of all requests, the choices that wait for tokens.
        self.n_choices = 0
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
                    for news in await wire.read_plain(self._reader, News):
                        listener = self._listeners.get(news.request)
                        if listener is not None:
                            listener.take(news)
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
