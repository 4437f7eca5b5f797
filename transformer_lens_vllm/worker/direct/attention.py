"""Attention over whole prompts, with no KV cache."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention

from ...vllm_compat.worker.attention import AttentionCore, attention_core, is_attention_core
from ..attention import KeyLayout, QueryLayout
from ..layout import Layout
from ..rows import Grid, upload
from ..taps.registry import tensor_arguments
from .batched import attention_backward, with_batched_backward
from .exact_attention import Heads, unfused_attention, without_common_part
from .shared_attention import flash_with_shared_keys, fused_with_shared_keys
from .sharing import SharedKeys, SharedStep
from .step import DirectStep, Substitutes


def substitute_attention(layout: Layout, substitutes: Substitutes) -> list[AttentionCore]:
    cores = layout.attention_cores()
    owners = {core.module: core.kv_owner(substitutes.config) for core in cores.values()}
    for layer, core in cores.items():
        reason = core.why_only_cached()
        if reason:
            substitutes.refuse(reason)
        is_read_later = core.module in owners.values()
        substitutes.always(core.module, "forward", partial(_attend, layer, core, owners[core.module], is_read_later))
    # A block may hold more, as LongCat's and Zamba2's do. They have no hooks.
    others = {module: block.layer for block in layout.blocks for module in block.named.module.modules()}
    for module, layer in others.items():
        other = attention_core(module) if is_attention_core(module) and module not in owners else None
        if other:
            substitutes.always(module, "forward", partial(_attend, layer, other, None, False))
    return list(cores.values())


def _attend(
    layer: int,
    core: AttentionCore,
    kv_owner: nn.Module | None,
    is_read_later: bool,
    step: DirectStep,
    original: Any,
    *args: Any,
    **kwargs: Any,
) -> Tensor:
    inputs = tensor_arguments(args, kwargs)
    if is_read_later:
        step.scratch[core.module] = inputs[1:3]
    if kv_owner and kv_owner not in step.scratch:
        raise NotImplementedError(f"Layer {layer} reads the keys of an earlier layer. Start at or before that one.")
    q, k, v = core.split_heads([inputs[0], *(step.scratch[kv_owner] if kv_owner else inputs[1:3])])
    longest = int(step.spans.lengths.max())
    if isinstance(step, SharedStep):
        step.keep_keys(layer, k, v)
        if step.keys is not None:
            return _attend_shared(step, step.keys, layer, core, q, k, v).reshape(step.n_tokens, -1)
    if core.flash_version and not step.gradients and longest <= (core.chunk_size or longest):
        z = core.flash_attention(q, k, v, _boundaries(step, q.device), longest)
    elif core.needs_scores:
        z = _by_scores(step, layer, core, q, k, v)
    else:
        with _without_cudnn():
            z = step.grids.join([_attend_grid(step, core, grid, q, k, v) for grid in step.grids])
    return z.reshape(step.n_tokens, -1)


def _attend_shared(
    step: SharedStep, keys: SharedKeys, layer: int, core: AttentionCore, q: Tensor, k: Tensor, v: Tensor
) -> Tensor:
    if core.flash_version and (not core.chunk_size or keys.spans.lengths.max() <= core.chunk_size):
        return flash_with_shared_keys(step, keys, core, q, *keys.pool(layer, k, v))
    if core.needs_scores:
        step.lay_out_keys()
        return _by_scores(step, layer, core, q, k, v)
    with _without_cudnn():
        return fused_with_shared_keys(step, keys, core, q, *keys.pool(layer, k, v))


def _by_scores(step: DirectStep, layer: int, core: AttentionCore, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    (whole,) = step.slices
    keys, values = KeyLayout.of(whole).by_column(layer, k, v)
    layout = QueryLayout.of(whole, KeyLayout.of(whole))
    return layout.mix(layout.softmax(core, layout.scores(core, q, keys)), values).to(q.dtype)


@contextmanager
def _without_cudnn() -> Iterator[None]:
    """Its kernel would be compiled anew for each shape. `sdpa_kernel` takes as long as a small attention does."""
    was_enabled = torch.backends.cuda.cudnn_sdp_enabled()
    torch.backends.cuda.enable_cudnn_sdp(False)
    try:
        yield
    finally:
        torch.backends.cuda.enable_cudnn_sdp(was_enabled)


def _attend_grid(step: DirectStep, core: AttentionCore, grid: Grid, *heads: Tensor) -> Tensor:
    q, k, v = (grid.pad(x).transpose(1, 2) for x in heads)
    attend = partial(_fused, scale=core.scale, window=core.window)
    if step.gradients:
        with step.trusted():
            k = without_common_part(k)
        # In half precision, the rounding of the model itself hides what is left of the fused kernel's.
        if q.dtype == torch.float32:
            attend = partial(unfused_attention, scale=core.scale, window=core.window)
        else:
            attend = partial(_fused_for_gradients, step, scale=core.scale, window=core.window)
    if core.chunk_size and core.chunk_size < grid.width:
        chunks = zip(*(x.split(core.chunk_size, dim=2) for x in (q, k, v)), strict=True)
        return torch.cat([attend(*chunk) for chunk in chunks], dim=2).transpose(1, 2)
    return attend(q, k, v).transpose(1, 2)


def _fused_for_gradients(step: DirectStep, q: Heads, k: Heads, v: Heads, scale: float, window: int | None) -> Heads:
    formula = partial(attention_backward, scale, window)
    return with_batched_backward(step, _fused(q, k, v, scale, window), formula, q, k, v)


def _fused(q: Heads, k: Heads, v: Heads, scale: float, window: int | None) -> Heads:
    width = q.shape[2]
    mask = None
    if window and window < width:
        mask = q.new_ones(width, width, dtype=torch.bool).tril().triu(1 - window)
    group = q.shape[1] // k.shape[1]
    if group > 1 and q.is_cuda and (mask is not None or q.dtype == torch.float32):
        # The only kernel for these cases cannot share keys between heads.
        k = k.repeat_interleave(group, dim=1)
        v = v.repeat_interleave(group, dim=1)
        group = 1
    return scaled_dot_product_attention(q, k, v, mask, is_causal=mask is None, scale=scale, enable_gqa=group > 1)


def _boundaries(step: DirectStep, device: torch.device) -> Tensor:
    if _boundaries not in step.memo:
        step.memo[_boundaries] = upload(np.append(step.spans.offsets, step.n_tokens).astype(np.int32), device)
    return step.memo[_boundaries]
