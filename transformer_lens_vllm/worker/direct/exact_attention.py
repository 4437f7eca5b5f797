"""Attention whose gradient survives the large keys and scores of trained models.

A softmax's gradient sums to zero over the keys, which cancels whatever they have in common. The backward of a fused
kernel misses that zero by its rounding, and the keys' size multiplies the miss: on Pythia, past the gradient itself.
"""

from functools import partial

import torch
from jaxtyping import Float
from torch import Tensor
from torch.utils.checkpoint import checkpoint

Heads = Float[Tensor, "prompt head pos d_head"]

# A graph keeps no pattern that is wider, so its memory grows with the number of tokens alone.
_QUERIES_AT_ONCE = 256


def without_common_part(keys: Heads) -> Heads:
    """All of a query's scores move by one number, which only a soft cap or a sink would notice.

    The second key stands for the common part. The first is unlike the others in trained models, and with a later one
    an earlier position's rounding would depend on what follows it.
    """
    if keys.shape[2] == 1:
        return keys
    return keys - keys[:, :, 1:2].detach()


def unfused_attention(q: Heads, k: Heads, v: Heads, scale: float, window: int | None) -> Heads:
    """Causal attention through torch's own softmax, which also has second derivatives."""
    attend = partial(_attend_last, window)
    q = q * scale
    if q.shape[2] <= _QUERIES_AT_ONCE:
        return attend(q, k, v)
    parts = []
    stop = 0
    for queries in q.split(_QUERIES_AT_ONCE, dim=2):
        first = max(stop + 1 - window, 0) if window else 0
        stop += queries.shape[2]
        keys = k[:, :, first:stop]
        values = v[:, :, first:stop]
        parts.append(checkpoint(attend, queries, keys, values, use_reentrant=False, preserve_rng_state=False))
    return torch.cat(parts, dim=2)


def _attend_last(window: int | None, q: Heads, k: Heads, v: Heads) -> Heads:
    pattern = causal_pattern(window, q, k)
    z = pattern.view(*k.shape[:2], -1, k.shape[2]) @ v
    return z.view(*q.shape[:3], -1)


def causal_pattern(window: int | None, q: Heads, k: Heads) -> Float[Tensor, "prompt head query key"]:
    """The queries are scaled already, and are those of the keys' last positions."""
    n_prompts, n_heads, n_queries, d_head = q.shape
    n_kv_heads, n_keys = k.shape[1:3]
    n_earlier = n_keys - n_queries
    unseen = q.new_full((n_queries, n_keys), -torch.inf)
    mask = unseen.triu(n_earlier + 1)
    if window and window < n_keys:
        mask += unseen.tril(n_earlier - window)
    # Heads that share their keys are multiplied as one.
    grouped = q.reshape(n_prompts, n_kv_heads, -1, d_head)
    scores = (grouped @ k.mT).view(n_prompts, n_heads, n_queries, n_keys)
    return (scores + mask).softmax(dim=-1)
