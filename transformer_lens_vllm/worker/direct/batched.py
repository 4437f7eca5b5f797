"""Batched gradients through fused kernels. torch would launch a kernel's backward once for each member of the batch."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..._utils.tensors import is_batched
from .step import DirectStep

# With more, each member's products keep the GPU busy for longer than its launches take.
_FEW_TOKENS = 128


def with_batched_backward(step: DirectStep, output: Tensor, formula: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
    """A kernel's `output`. A batched gradient goes through `formula(*inputs)`, the same in plain operations."""
    if step.n_tokens > _FEW_TOKENS or not output.requires_grad:
        return output
    with step.trusted():
        return _Detour.apply(output, formula, *inputs)


class _Detour(torch.autograd.Function):
    """A plain gradient goes on to the kernel's own backward."""

    @staticmethod
    def forward(ctx: Any, output: Tensor, formula: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
        ctx.formula = formula
        ctx.save_for_backward(*inputs)
        # Taps write to it, which autograd forbids if it is a view.
        return output.detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled() or not is_batched(gradient):
            return gradient, *[None] * (len(ctx.needs_input_grad) - 1)
        inputs = [x.detach().requires_grad_() for x in ctx.saved_tensors]
        with torch.enable_grad():
            output = ctx.formula(*inputs)
        return None, None, *torch.autograd.grad(output, inputs, gradient.to(output.dtype))
