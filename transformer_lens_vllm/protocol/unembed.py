"""From the final hidden state to logits. Each boot checks this against vLLM's own."""

from typing import Any

import torch

# Bounds the float32 copy of a half-precision unembedding on the CPU.
_COLUMNS_AT_ONCE = 8192


def project(hidden: torch.Tensor, matrix: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
    """`hidden @ matrix + bias` in float32. GPT-2's logits lie near -100, where bfloat16 is only good to 0.5."""
    rows = hidden.reshape(-1, hidden.shape[-1])
    logits = _Product.apply(rows, matrix) if rows.requires_grad else _product(rows, matrix)
    if bias is not None:
        logits += bias
    return logits.view(*hidden.shape[:-1], matrix.shape[1])


def _product(rows: torch.Tensor, matrix: torch.Tensor) -> torch.Tensor:
    with torch.autocast(matrix.device.type, enabled=False):
        if matrix.dtype == torch.float32:
            return rows.float() @ matrix
        if matrix.is_cuda and rows.dtype == matrix.dtype:
            return torch.mm(rows, matrix, out_dtype=torch.float32)
        return torch.cat([rows.float() @ part.float() for part in matrix.split(_COLUMNS_AT_ONCE, dim=1)], dim=1)


class _Product(torch.autograd.Function):
    """With a frozen matrix. Autograd would keep its float32 copy, or have no formula for the mixed product."""

    @staticmethod
    def forward(ctx: Any, rows: torch.Tensor, matrix: torch.Tensor) -> torch.Tensor:
        ctx.save_for_backward(matrix)
        return _product(rows, matrix)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None]:
        (matrix,) = ctx.saved_tensors
        # Unlike `@`, `mm` takes a batched gradient in one product.
        if matrix.dtype != torch.float16:
            return gradient.to(matrix.dtype).mm(matrix.T), None
        if torch.is_grad_enabled():
            # The scale below suits this gradient, and not the one that a second derivative sends through it.
            return gradient.mm(matrix.T.float()), None
        # A mean loss gives most tokens a gradient below float16's range.
        scale = gradient.abs().amax(dim=-1, keepdim=True).clamp(min=torch.finfo(torch.float32).tiny)
        return (gradient / scale).half().mm(matrix.T) * scale, None


def cap_and_scale(logits: torch.Tensor, scale: float, cap: float | None) -> torch.Tensor:
    if cap:
        logits = cap * torch.tanh(logits / cap)
    return logits if scale == 1.0 else logits * scale


def unembed(
    hidden: torch.Tensor, matrix: torch.Tensor, bias: torch.Tensor | None, scale: float, cap: float | None
) -> torch.Tensor:
    return cap_and_scale(project(hidden, matrix, bias), scale, cap)
