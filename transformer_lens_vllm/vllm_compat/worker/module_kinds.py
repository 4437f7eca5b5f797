"""What kind of layer a module is, whichever of vLLM's or Hugging Face's classes it has."""

from typing import Any

from torch import nn
from vllm.model_executor.layers.attention import Attention, MLAAttention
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


def is_attention_core(module: nn.Module) -> bool:
    return isinstance(module, Attention | MLAAttention)


def is_recurrent(module: nn.Module) -> bool:
    return isinstance(module, MambaBase)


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
