"""vLLM's layers: their weights, their shards and their settings."""

import inspect
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import nn
from vllm.model_executor.layers.logits_processor import LogitsProcessor
from vllm.model_executor.models.utils import PPMissingLayer


def is_elsewhere(module: nn.Module) -> bool:
    """Whether this module stands in for one on another pipeline stage."""
    return isinstance(module, PPMissingLayer)


def stream_arguments(block: nn.Module) -> tuple[tuple[str, int], tuple[str, int] | None]:
    """Name and place of a block's hidden-state argument, and of its `residual` argument if it has one."""
    names = list(inspect.signature(block.forward).parameters)
    hidden = next(name for name in names if name not in ("positions", "position_ids"))
    return (hidden, names.index(hidden)), (("residual", names.index("residual")) if "residual" in names else None)


def logit_transform(model: nn.Module) -> tuple[float, float | None]:
    """The factor on the logits, and the soft cap that comes before it."""
    processor: Any = next(module for module in model.modules() if isinstance(module, LogitsProcessor))
    return float(processor.scale), processor.soft_cap


def without_lora(module: nn.Module) -> Any:
    return getattr(module, "base_layer", module)


def is_quantised(module: nn.Module) -> bool:
    method = getattr(without_lora(module), "quant_method", None)
    return method is not None and not type(method).__name__.startswith("Unquantized")


def reader_of(module: nn.Module) -> Any:
    """A quantised layer's `QuantisedLinear` or `QuantisedExperts`."""
    return vars(without_lora(module)).get("lens_quantised")


def why_unreadable(module: nn.Module, after_trying: bool = False) -> str | None:
    """Why `matrix_of` cannot give this layer's weight. Without trying, only its format is looked at."""
    if not is_quantised(module):
        return None
    reader = reader_of(module)
    if reader is None:
        return f"a quantised {type(module).__name__} cannot be read"
    return reader.verify() if after_trying else reader.why_unreadable


def shapes_only(module: nn.Module) -> AbstractContextManager[None]:
    """Meanwhile `matrix_of` dequantises nothing, and gives a tensor with no values."""
    reader = reader_of(module)
    return reader.shapes_only() if reader else nullcontext()


def is_regrouped_qkv(module: nn.Module) -> bool:
    """Whether vLLM has reordered this projection to `[q | k | v]`, whatever the checkpoint's order."""
    return hasattr(without_lora(module), "total_num_kv_heads")


def matrix_of(linear: nn.Module) -> torch.Tensor:
    """This rank's weight as `[in, out]`. It is the layer's own memory, unless that is quantised."""
    layer = without_lora(linear)
    if reader_of(layer):
        return reader_of(layer).matrix().T
    # Hugging Face's Conv1D, which the Transformers backend may keep, is stored that way already.
    return layer.weight.detach() if hasattr(layer, "nf") else layer.weight.detach().T


def bias_of(module: nn.Module) -> torch.Tensor | None:
    bias = getattr(reader_of(module) or without_lora(module), "bias", None)
    return bias.detach() if isinstance(bias, torch.Tensor) else None


def input_width(linear: nn.Module) -> int:
    """The width of a linear layer's input, over all ranks."""
    return getattr(without_lora(linear), "input_size", None) or matrix_of(linear).shape[0]


def vocabulary_shard(embedding: nn.Module, tensor: torch.Tensor) -> torch.Tensor:
    """The rows of an embedding's weight or bias that are real tokens on this rank."""
    shard = getattr(without_lora(embedding), "shard_indices", None)
    return tensor if shard is None else tensor[: shard.org_vocab_end_index - shard.org_vocab_start_index]


def norm_epsilon(norm: nn.Module) -> float | None:
    return getattr(norm, "variance_epsilon", getattr(norm, "eps", None))


def norm_kind(norm: nn.Module) -> str | None:
    """Which of the overlays' kinds of norm this module computes, found by running it."""
    weight = getattr(norm, "weight", None)
    if norm_epsilon(norm) is None or weight is None or weight.dim() != 1:
        return None
    ones = torch.ones_like(weight)[None]
    with torch.inference_mode():
        # Of one row, or the first of a pair.
        output = norm(ones)[0].float()
    bias = bias_of(norm)
    gain = weight.detach().float()
    # A constant has mean 1 and root mean square 1.
    expected = {"layer": 0 * gain, "rms": gain, "rms_offset": gain + 1}
    return min(expected, key=lambda kind: float((output - expected[kind] - (0 if bias is None else bias)).norm()))
