"""How a connected bridge's request gets from a front end to the engine's process, and its replies back.

Each request has a socket of its own, and the front end passes its bytes on unread. The engine's process answers twice
with a `Refusal` or None: to `Relayed`, and then to the request. The replies follow.
"""

import asyncio
import select
import socket
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from math import inf
from multiprocessing.connection import Connection
from multiprocessing.reduction import send_handle
from typing import Any

from ...transport import wire
from ...transport.client import OnOpen
from ...transport.messages import Request
from ...transport.sockets import SocketChannel
from ..errors import RequestError, engine_gone
from ..messages import Refusal, Relayed

_PIECE_BYTES = 2**20


class Door:
    """A front end's way to open such sockets. It is also the `Carrier` of the front end's own requests."""

    max_body_bytes: float = inf

    def __init__(self, pipe: Connection) -> None:
        self._pipe = pipe

    def connect(self) -> socket.socket:
        own, other = socket.socketpair()
        with other:
            other.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 4 * _PIECE_BYTES)
            send_handle(self._pipe, other.fileno(), 0)
        return own

    @contextmanager
    def exchange(self, request: Request[Any], on_open: OnOpen | None) -> Iterator[SocketChannel]:
        with closing(SocketChannel(self.connect())) as channel:
            channel.send(Relayed("", type(request).__name__, answers=False))
            _require_consent(channel.receive(Refusal | None))
            channel.send(sum(map(len, wire.pieces(request))))
            channel.send(request)
            _require_consent(channel.receive(Refusal | None))
            yield channel


class Relay:
    """The front end's end of one socket. To close it cancels the request."""

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader = reader
        self._writer = writer

    @classmethod
    async def open(cls, door: Door) -> "Relay":
        try:
            return cls(*await asyncio.open_unix_connection(sock=door.connect(), limit=_PIECE_BYTES))
        except ConnectionError:
            raise engine_gone() from None

    async def announce(self, head: Relayed) -> None:
        self._writer.writelines(wire.pieces(head))
        await self.consent()

    async def forward(self, chunks: Sequence[bytes], size: int | None = None) -> None:
        """One message of the client's. With a `size`, these are its first bytes, and `write` takes the rest."""
        await self.write([*wire.pieces(sum(map(len, chunks)) if size is None else size), *chunks])

    async def write(self, chunks: Sequence[bytes | memoryview]) -> None:
        # If the engine's process has hung up, the next read shows it.
        with suppress(ConnectionError, RuntimeError):
            self._writer.writelines(chunks)
            await self._writer.drain()

    async def consent(self) -> None:
        try:
            _require_consent(await wire.read_plain(self._reader, Refusal | None))
        except (EOFError, ConnectionError):
            raise engine_gone() from None

    async def replies(self) -> AsyncIterator[bytes]:
        with suppress(ConnectionError):
            while True:
                piece = await self._reader.read(_PIECE_BYTES)
                if not piece:
                    return
                yield piece

    def close(self) -> None:
        self._writer.transport.abort()


class RelayedChannel(SocketChannel):
    """The engine's end."""

    # Whether the client can answer questions.
    answers = False

    def from_client(self, kind: Any) -> Any:
        """Its next message. Raises ValueError for bytes that are none of this kind."""
        size = self.receive(int)
        try:
            return wire.parse_from(self._read_into, size, kind)
        except OSError as error:
            raise ConnectionError("The client has gone.") from error

    def wait(self, seconds: float) -> bool:
        """Whether the client has sent something, or has gone. A front end passes on only whole answers."""
        poll = select.poll()
        poll.register(self._socket, select.POLLIN)
        return bool(poll.poll(1000 * seconds))

    def finish(self) -> None:
        """Wait until the front end has passed on the last reply."""
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_WR)
            while self._socket.recv(2**16):
                pass


def _require_consent(refusal: Refusal | None) -> None:
    if refusal is not None:
        raise RequestError.of(refusal)
