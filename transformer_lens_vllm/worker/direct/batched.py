"""Batched gradients through fused kernels. torch would launch a kernel's backward once for each member of the batch."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..._utils.tensors import is_batched
from .exact_attention import Heads, causal_pattern
from .step import DirectStep

# With more, each member's products keep the GPU busy for longer than its launches take.
_FEW_TOKENS = 128

# (the output's gradient, the inputs) -> their gradients. On the first it uses only operations that torch can batch.
Formula = Callable[..., tuple[Tensor, ...]]


def with_batched_backward(step: DirectStep, output: Tensor, formula: Formula, *inputs: Tensor) -> Tensor:
    """A kernel's `output`, whose batched gradient goes through `formula`."""
    if step.n_tokens > _FEW_TOKENS or not output.requires_grad:
        return output
    with step.trusted():
        return _Detour.apply(output, formula, *inputs)


class _Detour(torch.autograd.Function):
    """A plain gradient goes on to the kernel's own backward."""

    @staticmethod
    def forward(ctx: Any, output: Tensor, formula: Formula, *inputs: Tensor) -> Tensor:
        ctx.formula = formula
        ctx.save_for_backward(*inputs)
        # Taps write to it, which autograd forbids if it is a view.
        return output.detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled() or not is_batched(gradient):
            return gradient, *[None] * (len(ctx.needs_input_grad) - 1)
        return None, None, *ctx.formula(gradient, *ctx.saved_tensors)


def rms_norm_backward(weight: Tensor | None, epsilon: float, gradient: Tensor, x: Tensor) -> tuple[Tensor]:
    wide = x.float()
    scale = (wide.square().mean(dim=-1, keepdim=True) + epsilon).rsqrt()
    normalized = wide * scale
    scaled = gradient * (scale if weight is None else scale * weight)
    along = (scaled * normalized).sum(dim=-1, keepdim=True)
    return (scaled - along * (normalized / x.shape[-1]),)


def attention_backward(scale: float, window: int | None, gradient: Heads, *heads: Heads) -> tuple[Tensor, ...]:
    q, k, v = (x.float() for x in heads)
    q = q * scale
    n_groups = k.shape[0] * k.shape[1]
    pattern = causal_pattern(window, q, k).view(n_groups, -1, k.shape[2])
    # Heads that share their keys are multiplied as one.
    q, k, v, of_z = (x.reshape(n_groups, -1, x.shape[-1]) for x in (q, k, v, gradient.float()))
    of_pattern = of_z.bmm(v.mT)
    of_scores = (of_pattern - (of_pattern * pattern).sum(dim=-1, keepdim=True)) * pattern
    found = of_scores.bmm(k * scale), of_scores.mT.bmm(q), pattern.mT.bmm(of_z)
    return tuple(each.reshape(x.shape) for each, x in zip(found, heads, strict=True))
