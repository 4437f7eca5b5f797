"""Describing a model and its parts, for users and for TransformerLens' tools."""

from typing import Any

import torch
from torch import nn
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    PretrainedConfig,
)

from ..._utils.tensors import dtype_name
from ...protocol.logits import Unembedding
from ...protocol.sites import block_site
from ..context import BridgeContext


class Adapter(Unembedding):
    """`bridge.adapter`: what TransformerLens' tools ask of an architecture's adapter."""

    supports_generation = True

    def __init__(self, context: BridgeContext, views: dict[str, nn.Module]) -> None:
        super().__init__(context.backend, context.processing.center_unembed)
        self._views = views

    def get_component_mapping(self) -> dict[str, nn.Module]:
        return dict(self._views)

    def validate_output_logits_transform(self) -> None:
        """The boot check has held the transform against the model's own logits."""


def summary(context: BridgeContext) -> str:
    """What a bridge's `repr` says of it."""
    cfg = context.cfg
    facts = [
        repr(cfg.model_name),
        f"{cfg.n_layers} layers",
        f"d_model={cfg.d_model}",
        dtype_name(cfg.dtype),
        cfg.device,
    ]
    if len(context.info.ranks) > 1:
        last = context.info.ranks[-1]
        facts.append(f"tp={last.tp_rank + 1} pp={last.pp_rank + 1}")
    if context.processing.compatibility_mode:
        facts.append("compatibility mode")
    if context.backend.is_closed():
        facts.append("closed")
    return ", ".join(facts)


def modules_by_name(views: dict[str, nn.Module]) -> dict[str, nn.Module]:
    """The views, and everything inside them."""
    modules: dict[str, nn.Module] = {}
    for name, view in views.items():
        modules.update(view.named_modules(prefix=name))
    return modules


def count_parameters(config: PretrainedConfig) -> int:
    kind: Any = AutoModelForCausalLM
    if type(config) in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING and type(config) not in MODEL_FOR_CAUSAL_LM_MAPPING:
        kind = AutoModelForImageTextToText
    with torch.device("meta"):
        return kind.from_config(config).num_parameters()


def parts_of_block(context: BridgeContext, block: Any, layer: int) -> list[str]:
    names = list(block.submodules)
    has_heads = block_site(layer, "attn.hook_z") in context.info.sites
    if "attn" in names and not has_heads:
        names[names.index("attn")] = "linear_attn"
    return names


def layer_type(parts: list[str]) -> str:
    branches = [name for name in parts if not name.startswith("ln")]
    return "+".join(branches)
