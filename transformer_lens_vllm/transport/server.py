"""The side that answers: a rank its engine, an engine its ranks, and `tl-vllm serve` its connected bridges."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

from msgspec.structs import astuple

from . import wire
from .client import Channel
from .messages import Done, Failure, Request

Handlers = Mapping[type[Request[Any]], Callable[..., Any]]


class Server:
    """It knows only the kinds of request that it has handlers for, so no bytes can become any other."""

    def __init__(self, handlers: Handlers) -> None:
        self._handlers = handlers
        self.kinds = {kind.__name__: kind for kind in handlers}

    def handle(self, request: Request[Any], *context: Any) -> Any:
        """The handler is given `context`, and then the request's fields."""
        handler = self._handlers[type(request)]
        return handler(*context, *astuple(request))

    def serve(self, channel: Channel) -> None:
        """Answer one request at a time, until the client has gone."""
        with suppress(ConnectionError):
            while True:
                # No names, which would keep a message's tensors until the next one came.
                channel.send(self._reply_to(channel.receive(Any)))

    def _reply_to(self, message: dict[str, Any]) -> Done | Failure:
        try:
            kind = self.kinds.get(message["type"])
            if kind is None:
                raise NotImplementedError(f"There is no request {message['type']!r} here.")
            return Done(self.handle(wire.checked(message, kind)))
        except Exception as error:
            return Failure.of(error)
