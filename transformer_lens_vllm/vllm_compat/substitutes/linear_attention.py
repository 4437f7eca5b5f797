"""The gated delta net of Qwen3.5 and Qwen3-Next on whole prompts, in plain torch and with no cache of its state."""

import inspect
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from vllm.model_executor.layers.mamba.abstract import MambaBase

from ...worker.direct.step import DirectStep, Substitutes
from .mamba import RECURRENT_FORWARDS, causal_convolution


def substitute_linear_attention(model: nn.Module, substitutes: Substitutes) -> None:
    layer: Any
    for path, layer in model.named_modules():
        if type(layer).__name__ == "QwenGatedDeltaNetAttention":
            # On a GPU, vLLM's blocks may enter by either.
            for method in ("forward", "forward_cuda"):
                substitutes.always(layer, method, partial(_forward, layer))
            substitutes.prefer_scheduler()
        elif type(layer).__name__ in RECURRENT_FORWARDS and hasattr(layer, "in_proj"):
            substitutes.always(layer, "forward", partial(RECURRENT_FORWARDS[type(layer).__name__], layer))
            substitutes.prefer_scheduler()
        elif isinstance(layer, MambaBase):
            substitutes.refuse(f"`{path}` is a {type(layer).__name__}, which runs only with a cache of its state")


def _forward(layer: Any, step: DirectStep, original: Any, hidden_states: Tensor, qkvz_input: Any = None) -> Tensor:
    n_heads = layer.num_v_heads // layer.tp_size
    qkvz = layer.in_proj_qkvz(hidden_states if qkvz_input is None else qkvz_input)[0]
    ba = layer.in_proj_ba(hidden_states)[0]
    if layer.gqa_interleaved_layout:
        q, k, v, z, b, a = (x.flatten(1) for x in layer.fix_query_key_value_ordering(qkvz, ba))
        qkv = torch.cat([q, k, v], dim=-1)
    else:
        qkv, z = qkvz.tensor_split([-n_heads * layer.head_v_dim], dim=-1)
        b, a = layer.split_ba(ba)
    log_decay = -layer.A_log.float().exp() * F.softplus(a.float() + layer.dt_bias)
    inputs = qkv, log_decay, b.float().sigmoid()
    mixed = step.grids.join([_mix(layer, *map(grid.pad, inputs)) for grid in step.grids])
    gated = layer.norm.forward_native(mixed, z.unflatten(-1, (n_heads, -1)))
    return layer.out_proj(gated.flatten(-2).to(qkv.dtype))[0]


def _mix(layer: Any, qkv: Tensor, log_decay: Tensor, beta: Tensor) -> Tensor:
    """One grid's `[prompt, pos, head, d_head]`. Both stages are causal, so padding reaches nothing."""
    from transformers.models.qwen3_5.modeling_qwen3_5 import torch_chunk_gated_delta_rule

    width = layer.key_dim // layer.tp_size
    q, k, v = causal_convolution(layer, qkv).tensor_split([width, 2 * width], dim=-1)
    group = layer.num_v_heads // layer.num_k_heads
    q, k = (torch.repeat_interleave(x.unflatten(-1, (-1, layer.head_k_dim)), group, dim=2) for x in (q, k))
    # Its wrapper would warn, or pick another package's kernel.
    delta_rule = inspect.unwrap(torch_chunk_gated_delta_rule)
    return delta_rule(q, k, v.unflatten(-1, (-1, layer.head_v_dim)), log_decay, beta, use_qk_l2norm_in_kernel=True)[0]
