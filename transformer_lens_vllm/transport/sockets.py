"""Lasting, private connections between the processes of one engine: a Unix socket on one host, and TCP between two."""

import os
import secrets
import socket
import tempfile
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from multiprocessing import AuthenticationError, connection
from typing import Any, Literal

from msgspec import Struct

from . import wire
from .client import OnOpen
from .messages import Request


class Hello(Struct, frozen=True):
    """A connection's first message. Each rank has one for the engine's commands, and one for its own hooks."""

    rank: int
    purpose: Literal["commands", "hooks"]


class SocketChannel:
    """A `Channel`, and a `Carrier` on which requests take turns."""

    def __init__(self, stream: socket.socket) -> None:
        # A step may wait for any time, whatever the process's default timeout.
        stream.setblocking(True)
        if stream.family != socket.AF_UNIX:
            # A message in several pieces would otherwise wait 40 ms for an acknowledgement.
            stream.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._socket = stream
        self._turn = threading.Lock()

    @contextmanager
    def exchange(self, request: Request[Any], on_open: OnOpen | None) -> Iterator["SocketChannel"]:
        with self._turn:
            if on_open is not None:
                on_open(self._socket)
            self.send(request)
            yield self

    def send(self, message: object) -> None:
        try:
            for piece in wire.pieces(message, wire.PAGE_BYTES):
                self._socket.sendall(piece)
        except OSError as error:
            raise ConnectionError("The other process has gone.") from error

    def receive(self, kind: Any) -> Any:
        try:
            return wire.read(self._read_into, kind)
        except (EOFError, OSError) as error:
            raise ConnectionError("The other process has gone.") from error

    def close(self) -> None:
        self._socket.close()

    def _read_into(self, page: memoryview) -> int:
        # All of it at once, since each return from a read must wait for the GIL.
        return self._socket.recv_into(page, len(page), socket.MSG_WAITALL)


def accept(count: int, host: str | None, invite: Callable[[Any, bytes], object]) -> dict[Hello, SocketChannel]:
    """`invite` tells the others the address and the key. With no `host`, the socket is in a folder of this user's.

    It listens only until all are in, and both ends prove that they have the key, which is fresh.
    """
    key = secrets.token_bytes(32)
    channels: dict[Hello, SocketChannel] = {}

    def accept_all(listener: connection.Listener) -> None:
        while len(channels) < count:
            try:
                channel = _take_over(listener.accept())
            except (AuthenticationError, EOFError, ConnectionError):
                continue
            except OSError:
                return
            channels[channel.receive(Hello)] = channel

    with tempfile.TemporaryDirectory(prefix="tl-vllm-") as folder:
        address = (host, 0) if host else f"{folder}/socket"
        with connection.Listener(address, backlog=count, authkey=key) as listener:
            accepting = threading.Thread(target=accept_all, args=(listener,), daemon=True)
            accepting.start()
            invite(listener.address, key)
            accepting.join()
    return channels


def connect(address: Any, key: bytes, hello: Hello) -> SocketChannel:
    """The other end of `accept`."""
    if not isinstance(address, str):
        address = tuple(address)
    channel = _take_over(connection.Client(address, authkey=key))
    channel.send(hello)
    return channel


def _take_over(proven: connection.Connection) -> SocketChannel:
    """The standard library's connection serves only to prove the key. It cannot read straight into a tensor."""
    with proven:
        return SocketChannel(socket.socket(fileno=os.dup(proven.fileno())))
