"""A message as bytes: its length, its msgpack, and then the bytes of each of its tensors.

Nothing here unpickles.
"""

from asyncio import StreamReader
from collections.abc import Callable, Iterator
from io import BytesIO
from math import inf, prod
from typing import Annotated, Any

import msgspec
import torch

from .._utils.tensors import dtype_name, dtype_named, raw_bytes

PAGE_BYTES = 16 * 2**20
# A web server copies each piece that it sends, while its other replies wait.
_WEB_PIECE_BYTES = 2**20
_TENSOR = 1
_DESCRIPTIONS = msgspec.msgpack.Decoder(tuple[str, Annotated[list[int], msgspec.Meta(max_length=16)]])
_LENGTH_BYTES = 8


def pieces(message: object, piece_bytes: int = _WEB_PIECE_BYTES) -> Iterator[bytes | memoryview]:
    """Plain data, Structs and tensors, for a stream of bytes that keeps no bounds between pieces."""
    head, tensors = _encode(message)
    yield len(head).to_bytes(_LENGTH_BYTES, "little") + head
    yield from _pages(tensors, piece_bytes)


def read(read_into: Callable[[memoryview], int], kind: Any, most_bytes: float = inf) -> Any:
    """The next message of such a stream, with its tensors on the CPU.

    Raises EOFError where the stream ends, and allocates no more than `most_bytes`.
    """

    def fill(page: memoryview) -> None:
        while len(page):
            count = read_into(page)
            if not count:
                raise EOFError("it ends in the middle")
            page = page[count:]

    def take(count: int) -> memoryview:
        page = memoryview(bytearray(count))
        fill(page)
        return page

    length = int.from_bytes(take(_LENGTH_BYTES), "little")
    if length > most_bytes:
        raise EOFError("it ends in the middle")
    message, tensors = _decode(take(length), most_bytes - length)
    for page in _pages(tensors, PAGE_BYTES):
        fill(page)
    return checked(message, kind)


async def read_plain(reader: StreamReader, kind: Any) -> Any:
    """The next message, which holds no tensor, from another process of ours."""
    length = int.from_bytes(await reader.readexactly(_LENGTH_BYTES), "little")
    return msgspec.msgpack.decode(await reader.readexactly(length), type=kind, dec_hook=lambda _, value: value)


def parse(data: bytes, kind: Any) -> Any:
    """One whole message from anyone. Raises ValueError for any other bytes."""
    return parse_from(BytesIO(data).readinto, len(data), kind)


def parse_from(read_into: Callable[[memoryview], int], size: int, kind: Any) -> Any:
    """The same, from the next `size` bytes of a stream. All of those are read, whatever they hold."""
    left = size

    def read_own(page: memoryview) -> int:
        nonlocal left
        count = read_into(page[:left]) if left else 0
        left -= count
        return count

    try:
        message = read(read_own, kind, size)
        if left:
            raise ValueError("other bytes follow it")
    except (EOFError, ValueError, TypeError, RuntimeError, msgspec.MsgspecError) as error:
        rest = memoryview(bytearray(_WEB_PIECE_BYTES))
        while read_own(rest):
            pass
        raise ValueError(f"This is no message of VLLMBridge.connect: {error}") from None
    return message


def checked(message: Any, kind: Any) -> Any:
    """Plain data and tensors, checked against `kind` and made into that."""
    if kind is Any:
        return message
    # msgspec itself checks that what the hook returns is of the type that it wanted.
    return msgspec.convert(message, kind, dec_hook=lambda _, tensor: tensor)


def _encode(message: object) -> tuple[bytes, list[torch.Tensor]]:
    tensors: list[torch.Tensor] = []

    def describe(tensor: object) -> msgspec.msgpack.Ext:
        if not isinstance(tensor, torch.Tensor):
            raise TypeError(f"Cannot send a {type(tensor).__name__}.")
        tensors.append(tensor.detach().contiguous().cpu())
        description = (dtype_name(tensor.dtype), list(tensor.shape))
        return msgspec.msgpack.Ext(_TENSOR, msgspec.msgpack.encode(description))

    try:
        head = msgspec.msgpack.encode(message, enc_hook=describe)
    except OverflowError:
        raise ValueError("This call holds a whole number that does not fit in 64 bits.") from None
    return head, tensors


def _decode(head: memoryview, room: float) -> tuple[Any, list[torch.Tensor]]:
    """The message, and its tensors, which are still to be filled."""
    tensors: list[torch.Tensor] = []

    def allocate(code: int, description: memoryview) -> torch.Tensor:
        nonlocal room
        name, shape = _DESCRIPTIONS.decode(description)
        dtype = dtype_named(name)
        room -= prod(shape) * dtype.itemsize
        if room < 0:
            raise EOFError("it names more bytes than it has")
        tensors.append(torch.empty(shape, dtype=dtype, device="cpu"))
        return tensors[-1]

    message = msgspec.msgpack.decode(head, ext_hook=allocate)
    return message, tensors


def _pages(tensors: list[torch.Tensor], size: int) -> Iterator[memoryview]:
    for tensor in tensors:
        if tensor.numel():
            data = raw_bytes(tensor)
            for start in range(0, len(data), size):
                yield data[start : start + size]
