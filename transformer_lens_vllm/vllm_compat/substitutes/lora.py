"""LoRA in plain torch. vLLM's kernels have no backward, and read tables that only the scheduler's steps fill."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F
from vllm import envs
from vllm.lora.layers import FusedMoEWithLoRA, VocabParallelEmbeddingWithLoRA
from vllm.lora.layers.base_linear import BaseLinearLayerWithLoRA

from ..._utils.wrapping import replaced
from ...worker.direct.step import DirectStep, Substitutes
from ..worker.lora import put_in_slot

# One adapter in one layer: the rows of its prompts, and A and B for each of the layer's fused parts.
Update = tuple[Tensor, list[tuple[Tensor, Tensor]]]


def substitute_lora(model: nn.Module, substitutes: Substitutes) -> None:
    config = substitutes.config.lora_config
    if config is None:
        return
    if config.fully_sharded_loras or envs.VLLM_LORA_ENABLE_DUAL_STREAM:
        substitutes.refuse("`fully_sharded_loras` and VLLM_LORA_ENABLE_DUAL_STREAM work only in vLLM's own steps")
    manager: Any = model.lora_manager
    for name, layer in manager.modules.items():
        if isinstance(layer, BaseLinearLayerWithLoRA):
            substitutes.always(layer, "_apply_lora_to_output", partial(_add_updates, manager, name))
        elif isinstance(layer, VocabParallelEmbeddingWithLoRA):
            # Adapters of the vocabulary are refused when they are loaded.
            substitutes.always(layer, "forward", partial(_base_forward, layer))
        elif isinstance(layer, FusedMoEWithLoRA):
            substitutes.always(layer, "forward", partial(_experts_without_lora, manager, layer))
            substitutes.prefer_scheduler()


def _base_forward(layer: Any, step: DirectStep, original: Any, *args: Any, **kwargs: Any) -> Any:
    return layer.base_layer.forward(*args, **kwargs)


def _experts_without_lora(
    manager: Any, layer: Any, step: DirectStep, original: Callable[..., Any], *args: Any, **kwargs: Any
) -> Any:
    _updates(manager, step)
    with replaced(layer._moe_kernel.fused_experts, "_lora_context", None):
        return original(*args, **kwargs)


def _add_updates(manager: Any, name: str, step: DirectStep, original: Any, x: Tensor, output: Tensor) -> Tensor:
    updates = _updates(manager, step).get(name)
    if not updates:
        return output
    changes = []
    for rows, parts in updates:
        own = x.flatten(0, -2).index_select(0, rows)
        changes.append(torch.cat([F.linear(F.linear(own.to(a.dtype), a), b) for a, b in parts], dim=-1))
    rows = torch.cat([rows for rows, _ in updates])
    return output.flatten(0, -2).index_add(0, rows, torch.cat(changes).to(output.dtype)).view(output.shape)


def _updates(manager: Any, step: DirectStep) -> dict[str, list[Update]]:
    """By layer. They are copies, since the next adapter, or a call before the backward pass, may take the slot."""
    if "lora updates" not in step.memo:
        updates: dict[str, list[Update]] = {}
        of_token = np.repeat(step.loras, step.spans.lengths)
        for number in sorted(set(step.loras) - {0}):
            rows = torch.as_tensor(np.flatnonzero(of_token == number), device=manager.device)
            for name, parts in _copy_adapter(manager, number).items():
                updates.setdefault(name, []).append((rows, parts))
        step.memo["lora updates"] = updates
    return step.memo["lora updates"]


def _copy_adapter(manager: Any, number: int) -> dict[str, list[tuple[Tensor, Tensor]]]:
    """vLLM scales an adapter and cuts out this rank's share as it puts it in a slot."""
    slot = put_in_slot(manager, number)
    copies = {}
    adapter = manager.get_adapter(number)
    for name, layer in manager.modules.items():
        if not manager._get_lora_layer_weights(adapter, name):
            continue
        if not isinstance(layer, BaseLinearLayerWithLoRA):
            raise NotImplementedError(
                f"An adapter of the experts (`{name}`) works only in vLLM's own steps, so not with gradients, nor "
                "with Python hooks on more tokens than one step takes. Merge it instead."
            )
        pairs = zip(layer.lora_a_stacked, layer.lora_b_stacked, strict=True)
        copies[name] = [(a[slot, 0].clone(), b[slot, 0].clone()) for a, b in pairs]
    return copies
