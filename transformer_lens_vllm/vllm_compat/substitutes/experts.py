"""vLLM's mixture of experts in the direct lane: its kernels on any number of tokens, and with a backward."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from vllm.model_executor.layers.fused_moe.runner.moe_runner import MoERunner

from ...worker.direct.experts import Experts, mix, with_backward
from ...worker.direct.step import DirectStep, Substitutes
from ..worker.expert_weights import experts_at_once, open_experts, unquantised_method
from ..worker.modules import reader_of
from ..worker.quantised import Tensors, relative_errors
from .routing import substitute_gates, substitute_router

# Of the median token. FP8 kernels round two activations, and a wrong layout is off by far more.
_TOLERANCE = 0.15
# Over all choices of a layer. Up to here launches take the time, and a graph may as well keep the neurons.
_FEW_NEURONS = 2**22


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
        reason = _why_no_gradients(path, runner)
        if reason:
            substitutes.refuse_gradients(reason)


def _why_no_gradients(path: str, runner: Any) -> str | None:
    experts = runner.routed_experts
    name = f"the experts at `{path}`"
    if experts.activation.value not in _ACTIVATIONS or experts.swiglu_limit is not None:
        return f"{name} use a form of the activation {experts.activation.value!r} that has no backward here"
    if runner.shared_expert_gate is not None:
        return f"{name} apply their routing weights in a way that has no backward here"
    return None if unquantised_method(experts) else reader_of(experts).why_unreadable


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
    kernel = partial(_by_kernel, runner, x, logits, shared_input, input_ids)
    if not step.gradients:
        return kernel()
    if runner.gate is not None:
        logits = runner.gate(x)[0]
    weights, chosen = runner.router.select_experts(hidden_states=x, router_logits=logits, input_ids=input_ids)
    layer = runner.routed_experts
    own = chosen if layer.expert_map is None else layer.expert_map[chosen.long()]
    experts = Experts(
        layer.local_num_experts,
        partial(open_experts, layer, step.memo),
        experts_at_once(layer),
        _ACTIVATIONS[layer.activation.value],
        layer.apply_router_weight_on_input,
    )
    n_neurons = chosen.numel() * layer.moe_config.intermediate_size_per_partition
    with step.trusted():
        if step.watch and not unquantised_method(layer):
            _choose_tensors(reader_of(layer), experts, kernel, x, weights, own)
        if experts.at_once is None and n_neurons <= _FEW_NEURONS:
            routed = mix(experts, x, weights, own)
        elif step.watch or runner.is_monolithic:
            # A monolithic kernel chooses for itself, and may break a tie otherwise than the backward would.
            routed = with_backward(partial(mix, experts, x, weights, own), experts, x, weights, own)
        else:
            routed = with_backward(partial(_given_choice, layer, x, weights, chosen), experts, x, weights, own)
    shared = runner._shared_experts
    return routed if shared is None else (shared._layer(shared_input), routed)


def _by_kernel(runner: Any, *inputs: Tensor | None) -> Any:
    try:
        return runner._forward_impl(*inputs)
    finally:
        # Left behind by a pass that ran out of memory, it would fail every later one.
        if runner._shared_experts is not None:
            runner._shared_experts._output = [None, None]


def _given_choice(layer: Any, x: Tensor, weights: Tensor, chosen: Tensor) -> Tensor:
    """Kernels may write to any of their inputs, unseen by autograd, and leave their result in a workspace."""
    copy = partial(Tensor.to, copy=True, memory_format=torch.contiguous_format)
    ids = copy(chosen, layer.quant_method.topk_indices_dtype or torch.int32)
    # The workspace was made in this mode.
    with torch.inference_mode():
        output = layer.forward_modular(x=copy(x, x.dtype), topk_weights=copy(weights, torch.float32), topk_ids=ids)
    # Some leave out the padding of their input. This also copies.
    return F.pad(output, (0, x.shape[-1] - output.shape[-1]))


@torch.no_grad()
def _choose_tensors(reader: Any, experts: Experts, kernel: Callable[[], Any], *inputs: Tensor) -> None:
    """Have quantised experts settle on tensors that give their kernel's output on these tokens."""
    x, weights, chosen = (each.clone() for each in inputs)
    with torch.inference_mode():
        result = kernel()
    expected = result[1] if isinstance(result, tuple) else result
    # The others went to other ranks alone.
    served = (chosen >= 0).any(dim=1)

    def error_of(tensors: Tensors) -> float:
        ours = mix(replace(experts, open=lambda: partial(reader.matrices, tensors)), x, weights, chosen)
        return relative_errors(ours[served, : expected.shape[-1]], expected[served]).median().item()

    reader.choose(error_of, _TOLERANCE)
    if reader.why_unreadable:
        raise NotImplementedError(reader.why_unreadable)
