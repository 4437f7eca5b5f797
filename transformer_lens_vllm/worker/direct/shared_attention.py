"""Attention for prompts that have queries only from some position on, and take their earlier keys from others."""

from typing import NamedTuple

import numpy as np
import torch
from einops import rearrange, repeat
from jaxtyping import Bool, Float, Int
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from ...vllm_compat.worker.attention import AttentionCore
from ..rows import Grid, Rows, upload
from .sharing import SharedKeys, SharedStep

Packed = Float[Tensor, "token head d_head"]


class _GridKeys(NamedTuple):
    """What a grid's queries attend to."""

    # In the pool, each prompt's keys, padded on the right.
    rows: Rows
    first: Int[Tensor, "prompt query 1"]
    last: Int[Tensor, "prompt query 1"]

    def seen(self) -> Bool[Tensor, "prompt query key"]:
        keys = torch.arange(len(self.rows) // len(self.last), device=self.last.device)
        return (keys >= self.first) & (keys <= self.last)


def flash_with_shared_keys(step: SharedStep, keys: SharedKeys, core: AttentionCore, *heads: Packed) -> Packed:
    """`heads` are the queries and the pool. The kernel puts each prompt's last query at its last key."""
    q, k, v = heads
    if flash_with_shared_keys not in step.memo:
        step.memo[flash_with_shared_keys] = [
            (upload(np.append(0, lengths.cumsum()).astype(np.int32), q.device), int(lengths.max()))
            for lengths in (step.spans.lengths, keys.spans.lengths)
        ]
    (boundaries, longest), of_keys = step.memo[flash_with_shared_keys]
    return core.flash_attention(q, keys.rows.of(k), keys.rows.of(v), boundaries, longest, of_keys)


def fused_with_shared_keys(step: SharedStep, keys: SharedKeys, core: AttentionCore, *heads: Packed) -> Packed:
    """The same by torch's kernel, with a mask."""
    q, k, v = heads
    key = (fused_with_shared_keys, core.window, core.chunk_size)
    if key not in step.memo:
        step.memo[key] = [_grid_keys(step, keys, core, grid) for grid in step.grids]
    pairs = zip(step.grids, step.memo[key], strict=True)
    return step.grids.join([_attend_grid(core, own, grid.pad(q), k, v) for grid, own in pairs])


def _grid_keys(step: SharedStep, keys: SharedKeys, core: AttentionCore, grid: Grid) -> _GridKeys:
    device = keys.job.device
    last = keys.spans.lengths[grid.members, None] - 1
    columns = np.minimum(np.arange(last.max() + 1), last)
    rows = keys.rows.array[keys.spans.offsets[grid.members, None] + columns]
    positions = np.minimum(step.spans.starts[grid.members, None] + np.arange(grid.width), last)
    bounds = np.stack([core.first_keys(positions), positions])
    return _GridKeys(Rows(rows.ravel(), device), *upload(bounds[..., None], device))


def _attend_grid(
    core: AttentionCore, keys: _GridKeys, q: Float[Tensor, "prompt pos head d_head"], *pool: Packed
) -> Float[Tensor, "prompt pos head d_head"]:
    k, v = (keys.rows.of(x).unflatten(0, (len(q), -1)).transpose(1, 2) for x in pool)
    group = q.shape[2] // k.shape[1]
    # Heads that share their keys attend as one, since no kernel that takes a mask can share them.
    grouped = rearrange(q, "prompt pos (kv group) d -> prompt kv (group pos) d", group=group)
    mask = repeat(keys.seen(), "prompt pos key -> prompt 1 (group pos) key", group=group)
    z = scaled_dot_product_attention(grouped, k, v, mask, scale=core.scale)
    return rearrange(z, "prompt kv (group pos) d -> prompt pos (kv group) d", group=group)
