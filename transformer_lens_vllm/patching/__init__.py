"""TransformerLens' activation patching, with many cells of a grid in each call.

Examples:
    >>> _, clean_cache = bridge.run_with_cache(clean_tokens)
    >>> grid = patching.get_act_patch_resid_pre(bridge, corrupted_tokens, clean_cache, metric)
"""

from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from functools import partial
from typing import Any, Protocol, cast

import torch
from jaxtyping import Float, Int
from pandas import DataFrame
from torch import Tensor
from transformer_lens import ActivationCache
from transformer_lens import patching as reference
from transformer_lens.config import TransformerBridgeConfig
from transformer_lens.patching import PatchingResult, make_df_from_ranges

from ..lens.adapters import Lora
from ..lens.context import BridgeContext, context_of, with_frozen_hooks
from .paths import get_act_patch_direct_path, get_act_patch_direct_path_all_sources
from .sweep import Sweep, can_batch, refuse_padded

__all__ = [
    "PatchingResult",
    "generic_activation_patch",
    "get_act_patch_attn_head_all_pos_every",
    "get_act_patch_attn_head_by_pos_every",
    "get_act_patch_attn_head_k_all_pos",
    "get_act_patch_attn_head_k_by_pos",
    "get_act_patch_attn_head_out_all_pos",
    "get_act_patch_attn_head_out_by_pos",
    "get_act_patch_attn_head_pattern_all_pos",
    "get_act_patch_attn_head_pattern_by_pos",
    "get_act_patch_attn_head_pattern_dest_src_pos",
    "get_act_patch_attn_head_q_all_pos",
    "get_act_patch_attn_head_q_by_pos",
    "get_act_patch_attn_head_v_all_pos",
    "get_act_patch_attn_head_v_by_pos",
    "get_act_patch_attn_out",
    "get_act_patch_block_every",
    "get_act_patch_direct_path",
    "get_act_patch_direct_path_all_sources",
    "get_act_patch_mlp_out",
    "get_act_patch_resid_mid",
    "get_act_patch_resid_pre",
]

Metric = Callable[[Float[Tensor, "batch pos d_vocab"]], Any]
Metrics = Metric | Mapping[str, Metric]


class Model(Protocol):
    """A bridge, or a model of TransformerLens' own."""

    cfg: TransformerBridgeConfig

    def __call__(self, input: Tensor) -> Any: ...


def generic_activation_patch(
    model: Model,
    corrupted_tokens: Int[Tensor, "batch pos"],
    clean_cache: ActivationCache,
    patching_metric: Metrics,
    patch_setter: Callable[..., Tensor],
    activation_name: str,
    index_axis_names: Sequence[str] | None = None,
    index_df: DataFrame | None = None,
    return_index_df: bool = False,
    *,
    reduce: str = "scalar",
    baseline: bool = False,
    lora: Lora = None,
) -> Float[Tensor, "..."] | tuple[Float[Tensor, "..."], DataFrame] | PatchingResult:
    """For each cell of a grid, copy one piece of the clean run into the corrupted run, and measure the logits.

    Many cells run in one batch. Each needs a call of its own if the setter is your own, a recorder is open, or an
    attached hook is a Python function or differs by prompt.

    Args:
        model: A bridge. A model of TransformerLens' own is handed to its function of this name.
        corrupted_tokens: The ids to run, or chats of one length that hold images.
        clean_cache: The cache of a run on ids of the same length.
        patching_metric: A function of one cell's logits `[batch, pos, d_vocab]`, or a dict of such functions.
        patch_setter: One of TransformerLens' setters, or your own, which copies a cell's piece.
        activation_name: The hook's short name, such as "resid_pre" or "z".
        index_axis_names: The grid's axes, among "layer", "pos", "head", "src_pos" and "dest_pos".
        index_df: In place of a whole grid, the cells to run.
        return_index_df: Also return the table of cells.
        reduce: "scalar" if a metric returns one number. If it returns one for each prompt, "mean" or "none".
        baseline: Also measure the corrupted run with no patch.
        lora: A LoRA adapter for the corrupted run, or a list with one for each prompt.

    Returns:
        The grid of the metric's values. With several metrics, `baseline` or `reduce="none"`, a `PatchingResult`.

    Raises:
        TypeError: `corrupted_tokens` is not a tensor of ids.
        ValueError: The cache is of a padded batch or has another shape, or a metric returns the wrong shape.

    Examples:
        >>> _, clean_cache = bridge.run_with_cache(clean_tokens)
        >>> patching.get_act_patch_attn_out(bridge, corrupted_tokens, clean_cache, metric).shape
        torch.Size([12, 3])
    """
    model, corrupted_tokens = _with_images(model, corrupted_tokens)
    if not isinstance(corrupted_tokens, Tensor) or corrupted_tokens.dim() != 2:
        raise TypeError("corrupted_tokens must be a [batch, pos] tensor of ids. `bridge.to_tokens` makes one.")
    if (index_axis_names is None) == (index_df is None):
        raise ValueError("Pass index_axis_names or index_df. With index_df, set index_axis_names=None.")
    refuse_padded("clean_cache", clean_cache)
    # Every cell gets the hooks that the sweep began with, whatever a metric or another thread does meanwhile.
    model = with_frozen_hooks(model, lora)
    context = context_of(model)
    if context is None or not can_batch(context, patch_setter, activation_name):
        sweep = (patch_setter, activation_name, index_axis_names, index_df, return_index_df)
        return reference.generic_activation_patch(
            model, corrupted_tokens, clean_cache, patching_metric, *sweep, reduce=reduce, baseline=baseline
        )

    named = isinstance(patching_metric, Mapping)
    metrics = dict(patching_metric) if isinstance(patching_metric, Mapping) else {"metric": patching_metric}
    as_result = named or baseline or reduce == "none"
    if reduce not in ("scalar", "mean", "none"):
        raise ValueError(f"reduce must be 'scalar', 'mean' or 'none', not {reduce!r}.")
    if not metrics:
        raise ValueError("The mapping of metrics is empty. Give it at least one.")
    if as_result and return_index_df:
        raise ValueError("This sweep returns a PatchingResult, which has `index_df`. Leave out return_index_df.")

    if index_axis_names is None:
        assert index_df is not None
        shape = [len(index_df)]
    else:
        shape = _grid_shape(model.cfg, activation_name, index_axis_names, corrupted_tokens.shape[1])
        index_df = make_df_from_ranges(shape, index_axis_names)
    measure = partial(_measure, metrics, () if reduce == "scalar" else (len(corrupted_tokens),))
    cells = Sweep(context, corrupted_tokens, clean_cache, patch_setter, activation_name, index_df.to_numpy().tolist())
    with closing(cells.logits()) as each_cell:
        values = torch.stack(list(map(measure, each_cell)), dim=1).unflatten(1, shape)

    def finished(x: Tensor) -> Tensor:
        x = x.to(model.cfg.device)
        x = x.mean(dim=-1) if reduce == "mean" else x
        return x if named else x[0]

    if not as_result:
        return (finished(values), index_df) if return_index_df else finished(values)
    return PatchingResult(
        values=finished(values),
        axis_names=list(index_axis_names or ()),
        index_df=index_df,
        metric_names=list(metrics),
        reduced=reduce != "none",
        baseline=finished(measure(model(corrupted_tokens))) if baseline else None,
        has_metric_axis=named,
    )


def _with_images(model: Model, prompts: Any) -> tuple[Model, Any]:
    """Token ids carry no images. So chats become ids, and a bridge that gives those their messages and images."""
    context = context_of(model)
    if context is None or context.info.vision is None or isinstance(prompts, Tensor):
        return model, prompts
    batch = context.text.batch(prompts)
    if not batch.has_images():
        return model, prompts
    if not batch.padding.is_full:
        raise ValueError(f"These chats have {batch.padding.lengths} tokens. Patch chats of one length.")
    model = with_frozen_hooks(model)
    cast(BridgeContext, context_of(model)).sources = batch.sources
    return model, batch.tokens.to(context.device())


def _grid_shape(
    cfg: TransformerBridgeConfig, activation_name: str, axis_names: Sequence[str], n_positions: int
) -> list[int]:
    n_heads = (activation_name in ("k", "v", "rot_k") and cfg.n_key_value_heads) or cfg.n_heads
    sizes = {"layer": cfg.n_layers, "head": n_heads, "head_index": n_heads}
    sizes |= dict.fromkeys(("pos", "src_pos", "dest_pos"), n_positions)
    unknown = [name for name in axis_names if name not in sizes]
    if unknown:
        raise ValueError(f"There is no axis {unknown[0]!r}. Choose among {', '.join(sizes)}.")
    return [sizes[name] for name in axis_names]


def _measure(metrics: dict[str, Metric], shape: tuple[int, ...], logits: Tensor) -> Tensor:
    """One cell's values. They stay on the device, so that no cell waits for it."""
    values = []
    for name, metric in metrics.items():
        values.append(torch.as_tensor(metric(logits)).detach())
        if values[-1].shape != shape:
            raise ValueError(
                f"{name!r} returned shape {tuple(values[-1].shape)}, not {shape}. Return one number, or one for each "
                "prompt together with reduce='mean' or reduce='none'."
            )
    # Stacking copies, so that a metric which returns a view does not keep the logits alive.
    return torch.stack([value.to(values[0].device, torch.float32) for value in values])


def _batched(name: str, summary: str) -> Callable[..., Any]:
    sweep = partial(generic_activation_patch, **getattr(reference, f"get_act_patch_{name}").keywords)
    sweep.__doc__ = f"{summary} The arguments are those of `generic_activation_patch`, up to `patching_metric`."
    return sweep


get_act_patch_resid_pre = _batched("resid_pre", "Patch the stream before each block: [layer, pos].")
get_act_patch_resid_mid = _batched("resid_mid", "Patch the stream between attention and MLP: [layer, pos].")
get_act_patch_attn_out = _batched("attn_out", "Patch each attention layer's output: [layer, pos].")
get_act_patch_mlp_out = _batched("mlp_out", "Patch each MLP's output: [layer, pos].")
get_act_patch_attn_head_out_by_pos = _batched("attn_head_out_by_pos", "Patch z: [layer, pos, head].")
get_act_patch_attn_head_q_by_pos = _batched("attn_head_q_by_pos", "Patch queries: [layer, pos, head].")
get_act_patch_attn_head_k_by_pos = _batched("attn_head_k_by_pos", "Patch keys: [layer, pos, kv_head].")
get_act_patch_attn_head_v_by_pos = _batched("attn_head_v_by_pos", "Patch values: [layer, pos, kv_head].")
get_act_patch_attn_head_pattern_by_pos = _batched("attn_head_pattern_by_pos", "Patch patterns: [layer, head, query].")
get_act_patch_attn_head_pattern_dest_src_pos = _batched(
    "attn_head_pattern_dest_src_pos", "Patch single entries of patterns: [layer, head, query, key]."
)
get_act_patch_attn_head_out_all_pos = _batched("attn_head_out_all_pos", "Patch z everywhere: [layer, head].")
get_act_patch_attn_head_q_all_pos = _batched("attn_head_q_all_pos", "Patch queries everywhere: [layer, head].")
get_act_patch_attn_head_k_all_pos = _batched("attn_head_k_all_pos", "Patch keys everywhere: [layer, kv_head].")
get_act_patch_attn_head_v_all_pos = _batched("attn_head_v_all_pos", "Patch values everywhere: [layer, kv_head].")
get_act_patch_attn_head_pattern_all_pos = _batched("attn_head_pattern_all_pos", "Patch whole patterns: [layer, head].")


def get_act_patch_block_every(
    model: Model,
    corrupted_tokens: Int[Tensor, "batch pos"],
    clean_cache: ActivationCache,
    metric: Metrics,
    **kwargs: Any,
) -> Float[Tensor, "patch_type layer pos"] | PatchingResult:
    """The grids of `resid_pre`, `attn_out` and `mlp_out`, stacked."""
    sweeps = {
        "resid_pre": get_act_patch_resid_pre,
        "attn_out": get_act_patch_attn_out,
        "mlp_out": get_act_patch_mlp_out,
    }
    return _stacked(sweeps, ("layer", "pos"), model, corrupted_tokens, clean_cache, metric, **kwargs)


def get_act_patch_attn_head_all_pos_every(
    model: Model,
    corrupted_tokens: Int[Tensor, "batch pos"],
    clean_cache: ActivationCache,
    metric: Metrics,
    **kwargs: Any,
) -> Float[Tensor, "patch_type layer head"] | PatchingResult:
    """The grids of each head's output, query, key, value and pattern, stacked. Zeros follow the last KV head."""
    sweeps = {
        "out": get_act_patch_attn_head_out_all_pos,
        "q": get_act_patch_attn_head_q_all_pos,
        "k": get_act_patch_attn_head_k_all_pos,
        "v": get_act_patch_attn_head_v_all_pos,
        "pattern": get_act_patch_attn_head_pattern_all_pos,
    }
    return _stacked(sweeps, ("layer", "head"), model, corrupted_tokens, clean_cache, metric, **kwargs)


def get_act_patch_attn_head_by_pos_every(
    model: Model,
    corrupted_tokens: Int[Tensor, "batch pos"],
    clean_cache: ActivationCache,
    metric: Metrics,
    **kwargs: Any,
) -> Float[Tensor, "patch_type layer pos head"] | PatchingResult:
    """As `get_act_patch_attn_head_all_pos_every`, one position at a time."""
    sweeps = {
        "out": get_act_patch_attn_head_out_by_pos,
        "q": get_act_patch_attn_head_q_by_pos,
        "k": get_act_patch_attn_head_k_by_pos,
        "v": get_act_patch_attn_head_v_by_pos,
        "pattern": get_act_patch_attn_head_pattern_by_pos,
    }
    return _stacked(sweeps, ("layer", "pos", "head"), model, corrupted_tokens, clean_cache, metric, **kwargs)


def _stacked(
    sweeps: dict[str, Callable[..., Any]],
    axes: tuple[str, ...],
    model: Model,
    corrupted_tokens: Tensor,
    clean_cache: ActivationCache,
    metric: Metrics,
    *,
    reduce: str = "scalar",
    baseline: bool = False,
    lora: Lora = None,
) -> Tensor | PatchingResult:
    named = isinstance(metric, Mapping)
    model = with_frozen_hooks(model, lora)
    # As a mapping, every sweep has the same layout: [metric, *axes], and then the batch if it is kept.
    metrics = metric if named else {"metric": metric}
    results = [
        sweep(model, corrupted_tokens, clean_cache, metrics, reduce=reduce, baseline=baseline and not number)
        for number, sweep in enumerate(sweeps.values())
    ]
    first = results[0]
    values = torch.stack([torch.zeros_like(first.values)] * len(results), dim=1)
    valid = torch.zeros(values.shape[1 : len(axes) + 2], dtype=torch.bool, device=values.device)
    for number, result in enumerate(results):
        grid = result.values.transpose(2, 3) if "dest_pos" in result.axis_names else result.values
        filled: tuple[Any, ...] = (number, *map(slice, grid.shape[1 : len(axes) + 1]))
        values[(slice(None), *filled)] = grid
        valid[filled] = True
    if not (named or baseline or reduce == "none"):
        return values[0]
    return PatchingResult(
        values=values if named else values[0],
        axis_names=["patch_type", *axes],
        index_df=make_df_from_ranges(valid.shape, ["patch_type", *axes]),
        metric_names=first.metric_names,
        reduced=first.reduced,
        baseline=first.baseline if named or not baseline else first.baseline[0],
        has_metric_axis=named,
        patch_type_names=list(sweeps),
        valid=None if valid.all() else valid,
    )
