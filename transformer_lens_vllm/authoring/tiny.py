"""A small checkpoint with random weights and the structure of a large one."""

import re
from collections.abc import Callable
from copy import deepcopy
from functools import partial
from math import gcd
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText, PretrainedConfig

from .trace import find_blocks

_LAYERS = 4
_HEADS = 4
_VOCABULARY = 512
# A model with no more parameters than the first is copied as it is. One with more than the second is no small copy.
_FEW_PARAMETERS = 3e7
_MOST_PARAMETERS = 1e9
# The most that each setting may be, by a pattern of its key. These are small enough to act on a short prompt.
_ACTING = {
    "(attn|final)_logit_softcapping": 2.0,
    "attention_chunk_size": 32,
    "floor_scale": 16,
    "sliding_window(_size)?": 8,
    "num_nextn_predict_layers": 0,
}
# Lowering these leaves every other size as it is.
_COUNTS = {
    "(moe_)?n(um)?_(local_|routed_)?experts|zero_expert_num": 8,
    "(num_)?experts_per_tok(en)?|top_k_experts|moe_k|moe_top_?k|n_group|num_expert_groups?": 2,
    "topk_group": 1,
    "vocab_size(_per_layer_input)?": _VOCABULARY,
    "ngram_vocab_size_base": 4096,
    "num_kv_shared_layers|max_window_layers": 2,
}
_DENSE_LAYERS = {"first_k_dense_replace|num_dense_layers|moe_layer_start_index": 1}
_WIDTHS = {
    "intermediate_size(_mlp)?|ffn_dim|n_inner|block_ff_dim": 384,
    "(moe|shared|expert).*(intermediate|ffn_hidden|latent)_size|[qo]_lora_rank": 128,
    "linear_num_key_heads|(mamba_)?n_?groups": 2,
    "linear_num(_value)?_heads|mamba_num_heads": 4,
    "hidden_size_per_layer_input": 32,
}
_CEILINGS = _ACTING | _COUNTS | _WIDTHS
_TOWER_CEILINGS = {
    "num_hidden_layers": 1,
    "depth": 1,
    "intermediate_size": 64,
    "mm_embed_dim": 64,
    "output_proj_dims": 64,
}
_PER_LAYER = re.compile(r"^(?!mlp_only_layers).*(layer|_types|_pattern|intermediate_size)")
_KV_HEADS = ("num_key_value_heads", "num_global_key_value_heads", "num_kv_heads", "num_query_groups")
_FOLLOW_THE_STREAM = ("word_embed_proj_dim", "conv_dim", "block_dim", "ple_embed_dim", "ffn_hidden_size")
# Zamba2 works these out again.
_DERIVED = ("mamba_headdim", "attention_hidden_size", "attention_head_dim", "kv_channels")
# Together these heads are some multiple of the stream's width.
_MAMBA_HEADS = (("mamba_n_heads", "mamba_d_head"), ("num_heads", "head_dim"))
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


def shrink(config: PretrainedConfig, n_layers: int | None = None) -> PretrainedConfig:
    """Fewer layers, heads, experts and tokens. Heads keep their size, on which kernels and rotary settings depend.

    With `n_layers`, the first so many layers stay. Otherwise one of each kind that the config lists does.
    """
    return _with_text(config, _narrowed(config.get_text_config(), n_layers))


def small_configs(original: PretrainedConfig, trust_remote_code: bool) -> list[Callable[[], PretrainedConfig | None]]:
    """Ways to a small model with every kind of block, to try in turn. Each may raise, or give None if it has none."""

    def skeleton(config: PretrainedConfig) -> Any:
        with torch.device("meta"):
            return model_class(config).from_config(deepcopy(config), trust_remote_code=trust_remote_code)

    def kinds(config: PretrainedConfig) -> list[object]:
        blocks = find_blocks(skeleton(config))
        listed = getattr(config.get_text_config(), "layer_types", None) or [None] * len(blocks)
        trees = list(map(_tree, blocks))
        return list(zip(trees, listed, strict=False))

    def as_it_is() -> PretrainedConfig | None:
        config = _with_text(original, _lowered(original.get_text_config().to_dict(), _ACTING))
        return config if skeleton(config).num_parameters() <= _FEW_PARAMETERS else None

    def with_every_kind(make: Callable[[PretrainedConfig, int | None], PretrainedConfig]) -> PretrainedConfig:
        wanted = kinds(original)
        config = make(original, None)
        if not set(kinds(config)) >= set(wanted):
            config = make(original, max(_LAYERS, 1 + max(map(wanted.index, wanted))))
        if not set(kinds(config)) >= set(wanted) or skeleton(config).num_parameters() > _MOST_PARAMETERS:
            raise ValueError("no small copy has every kind of block")
        return config

    def shallow(config: PretrainedConfig, n_layers: int | None) -> PretrainedConfig:
        return _with_text(config, _lowered(_fewer_layers(config.get_text_config(), n_layers), _ACTING | _COUNTS))

    return [as_it_is, partial(with_every_kind, shrink), partial(with_every_kind, shallow)]


def _tree(block: torch.nn.Module) -> frozenset[tuple[str, type]]:
    """Its modules, whatever the lengths of its lists."""
    modules = [(path, module) for path, module in block.named_modules() if not isinstance(module, torch.nn.Identity)]
    return frozenset((re.sub(r"\.\d+", "", path), type(module)) for path, module in modules)


def _with_text(config: PretrainedConfig, settings: dict[str, Any]) -> PretrainedConfig:
    """This config with other settings for its text model, small towers and no quantisation."""
    text = config.get_text_config()
    settings = _with_small_token_ids(settings)
    if "first_k_dense_replace" in settings and settings.get("mlp_layer_types"):
        # Hugging Face reads the one, and vLLM the other.
        settings["first_k_dense_replace"] = settings["mlp_layer_types"].count("dense")
    if text is not config:
        outer = config.to_dict()
        for name in config.sub_configs:
            if outer.get(name):
                outer[name] = settings if getattr(config, name) is text else _lowered(outer[name], _TOWER_CEILINGS)
        settings = _with_small_token_ids(outer)
    settings.pop("quantization_config", None)
    return type(config).from_dict(settings)


def model_class(config: PretrainedConfig) -> Any:
    """Hugging Face's class for a checkpoint with this config, with its wrapper if it has one."""
    wrapped = config.get_text_config() is not config
    known = type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    return AutoModelForImageTextToText if wrapped and known else AutoModelForCausalLM


def random_model(config: PretrainedConfig, seed: int = 0, **options: Any) -> Any:
    """Gains, biases and learned factors are moved off their usual values, so that dropping one shows."""
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.manual_seed(seed)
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


def _fewer_layers(config: PretrainedConfig, n_layers: int | None) -> dict[str, Any]:
    count = config.attribute_map.get("num_hidden_layers", "num_hidden_layers")
    # Nemotron-H saves no count of its layers.
    settings = {count: config.num_hidden_layers} | config.to_dict()
    # These are made again from other settings.
    for key in ("moe_layers", "full_attn_idxs", "hybrid_layer_ids"):
        settings.pop(key, None)
    depth = settings[count]
    lists = {
        key: x for key, x in settings.items() if isinstance(x, list) and len(x) == depth and _PER_LAYER.search(key)
    }
    kinds = [[str(values[layer]) for values in lists.values()] for layer in range(depth)]
    firsts = sorted({kinds.index(kind) for kind in kinds})
    kept = list(range(min(depth, n_layers or _LAYERS)))
    if n_layers is None and 1 < len(firsts) <= 2 * _LAYERS and depth > _LAYERS:
        # Every kind of layer stays, in turn. Dense layers come before those with experts.
        is_repeatable = len(firsts) == 2 and len(set(map(str, lists.get("mlp_layer_types", ())))) < 2
        spare = firsts if is_repeatable else [firsts[-1]] * _LAYERS
        kept = (firsts + spare)[: max(_LAYERS, len(firsts))]
    settings |= {count: len(kept)} | {key: [values[layer] for layer in kept] for key, values in lists.items()}
    if n_layers is None:
        settings = _lowered(settings, _DENSE_LAYERS)
    overrides = {int(layer): own for layer, own in (settings.get("per_layer_config") or {}).items()}
    if overrides:
        settings["per_layer_config"] = {new: overrides[old] for new, old in enumerate(kept) if old in overrides}
    return settings


def _narrowed(config: PretrainedConfig, n_layers: int | None) -> dict[str, Any]:
    heads, hidden = (config.attribute_map.get(name, name) for name in ("num_attention_heads", "hidden_size"))
    settings = _fewer_layers(config, n_layers)
    n_heads = settings.get(heads) or 1
    d_model = settings[hidden]
    small = _lowered(settings, {**_CEILINGS, heads: _HEADS})
    few_heads = small.get(heads) or 1
    is_sized_apart = settings.get("head_dim") or settings.get("v_head_dim") or heads not in settings
    small[hidden] = min(d_model, 256) if is_sized_apart else d_model // n_heads * few_heads
    for key in _DERIVED:
        small.pop(key, None)
    for key in _FOLLOW_THE_STREAM:
        if settings.get(key):
            small[key] = settings[key] * small[hidden] // d_model
    for count, size in _MAMBA_HEADS:
        if isinstance(settings.get(count), int) and settings.get(size):
            small[count] = max(settings[count] * small[hidden] // d_model, 1)
            if small.get("mamba_d_ssm"):
                small["mamba_d_ssm"] = small[count] * small[size]

    def with_few_kv_heads(own: dict[str, Any], before: int) -> dict[str, Any]:
        keys = [key for key in _KV_HEADS if own.get(key)]
        return own | {key: few_heads if own[key] == before else gcd(few_heads, min(own[key], 2)) for key in keys}

    if small.get("per_layer_config"):
        small["per_layer_config"] = {
            layer: with_few_kv_heads(_lowered(own, {**_CEILINGS, heads: _HEADS}), own.get(heads, n_heads))
            for layer, own in small["per_layer_config"].items()
        }
    return with_few_kv_heads(small, n_heads)


def _lowered(settings: dict[str, Any], ceilings: dict[str, Any]) -> dict[str, Any]:
    lowered = dict(settings)
    for pattern, most in ceilings.items():
        for key in filter(re.compile(pattern).fullmatch, settings):
            value = settings[key]
            if isinstance(value, int | float):
                lowered[key] = min(value, most)
            elif isinstance(value, list) and all(isinstance(each, int) for each in value):
                lowered[key] = [min(each, most) for each in value]
    return lowered


def _with_small_token_ids(settings: dict[str, Any]) -> dict[str, Any]:
    """Special tokens get the first ids, which the check's prompt leaves out."""
    keys = [key for key, value in settings.items() if key.endswith(("_token_id", "_token_index")) and value is not None]
    return settings | {key: number for number, key in enumerate(sorted(keys))}
