"""The side that asks: an engine of its ranks, a rank of its engine, and a connected bridge of its server."""

import socket
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from typing import Any, Protocol

from . import wire
from .messages import Done, Failure, News, Question, Reply, Request, Value

# It is given the socket, which another thread may shut down to end the wait.
OnOpen = Callable[[socket.socket], None]
# It is given all that comes before a request's answer. What it returns for a `Question` is sent back.
Listener = Callable[[News | Question], Any]


class Channel(Protocol):
    """Messages in both directions. One that has broken raises ConnectionError, which no `Failure` stands for."""

    def send(self, message: object) -> None: ...

    def receive(self, kind: Any) -> Any: ...


class Carrier(Protocol):
    """A way to one server."""

    def exchange(self, request: Request[Any], on_open: OnOpen | None) -> AbstractContextManager[Channel]:
        """Send a request, and give the channel on which its replies come."""


class Client:
    """Any thread may ask. `error_of` makes the exception that a failed request raises."""

    def __init__(self, carrier: Carrier, error_of: Callable[[Failure], Exception] = Failure.exception) -> None:
        self._carrier = carrier
        self._error_of = error_of

    def ask(self, request: Request[Value], listener: Listener | None = None, on_open: OnOpen | None = None) -> Value:
        """`listener` runs on this thread. Only a job needs one."""
        with self._carrier.exchange(request, on_open) as channel:
            return self._answer(request, channel, listener)

    def converse(
        self, request: Request[Value], listener: Listener, on_open: OnOpen, cleanup: ExitStack
    ) -> tuple[Value, Channel]:
        """As `ask`, but the channel stays open until `cleanup` closes it."""
        channel = cleanup.enter_context(self._carrier.exchange(request, on_open))
        return self._answer(request, channel, listener), channel

    def _answer(self, request: Request[Value], channel: Channel, listener: Listener | None) -> Value:
        while True:
            reply = channel.receive(Reply)
            if isinstance(reply, Done):
                return wire.checked(reply.value, request.value_type())
            if isinstance(reply, Failure):
                raise self._error_of(reply)
            assert listener is not None
            if isinstance(reply, Question):
                channel.send(Done(listener(reply)))
            else:
                listener(reply)
