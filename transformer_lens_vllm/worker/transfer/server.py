"""A rank's end of the two connections to a client in another process.

A thread of its own answers the client, so that a Python hook can read weights while the step waits for that hook.
"""

import os
import threading
import traceback
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Client, Connection
from typing import Any

import msgspec
import torch

from ..._utils.pages import Pages, SharedHandle, SharedTensor, shared_bytes_free, tensor_on
from ...protocol import wire
from ...protocol.backend import Spans
from ...protocol.ranks import RankPlan
from ..rank import Rank

_RANK_METHODS = (
    *("describe", "flush", "close", "drain", "weight", "counts", "begin_audit", "end_audit"),
    *("send_back", "gradient_reached", "release_graph", "make_room_for_readouts", "add_readout"),
)


class RankServer:
    """Answers the client's commands, and carries Python hooks' rows to it."""

    def __init__(self, rank: Rank, number: int, address: Any, key: bytes) -> None:
        self._rank = rank
        self._pages: dict[int, Pages] = {}
        self._commands = self._connect(address, key, number, "commands")
        self._hooks = self._connect(address, key, number, "hooks")
        self._methods: dict[str, Callable[..., Any]] = {
            "open": self._open,
            "can_share": self._can_share,
            "forget": self._forget,
            "set_weight": rank.set_weight,
            "reset_weights": rank.reset_weights,
            **{name: getattr(rank, name) for name in _RANK_METHODS},
        }
        rank.ask_user, rank.on_failure = self._ask_user, self._report_and_exit
        rank.on_job_error = self._report_job_error
        self._thread = threading.Thread(target=self._serve, name="tl-vllm-server", daemon=True)
        self._thread.start()

    @staticmethod
    def _connect(address: Any, key: bytes, number: int, purpose: str) -> Connection:
        connection = Client(address if isinstance(address, str) else tuple(address), authkey=key)
        wire.send_at_once(connection)
        wire.send(connection, (number, purpose))
        return connection

    def _serve(self) -> None:
        if self._rank.device.type == "cuda":
            torch.cuda.set_device(self._rank.device)
            # Not the model's stream, which may be waiting for another rank.
            torch.cuda.set_stream(torch.cuda.Stream())
        try:
            while True:
                method, args = wire.receive(self._commands)
                reply: tuple[str | None, Any]
                try:
                    reply = (None, self._methods[method](*args))
                except Exception as error:
                    reply = (type(error).__name__, str(error))
                wire.send(self._commands, reply)
                del args, reply
        except (EOFError, OSError):
            return

    def _ask_user(self, job: int, hook: int, spans: Spans, rows: torch.Tensor) -> Any:
        wire.send(self._hooks, ("hook", job, hook, spans, rows))
        return wire.receive(self._hooks)

    def _report_job_error(self, job: int, error: str) -> None:
        # A command's reply holds any error that it met, and the step may be using this connection meanwhile.
        if threading.current_thread() is not self._thread:
            wire.send(self._hooks, ("job error", job, error))
            wire.receive(self._hooks)

    def _report_and_exit(self, error: Exception) -> None:
        """vLLM ends the other ranks once it sees that this process is gone."""
        traceback.print_exception(error)
        with suppress(EOFError, OSError):
            wire.send(self._hooks, ("failure", f"{type(error).__name__}: {error}"))
            wire.receive(self._hooks)
        os._exit(1)

    def _open(self, plan: dict[str, Any], tensors: list[torch.Tensor], shared: Any) -> bool:
        described = msgspec.convert(shared, list[dict[str, SharedTensor]] | None)
        try:
            buffers = [{site: self._attach(each) for site, each in sites.items()} for sites in described or ()]
        except OSError:
            # Pages that cannot be mapped or pinned are filled by the client, as they are between hosts.
            buffers = []
        return self._rank.open(msgspec.convert(plan, RankPlan), tensors, buffers or None)

    def _attach(self, tensor: SharedTensor) -> torch.Tensor:
        # Mappings stay until the client says to forget them: it reuses them, and pinning is slow.
        if tensor.pages.inode not in self._pages:
            pages = Pages.attach(tensor.pages)
            if self._rank.device.type == "cuda":
                pages.pin(self._rank.device)
            self._pages[tensor.pages.inode] = pages
        return tensor_on(self._pages[tensor.pages.inode].mapping, tensor.offset, tensor.shape, tensor.dtype)

    def _can_share(self, handle: dict[str, int], secret: bytes) -> bool:
        """Whether this rank sees the client's memory, which it does not on another host."""
        try:
            pages = Pages.attach(msgspec.convert(handle, SharedHandle))
        except (OSError, ValueError):
            return False
        return pages.mapping[: len(secret)] == secret and shared_bytes_free() > 0

    def _forget(self, inodes: list[int]) -> None:
        for inode in inodes:
            if pages := self._pages.pop(inode, None):
                pages.close()
