"""The user's part of a graph whose model is in other processes.

Each time that a rank asks a hook, the hook's rows get a node that stands for the model since the hook before.
"""

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

# (pipeline stage, cut, the gradient at its rows, whether a pass is waiting there) -> that at the answer before.
SendBack = Callable[[int, int, Tensor | None, bool], Tensor]


class HookGraph:
    """One job's. The ranks' graphs are released once `end` has been called and autograd has let go of every node."""

    def __init__(self, send_back: SendBack, release: Callable[[], None]) -> None:
        self._send_back = send_back
        # Nodes keep this as a saved tensor, so a backward pass frees it unless it retains the graph.
        self._lease = torch.zeros(0)
        weakref.finalize(self._lease.untyped_storage(), release).atexit = False
        self.begin_stage(0)

    def begin_stage(self, stage: int) -> None:
        self._stage, self._n_cuts = stage, 0
        self._answer = self._link = torch.zeros(())

    def end(self) -> None:
        self._lease = self._answer = self._link = torch.zeros(())

    def through(self, hook: Callable[[Tensor], Tensor | None], rows: Tensor) -> Tensor:
        with torch.enable_grad():
            place = (self._send_back, self._stage, self._n_cuts)
            rows, self._link = _Model.apply(self._answer, self._link, rows, self._lease, place)
            self._n_cuts += 1
            answer = hook(rows)
            self._answer = rows if answer is None else answer
        return self._answer.detach()


class _Model(torch.autograd.Function):
    """The ranks' work between two hooks. The link carries no value: it stands for every path around earlier hooks."""

    @staticmethod
    def forward(ctx: Any, answer: Tensor, link: Tensor, rows: Tensor, lease: Tensor, place: Any) -> tuple[Tensor, ...]:
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(lease)
        ctx.place, ctx.device = place, answer.device
        return rows.detach(), torch.zeros(())

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, of_rows: Tensor | None, of_link: Tensor | None) -> tuple[Tensor | None, ...]:
        (send_back, stage, cut), _ = ctx.place, ctx.saved_tensors
        # Only a later node of the same backward pass gives the link a gradient.
        of_answer = send_back(stage, cut, of_rows, of_link is not None)
        return of_answer.to(ctx.device), torch.zeros(()), None, None, None
