"""The log-probabilities that a generation reports, as tensors."""

from dataclasses import dataclass
from typing import Self

import torch
from jaxtyping import Float, Int
from torch import Tensor

from ...protocol.backend import Logprobs
from ...protocol.tokens import Padding


@dataclass(frozen=True)
class TokenLogprobs:
    """Log-probabilities before any temperature or penalty, among the tokens that a grammar allows. 0 at padding."""

    # Of the token that is at each position.
    values: Float[Tensor, "batch pos"]
    # Of the likeliest tokens there, the likeliest first.
    top_values: Float[Tensor, "batch pos k"]
    top_tokens: Int[Tensor, "batch pos k"]

    @classmethod
    def of(cls, rows: list[list[Logprobs]], padding: Padding, k: int, device: torch.device) -> Self:
        real = padding.mask()
        values = torch.zeros(*real.shape, k + 1)
        tokens = torch.zeros(*real.shape, k + 1, dtype=torch.long)
        entries = [each for row in rows for each in row]
        if entries:
            values[real] = torch.tensor([each.values for each in entries])
            tokens[real] = torch.tensor([each.tokens for each in entries])
        return cls(values[..., 0].to(device), values[..., 1:].to(device), tokens[..., 1:].to(device))
