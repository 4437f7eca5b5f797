"""GPT-J from vLLM's layers. vLLM 0.35 hands it to the Transformers backend, which cannot run its attention."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import nn
from vllm.distributed import get_pp_group
from vllm.model_executor.layers import linear
from vllm.model_executor.layers.activation import get_act_fn
from vllm.model_executor.layers.attention import Attention
from vllm.model_executor.layers.logits_processor import LogitsProcessor
from vllm.model_executor.layers.rotary_embedding import get_rope
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead, VocabParallelEmbedding
from vllm.model_executor.models import utils
from vllm.model_executor.models.interfaces import SupportsPP
from vllm.sequence import IntermediateTensors

_STREAM = "hidden_states"


class _Attention(nn.Module):
    """GPT-J's attention."""

    def __init__(self, config: Any, prefix: str) -> None:
        super().__init__()
        settings = config.model_config.hf_config
        quant = config.quant_config
        d_model = settings.n_embd
        d_head = settings.n_embd // settings.n_head
        self.qkv_proj = linear.QKVParallelLinear(
            d_model, d_head, settings.n_head, bias=False, quant_config=quant, prefix=f"{prefix}.qkv_proj"
        )
        self.out_proj = linear.RowParallelLinear(
            d_model, d_model, bias=False, quant_config=quant, prefix=f"{prefix}.out_proj"
        )
        rope = {"rope_type": "default", "rope_theta": 10000.0, "rope_dim": settings.rotary_dim}
        self.rotary_emb = get_rope(d_head, settings.n_positions, is_neox_style=False, rope_parameters=rope)
        self.attn = Attention(
            self.qkv_proj.num_heads,
            d_head,
            d_head**-0.5,
            cache_config=config.cache_config,
            quant_config=quant,
            prefix=f"{prefix}.attn",
        )

    def forward(self, positions: torch.Tensor, x: torch.Tensor) -> torch.Tensor:
        q, k, v = self.qkv_proj(x)[0].chunk(3, dim=-1)
        return self.out_proj(self.attn(*self.rotary_emb(positions, q, k), v))[0]


class _MLP(nn.Module):
    """GPT-J's MLP."""

    def __init__(self, config: Any, prefix: str) -> None:
        super().__init__()
        settings = config.model_config.hf_config
        quant = config.quant_config
        d_model = settings.n_embd
        d_mlp = settings.n_inner or 4 * settings.n_embd
        self.fc_in = linear.ColumnParallelLinear(d_model, d_mlp, quant_config=quant, prefix=f"{prefix}.fc_in")
        self.fc_out = linear.RowParallelLinear(d_mlp, d_model, quant_config=quant, prefix=f"{prefix}.fc_out")
        self.act = get_act_fn(settings.activation_function)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.fc_out(self.act(self.fc_in(x)[0]))[0]


class _Block(nn.Module):
    """Attention and an MLP in parallel, behind one norm."""

    def __init__(self, config: Any, prefix: str) -> None:
        super().__init__()
        self.ln_1 = _norm(config.model_config.hf_config)
        self.attn = _Attention(config, f"{prefix}.attn")
        self.mlp = _MLP(config, f"{prefix}.mlp")

    def forward(self, positions: torch.Tensor, hidden_states: torch.Tensor) -> torch.Tensor:
        normalized = self.ln_1(hidden_states)
        return self.attn(positions, normalized) + self.mlp(normalized) + hidden_states


def _norm(settings: Any) -> nn.Module:
    return nn.LayerNorm(settings.n_embd, eps=settings.layer_norm_epsilon)


class GPTJForCausalLM(nn.Module, SupportsPP):
    """Its modules have the paths that they have in a checkpoint."""

    def __init__(self, *, vllm_config: Any, prefix: str = "") -> None:
        super().__init__()
        settings = vllm_config.model_config.hf_config
        self._first, self._stop, blocks = utils.make_layers(
            settings.n_layer, lambda prefix: _Block(vllm_config, prefix), prefix="transformer.h"
        )
        embed = VocabParallelEmbedding(settings.vocab_size, settings.n_embd)
        self.transformer: Any = nn.ModuleDict({"wte": embed, "h": blocks, "ln_f": _norm(settings)})
        self.lm_head = ParallelLMHead(settings.vocab_size, settings.n_embd, bias=True, prefix="lm_head")
        if settings.tie_word_embeddings:
            self.lm_head.weight = embed.weight
        self.logits_processor = LogitsProcessor(settings.vocab_size)
        self.make_empty_intermediate_tensors = utils.make_empty_intermediate_tensors_factory([_STREAM], settings.n_embd)

    def embed_input_ids(self, input_ids: torch.Tensor) -> torch.Tensor:
        return self.transformer.wte(input_ids)

    def forward(
        self,
        input_ids: torch.Tensor,
        positions: torch.Tensor,
        intermediate_tensors: IntermediateTensors | None = None,
        inputs_embeds: torch.Tensor | None = None,
    ) -> torch.Tensor | IntermediateTensors:
        if intermediate_tensors is not None:
            x = intermediate_tensors[_STREAM]
        else:
            x = self.embed_input_ids(input_ids) if inputs_embeds is None else inputs_embeds
        for layer in range(self._first, self._stop):
            x = self.transformer.h[layer](positions, x)
        return self.transformer.ln_f(x) if get_pp_group().is_last_rank else IntermediateTensors({_STREAM: x})

    def compute_logits(self, hidden_states: torch.Tensor) -> torch.Tensor:
        return self.logits_processor(self.lm_head, hidden_states, self.lm_head.bias)

    def load_weights(self, weights: Iterable[tuple[str, torch.Tensor]]) -> set[str]:
        mapper = utils.WeightsMapper(
            orig_to_new_stacked={f".{letter}_proj": (".qkv_proj", letter) for letter in "qkv"},
            # Old checkpoints hold their causal masks.
            orig_to_new_substr={".attn.bias": None, ".attn.masked_bias": None},
        )
        return utils.AutoWeightsLoader(self).load_weights(weights, mapper=mapper)
