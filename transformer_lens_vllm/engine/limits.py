"""Settings under which vLLM would compute another function than the checkpoint's, or could not run it."""

from importlib.util import find_spec
from typing import Any

import vllm
from packaging.version import Version

# Each running request holds a recurrent state as large as the keys and values of some thousand tokens.
_RECURRENT_REQUESTS = 64


def text_settings(checkpoint: dict[str, Any], overrides: Any) -> dict[str, Any]:
    """The text model's part of a `config.json`, with vLLM's `hf_overrides` applied."""
    overrides = overrides if isinstance(overrides, dict) else {}
    return checkpoint | (checkpoint.get("text_config") or {}) | overrides | (overrides.get("text_config") or {})


def is_recurrent(settings: dict[str, Any]) -> bool:
    return "linear_num_value_heads" in settings or "linear_attention" in (settings.get("layer_types") or ())


def model_defaults(settings: dict[str, Any]) -> dict[str, Any]:
    defaults: dict[str, Any] = {}
    if is_recurrent(settings):
        # To cache recurrent states vLLM cuts prompts at block ends, and a Python hook must see its batch whole.
        defaults |= {"dtype": "bfloat16", "max_num_seqs": _RECURRENT_REQUESTS, "enable_prefix_caching": False}
        if find_spec("flashinfer") is None:
            # On Hopper vLLM would choose FlashInfer's kernel without looking for it.
            defaults["gdn_prefill_backend"] = "triton"
    if length := _short_rope_length(settings):
        defaults["max_model_len"] = length
    return defaults


def refuse_wrong_values(settings: dict[str, Any], options: dict[str, Any]) -> None:
    dtype = options["dtype"]
    if dtype == "auto":
        dtype = settings.get("dtype") or settings.get("torch_dtype")
    if is_recurrent(settings) and options["dtype"] in ("float32", "float"):
        raise NotImplementedError("vLLM's linear-attention kernels do not run in float32. Pass dtype='bfloat16'.")
    if is_recurrent(settings) and Version(vllm.__version__).release < (0, 32):
        raise NotImplementedError(
            "This vLLM starts a prompt's linear attention from another request's state if its first step has one "
            "token. Install vLLM 0.32 or later."
        )
    scales_experts = settings.get("routed_scaling_factor") not in (None, 1)
    if dtype in ("float16", "half") and scales_experts and "kv_lora_rank" in settings:
        raise NotImplementedError(
            "In float16 vLLM divides this model's residual stream by `routed_scaling_factor`. Pass dtype='bfloat16'."
        )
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
    if _rope_type(settings) == "dynamic":
        raise NotImplementedError(
            "vLLM applies dynamic RoPE scaling to prompts of any length, and Hugging Face only to long ones. Turn it "
            "off with hf_overrides={'rope_parameters': {'rope_type': 'default', 'rope_theta': ...}}."
        )


def _rope(settings: dict[str, Any]) -> dict[str, Any]:
    return settings.get("rope_parameters") or settings.get("rope_scaling") or {}


def _rope_type(settings: dict[str, Any]) -> str | None:
    return _rope(settings).get("rope_type", _rope(settings).get("type"))


def _short_rope_length(settings: dict[str, Any]) -> int | None:
    key = "original_max_position_embeddings"
    return settings.get(key, _rope(settings).get(key)) if _rope_type(settings) in ("longrope", "su") else None
