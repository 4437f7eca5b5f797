"""What loading does for quantised layers, so that their weights can be read later."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn
from vllm.model_executor.layers.linear import LinearBase
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead

from ..._utils.memory import host_bytes_free
from ..worker.modules import is_quantised, without_lora
from ..worker.quantised import QuantisedExperts, QuantisedLinear
from .replay import CheckpointFiles, Recording
from .weight_check import Weights


def load_recorded(model: nn.Module, files: CheckpointFiles, load: Callable[[Weights], Any], weights: Weights) -> Any:
    """In place of the model's `load_weights`."""
    # Quantisation on the fly loads into tensors that have no memory yet, and no file holds its results.
    layers = [layer for _, layer in _quantised_layers(model) if not any(x.is_meta for x in layer.parameters())]
    if not layers:
        return load(weights)
    with Recording(layers, files) as recording:
        loaded = load(recording.follow(weights))
    for layer, saved in recording.saved_layers():
        vars(layer)["lens_saved"] = saved
    return loaded


def add_readers(model: nn.Module, dtype: torch.dtype, device: torch.device) -> None:
    """Once the kernels have packed the weights."""
    host_reserve = host_bytes_free() // 2
    for path, layer in _quantised_layers(model):
        kind = QuantisedLinear if isinstance(layer, LinearBase | ParallelLMHead) else QuantisedExperts
        layer.lens_quantised = kind(path, layer, dtype, device, host_reserve)
        layer.lens_quantised.look()
        # Or else the norm or activation before it would quantise for it, where no hook or gradient could follow.
        layer.requires_unquantized_input = True


def _quantised_layers(model: nn.Module) -> Iterator[tuple[str, Any]]:
    module: Any
    for path, module in model.named_modules():
        is_experts = hasattr(module, "forward_modular")
        holds_weights = module is without_lora(module) and isinstance(module, LinearBase | ParallelLMHead)
        if (is_experts or holds_weights) and is_quantised(module):
            yield path, module
