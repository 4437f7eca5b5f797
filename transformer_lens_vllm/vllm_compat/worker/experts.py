"""vLLM's mixture-of-experts layer."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from vllm.config import VllmConfig

from ..._utils.wrapping import wrap
from .modules import without_lora

# Each token's weights and experts, both `[token, top_k]`.
Choice = tuple[torch.Tensor, torch.Tensor]


def is_fused_experts(module: nn.Module) -> bool:
    return hasattr(without_lora(module), "moe_config") and hasattr(without_lora(module), "router")


def experts_of(module: nn.Module, config: VllmConfig) -> "FusedExperts | PlainExperts | None":
    if is_fused_experts(module):
        return FusedExperts(module)
    return PlainExperts(module, config) if type(module).__name__.endswith("Experts") else None


class PlainExperts:
    """Hugging Face's own layer, which the Transformers backend keeps for gpt-oss. It is handed the choice."""

    output_scale = 1.0
    reads_logits = False
    takes_choice = True

    def __init__(self, module: Any, config: VllmConfig) -> None:
        self._module = module
        self.count: int = module.num_experts
        self.top_k: int = config.model_config.hf_text_config.num_experts_per_tok

    def on_choice(self, is_wanted: Callable[[], bool], visit: Callable[[Choice], Choice]) -> None:
        def forward(original: Callable[..., Any], x: torch.Tensor, indices: torch.Tensor, weights: torch.Tensor) -> Any:
            if is_wanted():
                weights, indices = visit((weights, indices))
            return original(x, indices, weights)

        wrap(self._module, "forward", forward)


class FusedExperts:
    """vLLM's own layer of experts, and the place where it chooses among them."""

    def __init__(self, module: nn.Module) -> None:
        self._runner: Any = without_lora(module)
        self.count: int = self._runner.moe_config.num_experts
        self.top_k: int = self._runner.moe_config.experts_per_token
        # Hugging Face has this factor in the weights, and vLLM applies it to the experts' sum.
        self.output_scale: float = self._runner.routed_scaling_factor
        # Where the Transformers backend keeps Hugging Face's router, that has chosen by the time it returns.
        self.reads_logits = type(self._runner).__name__ != "TransformersMoERunner"
        # Some quantised kernels take the logits and choose for themselves.
        self.takes_choice = not self._runner.is_monolithic

    def on_choice(self, is_wanted: Callable[[], bool], visit: Callable[[Choice], Choice]) -> None:
        router = self._runner.router

        def select(original: Callable[..., Choice], *args: Any, **kwargs: Any) -> Choice:
            choice = original(*args, **kwargs)
            return visit(choice) if is_wanted() else choice

        def choose_beside_kernel(original: Callable[..., Any], **kwargs: Any) -> Any:
            if is_wanted():
                router.select_experts(hidden_states=kwargs["hidden_states"], router_logits=kwargs["router_logits"])
            return original(**kwargs)

        wrap(router, "select_experts", select)
        if not self.takes_choice:
            wrap(self._runner, "_apply_quant_method", choose_beside_kernel)
