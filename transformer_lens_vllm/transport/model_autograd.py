"""A rank's or a server's part of an autograd graph whose hooks are in another process.

The graph is cut at each hook. A backward pass runs on a thread of its own, and waits at each cut while the user's
process takes the gradient through that hook. Between cuts the engine is free.
"""

import queue
import threading
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any, Protocol

import torch
from torch import Tensor

from ..protocol.ranks import PeerError


class Ranks(Protocol):
    """Those that hold the graph together."""

    rank: int

    def all_reduce(self, x: Tensor) -> Tensor: ...

    def together(self, work: Callable[..., Any], *args: Any) -> Any: ...


class OneRank:
    """For a server, which sees the model whole."""

    rank = 0

    def all_reduce(self, x: Tensor) -> Tensor:
        return x

    def together(self, work: Callable[..., Any], *args: Any) -> Any:
        return work(*args)


class _BackwardPass:
    """Runs from one cut towards the first, and stops at each."""

    def __init__(self, start: Tensor, tp: Ranks) -> None:
        # The gradient at a cut's rows, in a list; None ends the pass.
        self.given: queue.SimpleQueue[list[Tensor | None] | None] = queue.SimpleQueue()
        self.reached: queue.SimpleQueue[Tensor | Exception | None] = queue.SimpleQueue()
        self._tp = tp
        self._has_begun = False
        stream = torch.cuda.current_stream(start.device) if start.is_cuda else None
        self._thread = threading.Thread(target=self._run, args=(start, stream), name="tl-vllm-backward", daemon=True)

    def begin(self) -> None:
        self._thread.start()

    def end(self) -> None:
        self.given.put(None)
        self._thread.join()

    def exchange(self, of_answer: Tensor) -> Tensor | None:
        if self._has_begun:
            whole = self._tp.all_reduce(of_answer)
            self.reached.put(whole.cpu() if self._tp.rank == 0 else None)
        self._has_begun = True
        given = self.given.get()
        if given is None:
            raise PeerError
        return None if given[0] is None else given[0].to(of_answer)

    def _run(self, start: Tensor, stream: torch.cuda.Stream | None) -> None:
        # On this thread alone: autograd's thread for the device serves every graph, and must not wait.
        with torch.autograd.set_multithreading_enabled(False), torch.cuda.stream(stream) if stream else nullcontext():
            try:
                self._tp.together(torch.autograd.backward, start, torch.zeros_like(start), True)
            except PeerError:
                self.reached.put(None)
            except Exception as error:
                # Without its traceback, which would hold the graph.
                self.reached.put(error.with_traceback(None))


class _Cut(torch.autograd.Function):
    """A hook's answer. Each cut takes a link from the one before, which keeps them in order."""

    @staticmethod
    def forward(
        ctx: Any, rows: Tensor, link: Tensor, answer: Tensor, passes: list[_BackwardPass]
    ) -> tuple[Tensor, ...]:
        ctx.passes = passes
        return answer.clone(), link.clone()

    @staticmethod
    def backward(ctx: Any, of_answer: Tensor, of_link: Tensor) -> tuple[Tensor | None, ...]:
        return ctx.passes[0].exchange(of_answer), of_link, None, None


class ModelAutograd:
    """One job's graph in one process. It is kept until the client releases it."""

    def __init__(self, tp: Ranks) -> None:
        self._tp = tp
        self._links: list[Tensor] = []
        # The backward pass that is under way, if one is.
        self._passes: list[_BackwardPass] = []

    def cut(self, rows: Tensor, answer: Tensor) -> Tensor:
        last = self._links[-1] if self._links else rows.new_zeros((), requires_grad=True)
        answer, link = _Cut.apply(rows, last, answer, self._passes)
        self._links.append(link)
        return answer

    def send_back(self, cut: int, gradient: Tensor | None, resumes: bool) -> None:
        """Start on the way from a cut's rows to the cut before. Only the first tensor-parallel rank has a gradient."""
        if not resumes:
            self.end_pass()
            self._passes.append(_BackwardPass(self._links[cut], self._tp))
            self._passes[0].begin()
        self._passes[0].given.put([gradient])

    def gradient_reached(self) -> Tensor | None:
        """Wait for the gradient at the answer of the cut before."""
        reached = self._passes[0].reached.get()
        if isinstance(reached, Exception):
            raise reached
        return reached

    def close(self) -> None:
        self.end_pass()
        self._links = []

    def end_pass(self) -> None:
        if self._passes:
            self._passes.pop().end()
