"""vLLM's attention layers: their heads, their settings, and their kernel with no KV cache."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import nn
from vllm.config import VllmConfig
from vllm.model_executor.layers.attention import Attention, MLAAttention

from .modules import is_quantised, matrix_of, without_lora


@dataclass
class AttentionCore:
    """vLLM's attention layer, which takes finished queries, keys and values. Head counts are this rank's."""

    module: Any
    n_heads: int
    n_kv_heads: int
    d_head: int
    scale: float
    window: int | None
    soft_cap: float | None
    quantised_cache: bool

    def split_heads(self, inputs: list[torch.Tensor]) -> list[torch.Tensor]:
        """The layer's arguments as queries, keys and values, each `[token, head, d_head]`."""
        sizes = (self.d_head, self.d_head, self.module.head_size_v)
        return [x.view(len(x), -1, size) for x, size in zip(inputs, sizes, strict=False)]

    @property
    def alibi_slopes(self) -> torch.Tensor | None:
        return getattr(self.module.impl, "alibi_slopes", None)

    def kv_owner(self, config: VllmConfig) -> nn.Module | None:
        """The earlier layer's core whose cached keys and values this one reads."""
        name = getattr(self.module, "kv_sharing_target_layer_name", None)
        return config.compilation_config.static_forward_context[name] if name else None

    @property
    def chunk_size(self) -> int | None:
        """In Llama 4, a token attends only to those of its own chunk of the prompt."""
        return getattr(self.module, "attention_chunk_size", None)

    def first_keys(self, positions: np.ndarray) -> np.ndarray:
        """The earliest position that a query at each of these attends to."""
        if self.chunk_size:
            return positions - positions % self.chunk_size
        return np.maximum(positions + 1 - self.window, 0) if self.window else np.zeros_like(positions)

    @property
    def sinks(self) -> torch.Tensor | None:
        return getattr(self.module.impl, "sinks", None)

    @property
    def is_plain(self) -> bool:
        return type(self.module).forward is Attention.forward

    @property
    def needs_scores(self) -> bool:
        """Whether torch's fused attention cannot compute this layer."""
        return bool(self.soft_cap) or self.sinks is not None or self.alibi_slopes is not None

    def why_only_cached(self) -> str | None:
        """Why nothing but vLLM's own kernel, on its KV cache, computes this layer."""
        if self.quantised_cache:
            return "its attention reads a quantised KV cache; boot with kv_cache_dtype='auto'"
        kind = type(self.module)
        if kind.forward not in (Attention.forward, MLAAttention.forward) or getattr(self.module, "use_sparse", False):
            return f"its attention ({kind.__name__}) is not the plain causal kind"
        return None

    @cached_property
    def flash_version(self) -> int | None:
        """Of the FlashAttention that vLLM chose for this layer, if `flash_attention` can call it."""
        impl = self.module.impl
        version = impl.vllm_flash_attn_version if type(impl).__name__ == "FlashAttentionImpl" else None
        return version if version in (2, 3) and self.alibi_slopes is None else None

    def flash_attention(
        self,
        q: torch.Tensor,
        k: torch.Tensor,
        v: torch.Tensor,
        boundaries: torch.Tensor,
        longest: int,
        of_keys: tuple[torch.Tensor, int] | None = None,
    ) -> torch.Tensor:
        """`of_keys` has the same two for the keys, where those begin before the queries."""
        from vllm.vllm_flash_attn import flash_attn_varlen_func

        key_boundaries, most_keys = of_keys or (boundaries, longest)
        return flash_attn_varlen_func(
            q,
            k,
            v,
            max_seqlen_q=longest,
            cu_seqlens_q=boundaries,
            max_seqlen_k=most_keys,
            cu_seqlens_k=key_boundaries,
            softmax_scale=self.scale,
            causal=True,
            window_size=[self.window - 1, 0] if self.window else None,
            softcap=self.soft_cap or 0.0,
            fa_version=self.flash_version,
            s_aux=self.sinks,
        )


class LatentCore(AttentionCore):
    """Multi-head latent attention. It takes one compressed vector in place of every head's key and value."""

    def can_expand(self) -> bool:
        expansion = self.module.kv_b_proj
        is_plain = expansion is without_lora(expansion) and not is_quantised(expansion)
        return is_plain and expansion.weight.numel() > 0 and not self.module.use_sparse

    def split_heads(self, inputs: list[torch.Tensor]) -> list[torch.Tensor]:
        queries, latent, rotated = inputs[:3]
        n_tokens = len(latent)
        expansion = self.module.kv_b_proj
        heads = latent @ matrix_of(expansion) if self.can_expand() else expansion(latent)[0]
        heads = heads.view(n_tokens, self.n_heads, -1)
        keys, values = heads.split([self.module.qk_nope_head_dim, self.module.v_head_dim], dim=-1)
        shared = rotated.reshape(n_tokens, 1, -1).expand(-1, self.n_heads, -1)
        return [queries.reshape(n_tokens, self.n_heads, -1), torch.cat([keys, shared], dim=-1), values]


def is_attention_core(module: nn.Module) -> bool:
    return isinstance(module, Attention | MLAAttention)


def has_latent_attention(config: VllmConfig) -> bool:
    """Also where vLLM expands every head's key and value, and runs a plain layer on those."""
    return hasattr(config.model_config.hf_text_config, "kv_lora_rank")


def attention_core(attn: nn.Module) -> AttentionCore | None:
    core: Any = next(filter(is_attention_core, attn.modules()), None)
    if core is None:
        return None
    quantised_cache = core.kv_cache_dtype not in ("auto", "float16", "bfloat16")
    if isinstance(core, MLAAttention):
        d_head = core.qk_nope_head_dim + core.qk_rope_head_dim
        return LatentCore(core, core.num_heads, core.num_heads, d_head, core.scale, None, None, quantised_cache)
    return AttentionCore(
        core,
        core.num_heads,
        core.num_kv_heads,
        core.head_size,
        core.impl.scale,
        core.sliding_window,
        getattr(core.impl, "logits_soft_cap", None) or None,
        quantised_cache,
    )


def total_kv_heads(attn: nn.Module, core: AttentionCore, config: VllmConfig) -> int:
    """The layer's own count over all ranks. In Gemma 4 it differs from layer to layer."""
    ranks = config.parallel_config.tensor_parallel_size
    if ranks == 1 or core.n_kv_heads > 1:
        return core.n_kv_heads * ranks
    counts = (getattr(module, "total_num_kv_heads", None) for module in attn.modules())
    return next(filter(None, counts), None) or config.model_config.get_total_num_kv_heads()
