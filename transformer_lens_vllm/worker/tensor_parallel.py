"""Tensor parallelism: taps work on whole tensors, and every rank does the same to them."""

import operator
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import distributed

from ..protocol.ranks import PeerError
from ..vllm_compat.names import get_tp_group

# What ranks tell each other before a collective. The largest counts.
_READY, _HAS_ANSWER, _FAILED = range(3)


class CollectiveError(Exception):
    """The ranks have lost each other, so the engine cannot go on."""


class TensorParallel:
    """This rank's place in its group, and the collectives that taps use."""

    def __init__(self) -> None:
        self._group = get_tp_group()
        self.rank: int = self._group.rank_in_group
        self.size: int = self._group.world_size
        # Calls work that may hold collectives. If that raises on one rank, the others give up before their next one.
        self.together: Callable[..., Any] = self._together if self.size > 1 else operator.call

    def _together(self, work: Callable[..., Any], *args: Any) -> Any:
        try:
            result = work(*args)
        except (PeerError, CollectiveError):
            raise
        except Exception:
            self._agree(_FAILED)
            raise
        self._agree(_READY)
        return result

    def own(self, whole: torch.Tensor, count: int) -> torch.Tensor:
        """This rank's `count` entries of axis 1. With fewer heads than ranks, neighbours hold the same head."""
        total = whole.shape[1]
        start = 0 if count == total else self.rank * total // self.size
        return whole[:, start : start + count]

    def visit(self, x: torch.Tensor, total: int, visit: Callable[[torch.Tensor], torch.Tensor]) -> torch.Tensor:
        """Visit a tensor whose axis 1 may be this rank's share of `total`. Returns `x` itself if nothing wrote."""
        count = x.shape[1]
        is_replicated = count == 1 and self.size % total == 0
        # Any other width comes from a wrong overlay, and the boot check must see it as it is.
        if count == total or not (count * self.size == total or is_replicated):
            return visit(x)
        n_replicas = count * self.size // total
        shares = self.all_gather(x)[::n_replicas]
        whole = shares.movedim(0, 1).flatten(1, 2)
        edited = visit(whole)
        return x if edited is whole else self.own(edited, count)

    def ask_once(self, x: torch.Tensor, ask: Callable[[], torch.Tensor | None]) -> torch.Tensor | None:
        """Let the first rank ask for a replacement of `x`, and give every rank its answer."""
        answer = ask() if self.rank == 0 else None
        if answer is not None:
            answer = answer.to(x) if self.size == 1 else answer.to(x).contiguous()
        if self.size == 1 or self._agree(_READY if answer is None else _HAS_ANSWER) == _READY:
            return answer
        answer = x.new_empty(x.shape) if answer is None else answer
        self.wait_for_peers()
        with _collective():
            return self._group.broadcast(answer)

    def all_reduce(self, x: torch.Tensor) -> torch.Tensor:
        """The sum over ranks. A replicated tensor's gradient is held as one term on each rank, so it is summed too."""
        return _AllReduce.apply(x, self) if self.size > 1 else x

    def all_gather(self, x: torch.Tensor) -> torch.Tensor:
        """Each rank's, along a new first axis."""
        return _AllGather.apply(x, self)

    def any(self, own: bool) -> bool:
        return own if self.size == 1 else self._agree(_HAS_ANSWER if own else _READY) == _HAS_ANSWER

    def wait_for_peers(self) -> None:
        """Call it before each collective of `together`'s work. It raises `PeerError` if another rank has failed."""
        self._agree(_READY)

    def _run(self, collective: Callable[..., Any], *tensors: torch.Tensor) -> None:
        self.wait_for_peers()
        with _collective():
            collective(*tensors, group=self._group.device_group)

    def _agree(self, own: int) -> int:
        # On the CPU, so that no rank waits for its GPU.
        status = torch.tensor([own], dtype=torch.int32, device="cpu")
        with _collective():
            distributed.all_reduce(status, distributed.ReduceOp.MAX, group=self._group.cpu_group)
        agreed = int(status)
        if agreed == _FAILED and own != _FAILED:
            raise PeerError
        return agreed


class _AllReduce(torch.autograd.Function):
    """`TensorParallel.all_reduce`."""

    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, tp: TensorParallel) -> torch.Tensor:
        ctx.tp = tp
        total = x.clone(memory_format=torch.contiguous_format)
        tp._run(distributed.all_reduce, total)
        return total

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None]:
        return ctx.tp.all_reduce(gradient), None


class _AllGather(torch.autograd.Function):
    """`TensorParallel.all_gather`."""

    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, tp: TensorParallel) -> torch.Tensor:
        ctx.tp = tp
        shares = x.new_empty(tp.size, *x.shape)
        tp._run(distributed.all_gather_into_tensor, shares.flatten(0, 1), x.contiguous())
        return shares

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None]:
        return ctx.tp.all_reduce(gradient)[ctx.tp.rank], None


@contextmanager
def _collective() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise CollectiveError(str(error)) from error
