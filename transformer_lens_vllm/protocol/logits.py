"""Logits and loss from a backend's unembedding."""

from functools import cached_property

import torch
from einops import rearrange
from jaxtyping import Float, Int
from torch import Tensor
from torch.nn.functional import cross_entropy

from .backend import Backend
from .unembed import cap_and_scale, project

_LOSS_ROWS_AT_ONCE = 1024


class Unembedding:
    """Logits and loss in float32. As `bridge.adapter`, its last two methods serve `ActivationCache`."""

    def __init__(self, backend: Backend, centred: bool) -> None:
        self._backend = backend
        self._centred = centred

    def uncapped(
        self, hidden: Float[Tensor, "*rows d_model"], tokens: list[int] | None = None
    ) -> Float[Tensor, "*rows d_vocab"]:
        """The value of `unembed.hook_out`, for the whole vocabulary or for `tokens`."""
        matrix, bias = self._weights()
        if tokens is not None:
            matrix, bias = matrix[:, tokens], None if bias is None else bias[tokens]
        hidden = hidden.to(matrix.device)
        logits = project(hidden, matrix, bias)
        return logits.sub_(project(hidden, *self._mean_weights)) if self._centred else logits

    def logits(self, hidden: Float[Tensor, "*rows d_model"]) -> Float[Tensor, "*rows d_vocab"]:
        return self.apply_output_logits_transform(self.uncapped(hidden))

    def token_losses(
        self, hidden: Float[Tensor, "batch pos d_model"], tokens: Int[Tensor, "batch pos"]
    ) -> Float[Tensor, "batch pos-1"]:
        """The loss at each position but the last, without holding all the logits at once."""
        rows = rearrange(hidden[:, :-1], "batch pos d_model -> (batch pos) d_model")
        pairs = zip(rows.split(_LOSS_ROWS_AT_ONCE), tokens[:, 1:].flatten().split(_LOSS_ROWS_AT_ONCE), strict=True)
        losses = [cross_entropy(self.logits(some), targets, reduction="none") for some, targets in pairs]
        return rearrange(torch.cat(losses), "(batch pos) -> batch pos", batch=len(tokens))

    def output_logits_scale(self) -> float:
        return self._backend.info.logit_scale

    def apply_output_logits_transform(self, logits: Float[Tensor, "..."]) -> Float[Tensor, "..."]:
        return cap_and_scale(logits, self._backend.info.logit_scale, self._backend.info.logit_cap)

    def _weights(self) -> tuple[Tensor, Tensor | None]:
        matrix = self._backend.weight("unembed.W_U")
        assert matrix is not None
        return matrix, self._backend.weight("unembed.b_U")

    @cached_property
    def _mean_weights(self) -> tuple[Tensor, Tensor | None]:
        matrix, bias = self._weights()
        return matrix.mean(dim=1, keepdim=True, dtype=torch.float32), None if bias is None else bias.float().mean()
