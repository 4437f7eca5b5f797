"""vLLM's mixture of experts in the direct lane: its kernels on any number of tokens, and plain torch for gradients."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint
from vllm.model_executor.layers.fused_moe.runner.moe_runner import MoERunner

from ...worker.direct.step import DirectStep, Substitutes
from ..worker.expert_weights import ExpertMatrices, expert_matrices, unquantised_method
from .routing import substitute_gates, substitute_router


def _gated(activation: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    gate, up = x.chunk(2, dim=-1)
    return activation(gate) * up


def _clamped_swiglu(x: Tensor) -> Tensor:
    """gpt-oss's, whose constants vLLM's kernels fix."""
    gate = x[:, ::2].clamp(max=7.0)
    up = x[:, 1::2].clamp(-7.0, 7.0)
    return gate * torch.sigmoid(1.702 * gate) * (up + 1)


_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": partial(_gated, F.silu),
    "gelu": partial(_gated, F.gelu),
    "gelu_tanh": partial(_gated, partial(F.gelu, approximate="tanh")),
    "swigluoai": _clamped_swiglu,
    "relu2_no_mul": lambda x: F.relu(x).square(),
}


def substitute_experts(model: nn.Module, substitutes: Substitutes) -> None:
    substitute_gates(model, substitutes)
    in_pieces = partial(_in_pieces, substitutes.config.scheduler_config.max_num_batched_tokens)
    for path, runner in model.named_modules():
        if not isinstance(runner, MoERunner):
            continue
        substitutes.always(runner, "_forward_entry", partial(_forward, runner))
        substitutes.always(runner.routed_experts, "forward_modular", in_pieces)
        substitutes.always(runner.routed_experts, "forward_monolithic", in_pieces)
        if hasattr(runner, "_moe_state"):
            substitutes.for_gradients(runner, "forward", partial(_forward_with_choice, runner))
        substitute_router(runner.router, model.get_submodule(path.rpartition(".")[0]), substitutes)
        if reason := _why_no_gradients(runner):
            substitutes.refuse_gradients(f"the experts at `{path}` {reason}")


def _why_no_gradients(runner: Any) -> str | None:
    experts = runner.routed_experts
    if unquantised_method(experts) is None:
        return f"are quantised ({type(experts.quant_method).__name__}), and their kernel has no backward"
    if experts.activation.value not in _ACTIVATIONS or experts.swiglu_limit is not None:
        return f"use a form of the activation {experts.activation.value!r} that has no backward here"
    if runner.shared_expert_gate is not None:
        return "apply their routing weights in a way that has no backward here"
    return None


def _in_pieces(limit: int, step: DirectStep, kernel: Callable[..., Tensor], **arguments: Any) -> Tensor:
    """The kernels' workspace is locked at the size of the scheduler's largest step."""
    n_tokens = len(arguments["x"])
    if n_tokens <= limit:
        return kernel(**arguments)
    pieces = []
    for start in range(0, n_tokens, limit):
        rows = {name: x[start : start + limit] for name, x in arguments.items() if isinstance(x, Tensor)}
        # The result may lie in that workspace.
        pieces.append(kernel(**arguments | rows).clone())
    return torch.cat(pieces)


def _forward_with_choice(
    runner: Any, step: DirectStep, original: Any, hidden_states: Tensor, topk_ids: Tensor, topk_weights: Tensor
) -> Tensor:
    """Where the Transformers backend keeps Hugging Face's router, it hands the choice on through a custom op."""
    runner._moe_state.topk_ids = topk_ids.int()
    return runner._forward_super(hidden_states, topk_weights.float())


def _forward(
    runner: Any,
    step: DirectStep,
    original: Any,
    x: Tensor,
    logits: Tensor,
    shared_input: Tensor | None,
    input_ids: Tensor | None,
    *_: Any,
) -> Any:
    """Stands for the custom op that finds its layer by counting calls. vLLM goes on to scale and to sum over ranks."""
    shared = runner._shared_experts
    if not step.gradients:
        try:
            return runner._forward_impl(x, logits, shared_input, input_ids)
        finally:
            # Left behind by a pass that ran out of memory, it would fail every later one.
            if shared is not None:
                shared._output = [None, None]
    if runner.gate is not None:
        logits = runner.gate(x)[0]
    weights, chosen = runner.router.select_experts(hidden_states=x, router_logits=logits, input_ids=input_ids)
    experts = runner.routed_experts
    if experts.expert_map is not None:
        chosen = experts.expert_map[chosen.long()]
    activation = _ACTIVATIONS[experts.activation.value]
    mix = partial(_mix, *expert_matrices(experts, step.memo), activation, experts.apply_router_weight_on_input)
    # Run again in the backward pass, so that the graph holds no unpacked weights, and no row for each choice.
    routed = checkpoint(mix, x, weights, chosen.long(), use_reentrant=False, preserve_rng_state=False)
    return routed if shared is None else (shared._layer(shared_input), routed)


def _mix(
    first: ExpertMatrices,
    second: ExpertMatrices,
    activation: Callable[[Tensor], Tensor],
    weighs_inputs: bool,
    x: Tensor,
    weights: Tensor,
    chosen: Tensor,
) -> Tensor:
    """Each token's weighted sum of its experts' outputs. In `chosen`, -1 is an expert on another rank."""
    n_tokens, top_k = chosen.shape
    n_elsewhere, *counts = torch.bincount(chosen.flatten() + 1, minlength=2).tolist()
    order = chosen.flatten().argsort(stable=True)[n_elsewhere:]
    # The first expert runs even on no rows, so that on every rank the result depends on the input.
    used = {expert: count for expert, count in enumerate(counts) if count or expert == 0}

    def apply(matrices: ExpertMatrices, rows: Tensor) -> Tensor:
        return torch.cat([matrices.apply(*pair) for pair in zip(used, rows.split(list(used.values())), strict=True)])

    inputs = x[order // top_k]
    if weighs_inputs:
        inputs = inputs * weights.flatten()[order, None].to(x.dtype)
        weights = torch.ones_like(weights)
    outputs = apply(second, activation(apply(first, inputs).float()).to(x.dtype))
    by_token = outputs.new_zeros(n_tokens * top_k, outputs.shape[-1]).index_copy(0, order, outputs)
    return (by_token.view(n_tokens, top_k, -1) * weights[..., None].float()).sum(dim=1).to(x.dtype)
