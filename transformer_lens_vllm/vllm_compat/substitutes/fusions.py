"""Fused GPU kernels that a model's own code calls, outside any custom op. None of them has a backward."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

from torch import Tensor, nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from ..._utils.wrapping import replaced
from ...worker.direct.step import DirectStep, Substitutes

# With one of these off, its module runs plain torch: two in Qwen3.5's attention, and two in DeepSeek's.
_SWITCHES = {  # vllm's names
    "use_fused_qk_norm_rope_gate",
    "use_fused_output_gate",
    "fuse_qkv_rmsnorm",
    "_use_min_latency_gemm",
}


def substitute_fusions(model: nn.Module, substitutes: Substitutes) -> None:
    clips = getattr(substitutes.config.model_config.hf_text_config, "clip_qkv", None)
    for module in model.modules():
        if clips and hasattr(module, "qkv_proj"):
            substitutes.for_gradients(module, "forward", _splitting_into_copies)
        switches = _SWITCHES & vars(module).keys()
        if switches:
            substitutes.for_gradients(module, "forward", partial(_switched_off, module, switches))
        if type(module).__name__ == "MiniMaxM2Attention" and type(module).__module__.startswith("vllm."):
            substitutes.for_gradients(module, "forward", partial(_minimax_attention, module))
        if type(module).__name__ == "Qwen3_5RMSNorm" and hasattr(module, "forward_fused"):
            substitutes.for_gradients(module, "forward", partial(_offset_norm, module))


class _SplitsCopy(TorchFunctionMode):
    """While it is entered, the parts of a split tensor have memory of their own."""

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        return tuple(part.clone() for part in result) if func in (Tensor.split, Tensor.chunk) else result


def _splitting_into_copies(step: DirectStep, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """OLMo clips its queries, keys and values in place, which autograd forbids for the parts of a fused projection."""
    with _SplitsCopy():
        return original(*args, **kwargs)


def _switched_off(
    module: nn.Module, switches: set[str], step: DirectStep, original: Callable[..., Any], *args: Any, **kwargs: Any
) -> Any:
    with ExitStack() as stack:
        for switch in switches:
            stack.enter_context(step.changing(partial(replaced, module, switch, False)))
        return original(*args, **kwargs)


def _minimax_attention(layer: Any, step: DirectStep, original: Any, positions: Tensor, hidden_states: Tensor) -> Tensor:
    """On several ranks, one kernel normalises its queries and keys and sums their squares over the ranks."""
    q, k, v = layer.qkv_proj(hidden_states)[0].split([layer.q_size, layer.kv_size, layer.kv_size], dim=-1)
    q, k = layer.rotary_emb(positions, layer.q_norm._forward(q), layer.k_norm._forward(k))
    return layer.o_proj(layer.attn(q, k, v))[0]


def _offset_norm(norm: Any, step: DirectStep, original: Any, x: Tensor, residual: Tensor | None = None) -> Any:
    total = x.float() if residual is None else x.float() + residual
    output = F.rms_norm(total, norm.weight.shape, norm.weight.float() + 1, norm.variance_epsilon).to(x.dtype)
    return output if residual is None else (output, total.to(x.dtype))
