"""vLLM's layers: their weights, their shards and their settings."""

import inspect
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import nn
from vllm.config import VllmConfig
from vllm.model_executor.layers.attention import Attention, MLAAttention
from vllm.model_executor.layers.logits_processor import LogitsProcessor
from vllm.model_executor.models.utils import PPMissingLayer


def is_elsewhere(module: nn.Module) -> bool:
    """Whether this module stands in for one on another pipeline stage."""
    return isinstance(module, PPMissingLayer)


def stream_arguments(block: nn.Module) -> tuple[tuple[str, int], tuple[str, int] | None]:
    """Name and place of a block's hidden-state argument, and of its `residual` argument if it has one."""
    names = list(inspect.signature(block.forward).parameters)
    hidden = next(name for name in names if name not in ("positions", "position_ids"))
    return (hidden, names.index(hidden)), (("residual", names.index("residual")) if "residual" in names else None)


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


def attention_core(attn: nn.Module) -> AttentionCore | None:
    core: Any = next((module for module in attn.modules() if isinstance(module, Attention | MLAAttention)), None)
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


def logit_transform(model: nn.Module) -> tuple[float, float | None]:
    """The factor on the logits, and the soft cap that comes before it."""
    processor: Any = next(module for module in model.modules() if isinstance(module, LogitsProcessor))
    return float(processor.scale), processor.soft_cap


def without_lora(module: nn.Module) -> Any:
    return getattr(module, "base_layer", module)


def is_quantised(module: nn.Module) -> bool:
    method = getattr(without_lora(module), "quant_method", None)
    return method is not None and not type(method).__name__.startswith("Unquantized")


def reader_of(module: nn.Module) -> Any:
    """A quantised layer's `QuantisedLinear` or `QuantisedExperts`."""
    return vars(without_lora(module)).get("lens_quantised")


def why_unreadable(module: nn.Module, after_trying: bool = False) -> str | None:
    """Why `matrix_of` cannot give this layer's weight. Without trying, only its format is looked at."""
    if not is_quantised(module):
        return None
    reader = reader_of(module)
    if reader is None:
        return f"a quantised {type(module).__name__} cannot be read"
    return reader.verify() if after_trying else reader.why_unreadable


def shapes_only(module: nn.Module) -> AbstractContextManager[None]:
    """Meanwhile `matrix_of` dequantises nothing, and gives a tensor with no values."""
    reader = reader_of(module)
    return reader.shapes_only() if reader else nullcontext()


def is_regrouped_qkv(module: nn.Module) -> bool:
    """Whether vLLM has reordered this projection to `[q | k | v]`, whatever the checkpoint's order."""
    return hasattr(without_lora(module), "total_num_kv_heads")


def total_kv_heads(attn: nn.Module, core: AttentionCore, config: VllmConfig) -> int:
    """The layer's own count over all ranks. In Gemma 4 it differs from layer to layer."""
    ranks = config.parallel_config.tensor_parallel_size
    if ranks == 1 or core.n_kv_heads > 1:
        return core.n_kv_heads * ranks
    counts = (getattr(module, "total_num_kv_heads", None) for module in attn.modules())
    return next(filter(None, counts), None) or config.model_config.get_total_num_kv_heads()


def matrix_of(linear: nn.Module) -> torch.Tensor:
    """This rank's weight as `[in, out]`. It is the layer's own memory, unless that is quantised."""
    layer = without_lora(linear)
    if "lens_quantised" in vars(layer):
        return layer.lens_quantised.matrix().T
    # Hugging Face's Conv1D, which the Transformers backend may keep, is stored that way already.
    return layer.weight.detach() if hasattr(layer, "nf") else layer.weight.detach().T


def bias_of(module: nn.Module) -> torch.Tensor | None:
    bias = getattr(reader_of(module) or without_lora(module), "bias", None)
    return bias.detach() if isinstance(bias, torch.Tensor) else None


def input_width(linear: nn.Module) -> int:
    """The width of a linear layer's input, over all ranks."""
    return getattr(without_lora(linear), "input_size", None) or matrix_of(linear).shape[0]


def vocabulary_shard(embedding: nn.Module, tensor: torch.Tensor) -> torch.Tensor:
    """The rows of an embedding's weight or bias that are real tokens on this rank."""
    shard = getattr(without_lora(embedding), "shard_indices", None)
    return tensor if shard is None else tensor[: shard.org_vocab_end_index - shard.org_vocab_start_index]


def norm_epsilon(norm: nn.Module) -> float | None:
    return getattr(norm, "variance_epsilon", getattr(norm, "eps", None))


def norm_kind(norm: nn.Module) -> str | None:
    """Which of the overlays' kinds of norm this module computes, found by running it."""
    weight = getattr(norm, "weight", None)
    if norm_epsilon(norm) is None or weight is None or weight.dim() != 1:
        return None
    ones = torch.ones_like(weight)[None]
    with torch.inference_mode():
        # Of one row, or the first of a pair.
        output = norm(ones)[0].float()
    bias = bias_of(norm)
    gain = weight.detach().float()
    # A constant has mean 1 and root mean square 1.
    expected = {"layer": 0 * gain, "rms": gain, "rms_offset": gain + 1}
    return min(expected, key=lambda kind: float((output - expected[kind] - (0 if bias is None else bias)).norm()))
