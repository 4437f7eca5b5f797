"""Messages between processes: msgpack, then each tensor's bytes in pages.

Nothing here unpickles.
"""

import os
import socket
from multiprocessing.connection import Connection
from typing import Any

import msgspec
import torch

from .._utils.tensors import dtype_name, dtype_named, raw_bytes

PAGE_BYTES = 16 * 2**20
_TENSOR = 1


def send_at_once(connection: Connection) -> None:
    """Over TCP, a message in several pieces would otherwise wait 40 ms for an acknowledgement."""
    with socket.socket(fileno=os.dup(connection.fileno())) as twin:
        if twin.family != socket.AF_UNIX:
            twin.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)


def send(connection: Connection, message: object) -> None:
    """Send plain data, Structs and tensors. Tensors arrive on the CPU."""
    tensors: list[torch.Tensor] = []

    def describe(tensor: object) -> msgspec.msgpack.Ext:
        if not isinstance(tensor, torch.Tensor):
            raise TypeError(f"Cannot send a {type(tensor).__name__}.")
        tensors.append(tensor.detach().contiguous().cpu())
        return msgspec.msgpack.Ext(_TENSOR, msgspec.msgpack.encode((dtype_name(tensor.dtype), list(tensor.shape))))

    connection.send_bytes(msgspec.msgpack.encode(message, enc_hook=describe))
    for tensor in tensors:
        for page in _pages(tensor):
            connection.send_bytes(page)


def receive(connection: Connection, kind: Any = Any) -> Any:
    """The next message, checked against `kind` and made into that."""
    tensors: list[torch.Tensor] = []

    def allocate(code: int, description: memoryview) -> torch.Tensor:
        dtype, shape = msgspec.msgpack.decode(description)
        tensors.append(torch.empty(shape, dtype=dtype_named(dtype), device="cpu"))
        return tensors[-1]

    message = msgspec.msgpack.decode(connection.recv_bytes(), ext_hook=allocate)
    for tensor in tensors:
        for page in _pages(tensor):
            connection.recv_bytes_into(page)
    return message if kind is Any else msgspec.convert(message, kind, dec_hook=lambda _, tensor: tensor)


def _pages(tensor: torch.Tensor) -> list[memoryview]:
    if not tensor.numel():
        return []
    data = raw_bytes(tensor)
    return [data[start : start + PAGE_BYTES] for start in range(0, len(data), PAGE_BYTES)]
