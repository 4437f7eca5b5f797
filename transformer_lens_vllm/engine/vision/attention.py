"""The attention of Qwen's towers, in fewer kernels than Hugging Face's, which loops over the images."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention


def attend_in_grid(
    layer: Any,
    original: Callable[..., Tensor],
    hidden_states: Tensor,
    cu_seqlens: Tensor,
    position_embeddings: tuple[Tensor, Tensor],
    **kwargs: Any,
) -> Tensor:
    """`cu_seqlens` bounds the images, or their windows. Those of one length are one batch."""
    lengths = set(cu_seqlens.diff().tolist())
    if len(lengths) > 1:
        return original(hidden_states, cu_seqlens, position_embeddings=position_embeddings, **kwargs)
    heads = layer.qkv(hidden_states).view(len(hidden_states), 3, layer.num_heads, -1)
    _rotate(heads[:, :2], *position_embeddings)
    q, k, v = heads.unflatten(0, (-1, lengths.pop())).permute(2, 0, 3, 1, 4)
    mixed = scaled_dot_product_attention(q, k, v, scale=layer.scaling)
    return layer.proj(mixed.transpose(1, 2).reshape(len(hidden_states), -1))


def _rotate(x: Tensor, cos: Tensor, sin: Tensor) -> None:
    """In place. The sums are made in float32, and rounded once."""
    first, second = x.chunk(2, dim=-1)
    cos, sin = (table[:, None, None, : first.shape[-1]].float() for table in (cos, sin))
    from_first = first * sin
    torch.addcmul(first * cos, second, sin, value=-1, out=first)
    torch.addcmul(from_first, second, cos, out=second)
