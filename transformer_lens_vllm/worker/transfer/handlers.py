"""A rank's handlers, and its end of the two connections to an engine in another process.

A thread of its own answers the engine, so that a Python hook can read weights while the step waits for that hook.
"""

import os
import threading
import traceback
from contextlib import closing, suppress
from typing import Any

import msgspec
import torch

from ..._utils.pages import Pages, SharedHandle, SharedTensor, shared_bytes_free, tensor_on
from ...protocol.backend import Spans
from ...protocol.spec import RankPlan
from ...transport import rank_messages as messages
from ...transport import sockets
from ...transport.client import Client
from ...transport.messages import CountSteps, Question
from ...transport.server import Handlers, Server
from ...transport.sockets import Hello, SocketChannel
from ..rank import Rank


def handlers_of(rank: Rank) -> Handlers:
    """All that an engine may ask of a rank, in whichever process."""
    return {
        messages.DescribeRank: rank.describe,
        messages.BeginAudit: rank.begin_audit,
        messages.EndAudit: rank.end_audit,
        messages.MakeRoomForReadouts: rank.readouts.make_room,
        messages.AddReadout: rank.readouts.add,
        messages.OpenJob: rank.open,
        messages.MarkSteps: rank.mark,
        messages.FlushJobs: rank.flush,
        messages.DrainRows: rank.drain,
        messages.CloseJob: rank.close,
        messages.SendGradient: rank.send_back,
        messages.TakeGradient: rank.gradient_reached,
        messages.ReleaseAutogradGraph: rank.release_autograd,
        messages.ReadShard: rank.weights.read,
        messages.WriteShard: rank.weights.write,
        messages.ResetWeights: rank.weights.reset,
        CountSteps: rank.counts,
    }


class RankServer:
    """Answers the engine's commands, maps its shared memory, and carries Python hooks' rows to it."""

    def __init__(self, rank: Rank, number: int, address: Any, key: bytes) -> None:
        self._rank = rank
        self._pages: dict[int, Pages] = {}
        commands = sockets.connect(address, key, Hello(number, "commands"))
        self._engine = Client(sockets.connect(address, key, Hello(number, "hooks")))
        rank.ask_user = self._ask_user
        rank.on_failure = self._report_and_exit
        rank.on_job_error = self._report_job_error
        self._thread = threading.Thread(target=self._serve, args=(commands,), name="tl-vllm-server", daemon=True)
        self._thread.start()

    def _serve(self, commands: SocketChannel) -> None:
        if self._rank.device.type == "cuda":
            torch.cuda.set_device(self._rank.device)
            # Not the model's stream, which may be waiting for another rank.
            torch.cuda.set_stream(torch.cuda.Stream())
        handlers: Handlers = {
            **handlers_of(self._rank),
            messages.OpenJob: self._open,
            messages.CanShare: self._can_share,
            messages.ForgetPages: self._forget,
        }
        with closing(commands):
            Server(handlers).serve(commands)

    def _ask_user(self, job: int, hook: int, spans: Spans, rows: torch.Tensor) -> Any:
        return self._engine.ask(Question(job, hook, spans, rows))

    def _report_job_error(self, job: int, error: str) -> None:
        # A command's reply holds any error that it met, and the step may be using this connection meanwhile.
        if threading.current_thread() is not self._thread:
            self._engine.ask(messages.FailJob(job, error))

    def _report_and_exit(self, error: Exception) -> None:
        """vLLM ends the other ranks once it sees that this process is gone."""
        traceback.print_exception(error)
        with suppress(ConnectionError):
            self._engine.ask(messages.ReportCrash(f"{type(error).__name__}: {error}"))
        os._exit(1)

    def _open(self, plan: RankPlan, tensors: list[torch.Tensor], shared: list[dict[str, Any]] | None) -> bool:
        described = msgspec.convert(shared or [], list[dict[str, SharedTensor]])
        try:
            buffers = [{site: self._attach(each) for site, each in sites.items()} for sites in described]
        except OSError:
            # Pages that cannot be mapped or pinned are filled by the engine, as they are between hosts.
            buffers = []
        return self._rank.open(plan, tensors, buffers or None)

    def _attach(self, tensor: SharedTensor) -> torch.Tensor:
        # Mappings stay until the engine says to forget them: it reuses them, and pinning is slow.
        if tensor.pages.inode not in self._pages:
            pages = Pages.attach(tensor.pages)
            if self._rank.device.type == "cuda":
                pages.pin(self._rank.device)
            self._pages[tensor.pages.inode] = pages
        return tensor_on(self._pages[tensor.pages.inode].mapping, tensor.offset, tensor.shape, tensor.dtype)

    def _can_share(self, handle: SharedHandle, secret: bytes) -> bool:
        try:
            pages = Pages.attach(handle)
        except (OSError, ValueError):
            return False
        return pages.mapping[: len(secret)] == secret and shared_bytes_free() > 0

    def _forget(self, inodes: list[int]) -> None:
        for inode in inodes:
            pages = self._pages.pop(inode, None)
            if pages:
                pages.close()
