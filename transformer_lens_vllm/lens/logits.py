"""Logits and loss from the final hidden state, in float32."""

from functools import cached_property

import torch
from torch.nn.functional import cross_entropy

from ..engine.engine import Engine
from ..plan.unembed import cap_and_scale, project

_LOSS_ROWS_AT_ONCE = 1024


class Unembedding:
    """It also stands in for TransformerLens' `adapter`, of which `ActivationCache` uses the last two methods."""

    def __init__(self, engine: Engine, centred: bool) -> None:
        self._engine = engine
        self._centred = centred

    def uncapped(self, hidden: torch.Tensor, tokens: list[int] | None = None) -> torch.Tensor:
        """The value of `unembed.hook_out`, for the whole vocabulary or for `tokens`."""
        matrix, bias = self._weights
        if tokens is not None:
            matrix, bias = matrix[:, tokens], None if bias is None else bias[tokens]
        hidden = hidden.to(matrix.device)
        logits = project(hidden, matrix, bias)
        return logits.sub_(project(hidden, *self._mean_weights)) if self._centred else logits

    def token_losses(self, hidden: torch.Tensor, tokens: torch.Tensor) -> torch.Tensor:
        """The loss at each position but the last, without holding all the logits at once."""
        rows, targets = hidden[:, :-1].flatten(0, 1), tokens[:, 1:].flatten()
        losses = [
            cross_entropy(self.apply_output_logits_transform(self.uncapped(some)), some_targets, reduction="none")
            for some, some_targets in zip(
                rows.split(_LOSS_ROWS_AT_ONCE), targets.split(_LOSS_ROWS_AT_ONCE), strict=True
            )
        ]
        return torch.cat(losses).view(len(tokens), tokens.shape[1] - 1)

    def output_logits_scale(self) -> float:
        return self._engine.catalogue.logit_scale

    def apply_output_logits_transform(self, logits: torch.Tensor) -> torch.Tensor:
        return cap_and_scale(logits, self._engine.catalogue.logit_scale, self._engine.catalogue.logit_cap)

    def release(self) -> None:
        vars(self).pop("_weights", None)

    @cached_property
    def _weights(self) -> tuple[torch.Tensor, torch.Tensor | None]:
        matrix = self._engine.weight("unembed.W_U")
        assert matrix is not None
        return matrix, self._engine.weight("unembed.b_U")

    @cached_property
    def _mean_weights(self) -> tuple[torch.Tensor, torch.Tensor | None]:
        matrix, bias = self._weights
        return matrix.mean(dim=1, keepdim=True, dtype=torch.float32), None if bias is None else bias.float().mean()
