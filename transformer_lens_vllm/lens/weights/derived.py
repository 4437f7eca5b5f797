"""What TransformerLens computes from weights: circuits, composition scores, directions and summed biases."""

from collections.abc import Sequence
from typing import Any

import torch
from einops import rearrange, repeat
from jaxtyping import Float, Int
from torch import Tensor
from transformer_lens import FactoredMatrix
from transformer_lens.config import TransformerBridgeConfig
from transformer_lens.utilities import composition_scores


def query_key_circuit(w_q: Tensor, w_k: Tensor) -> FactoredMatrix:
    """The factors of a circuit are copies, so that a write to one does not edit the model."""
    keys = rearrange(_per_query_head(w_k, w_q), "... d_model d_head -> ... d_head d_model")
    return FactoredMatrix(w_q.clone(), keys)


def output_value_circuit(w_v: Tensor, w_o: Tensor) -> FactoredMatrix:
    return FactoredMatrix(_per_query_head(w_v, w_o), w_o.clone())


def _per_query_head(weight: Tensor, like: Tensor) -> Tensor:
    group_size = like.shape[-3] // weight.shape[-3]
    return repeat(weight, "... kv_head d_in d_out -> ... (kv_head n) d_in d_out", n=group_size).clone()


def composition_with_later_layers(
    writer: FactoredMatrix, reader: FactoredMatrix
) -> Float[Tensor, "layer head later later_head"]:
    """Zero where the reading head's layer does not come after the writing head's."""
    scores = composition_scores(writer, reader, broadcast_dims=True)
    by_layers = rearrange(scores, "layer head later later_head -> head later_head layer later")
    later_only = by_layers.triu(1)
    return rearrange(later_only, "head later_head layer later -> layer head later later_head").contiguous()


def residual_directions(w_u: Float[Tensor, "d_model d_vocab"], ids: Int[Tensor, "..."]) -> Float[Tensor, "... d_model"]:
    if ids.numel() == 1:
        # One column would be a view, through which a write would edit the model.
        return w_u.T[int(ids)].clone()
    return w_u.T[ids.to(w_u.device)].clone()


def attention_bias(block: Any) -> Tensor | None:
    if not hasattr(block, "attn"):
        return None
    return getattr(block.attn, "b_O", None)


def accumulated_bias(
    cfg: TransformerBridgeConfig, blocks: Sequence[Any], layer: int, mlp_input: bool, include_mlp_biases: bool
) -> Float[Tensor, " d_model"]:
    if not 0 <= layer <= cfg.n_layers - mlp_input:
        raise IndexError(f"layer {layer} is outside this model's {cfg.n_layers} layers.")
    biases = [attention_bias(block) for block in blocks[:layer]]
    if mlp_input and blocks[layer].mlp_input_includes_attn:
        biases.append(attention_bias(blocks[layer]))
    if include_mlp_biases:
        mlps = [block.mlp for block in blocks[:layer] if hasattr(block, "mlp")]
        biases += [getattr(mlp, "b_out", None) for mlp in mlps]
    total = torch.zeros(cfg.d_model, dtype=cfg.dtype, device=cfg.device)
    for bias in biases:
        if bias is not None:
            total = total + bias
    return total * blocks[0].residual_contribution_scale
