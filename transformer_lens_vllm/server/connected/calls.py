"""One request of a connected bridge, on a thread of its own in the engine's process."""

import socket
from contextlib import ExitStack, closing, suppress
from http import HTTPStatus
from typing import Any

from ...transport.messages import Done
from ...transport.server import Server
from ..errors import RequestError, refusal_of, refusing_bad_input
from ..jobs import Jobs
from ..messages import Relayed
from .jobs import BridgeJob
from .relay import RelayedChannel
from .requests import COUNTED, Caller


def serve_call(stream: socket.socket, jobs: Jobs, server: Server) -> None:
    with closing(RelayedChannel(stream)) as channel, ExitStack() as cleanup, suppress(ConnectionError):
        try:
            value = _handle(channel, jobs, server, cleanup)
        except ConnectionError:
            raise
        except Exception as error:
            cleanup.close()
            channel.send(refusal_of(error))
            return
        channel.send(None)
        if isinstance(value, BridgeJob):
            value.run()
        else:
            channel.send(Done(value))
        channel.finish()


def _handle(channel: RelayedChannel, jobs: Jobs, server: Server, cleanup: ExitStack) -> Any:
    head = channel.receive(Relayed)
    channel.answers = head.answers
    kind = server.kinds.get(head.kind)
    if kind is None:
        raise RequestError(f"This server takes no request {head.kind!r}.", HTTPStatus.NOT_FOUND)
    group = None
    if kind in COUNTED:
        group = cleanup.enter_context(closing(jobs.open(head.user)))
    channel.send(None)
    with refusing_bad_input():
        return server.handle(channel.from_client(kind), Caller(head.user, group, channel))
