"""Put every substitute on the model."""

from typing import Any

from torch import Tensor, nn

from ...vllm_compat.names import get_tp_group
from ...vllm_compat.substitutes.experts import substitute_experts
from ...vllm_compat.substitutes.fusions import substitute_fusions
from ...vllm_compat.substitutes.leaves import substitute_leaves
from ...vllm_compat.substitutes.linear_attention import substitute_linear_attention
from ...vllm_compat.substitutes.lora import substitute_lora
from ...vllm_compat.worker.attention import AttentionCore
from ..layout import Layout
from .attention import substitute_attention
from .step import DirectStep, Substitutes


def install_substitutes(model: nn.Module, layout: Layout, substitutes: Substitutes) -> list[AttentionCore]:
    """Returns the attention layers."""
    model.requires_grad_(False)
    substitute_leaves(model, substitutes)
    substitute_fusions(model, substitutes)
    substitute_experts(model, substitutes)
    substitute_linear_attention(model, substitutes)
    substitute_lora(model, substitutes)
    group = get_tp_group()
    if group.world_size > 1:
        # Ours have a backward, and first make sure that no rank has failed.
        substitutes.always(group, "all_reduce", _all_reduce)
        substitutes.always(group, "all_gather", _all_gather)
    return substitute_attention(layout, substitutes)


def _all_reduce(step: DirectStep, original: Any, x: Tensor) -> Tensor:
    with step.trusted():
        return step.tp.all_reduce(x)


def _all_gather(step: DirectStep, original: Any, x: Tensor, dim: int = -1) -> Tensor:
    dim %= x.dim()
    with step.trusted():
        return step.tp.all_gather(x).movedim(0, dim).flatten(dim, dim + 1)
