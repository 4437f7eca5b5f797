"""Tensor parallelism: taps work on whole tensors, and every rank does the same to them."""

from collections.abc import Callable

import torch
from vllm.distributed import get_tp_group


class Shards:
    def __init__(self) -> None:
        self._group = get_tp_group()
        self.rank: int = self._group.rank_in_group
        self.size: int = self._group.world_size

    def own(self, whole: torch.Tensor, count: int) -> torch.Tensor:
        """This rank's `count` entries of axis 1. With fewer heads than ranks, neighbours hold the same head."""
        total = whole.shape[1]
        start = 0 if count == total else self.rank * total // self.size
        return whole[:, start : start + count]

    def visit(self, x: torch.Tensor, total: int, visit: Callable[[torch.Tensor], torch.Tensor]) -> torch.Tensor:
        """Visit a tensor whose axis 1 may be this rank's share of `total`. Returns `x` itself if nothing wrote."""
        count = x.shape[1]
        if count == total:
            return visit(x)
        gathered = self._group.all_gather(x.contiguous(), dim=1)
        whole = gathered[:, :: max(gathered.shape[1] // total, 1)]
        edited = visit(whole)
        return x if edited is whole else self.own(edited, count)

    def ask_once(self, x: torch.Tensor, ask: Callable[[], torch.Tensor | None]) -> torch.Tensor | None:
        """Let the first rank ask for a replacement of `x`, and give every rank its answer."""
        answer = ask() if self.rank == 0 else None
        if answer is not None:
            answer = answer.to(x).contiguous()
        if self.size == 1:
            return answer
        # The others wait on the CPU, where no watchdog ends a slow hook.
        replaced = torch.tensor([answer is not None], dtype=torch.int32, device="cpu")
        torch.distributed.broadcast(replaced, src=self._group.ranks[0], group=self._group.cpu_group)
        if not replaced.item():
            return None
        return self._group.broadcast(x.new_empty(x.shape) if answer is None else answer)
