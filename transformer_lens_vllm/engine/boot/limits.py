"""Settings under which vLLM would compute another function than the checkpoint's, or could not run it."""

from collections.abc import Callable
from copy import deepcopy
from math import gcd, prod
from typing import Any

from transformers import CONFIG_MAPPING

from ...vllm_compat.names import ModelConfig
from .config_keys import key_for_the_backend, neutral_values, refused_key, rope_of, rope_type

# Each running request holds a recurrent state as large as the keys and values of some thousand tokens.
_RECURRENT_REQUESTS = (64, 128, 256)
_STATES_SHARE_OF_MEMORY = 1 / 5
_LARGEST_BLOCK = 128
_MAMBA_TYPES = ("nemotron_h", "falcon_h1", "granitemoehybrid", "lfm2", "lfm2_moe")
_SPARSE_TYPES = ("deepseek_v32", "glm_moe_dsa")
_DENSE_ARCHITECTURE = "DeepseekV3ForCausalLM"
_ROPE_KEYS = ("rope_parameters", "rope_scaling")


def text_settings(checkpoint: dict[str, Any], overrides: Any) -> dict[str, Any]:
    """The text model's part of a `config.json`, with vLLM's `hf_overrides` applied."""
    if callable(overrides):
        checkpoint = _overridden(checkpoint, overrides)
    overrides = overrides if isinstance(overrides, dict) else {}
    settings, changes = (each | (each.get("text_config") or {}) for each in (checkpoint, overrides))
    _refuse_lost_rope_theta(settings, changes)
    # These are two names of one setting.
    if not changes.keys().isdisjoint(_ROPE_KEYS):
        settings = {key: value for key, value in settings.items() if key not in _ROPE_KEYS}
    return settings | changes


def plain_overrides(checkpoint: dict[str, Any], overrides: Any) -> dict[str, Any]:
    """vLLM's `hf_overrides` as a dict, also where they are a function."""
    if not callable(overrides):
        return overrides or {}
    before = _overridden(checkpoint, lambda config: config)
    return {key: value for key, value in _overridden(checkpoint, overrides).items() if before.get(key) != value}


def _overridden(checkpoint: dict[str, Any], function: Callable[[Any], Any]) -> dict[str, Any]:
    if checkpoint.get("model_type") not in CONFIG_MAPPING:
        return checkpoint
    return function(CONFIG_MAPPING[checkpoint["model_type"]].from_dict(deepcopy(checkpoint))).to_dict()


def has_mamba(settings: dict[str, Any]) -> bool:
    """Or a short convolution, whose state vLLM keeps in the same way."""
    has_keys = any(key in settings for key in ("mamba_d_state", "time_step_rank", "conv_L_cache"))
    return has_keys or settings.get("model_type") in _MAMBA_TYPES


def is_recurrent(settings: dict[str, Any]) -> bool:
    kinds = settings.get("layer_types") or ()
    return has_mamba(settings) or "linear_num_value_heads" in settings or "linear_attention" in kinds


def runs_sparse(model: ModelConfig) -> bool:
    """Whether vLLM's kernels for sparse attention choose the keys."""
    return model.hf_text_config.model_type in _SPARSE_TYPES and model.architecture != _DENSE_ARCHITECTURE


def dense_length(settings: dict[str, Any], given: dict[str, Any]) -> int | None:
    """Sparse attention keeps every key of a prompt that is this short, and is then DeepSeek-V3's attention."""
    if settings.get("model_type") not in _SPARSE_TYPES:
        return None
    length = min(settings.get("index_topk", 2048), settings.get("max_position_embeddings", 2048))
    return length if 0 < (given.get("max_model_len") or length) <= length else None


def recurrent_requests(settings: dict[str, Any], memory_bytes: int) -> int:
    """How many may run at once. `settings` are whole, with the defaults that a `config.json` leaves out."""
    sizes = [settings.get(f"linear_{key}") for key in ("num_value_heads", "key_head_dim", "value_head_dim")]
    state_bytes = 4 * prod(filter(None, sizes)) * (settings.get("layer_types") or []).count("linear_attention")
    fitting = (
        n for n in _RECURRENT_REQUESTS if all(sizes) and n * state_bytes <= _STATES_SHARE_OF_MEMORY * memory_bytes
    )
    return max(fitting, default=_RECURRENT_REQUESTS[0])


def chunk_size(settings: dict[str, Any]) -> int | None:
    """Of Llama 4's attention."""
    return settings.get("attention_chunk_size", 8192) if settings.get("model_type") == "llama4_text" else None


def model_defaults(settings: dict[str, Any], given: dict[str, Any]) -> dict[str, Any]:
    defaults: dict[str, Any] = {}
    if key_for_the_backend(settings):
        defaults["model_impl"] = "transformers"
    if is_recurrent(settings):
        defaults |= {"max_num_seqs": _RECURRENT_REQUESTS[0], "enable_prefix_caching": not has_mamba(settings)}
        # On Hopper vLLM would choose FlashInfer's kernel, which is compiled at the first boot, one variant at a time.
        defaults["gdn_prefill_backend"] = "triton"
    if settings.get("model_type") == "llama4_text":
        # vLLM looks for this in the generation config alone, and else goes by the context's length.
        tuning = bool(settings.get("attn_temperature_tuning", True))
        defaults["override_generation_config"] = {"attn_temperature_tuning": tuning}
    size = chunk_size(settings)
    if size and size % _LARGEST_BLOCK:
        # A chunk must be a whole number of the KV cache's blocks.
        defaults["block_size"] = gcd(size, _LARGEST_BLOCK)
    length = _short_rope_length(settings) or dense_length(settings, given)
    if length:
        defaults["max_model_len"] = length
    return defaults


def hf_overrides(settings: dict[str, Any], options: dict[str, Any]) -> Any:
    """The user's, and those that make vLLM ignore the keys of the checkpoint that Hugging Face ignores."""
    given = options.get("hf_overrides")
    ours = _neutral_overrides(settings)
    if dense_length(settings, options):
        ours["architectures"] = [_DENSE_ARCHITECTURE]
    if callable(given) or not ours:
        return given
    given = given or {}
    merged = ours | given
    if "text_config" in ours:
        merged["text_config"] = ours["text_config"] | given.get("text_config", {})
    misread = neutral_values(text_settings(settings, merged))
    if misread:
        raise NotImplementedError(
            f"vLLM reads {list(misread)}, and Hugging Face does not. Leave out those `hf_overrides`."
        )
    return merged


def refuse_on_the_cpu(settings: dict[str, Any], options: dict[str, Any]) -> None:
    """`settings` are whole, with the defaults that a `config.json` leaves out."""
    if settings["model_type"] == "nemotron_h" and "moe" in settings["layers_block_type"]:
        raise NotImplementedError(
            "This model's experts need a GPU: they have no gate, and vLLM's CPU kernel needs one."
        )
    if has_mamba(settings) and options.get("enable_prefix_caching"):
        raise NotImplementedError(
            "vLLM's CPU kernel for Mamba cannot cache prefixes. Leave out `enable_prefix_caching`."
        )


def refuse_wrong_values(settings: dict[str, Any], options: dict[str, Any]) -> None:
    _refuse_misread_keys(settings, options)
    if chunk_size(settings) and options.get("model_impl") == "transformers":
        raise NotImplementedError("The Transformers backend does not keep attention to chunks. Leave out `model_impl`.")
    in_pipeline = options.get("pipeline_parallel_size", 1) > 1
    if in_pipeline and settings.get("model_type") == "opt" and options.get("model_impl") == "transformers":
        raise NotImplementedError(
            "The Transformers backend runs OPT's last layers on the first pipeline stage too. Leave out `model_impl`."
        )
    if in_pipeline and settings.get("hidden_size_per_layer_input"):
        raise NotImplementedError(
            "vLLM's later pipeline stages drop this model's per-layer embeddings. Use tensor_parallel_size."
        )
    length = _short_rope_length(settings)
    if length and not 0 < options["max_model_len"] <= length:
        raise NotImplementedError(
            f"With a context over {length} tokens vLLM applies LongRoPE's long factors to short prompts too, and "
            f"Hugging Face does not. Pass n_ctx={length} or less."
        )
    rope = rope_of(settings)
    # Gemma has one set of parameters for each kind of layer.
    if any(rope_type(each) == "dynamic" for each in (rope, *rope.values()) if isinstance(each, dict)):
        raise NotImplementedError(
            "vLLM applies dynamic RoPE scaling to prompts of any length, and Hugging Face only to long ones. Turn it "
            "off with hf_overrides={'rope_parameters': {'rope_type': 'default', 'rope_theta': ...}}."
        )


def _neutral_overrides(settings: dict[str, Any]) -> dict[str, Any]:
    values = neutral_values(settings)
    return {"text_config": values} if values and settings.get("text_config") else values


def _refuse_misread_keys(settings: dict[str, Any], options: dict[str, Any]) -> None:
    key = refused_key(settings)
    if key:
        raise NotImplementedError(f"vLLM cannot run this config's `{key}` as Hugging Face does.")
    key = key_for_the_backend(settings)
    if key and options["model_impl"] != "transformers":
        raise NotImplementedError(
            f"vLLM's own code for this model does not read `{key}` as Hugging Face does. Leave out `model_impl`."
        )
    overrides = _neutral_overrides(settings)
    if overrides and callable(options["hf_overrides"]):
        raise NotImplementedError(
            f"vLLM reads keys of this config that Hugging Face ignores. Have your `hf_overrides` set {overrides}."
        )


def _refuse_lost_rope_theta(settings: dict[str, Any], changes: dict[str, Any]) -> None:
    """An override replaces the rotary parameters whole, and one of `rope_theta` beside them has no effect."""
    own = rope_of(settings).get("rope_theta", settings.get("rope_theta"))
    rope = rope_of(changes)
    if "rope_theta" in rope or any(isinstance(each, dict) for each in rope.values()):
        return
    fallback = 1e6 if settings.get("model_type") in ("qwen2", "qwen3") else 1e4
    wanted = changes.get("rope_theta", own)
    used = fallback if rope else own
    if wanted not in (None, used):
        raise NotImplementedError(
            f"With these `hf_overrides` vLLM would not use rope_theta={wanted}. Put it inside 'rope_parameters'."
        )


def _short_rope_length(settings: dict[str, Any]) -> int | None:
    key = "original_max_position_embeddings"
    rope = rope_of(settings)
    return settings.get(key, rope.get(key)) if rope_type(rope) in ("longrope", "su") else None
