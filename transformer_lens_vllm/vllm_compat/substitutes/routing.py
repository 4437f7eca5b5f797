"""The router of a mixture of experts in plain torch, so that gradients pass through the routing weights."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from vllm.model_executor.layers.fused_moe.router.cpu_router import _grouped_topk
from vllm.model_executor.layers.fused_moe.router.gate_linear import GateLinear
from vllm.model_executor.layers.linear import ReplicatedLinear

from ...worker.direct.step import DirectStep, Substitutes
from ..worker.experts import Choice

_TOP_K_ROUTERS = ("CPURouter", "FusedTopKRouter", "FusedTopKBiasRouter", "GroupedTopKRouter")  # vllm's names


def substitute_gates(model: nn.Module, substitutes: Substitutes) -> None:
    for module in model.modules():
        if isinstance(module, GateLinear):
            substitutes.for_gradients(module, "forward", partial(_gate, module))


def substitute_router(router: Any, parent: nn.Module, substitutes: Substitutes) -> None:
    """Any other router runs as it is: either it is plain torch, or the first call with gradients finds its kernel."""
    custom = getattr(router, "custom_routing_function", None)
    if custom:
        owner = getattr(custom, "__self__", parent)
        if hasattr(owner, "per_expert_scale"):
            substitutes.for_gradients(router, "_compute_routing", partial(_route_gemma4, router, owner))
    elif type(router).__name__ in _TOP_K_ROUTERS and router.scoring_func in ("softmax", "sigmoid"):
        substitutes.for_gradients(router, "_compute_routing", partial(_route, router))


def _gate(gate: Any, step: DirectStep, original: Any, x: Tensor) -> Any:
    if gate.allow_cublas_router_gemm:
        # That kernel never rounds its sums to bfloat16, and rounding would send some tokens to other experts.
        logits = F.linear(x.float(), gate.weight.float())
    else:
        output = ReplicatedLinear.forward(gate, x.to(gate.weight.dtype))
        logits = output[0] if gate.return_bias else output
    logits = logits.to(gate.out_dtype or logits.dtype)
    return (logits, None) if gate.return_bias else logits


def _route(router: Any, step: DirectStep, original: Any, x: Tensor, logits: Tensor, *_: Any, **__: Any) -> Choice:
    """Plain top-k is grouped top-k with one group. The commonest kind has a form with a third of the launches."""
    n_groups = getattr(router, "num_expert_group", None) or 1
    factor = getattr(router, "routed_scaling_factor", 1.0)
    bias = getattr(router, "e_score_correction_bias", None)
    if router.scoring_func == "softmax" and router.renormalize and (n_groups, factor) == (1, 1.0) and bias is None:
        best, chosen = logits.topk(router.top_k)
        return best.softmax(dim=-1, dtype=torch.float32), chosen.to(torch.int32)
    return _grouped_topk(
        gating_output=logits,
        topk=router.top_k,
        renormalize=router.renormalize,
        num_expert_group=n_groups,
        topk_group=getattr(router, "topk_group", None) or 1,
        scoring_func=router.scoring_func,
        routed_scaling_factor=factor,
        e_score_correction_bias=bias,
    )


def _route_gemma4(
    router: Any, owner: Any, step: DirectStep, original: Any, x: Tensor, logits: Tensor, *_: Any, **__: Any
) -> Choice:
    best, chosen = logits.float().topk(router.top_k)
    return best.softmax(dim=-1) * owner.per_expert_scale[chosen], chosen.to(torch.int32)
