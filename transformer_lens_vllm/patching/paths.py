"""TransformerLens' direct paths, as grids: a path into a head is a patch of that head's queries, keys or values."""

from collections.abc import Callable
from contextlib import closing
from itertools import product
from typing import Any, Literal

import torch
from jaxtyping import Float, Int
from torch import Tensor
from tqdm.auto import tqdm
from transformer_lens import ActivationCache
from transformer_lens import patching as reference

from .. import edits
from ..lens.adapters import Lora
from ..lens.context import context_of, with_frozen_hooks
from ..lens.tl_internals import check_direct_path_support, split_qkv_input
from ..protocol.sites import block_site
from .sweep import Sweep, can_batch, refuse_padded

_SETTER = reference.layer_head_vector_patch_setter


def get_act_patch_direct_path(
    model: Any,
    corrupted_tokens: Int[Tensor, "batch pos"],
    clean_cache: ActivationCache,
    corrupted_cache: ActivationCache,
    patching_metric: Callable[[Tensor], Tensor],
    src_layer: int,
    src_head: int,
    component: Literal["q", "k", "v"] = "q",
    verbose: bool = True,
    *,
    lora: Lora = None,
) -> Float[Tensor, "layer head"]:
    """Patch what one head writes into the input of each later head alone: [layer, head].

    Args:
        model: A bridge.
        corrupted_tokens: The ids to run.
        clean_cache: The clean run's cache, with the source layer's `hook_z`.
        corrupted_cache: The cache of the run on `corrupted_tokens`, with the same hook.
        patching_metric: A function of one cell's logits `[batch, pos, d_vocab]`, which returns one number.
        src_layer: The layer of the head that writes.
        src_head: Its number.
        component: Which input of the later heads reads it. For "k" and "v", those are the KV heads.
        verbose: Show a progress bar if it takes long.
        lora: Must be None, since a head's own input is computed from the base weights.

    Returns:
        The metric's values. Layers up to `src_layer` have zeros.

    Raises:
        ValueError: A cache is of a padded batch, or this model's heads do not write straight to the stream.

    Examples:
        >>> caches = [bridge.run_with_cache(tokens)[1] for tokens in (clean_tokens, corrupted_tokens)]
        >>> patching.get_act_patch_direct_path(bridge, corrupted_tokens, *caches, metric, 9, 6).shape
        torch.Size([12, 12])
    """
    _refuse_lora(lora)
    model = with_frozen_hooks(model)
    context = context_of(model)
    is_ids = isinstance(corrupted_tokens, Tensor) and corrupted_tokens.dim() == 2
    if is_ids:
        refuse_padded("clean_cache", clean_cache)
        refuse_padded("corrupted_cache", corrupted_cache)
    if context is None or not is_ids or not can_batch(context, _SETTER, component):
        caches = clean_cache, corrupted_cache
        path = src_layer, src_head, component
        return reference.get_act_patch_direct_path(model, corrupted_tokens, *caches, patching_metric, *path, verbose)

    n_heads = check_direct_path_support(model, [src_layer], component)
    z = block_site(src_layer, "attn.hook_z")
    weight = model.blocks[src_layer].attn.W_O[src_head].detach()
    clean, corrupted = (cache[z][:, :, src_head].to(weight) @ weight for cache in (clean_cache, corrupted_cache))
    results = torch.zeros(model.cfg.n_layers, n_heads, device=model.cfg.device)
    layers = range(src_layer + 1, model.cfg.n_layers)
    if not layers:
        return results
    patched = _heads_with_change(model, corrupted_tokens, clean - corrupted, layers, component)
    cells = Sweep(context, corrupted_tokens, patched, _SETTER, component, [*map(list, product(layers, range(n_heads)))])
    with closing(cells.logits(verbose)) as each_cell:
        for result, value in zip(results[layers.start :].flatten(), map(patching_metric, each_cell), strict=True):
            result.copy_(torch.as_tensor(value).detach().reshape(()))
    return results


def get_act_patch_direct_path_all_sources(
    model: Any,
    corrupted_tokens: Int[Tensor, "batch pos"],
    clean_cache: ActivationCache,
    corrupted_cache: ActivationCache,
    patching_metric: Callable[[Tensor], Tensor],
    component: Literal["q", "k", "v"] = "q",
    verbose: bool = True,
    *,
    lora: Lora = None,
) -> Float[Tensor, "src_layer src_head layer head"]:
    """`get_act_patch_direct_path` from every head: [src_layer, src_head, layer, head]."""
    _refuse_lora(lora)
    model = with_frozen_hooks(model)
    layers = range(model.cfg.n_layers)
    check_direct_path_support(model, layers, component)
    arguments = model, corrupted_tokens, clean_cache, corrupted_cache, patching_metric
    sources = list(product(layers, range(model.cfg.n_heads)))
    grids = []
    for layer, head in tqdm(sources, unit="head", delay=2, leave=False, disable=not verbose):
        grids.append(get_act_patch_direct_path(*arguments, layer, head, component, verbose=False))
    return torch.stack(grids).unflatten(0, (len(layers), -1))


@torch.no_grad()
def _heads_with_change(
    model: Any, tokens: Tensor, change: Float[Tensor, "batch pos d_model"], layers: range, component: str
) -> ActivationCache:
    """Each head's queries, keys or values, if its own input alone changes. Every block gets the unchanged stream."""
    streams = [block_site(layer, "hook_resid_pre") for layer in layers]
    _, unchanged = model.run_with_cache(tokens, names_filter=streams, return_type=None)
    hooks: list[tuple[str, edits.Edit]] = [(site, edits.Set(unchanged[site])) for site in streams[1:]]
    add = edits.Add(change[:, :, None])
    hooks += [(block_site(layer, f"hook_{component}_input"), add) for layer in layers]
    heads = [block_site(layer, f"attn.hook_{component}") for layer in layers]
    with split_qkv_input(model):
        return model.run_with_cache(tokens, names_filter=heads, fwd_hooks=hooks, return_type=None)[1]


def _refuse_lora(lora: Lora) -> None:
    if lora is not None:
        raise NotImplementedError(
            "A direct path is patched at a head's own input, which is here computed from the base weights, so it "
            "cannot be used with `lora`. Merge the adapter instead."
        )
