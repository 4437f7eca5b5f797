"""Reading one expert's matrices, in whatever order its kernel has packed them."""

import copy
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from vllm import _custom_ops
from vllm.model_executor.layers.fused_moe.oracle.unquantized import convert_to_unquantized_kernel_format
from vllm.model_executor.layers.fused_moe.unquantized_fused_moe_method import UnquantizedFusedMoEMethod

# Every dtype holds a byte's values exactly.
_BASE = 256


@dataclass
class ExpertMatrices:
    """One linear layer of each of this rank's experts."""

    packed: Tensor
    bias: Tensor | None
    # `[out, in]`: where each element lies in an expert's packed matrix. None where nothing is packed.
    places: Tensor | None

    def apply(self, expert: int, x: Tensor) -> Tensor:
        weight = self.packed[expert]
        if self.places is not None:
            weight = weight.flatten().index_select(0, self.places.flatten()).view_as(self.places)
        return F.linear(x, weight, None if self.bias is None else self.bias[expert].to(x.dtype))


def unquantised_method(experts: Any) -> Any:
    # LoRA wraps it.
    method = getattr(experts.quant_method, "old_quant_method", experts.quant_method)
    return method if isinstance(method, UnquantizedFusedMoEMethod) else None


def expert_matrices(experts: Any, memo: dict[Any, Any]) -> tuple[ExpertMatrices, ExpertMatrices]:
    """The layers before and after the activation. Layers of one shape share their places, through `memo`."""
    backend = unquantised_method(experts).unquantized_backend
    key = ("expert places", backend, experts.activation, experts.w2_weight.shape)
    if key not in memo:
        memo[key] = (None, None) if backend.name.endswith("TRITON") else _find_places(experts)
    first, second = memo[key]
    return (
        ExpertMatrices(experts.w13_weight, getattr(experts, "w13_bias", None), first),
        ExpertMatrices(experts.w2_weight, getattr(experts, "w2_bias", None), second),
    )


def _find_places(experts: Any) -> list[Tensor]:
    """Have vLLM pack matrices that hold their elements' own numbers, one digit at a time, and see where they go."""
    like = experts.w2_weight
    d_model = experts.moe_config.hidden_dim
    d_mlp = like[0].numel() // d_model
    n_first = experts.w13_weight[0].numel() // d_model
    numbers = [
        torch.arange(rows * columns, dtype=torch.int32, device=like.device).view(rows, columns)
        for rows, columns in ((n_first, d_model), (d_model, d_mlp))
    ]
    moved = [torch.zeros_like(each).flatten() for each in numbers]
    unit = 1
    while unit < numbers[0].numel():
        digits = [(each // unit % _BASE).to(like.dtype)[None] for each in numbers]
        for total, packed in zip(moved, _pack(experts, *digits), strict=True):
            total += packed.flatten().int() * unit
        unit *= _BASE
    return [
        torch.empty_like(total).index_put_((total,), each.flatten()).view_as(each)
        for total, each in zip(moved, numbers, strict=True)
    ]


def _pack(experts: Any, first: Tensor, second: Tensor) -> tuple[Tensor, ...]:
    method = unquantised_method(experts)
    if method.unquantized_backend.name == "CPU":
        kernel = method.moe_kernel.fused_experts
        if getattr(kernel, "_use_zentorch", False):
            return first, second
        return tuple(_custom_ops.cpu_prepack_moe_weight(each, kernel.isa) for each in (first, second))  # vllm<0.35
    # The conversion would clear whatever it takes for padding.
    config = copy.copy(experts.moe_config)
    config.intermediate_size_per_partition = config.intermediate_size_per_partition_unpadded = second.shape[-1]
    return convert_to_unquantized_kernel_format(method.unquantized_backend, config, first, second)
