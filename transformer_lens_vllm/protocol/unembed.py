"""From the final hidden state to logits. Each boot checks this against vLLM's own."""

import torch

# Bounds the float32 copy of a half-precision unembedding on the CPU.
_COLUMNS_AT_ONCE = 8192


def project(hidden: torch.Tensor, matrix: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
    """`hidden @ matrix + bias` in float32. GPT-2's logits lie near -100, where bfloat16 is only good to 0.5."""
    rows = hidden.reshape(-1, hidden.shape[-1])
    with torch.autocast(matrix.device.type, enabled=False):
        if matrix.dtype == torch.float32:
            logits = rows.float() @ matrix
        elif matrix.is_cuda and rows.dtype == matrix.dtype:
            logits = torch.mm(rows, matrix, out_dtype=torch.float32)
        else:
            logits = torch.cat([rows.float() @ part.float() for part in matrix.split(_COLUMNS_AT_ONCE, dim=1)], dim=1)
    if bias is not None:
        logits += bias
    return logits.view(*hidden.shape[:-1], matrix.shape[1])


def cap_and_scale(logits: torch.Tensor, scale: float, cap: float | None) -> torch.Tensor:
    if cap:
        logits = cap * torch.tanh(logits / cap)
    return logits if scale == 1.0 else logits * scale


def unembed(
    hidden: torch.Tensor, matrix: torch.Tensor, bias: torch.Tensor | None, scale: float, cap: float | None
) -> torch.Tensor:
    return cap_and_scale(project(hidden, matrix, bias), scale, cap)
