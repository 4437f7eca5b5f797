"""Reading experts' matrices, in whatever order or format their kernel has packed them."""

import copy
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from vllm import _custom_ops
from vllm.model_executor.layers.fused_moe.oracle.unquantized import convert_to_unquantized_kernel_format
from vllm.model_executor.layers.fused_moe.unquantized_fused_moe_method import UnquantizedFusedMoEMethod

from ...worker.direct.experts import Matrices
from .modules import reader_of

# Every dtype holds a byte's values exactly.
_BASE = 256
# Of the weights that are unpacked or dequantised at a time.
_MOST_ELEMENTS = 2**27


def unquantised_method(experts: Any) -> Any:
    # LoRA wraps it.
    method = getattr(experts.quant_method, "old_quant_method", experts.quant_method)
    return method if isinstance(method, UnquantizedFusedMoEMethod) else None


def experts_at_once(experts: Any) -> int | None:
    """None where all can be used as they lie, and no token goes to another rank."""
    config = experts.moe_config
    if _lie_plainly(experts):
        return None if experts.expert_map is None else experts.local_num_experts
    return max(_MOST_ELEMENTS // (3 * config.hidden_dim * config.intermediate_size_per_partition), 1)


def open_experts(experts: Any, memo: dict[Any, Any]) -> Callable[[slice], Matrices]:
    """Unquantised layers of one shape share their places, through `memo`."""
    method = unquantised_method(experts)
    if method is None:
        reader = reader_of(experts)
        return partial(reader.matrices, reader.tensors())
    key = ("expert places", method.unquantized_backend, experts.activation, experts.w2_weight.shape)
    if key not in memo:
        memo[key] = [None, None] if _lie_plainly(experts) else _find_places(experts)
    return partial(_unpacked, experts, memo[key])


def _lie_plainly(experts: Any) -> bool:
    method = unquantised_method(experts)
    return method is not None and method.unquantized_backend.name.endswith("TRITON")


def _unpacked(experts: Any, all_places: list[Tensor | None], run: slice) -> Matrices:
    """Places are `[out, in]`, and say where each element lies in an expert's packed matrix."""
    matrices = []
    for part, places in zip(("w13", "w2"), all_places, strict=True):
        weight = getattr(experts, f"{part}_weight")[run]
        bias = getattr(experts, f"{part}_bias", None)
        if places is not None:
            weight = weight.flatten(1).index_select(1, places.flatten()).unflatten(1, places.shape)
        matrices.append((weight, None if bias is None else bias[run]))
    return matrices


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
    config.intermediate_size_per_partition = second.shape[-1]
    config.intermediate_size_per_partition_unpadded = second.shape[-1]
    return convert_to_unquantized_kernel_format(method.unquantized_backend, config, first, second)
