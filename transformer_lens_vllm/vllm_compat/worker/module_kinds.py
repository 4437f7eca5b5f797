"""What kind of layer a module is, whichever of vLLM's or Hugging Face's classes it has."""

from collections.abc import Collection
from typing import Any

from torch import nn
from vllm.config import VllmConfig
from vllm.model_executor.layers.attention_layer_base import AttentionLayerBase
from vllm.model_executor.layers.linear import LinearBase
from vllm.model_executor.layers.logits_processor import LogitsProcessor
from vllm.model_executor.layers.mamba.abstract import MambaBase
from vllm.model_executor.layers.vocab_parallel_embedding import VocabParallelEmbedding

from .experts import is_fused_experts
from .modules import without_lora


def is_linear(module: nn.Module) -> bool:
    layer = without_lora(module)
    return isinstance(layer, LinearBase | nn.Linear) or type(layer).__name__ == "Conv1D"


def is_embedding(module: nn.Module) -> bool:
    return isinstance(without_lora(module), VocabParallelEmbedding | nn.Embedding)


def is_norm(module: nn.Module) -> bool:
    return "Norm" in type(module).__name__ and not any(map(is_linear, module.modules()))


def is_recurrent(module: nn.Module) -> bool:
    """No other layer reads the state of such a one."""
    return isinstance(module, MambaBase)


def other_stateful_layers(config: VllmConfig, attention: Collection[nn.Module]) -> list[nn.Module]:
    """Those with a cache, beside this attention: recurrent layers, convolutions, indexers of sparse attention.

    vLLM decodes one token at a time, so nothing else can remember earlier ones.
    """
    layers = config.compilation_config.static_forward_context.values()
    own = [layer for layer in layers if not getattr(layer, "is_draft_layer", False)]
    return [layer for layer in own if isinstance(layer, AttentionLayerBase) and layer not in attention]


def is_experts(module: nn.Module) -> bool:
    return is_fused_experts(module) or (type(module).__name__.endswith("Experts") and hasattr(module, "num_experts"))


def output_width(linear: nn.Module) -> int | None:
    """Over all ranks."""
    layer = without_lora(linear)
    return next((getattr(layer, key) for key in ("output_size", "out_features", "nf") if hasattr(layer, key)), None)


def unembedding_of(model: Any, hidden: Any) -> nn.Module | None:
    """The module whose weight gives this model's logits."""
    processor = next(module for module in model.modules() if isinstance(module, LogitsProcessor))
    given: list[Any] = []
    with processor.register_forward_pre_hook(lambda _, args: given.extend(args[:1])):
        model.compute_logits(hidden)
    return next(iter(given), None)
