"""A config for each decoder that both transformers and vLLM know."""

from copy import deepcopy
from typing import Any

from transformers import AutoConfig, PretrainedConfig
from transformers.models.auto.configuration_auto import CONFIG_MAPPING
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from ..vllm_compat.engine.stock import listed_architectures

_HYBRID = ["linear_attention", "full_attention"] * 16
# Where a class's defaults are no model, or lack a kind of layer or a key of the published checkpoints.
_SETTINGS: dict[str, dict[str, Any]] = {
    "afmoe": {"score_func": "sigmoid", "route_norm": True, "n_group": 1, "topk_group": 1},
    "glm4_moe": {"head_dim": 128},
    "glm4_moe_lite": {"first_k_dense_replace": 1, "topk_method": "noaux_tc"},
    "mellum": {"num_nextn_predict_layers": 0},
    "bloom": {"hidden_size": 1024, "n_head": 16},
    "dbrx": {"attn_config": {"rope_theta": 1e4, "clip_qkv": 8.0}, "ffn_config": {"ffn_hidden_size": 128}},
    "deepseek_v2": {"num_experts_per_tok": 6, "n_group": 1, "topk_group": 1},
    "granitemoehybrid": {"layer_types": _HYBRID},
    "hunyuan_v1_dense": {"head_dim": 128},
    "hunyuan_v1_moe": {"head_dim": 128, "num_experts": 8, "moe_topk": 2},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "lfm2": {"layer_types": ["conv", "full_attention"] * 16},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 16},
    "nemotron": {"num_key_value_heads": 8},
    "nemotron_h": {"hybrid_override_pattern": "M-*M"},
    "qwen4_exp_text": {
        "indexer_n_heads": 4,
        "indexer_kv_heads": 1,
        "indexer_head_dim": 256,
        "indexer_budget": 2048,
        "indexer_compress_ratio": 4,
    },
}
# Another name of GPT-2.
_ALIASES = ("gpt-sw3",)


def census_types() -> list[str]:
    """Without the multimodal wrappers, whose text models are among the others."""
    listed = listed_architectures()
    known = [kind for kind, name in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.items() if name in listed]
    return sorted(
        kind for kind in known if kind not in _ALIASES and "text_config" not in CONFIG_MAPPING[kind].sub_configs
    )


def census_config(kind: str) -> PretrainedConfig:
    return AutoConfig.for_model(kind, **deepcopy(_SETTINGS.get(kind, {})))
