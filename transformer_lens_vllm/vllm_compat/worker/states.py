"""What a model remembers of earlier tokens. vLLM decodes one at a time, so all of that is in layers with a cache."""

from collections.abc import Collection

from torch import nn
from vllm.config import VllmConfig
from vllm.model_executor.layers.attention_layer_base import AttentionLayerBase
from vllm.model_executor.layers.mamba.abstract import MambaBase


def other_stateful_layers(config: VllmConfig, attention: Collection[nn.Module]) -> list[nn.Module]:
    """Those beside this attention: recurrent layers, convolutions, the indexers of sparse attention, and so on."""
    layers = config.compilation_config.static_forward_context.values()
    own = [layer for layer in layers if not getattr(layer, "is_draft_layer", False)]
    return [layer for layer in own if isinstance(layer, AttentionLayerBase) and layer not in attention]


def is_recurrent(layer: nn.Module) -> bool:
    """No other layer reads the state of such a one."""
    return isinstance(layer, MambaBase)
