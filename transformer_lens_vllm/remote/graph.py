"""The autograd graph of a job that a server runs. The server keeps its part while the job's connection lasts."""

import socket
import threading
from collections.abc import Callable
from contextlib import ExitStack, suppress

import torch
from torch import Tensor

from ..protocol.backend import IN_HOOK
from ..transport.client import Channel, OnOpen
from ..transport.hook_autograd import HookAutograd
from ..transport.messages import Done, Failure, TakeBack

_GONE = "The server has let go of this graph, since its bridge was closed or a backward pass broke off. Run it again."


class RemoteGraph:
    """It outlasts its job, so it holds nothing of the job's that could keep the graph."""

    def __init__(self, on_open: OnOpen) -> None:
        # It closes the connection.
        self.cleanup = ExitStack()
        self.is_released = False
        # It is set once the job is over.
        self.channel: Channel | None = None
        self._socket: socket.socket | None = None
        self._on_open = [on_open]
        self._lock = threading.Lock()

    def autograd(self) -> HookAutograd:
        return HookAutograd(self._send_back, self.release)

    def on_open(self, opened: socket.socket) -> None:
        self._socket = opened
        self._on_open.pop()(opened)

    def release(self) -> None:
        """A garbage collection may call this on any thread, so it waits for nothing."""
        self.is_released = True
        if self._socket is not None:
            with suppress(OSError):
                self._socket.shutdown(socket.SHUT_RDWR)

    def _send_back(self, stage: int, cut: int, gradient: Tensor | None, resumes: bool) -> Tensor:
        if self.is_released:
            raise RuntimeError(_GONE)
        if self.channel is None:
            raise RuntimeError(IN_HOOK)
        with self._lock:
            try:
                self.channel.send(TakeBack(cut, gradient, resumes))
                reply = self.channel.receive(Done | Failure)
            except BaseException:
                # After Ctrl-C, the next pass would take this one's answer for its own.
                self.release()
                raise
        if isinstance(reply, Failure):
            raise reply.exception()
        return reply.value


def answer_under_autograd(
    autograd: HookAutograd, hook: Callable[[Tensor], Tensor | None], rows: Tensor, keeps_values: bool
) -> Tensor | None:
    """None where the values are the same, since the gradient passes through the hook either way."""
    answer = autograd.through(hook, rows)
    if keeps_values or (answer.dtype == rows.dtype and torch.equal(answer.to(rows.device), rows)):
        return None
    return answer
