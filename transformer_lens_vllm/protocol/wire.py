"""Messages between processes: msgpack, then each tensor's bytes in pages.

Nothing here unpickles.
"""

import os
import socket
from collections.abc import Callable, Iterator
from io import BytesIO
from math import prod
from multiprocessing.connection import Connection
from typing import Annotated, Any

import msgspec
import torch

from .._utils.tensors import dtype_name, dtype_named, raw_bytes

PAGE_BYTES = 16 * 2**20
# A server copies each piece that it sends, while its other replies wait.
PIECE_BYTES = 2**20
_TENSOR = 1
_DESCRIPTIONS = msgspec.msgpack.Decoder(tuple[str, Annotated[list[int], msgspec.Meta(max_length=16)]])
_LENGTH_BYTES = 8


def send_at_once(connection: Connection) -> None:
    """Over TCP, a message in several pieces would otherwise wait 40 ms for an acknowledgement."""
    with socket.socket(fileno=os.dup(connection.fileno())) as twin:
        if twin.family != socket.AF_UNIX:
            twin.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)


def send(connection: Connection, message: object) -> None:
    """Send plain data, Structs and tensors. Tensors arrive on the CPU."""
    head, tensors = _encode(message)
    connection.send_bytes(head)
    for page in _pages(tensors, PAGE_BYTES):
        connection.send_bytes(page)


def receive(connection: Connection, kind: Any = Any) -> Any:
    """The next message, checked against `kind` and made into that."""
    message, tensors = _decode(connection.recv_bytes())
    for page in _pages(tensors, PAGE_BYTES):
        connection.recv_bytes_into(page)
    return _checked(message, kind)


def pieces(message: object) -> Iterator[bytes | memoryview]:
    """A message for a stream of bytes, which keeps no bounds between pieces."""
    head, tensors = _encode(message)
    yield len(head).to_bytes(_LENGTH_BYTES, "little") + head
    yield from _pages(tensors, PIECE_BYTES)


def read(read_into: Callable[[memoryview], int], kind: Any, most_bytes: float = float("inf")) -> Any:
    """The next message of such a stream. Raises EOFError where that ends, and allocates no more than `most_bytes`."""

    def fill(page: memoryview) -> memoryview:
        rest = page
        while len(rest):
            if not (count := read_into(rest)):
                raise EOFError("it ends in the middle")
            rest = rest[count:]
        return page

    length = int.from_bytes(fill(memoryview(bytearray(_LENGTH_BYTES))), "little")
    if length > most_bytes:
        raise EOFError("it ends in the middle")
    message, tensors = _decode(fill(memoryview(bytearray(length))), most_bytes - length)
    for page in _pages(tensors, PAGE_BYTES):
        fill(page)
    return _checked(message, kind)


def parse(data: bytes, kind: Any) -> Any:
    """One whole message from anyone. Raises ValueError for any other bytes."""
    stream = BytesIO(data)
    try:
        message = read(stream.readinto, kind, len(data))
        if stream.read(1):
            raise ValueError("other bytes follow it")
    except (EOFError, ValueError, TypeError, RuntimeError, msgspec.MsgspecError) as error:
        raise ValueError(f"This is no message of VLLMBridge.connect: {error}") from None
    return message


def _encode(message: object) -> tuple[bytes, list[torch.Tensor]]:
    tensors: list[torch.Tensor] = []

    def describe(tensor: object) -> msgspec.msgpack.Ext:
        if not isinstance(tensor, torch.Tensor):
            raise TypeError(f"Cannot send a {type(tensor).__name__}.")
        tensors.append(tensor.detach().contiguous().cpu())
        return msgspec.msgpack.Ext(_TENSOR, msgspec.msgpack.encode((dtype_name(tensor.dtype), list(tensor.shape))))

    try:
        return msgspec.msgpack.encode(message, enc_hook=describe), tensors
    except OverflowError:
        raise ValueError("This call holds a whole number that does not fit in 64 bits.") from None


def _decode(head: bytes | memoryview, room: float = float("inf")) -> tuple[Any, list[torch.Tensor]]:
    """The message, and its tensors, which are still to be filled."""
    tensors: list[torch.Tensor] = []

    def allocate(code: int, description: memoryview) -> torch.Tensor:
        nonlocal room
        name, shape = _DESCRIPTIONS.decode(description)
        dtype = dtype_named(name)
        if (room := room - prod(shape) * dtype.itemsize) < 0:
            raise EOFError("it names more bytes than it has")
        tensors.append(torch.empty(shape, dtype=dtype, device="cpu"))
        return tensors[-1]

    return msgspec.msgpack.decode(head, ext_hook=allocate), tensors


def _checked(message: Any, kind: Any) -> Any:
    # msgspec itself checks that what the hook returns is of the type that it wanted.
    return message if kind is Any else msgspec.convert(message, kind, dec_hook=lambda _, tensor: tensor)


def _pages(tensors: list[torch.Tensor], size: int) -> Iterator[memoryview]:
    for data in (raw_bytes(tensor) for tensor in tensors if tensor.numel()):
        yield from (data[start : start + size] for start in range(0, len(data), size))
