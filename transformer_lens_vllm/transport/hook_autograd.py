"""The user's part of an autograd graph whose model is in other processes.

Each time that a hook is asked, the hook's rows get a node that stands for the model since the hook before.
"""

import weakref
from collections.abc import Callable
from functools import partial
from typing import Any, NoReturn

import torch
from torch import Tensor

from .._utils.tensors import is_batched, is_in_forward_mode, one_at_a_time

# (pipeline stage, cut, the gradient at its rows, whether a pass is waiting there) -> that at the answer before.
SendBack = Callable[[int, int, Tensor | None, bool], Tensor]
_NO_SECOND_DERIVATIVES = (
    "Second derivatives cannot pass through a model that runs in other processes, as it does on several ranks "
    "or on a server. Load it on one rank with from_pretrained."
)


class HookAutograd:
    """One job's. The ranks' graphs are released once `end` has been called and autograd has let go of every node."""

    def __init__(self, send_back: SendBack, release: Callable[[], None]) -> None:
        self._send_back = send_back
        # Nodes keep this as a saved tensor, so a backward pass frees it unless it retains the graph.
        self._lease = torch.zeros(0)
        weakref.finalize(self._lease.untyped_storage(), release).atexit = False
        self.begin_stage(0)

    def begin_stage(self, stage: int) -> None:
        self._stage = _Stage(self._send_back, stage)
        self._n_cuts = 0
        self._answer = self._link = torch.zeros(())

    def end(self) -> None:
        self._lease = self._answer = self._link = torch.zeros(())

    def through(self, hook: Callable[[Tensor], Tensor | None], rows: Tensor) -> Tensor:
        with torch.enable_grad():
            place = (self._stage, self._n_cuts)
            rows, self._link = _Model.apply(self._answer, self._link, rows, self._lease, place)
            self._n_cuts += 1
            answer = hook(rows)
            self._answer = rows if answer is None else answer
        return self._answer.detach()


class _Stage:
    """A pipeline stage's part of each backward pass."""

    def __init__(self, send_back: SendBack, number: int) -> None:
        self._send_back = partial(send_back, number)
        # In a pass of batched gradients: each cut so far, and the gradient at its rows.
        self._sent: list[tuple[int, Tensor | None]] = []

    def send_back(self, cut: int, of_rows: Tensor | None, resumes: bool) -> Tensor:
        if is_in_forward_mode():
            raise NotImplementedError(_NO_SECOND_DERIVATIVES)
        if not resumes:
            self._sent = []
        if not self._sent and (of_rows is None or not is_batched(of_rows)):
            return self._send_back(cut, of_rows, resumes)
        if torch.is_grad_enabled():
            raise NotImplementedError(_NO_SECOND_DERIVATIVES)
        if resumes and not self._sent:
            raise NotImplementedError("Across processes, a batch of gradients cannot join a pass that began as one.")
        self._sent.append((cut, of_rows))
        gradients = [each.reshape(-1).float() for _, each in self._sent if each is not None]
        return one_at_a_time(self._send_again, torch.cat(gradients))

    def _send_again(self, gradients: Tensor) -> Tensor:
        """A rank holds one pass at a time, so each member of the batch starts from the pass's first cut."""
        for place, (cut, batched) in enumerate(self._sent):
            own = None
            if batched is not None:
                own, gradients = gradients.tensor_split([batched.numel()])
                own = own.reshape(batched.shape).clone()
            reached = self._send_back(cut, own, place > 0)
        return reached


class _Model(torch.autograd.Function):
    """The ranks' work between two hooks. The link carries no value: it stands for every path around earlier hooks."""

    @staticmethod
    def forward(ctx: Any, answer: Tensor, link: Tensor, rows: Tensor, lease: Tensor, place: Any) -> tuple[Tensor, ...]:
        ctx.set_materialize_grads(False)
        link = torch.zeros(())
        ctx.save_for_backward(lease, link)
        ctx.place = place
        ctx.device = answer.device
        return rows.detach(), link

    @staticmethod
    def backward(ctx: Any, of_rows: Tensor | None, of_link: Tensor | None) -> tuple[Tensor | None, ...]:
        (stage, cut) = ctx.place
        (_, link) = ctx.saved_tensors
        sent = of_rows if of_rows is None or is_batched(of_rows) else of_rows.detach()
        # Only a later node of the same backward pass gives the link a gradient.
        gradients: tuple[Tensor, ...] = stage.send_back(cut, sent, of_link is not None).to(ctx.device), torch.zeros(())
        if torch.is_grad_enabled():
            gradients = tuple(_NoDerivative.apply(each, of_rows, of_link, link) for each in gradients)
        return *gradients, None, None, None


def with_slopes(scores: Tensor, rows: Tensor, slopes: Tensor) -> Tensor:
    """Puts under autograd the scores that a server made, each from one of `rows`, and with that gradient there."""
    # A prompt's last position has no loss.
    scored = tuple(map(slice, scores.shape))
    return _Scores.apply(scores, rows[scored], slopes[scored])


class _Scores(torch.autograd.Function):
    """The server's unembedding and softmax."""

    @staticmethod
    def forward(ctx: Any, scores: Tensor, rows: Tensor, slopes: Tensor) -> Tensor:
        ctx.save_for_backward(rows, slopes)
        return scores.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[None, Tensor, None]:
        rows, slopes = ctx.saved_tensors
        if torch.is_grad_enabled():
            slopes = _NoDerivative.apply(slopes, rows)
        return None, gradient[..., None] * slopes, None


class _NoDerivative(torch.autograd.Function):
    """Ties a gradient to all that it depends on. Autograd skips `once_differentiable`'s error, which is untied."""

    @staticmethod
    def forward(ctx: Any, gradient: Tensor, *causes: Tensor | None) -> Tensor:
        return gradient.clone()

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> NoReturn:
        raise NotImplementedError(_NO_SECOND_DERIVATIVES)
