"""Logits and loss from a backend's unembedding, and a capture's result from the rows that it kept."""

import threading
import weakref
from collections.abc import Callable, Iterable
from functools import cached_property, partial
from typing import Any, Protocol

import torch
from einops import rearrange
from jaxtyping import Bool, Float, Int
from torch import Tensor
from torch.nn.functional import cross_entropy

from .model_info import B_U, W_U, ModelInfo
from .ops import lengths_of
from .pooling import PoolKind, pool_rows
from .readouts import pooled
from .sites import FINAL, LOGITS
from .spec import SLOPES, Capture, Targets
from .unembed import cap_and_scale, project

_LOSS_LOGITS_AT_ONCE = 2**27


class HasWeights(Protocol):
    """The part of a backend that gives the unembedding."""

    info: ModelInfo

    def weight(self, name: str) -> Tensor | None: ...


class Unembedding:
    """Logits and loss in float32. As `bridge.adapter`, its last two methods serve `ActivationCache`."""

    def __init__(self, backend: HasWeights, centred: bool) -> None:
        self._backend = backend
        self._centred = centred
        self._copies: tuple[Tensor, Tensor | None] | None = None
        self._lock = threading.Lock()

    def uncapped(
        self, hidden: Float[Tensor, "*rows d_model"], tokens: list[int] | None = None
    ) -> Float[Tensor, "*rows d_vocab"]:
        """The value of `unembed.hook_out`, for the whole vocabulary or for `tokens`."""
        with self._lock:
            matrix, bias = self._weights()
            if tokens is not None:
                matrix = matrix[:, tokens]
                bias = None if bias is None else bias[tokens]
            hidden = hidden.to(matrix.device)
            logits = project(hidden, matrix, bias)
            return logits.sub_(project(hidden, *self._mean_weights)) if self._centred else logits

    def copy_weights(self) -> None:
        with self._lock:
            matrix, bias = self._weights()
            self._copies = matrix.clone(), None if bias is None else bias.clone()

    def logits(self, hidden: Float[Tensor, "*rows d_model"]) -> Float[Tensor, "*rows d_vocab"]:
        return self.apply_output_logits_transform(self.uncapped(hidden))

    def token_losses(
        self,
        hidden: Float[Tensor, "batch pos d_model"],
        tokens: Int[Tensor, "batch pos"],
        real: Bool[Tensor, "batch pos"],
    ) -> Float[Tensor, "batch pos-1"]:
        """The loss at each position but the last, and 0 beside padding, without holding all the logits at once."""
        # Without blocking: a plain copy would wait for the whole forward pass.
        real, tokens = (x.to(hidden.device, non_blocking=True) for x in (real, tokens))
        rows = rearrange(hidden[:, :-1], "batch pos d_model -> (batch pos) d_model")
        # A masked place may hold any id.
        targets = (tokens * real)[:, 1:].flatten()
        losses = self._losses(rows.split(self._rows_at_once), targets)
        losses = rearrange(losses, "(batch pos) -> batch pos", batch=len(tokens))
        return losses.masked_fill(~(real[:, :-1] & real[:, 1:]), 0.0)

    def log_probs(self, hidden: Float[Tensor, "rows d_model"], targets: Targets) -> Float[Tensor, " targets"]:
        """Each target's log-probability, without holding all the logits at once."""
        rows, tokens = torch.tensor([targets.rows, targets.tokens], device=hidden.device)
        return -self._losses((hidden[each] for each in rows.split(self._rows_at_once)), tokens)

    @property
    def _rows_at_once(self) -> int:
        return max(_LOSS_LOGITS_AT_ONCE // self._backend.info.d_vocab, 1)

    def _losses(self, pieces: Iterable[Tensor], targets: Tensor) -> Tensor:
        def loss(rows: Tensor, own: Tensor) -> Tensor:
            return _WithGradient.apply(self._loss, rows, own) if rows.requires_grad else self._loss(rows, own)

        return torch.cat(list(map(loss, pieces, targets.split(self._rows_at_once))))

    def _loss(self, rows: Tensor, targets: Tensor) -> Tensor:
        return cross_entropy(self.logits(rows), targets, reduction="none")

    def output_logits_scale(self) -> float:
        return self._backend.info.logit_scale

    def apply_output_logits_transform(self, logits: Float[Tensor, "..."]) -> Float[Tensor, "..."]:
        return cap_and_scale(logits, self._backend.info.logit_scale, self._backend.info.logit_cap)

    def _weights(self) -> tuple[Tensor, Tensor | None]:
        if self._copies:
            return self._copies
        matrix = self._backend.weight(W_U)
        assert matrix is not None
        return matrix, self._backend.weight(B_U)

    @cached_property
    def _mean_weights(self) -> tuple[Tensor, Tensor | None]:
        matrix, bias = self._weights()
        return matrix.mean(dim=1, keepdim=True, dtype=torch.float32), None if bias is None else bias.float().mean()


def capture_result(
    capture: Capture,
    kept: dict[str, Tensor],
    unembedding: Unembedding,
    real: Bool[Tensor, "batch pos"] | None = None,
    tokens: Int[Tensor, "batch pos"] | None = None,
) -> dict[str, Tensor]:
    """Unembed and reduce what was kept at a capture's `model_sites`, or of its readout.

    `real` is False at the padding, and None where there is none. A loss needs `tokens`.
    """
    if capture.running:
        return kept
    if capture.readout is not None:
        if capture.reduction is None:
            return kept
        if capture.reduction == "max":
            return _pooled(capture, "max", kept)
        lengths = torch.tensor(lengths_of(capture.positions))
        means = pooled(kept, lengths, capture.readout.d_out)
        return {part: mean.to(capture.device) for part, mean in means.items()}
    if capture.reduction == "loss":
        assert tokens is not None
        if real is None:
            real = torch.ones_like(tokens, dtype=torch.bool)
        return _scored(capture, kept[FINAL], partial(unembedding.token_losses, tokens=tokens, real=real))
    if capture.targets is not None:
        return _scored(capture, kept[FINAL], partial(unembedding.log_probs, targets=capture.targets))
    if LOGITS in capture.sites:
        logits = unembedding.uncapped(kept[FINAL], capture.logit_tokens).to(kept[FINAL].device)
        if real is not None:
            logits[(~real).nonzero(as_tuple=True)] = 0.0
        kept = kept | {LOGITS: logits}
    tensors = {site: kept[site] for site in capture.sites}
    if capture.reduction == "mean" or capture.reduction == "max":
        return _pooled(capture, capture.reduction, tensors)
    return tensors


def _scored(capture: Capture, hidden: Tensor, score: Callable[[Tensor], Tensor]) -> dict[str, Tensor]:
    if not capture.with_slopes:
        return {LOGITS: score(hidden).to(capture.device)}
    with torch.enable_grad():
        hidden = hidden.clone().requires_grad_()
        scores = score(hidden)
        (slopes,) = torch.autograd.grad(scores.sum(), hidden)
    return {LOGITS: scores.detach().to(capture.device), SLOPES: slopes.to(capture.device)}


def _pooled(capture: Capture, kind: PoolKind, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    lengths = lengths_of(capture.positions)
    return {name: pool_rows(kind, x, lengths).to(capture.device) for name, x in tensors.items()}


class _WithGradient(torch.autograd.Function):
    """Each row's loss. Its gradient is one vector, so that is made at once and kept in place of the logits."""

    @staticmethod
    def forward(ctx: Any, loss: Callable[[Tensor, Tensor], Tensor], rows: Tensor, targets: Tensor) -> Tensor:
        with torch.enable_grad():
            own_rows = rows.detach().requires_grad_()
            losses = loss(own_rows, targets)
            (slopes,) = torch.autograd.grad(losses.sum(), own_rows)
        # Held firmly, each loss that a user keeps would cost a copy of the unembedding at the next weight edit.
        ctx.loss = weakref.WeakMethod(loss)
        ctx.save_for_backward(slopes, rows, targets)
        return losses.detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[None, Tensor, None]:
        slopes, rows, targets = ctx.saved_tensors
        if torch.is_grad_enabled():
            # A second derivative needs the logits after all.
            loss = ctx.loss()
            if loss is None:
                raise RuntimeError("The weights were modified or released after this forward pass. Run it again.")
            (slopes,) = torch.autograd.grad(loss(rows, targets).sum(), rows, create_graph=True)
        return None, gradient[:, None] * slopes, None


class Unembeddings:
    """A call takes its unembedding as it begins, and may use it long after the weights were edited."""

    def __init__(self, backend: HasWeights) -> None:
        self._backend = backend
        self._current: dict[bool, Unembedding] = {}

    def get(self, centred: bool) -> Unembedding:
        return self._current.setdefault(centred, Unembedding(self._backend, centred))

    def renew(self) -> Callable[[], None]:
        """Later calls get new ones. Run the result before the edit: it gives a copy to those that are still held."""
        earlier = list(map(weakref.ref, self._current.values()))
        self._current = {}

        def copy_weights() -> None:
            for unembedding in filter(None, (each() for each in earlier)):
                unembedding.copy_weights()

        return copy_weights
