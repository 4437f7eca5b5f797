"""A small checkpoint with random weights and the structure of a large one."""

from math import gcd
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText, PretrainedConfig

_LAYERS = 4
_HEADS = 4
_VOCABULARY = 512
# The most that each setting may be. Windows and caps are small enough to act on a short prompt.
_CEILINGS = {
    **dict.fromkeys(("intermediate_size", "intermediate_size_mlp", "ffn_dim", "n_inner"), 384),
    **dict.fromkeys(("moe_intermediate_size", "shared_expert_intermediate_size", "q_lora_rank"), 128),
    **dict.fromkeys(("num_experts", "num_local_experts", "n_routed_experts"), 8),
    **dict.fromkeys(("num_experts_per_tok", "experts_per_token", "top_k_experts", "n_group"), 2),
    **dict.fromkeys(("topk_group", "first_k_dense_replace"), 1),
    **dict.fromkeys(("vocab_size", "vocab_size_per_layer_input"), _VOCABULARY),
    **dict.fromkeys(("attn_logit_softcapping", "final_logit_softcapping"), 2.0),
    **dict.fromkeys(("linear_num_key_heads", "num_kv_shared_layers", "max_window_layers"), 2),
    **dict.fromkeys(("linear_num_value_heads", "mamba_num_heads"), 4),
    "n_groups": 2,
    "moe_shared_expert_intermediate_size": 128,
    "moe_latent_size": 128,
    "attention_chunk_size": 32,
    "floor_scale": 16,
    "hidden_size_per_layer_input": 32,
    "sliding_window": 8,
    "num_nextn_predict_layers": 0,
}
_TOWER_CEILINGS = {
    "num_hidden_layers": 1,
    "depth": 1,
    "intermediate_size": 64,
    "mm_embed_dim": 64,
    "output_proj_dims": 64,
}
# vLLM's name for each option that finds a checkpoint, and Hugging Face's.
_HUB_OPTIONS = {"revision": "revision", "hf_token": "token", "trust_remote_code": "trust_remote_code"}


def hub_options(vllm_options: dict[str, Any]) -> dict[str, Any]:
    given = {theirs: vllm_options[ours] for ours, theirs in _HUB_OPTIONS.items() if ours in vllm_options}
    return {"trust_remote_code": False, **given}


def options_for_copy(checkpoint: str, folder: str, vllm_options: dict[str, Any]) -> dict[str, Any]:
    """The options for a shrunken copy in `folder`, whose config has the overrides in it already."""
    if not vllm_options["skip_tokenizer_init"]:
        transformers.AutoProcessor.from_pretrained(checkpoint, **hub_options(vllm_options)).save_pretrained(folder)
    return {key: value for key, value in vllm_options.items() if key not in ("revision", "hf_overrides")}


def load_config(checkpoint: str, vllm_options: dict[str, Any]) -> PretrainedConfig:
    """The config that vLLM would use with these options."""
    hub = hub_options(vllm_options)
    settings = PretrainedConfig.get_config_dict(checkpoint, **hub)[0]
    if not settings:
        raise OSError(f"{checkpoint!r} has no config.json. Hugging Face cannot load Mistral's own format.")
    if settings.get("model_type") == "kimi_k2":
        # Hugging Face knows this architecture only as DeepSeek-V3's.
        config = AutoConfig.for_model(**settings | {"model_type": "deepseek_v3", "auto_map": {}})
    else:
        config = AutoConfig.from_pretrained(checkpoint, **hub)
    for key, value in (vllm_options.get("hf_overrides") or {}).items():
        if key in config.sub_configs:
            getattr(config, key).update(value)
        else:
            setattr(config, key, value)
    return config


def shrink(config: PretrainedConfig) -> PretrainedConfig:
    """Fewer layers, heads, experts and tokens. Heads keep their size, on which kernels and rotary settings depend."""
    text = config.get_text_config()
    settings = _shrink_text(text)
    if text is not config:
        outer = config.to_dict()
        for name in config.sub_configs:
            if outer.get(name):
                outer[name] = settings if getattr(config, name) is text else _lowered(outer[name], _TOWER_CEILINGS)
        settings = outer
    settings.pop("quantization_config", None)
    return type(config).from_dict(_with_small_token_ids(settings))


def model_class(config: PretrainedConfig) -> Any:
    """Hugging Face's class for a checkpoint with this config, with its wrapper if it has one."""
    wrapped = config.get_text_config() is not config
    known = type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    return AutoModelForImageTextToText if wrapped and known else AutoModelForCausalLM


def random_model(config: PretrainedConfig, **options: Any) -> Any:
    """Gains, biases and learned factors are moved off their usual values, so that dropping one shows."""
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.manual_seed(0)
        model = model_class(config).from_config(config, dtype=torch.float32, **options)
        spread = config.get_text_config().hidden_size ** -0.5
        for tensor in model.state_dict().values():
            if tensor.is_floating_point() and tensor.dim() > 1:
                tensor.normal_(std=spread)
            elif tensor.is_floating_point():
                tensor.add_(0.2 * torch.randn_like(tensor))
        # With a faint embedding, attention would make all tokens alike, and they would all choose the same experts.
        embedding = model.get_input_embeddings()
        embedding.weight.normal_(std=1 / float(getattr(embedding, "embed_scale", 1)))
    return model.eval()


def save_tiny(config: PretrainedConfig, folder: str | Path, trust_remote_code: bool = False) -> str:
    """It has no tokenizer, so boot it with `skip_tokenizer_init=True`."""
    random_model(shrink(config), trust_remote_code=trust_remote_code).save_pretrained(folder)
    return str(folder)


def _shrink_text(config: PretrainedConfig) -> dict[str, Any]:
    layers, heads, hidden = (
        config.attribute_map.get(name, name) for name in ("num_hidden_layers", "num_attention_heads", "hidden_size")
    )
    # Nemotron-H saves no count of its layers.
    settings = {layers: config.num_hidden_layers} | config.to_dict()
    # Llama 4 lists its layers of experts again from their step.
    settings.pop("moe_layers", None)
    n_heads = settings[heads]
    d_model = settings[hidden]
    small = _lowered(settings, {**_CEILINGS, layers: _LAYERS, heads: _HEADS})
    sized_apart = settings.get("head_dim") or settings.get("v_head_dim")
    small[hidden] = min(d_model, 256) if sized_apart else d_model // n_heads * small[heads]
    if width := settings.get("word_embed_proj_dim"):
        small["word_embed_proj_dim"] = width * small[hidden] // d_model

    def with_few_kv_heads(own: dict[str, Any]) -> dict[str, Any]:
        keys = [key for key in ("num_key_value_heads", "num_global_key_value_heads") if own.get(key)]
        return own | {key: small[heads] if own[key] == n_heads else gcd(small[heads], min(own[key], 2)) for key in keys}

    # Every kind of layer stays, in turn.
    kinds = getattr(config, "layer_types", None) or [None] * settings[layers]
    firsts = [kinds.index(kind) for kind in dict.fromkeys(kinds)]
    kept = [firsts[layer % len(firsts)] if len(firsts) > 1 else layer for layer in range(small[layers])]
    for key, value in settings.items():
        if isinstance(value, list) and len(value) == settings[layers] and "layer" in key and key != "mlp_only_layers":
            small[key] = [value[layer] for layer in kept]
    if overrides := {int(layer): own for layer, own in (settings.get("per_layer_config") or {}).items()}:
        small["per_layer_config"] = {
            new: with_few_kv_heads(_lowered(overrides[old], _CEILINGS))
            for new, old in enumerate(kept)
            if old in overrides
        }
    return _with_small_token_ids(with_few_kv_heads(small))


def _lowered(settings: dict[str, Any], ceilings: dict[str, Any]) -> dict[str, Any]:
    lowered = {
        key: min(settings[key], most) for key, most in ceilings.items() if isinstance(settings.get(key), int | float)
    }
    return settings | lowered


def _with_small_token_ids(settings: dict[str, Any]) -> dict[str, Any]:
    """Special tokens get the first ids, which the check's prompt leaves out."""
    keys = [key for key, value in settings.items() if key.endswith(("_token_id", "_token_index")) and value is not None]
    return settings | {key: number for number, key in enumerate(sorted(keys))}
