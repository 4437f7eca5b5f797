"""The keys of a config that vLLM and Hugging Face read differently. Hugging Face's reading is the one served."""

from collections.abc import Callable
from typing import Any

Settings = dict[str, Any]

_GEMMAS = "gemma gemma2 gemma3_text gemma4_text gemma4_unified_text"
_DEEPSEEKS = "deepseek_v2 deepseek_v3 kimi_k2"
_QWEN3_5 = "qwen3_5_text qwen3_5_moe_text qwen3_next"
_LLAMAS = "llama mistral ministral3 phi3 granite qwen2 qwen3 smollm3 stablelm"
_EXPERTS = f"mixtral qwen2_moe qwen3_moe {_DEEPSEEKS} qwen3_5_moe_text qwen3_next olmoe granitemoe glm4_moe llama4_text"
_UNWINDOWED = (
    f"llama granite gemma phi gpt2 gptj gpt_neox opt bloom olmo2 {_DEEPSEEKS} granitemoe glm4_moe stablelm gpt_bigcode"
)
_ALL = f"{_LLAMAS} {_GEMMAS} {_EXPERTS} {_UNWINDOWED} {_QWEN3_5} olmo3 gpt_oss nemotron_h"
_TANH_GELU = "gelu_pytorch_tanh"
# With others, the Transformers backend builds a gated MLP that no overlay fits.
_GATES = ("silu", "swish", "gelu", _TANH_GELU)


def rope_of(settings: Settings) -> Settings:
    return settings.get("rope_scaling") or settings.get("rope_parameters") or {}


def rope_type(rope: Settings) -> str:
    return rope.get("rope_type") or rope.get("type") or "default"


def _is_set(key: str) -> Callable[[Settings], Any]:
    return lambda s: s.get(key)


def _is_not(key: str, *usual: Any) -> Callable[[Settings], Any]:
    return lambda s: s.get(key, usual[0]) not in usual


def _has_own_head_size(s: Settings) -> bool:
    return bool(s.get("head_dim")) and s["head_dim"] * s["num_attention_heads"] != s["hidden_size"]


def _rotates_a_part(s: Settings) -> bool:
    return (rope_of(s).get("partial_rotary_factor") or s.get("partial_rotary_factor") or 1) != 1


def _has_own_longrope_scale(s: Settings) -> bool:
    rope = rope_of(s)
    key = "original_max_position_embeddings"
    if rope_type(rope) not in ("longrope", "su"):
        return False
    short = s.get(key) or rope.get(key)
    implied = s.get("max_position_embeddings", 0) / short if short else 1
    return rope.get("factor") not in (None, implied) or any(map(rope.get, ("attention_factor", "short_mscale")))


def _is_not_deepseeks_rope(s: Settings) -> bool:
    rope = rope_of(s)
    both_or_no_scale = rope.get("mscale") if rope.get("mscale_all_dim") else rope.get("mscale", 1) == 1
    usual = both_or_no_scale and rope.get("truncate", True) and rope.get("apply_yarn_scaling", True)
    return rope_type(rope) != "default" and not (
        rope_type(rope) == "yarn" and usual and not rope.get("attention_factor")
    )


def _is_not_gpt_oss_rope(s: Settings) -> bool:
    rope = rope_of(s)
    return bool(rope) and (rope_type(rope) != "yarn" or any(map(rope.get, ("attention_factor", "mscale_all_dim"))))


def _does_not_alternate(s: Settings) -> bool:
    return any((kind == "sliding_attention") == n % 2 for n, kind in enumerate(s.get("layer_types") or ()))


def _has_own_expert_layers(s: Settings) -> bool:
    step = s.get("interleave_moe_layer_step", 1)
    listed = s.get("moe_layers")
    return listed is not None and sorted(listed) != list(range(step - 1, s.get("num_hidden_layers", 48), step))


def _chunks_other_layers(s: Settings) -> bool:
    """vLLM chunks just those layers that rotate."""
    kinds = s.get("layer_types") or ()
    rotates = s.get("no_rope_layers") or [(n + 1) % s.get("no_rope_layer_interval", 4) for n in range(len(kinds))]
    return any((kind == "chunked_attention") != bool(own) for kind, own in zip(kinds, rotates, strict=False))


# vLLM reads these and Hugging Face does not. Model types, the key, and the value at which they agree.
_NEUTRALISED: list[tuple[str, str, Any]] = [
    (_ALL, "logit_scale", 1.0),
    (_ALL.replace(_GEMMAS, "gemma"), "final_logit_softcapping", None),
    (_ALL.replace("gemma2", ""), "attn_logit_softcapping", None),
    (f"{_UNWINDOWED} llama4_text nemotron_h", "sliding_window", None),
    ("llama granite phi3 mixtral qwen3_moe olmoe granitemoe glm4_moe", "layer_types", None),
    ("llama mistral ministral3 phi3 granite", "bias", False),
    ("mistral ministral3 phi3", "attention_bias", False),
    ("mistral ministral3 phi3", "mlp_bias", False),
    (f"mistral ministral3 phi3 {_QWEN3_5}", "qkv_bias", False),
    (f"mistral {_DEEPSEEKS}", "llama_4_scaling", None),
    ("granite", "layer_rope_theta", None),
    ("granite", "attention_sinks", False),
    ("qwen2", "qk_norm", False),
    (f"qwen2 qwen3 qwen2_moe qwen3_moe {_QWEN3_5}", "dual_chunk_attention_config", None),
    ("qwen3_moe", "shared_expert_intermediate_size", 0),
    (_QWEN3_5, "attn_output_gate", True),
    (_QWEN3_5, "layer_scale", False),
    ("qwen3_5_moe_text", "norm_topk_prob", True),
    ("gpt2", "reorder_and_upcast_attn", False),
    ("gptj", "rotary", True),
    (_DEEPSEEKS, "moe_layer_freq", 1),
    ("deepseek_v2", "norm_topk_prob", False),
    ("deepseek_v2", "scoring_func", "softmax"),
]
# vLLM's own code for the family gets these wrong, and the Transformers backend runs Hugging Face's.
_FOR_THE_BACKEND: list[tuple[str, str, Callable[[Settings], Any]]] = [
    ("gpt2", "scale_attn_weights", _is_not("scale_attn_weights", True)),
    ("gpt2", "scale_attn_by_inverse_layer_idx", _is_set("scale_attn_by_inverse_layer_idx")),
    (_LLAMAS, "hidden_act", _is_not("hidden_act", "silu")),
    ("gemma", "hidden_act", _is_not("hidden_act", _TANH_GELU, "gelu")),
    ("gemma gemma2", "hidden_activation", _is_not("hidden_activation", _TANH_GELU, None)),
    ("gemma gemma2", "tie_word_embeddings", _is_not("tie_word_embeddings", True)),
    (f"gemma {_DEEPSEEKS} olmoe", "attention_bias", _is_set("attention_bias")),
    ("deepseek_v2", "mlp_bias", _is_set("mlp_bias")),
    ("llama", "qkv_bias", lambda s: "qkv_bias" in s and s["qkv_bias"] != s.get("attention_bias", False)),
    ("qwen2_moe", "qkv_bias", _is_not("qkv_bias", True)),
    ("qwen2 qwen2_moe phi gpt_neox olmoe stablelm", "head_dim", _has_own_head_size),
    ("phi stablelm", "qk_layernorm", _is_set("qk_layernorm")),
    ("stablelm", "use_parallel_residual", _is_set("use_parallel_residual")),
    ("stablelm", "norm_eps", lambda s: s.get("norm_eps") not in (None, s.get("layer_norm_eps", 1e-5))),
    ("olmoe", "rms_norm_eps", _is_not("rms_norm_eps", 1e-5)),
    ("olmoe", "norm_topk_prob", _is_set("norm_topk_prob")),
    ("olmoe", "clip_qkv", _is_set("clip_qkv")),
    ("phi", "num_key_value_heads", lambda s: s.get("num_key_value_heads") not in (None, s.get("num_attention_heads"))),
    ("qwen2 qwen3 qwen2_moe", "use_sliding_window", _is_set("use_sliding_window")),
    ("qwen2 qwen3 qwen2_moe", "layer_types", lambda s: "sliding_attention" in (s.get("layer_types") or ())),
    (
        f"{_LLAMAS} gemma gemma2 mixtral qwen2_moe qwen3_moe".replace("phi3", "").replace("stablelm", ""),
        "partial_rotary_factor",
        _rotates_a_part,
    ),
    (_LLAMAS, "rope_parameters", _has_own_longrope_scale),
]
# Neither serves these.
_REFUSED: list[tuple[str, str, Callable[[Settings], Any]]] = [
    (_ALL, "is_causal", _is_not("is_causal", True)),
    (_GEMMAS, "use_bidirectional_attention", _is_not("use_bidirectional_attention", None, False, "vision")),
    (f"{_LLAMAS} gemma", "hidden_act", _is_not("hidden_act", *_GATES)),
    ("gemma2", "hidden_activation", _is_not("hidden_activation", *_GATES)),
    (f"{_EXPERTS} qwen3_5_text", "hidden_act", _is_not("hidden_act", "silu")),
    (
        "gemma4_text",
        "hidden_activation",
        lambda s: s.get("enable_moe_block") and _is_not("hidden_activation", _TANH_GELU)(s),
    ),
    (f"{_QWEN3_5} granitemoe llama4_text", "attention_bias", _is_set("attention_bias")),
    ("llama4_text", "moe_layers", _has_own_expert_layers),
    ("llama4_text", "layer_types", _chunks_other_layers),
    ("llama4_text", "num_experts_per_tok", _is_not("num_experts_per_tok", 1)),
    ("nemotron_h", "n_shared_experts", _is_not("n_shared_experts", 1)),
    ("olmoe", "sliding_window", _is_set("sliding_window")),
    ("granitemoe", "head_dim", _has_own_head_size),
    ("granitemoe olmoe llama4_text", "partial_rotary_factor", _rotates_a_part),
    ("gpt2 gpt_bigcode", "add_cross_attention", _is_set("add_cross_attention")),
    ("gptj", "tie_word_embeddings", _is_set("tie_word_embeddings")),
    (
        "gptj",
        "rope_parameters",
        lambda s: rope_of(s).get("rope_theta", 1e4) != 1e4 or rope_type(rope_of(s)) != "default",
    ),
    ("bloom", "apply_residual_connection_post_layernorm", _is_set("apply_residual_connection_post_layernorm")),
    ("bloom", "slow_but_exact", lambda s: s.get("slow_but_exact") and s.get("pretraining_tp", 1) > 1),
    ("gpt_oss", "rms_norm_eps", _is_not("rms_norm_eps", 1e-5)),
    ("gpt_oss", "swiglu_limit", _is_not("swiglu_limit", 7.0)),
    ("gpt_oss", "swiglu_alpha", _is_not("swiglu_alpha", 1.702)),
    ("gpt_oss", "attention_bias", _is_not("attention_bias", True)),
    ("gpt_oss", "layer_types", _does_not_alternate),
    ("gpt_oss", "rope_parameters", _is_not_gpt_oss_rope),
    ("deepseek_v3 kimi_k2", "rope_interleave", _is_not("rope_interleave", True)),
    (_DEEPSEEKS, "rope_parameters", _is_not_deepseeks_rope),
]


def is_audited(kind: str) -> bool:
    """Whether the tables here have every key that vLLM misreads in this family. Others are compared as they boot."""
    return kind in (*_ALL.split(), "transformer")


def neutral_values(settings: Settings) -> Settings:
    """The overrides that make vLLM ignore what Hugging Face ignores."""
    kind = settings.get("model_type")
    rows = [(key, value) for kinds, key, value in _NEUTRALISED if kind in kinds.split()]
    wanted = {key: value for key, value in rows if settings.get(key) is not None}
    if kind in ("deepseek_v3", "kimi_k2", "deepseek_v32", "glm_moe_dsa"):
        wanted |= {"scoring_func": "sigmoid", "topk_method": "noaux_tc"}
    if kind in ("deepseek_v32", "glm_moe_dsa") and settings.get("mlp_layer_types"):
        wanted["first_k_dense_replace"] = settings["mlp_layer_types"].count("dense")
    if kind == "minimax_m2":
        # Hugging Face's class writes none of these, nor LFM2's.
        wanted |= {"scoring_func": "sigmoid", "use_routing_bias": True}
        wanted["rotary_dim"] = settings.get("rotary_dim") or settings.get("head_dim", 128)
    if kind == "lfm2" and "hidden_size" in settings:
        wanted |= dict.fromkeys(("conv_dim", "block_dim"), settings["hidden_size"])
    if kind == "deepseek_v2" and settings.get("topk_method", "greedy") == "greedy":
        wanted |= {"n_group": 1, "topk_group": 1}
    if kind == "ministral3" and rope_of(settings).get("llama_4_scaling_beta"):
        # vLLM looks for this only where Mistral's own format has it.
        rope = rope_of(settings)
        length = rope["original_max_position_embeddings"]
        wanted["llama_4_scaling"] = {"original_max_position_embeddings": length, "beta": rope["llama_4_scaling_beta"]}
    if kind == "gemma3_text" and "text_config" in settings:
        wanted["final_logit_softcapping"] = None
    return {key: value for key, value in wanted.items() if settings.get(key) != value}


def key_for_the_backend(settings: Settings) -> str | None:
    return _first_key(_FOR_THE_BACKEND, settings)


def refused_key(settings: Settings) -> str | None:
    return _first_key(_REFUSED, settings)


def _first_key(rows: list[tuple[str, str, Callable[[Settings], Any]]], settings: Settings) -> str | None:
    kind = settings.get("model_type")
    return next((key for kinds, key, differs in rows if kind in kinds.split() and differs(settings)), None)
