"""From a user's keywords to vLLM's: defaults that suit a notebook, and refusals of what we cannot serve."""

import dataclasses
import os
from collections.abc import Mapping
from math import prod
from pathlib import Path
from typing import Any

import torch
from transformers import PretrainedConfig
from transformers.utils import cached_file

from ..._utils.checks import check_int
from ..._utils.hints import nearest
from ..._utils.memory import host_bytes_free
from ..._utils.tensors import dtype_name
from ...vllm_compat.engine.core import allows_float16, has_own_code, make_model_config, mistral_config
from ...vllm_compat.names import EngineArgs, ModelConfig, current_platform
from . import hardware, limits
from .speculation import check_speculation

_DATA_PARALLEL = "data parallelism runs separate engines; boot one bridge for each"
_KV_CONNECTOR = "a KV connector brings in positions that never ran here"
_SPLITS_ROWS = "it divides a step's tokens between ranks or micro-batches"
_WHOLE_LAYERS = "it decodes whole layers in one kernel, where no hook can run"
_OWN_SAMPLING = "sampling follows the arguments of `generate` alone"
# Keyword -> the value that leaves the feature off, and why it must stay so.
_REFUSED: dict[str, tuple[object, str]] = {
    **dict.fromkeys(("spec_method", "spec_model", "spec_tokens"), (None, "put it in `speculative_config`")),
    **dict.fromkeys(("data_parallel_size", "data_parallel_size_local"), (1, _DATA_PARALLEL)),
    **dict.fromkeys(("kv_transfer_config", "ec_transfer_config", "kv_offloading_size"), (None, _KV_CONNECTOR)),
    **dict.fromkeys(("decode_context_parallel_size", "prefill_context_parallel_size"), (1, _SPLITS_ROWS)),
    **dict.fromkeys(("enable_dbo", "ubatch_size", "enable_hc_sp", "enable_batch_sharded_sampling"), (0, _SPLITS_ROWS)),
    "enable_eplb": (False, "it numbers experts by where their copies live"),
    "kv_sharing_fast_prefill": (False, "it skips upper layers for most of the prompt"),
    "long_prefill_token_threshold": (0, "it would split the prompts of a hooked batch"),
    "logits_processors": (None, "pass `logits_processors` to `generate` instead"),
    "model": (None, "the model is the first argument"),
    "worker_cls": ("auto", "the hooks are installed by our own worker class; `worker_extension_cls` is free"),
    "scheduler_cls": (None, "hooked batches rely on vLLM's own scheduler"),
    "nnodes": (1, "for several machines use distributed_executor_backend='ray'"),
    "runner": ("generate", "only models that generate text are served"),
    "generation_config": ("vllm", _OWN_SAMPLING),
    **dict.fromkeys(("override_generation_config", "masked_token_ids"), (None, _OWN_SAMPLING)),
    "monokernel": (False, _WHOLE_LAYERS),
    "async_scheduling_depth": (2, "stops and streams rely on one step in flight at most"),
    "cache_aware_admission_window": (0, "it would reorder the prompts of a hooked batch"),
    "enable_lora_embedding_modules": (False, "the logits are made from the unembedding with no adapter"),
    "model_share_config": (None, "weights copied from another engine would escape the checks of a checkpoint"),
    "checkpoint_prepare_on_startup": (False, "the boot check needs an engine that serves at once"),
    "sleep_mode_offload_cudagraph": (False, "our own CUDA graphs share vLLM's usual pool of memory"),
}
# (keyword, key) -> the same, for settings that are one level down.
_REFUSED_INSIDE: dict[tuple[str, str], tuple[object, str]] = {
    ("kernel_config", "monokernel"): (False, _WHOLE_LAYERS),
    ("additional_config", "decode_backend"): ("auto", _WHOLE_LAYERS),
}
# The same for variables of the environment, on a GPU.
_REFUSED_VARIABLES = {
    "VLLM_USE_V2_MODEL_RUNNER": ("1", "on a GPU, hooks need Model Runner V2"),
    "VLLM_CUDAGRAPH_WARMUP_ONCE_PER_REGIME": ("0", "our kernels are chosen in the pass before each CUDA graph"),
    "VLLM_RESIDUAL_SP_MIN_TOKENS": ("0", _SPLITS_ROWS),
}
_KNOWN = {field.name for field in dataclasses.fields(EngineArgs)}
_COMPAT = f"{__name__.partition('.')[0]}.vllm_compat"
# Other ranks wait in a collective while a Python hook runs, which may sit in a debugger.
_LONGEST_HOOK_SECONDS = 7 * 24 * 3600
_GRAPH_SIZES = (1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 192, 256, 384, 512, 768, 1024)
_GRAPH_SIZE_KEYS = ("cudagraph_capture_sizes", "max_cudagraph_capture_size")


def device_type() -> str:
    if current_platform.is_cuda():
        return "cuda"
    if current_platform.is_cpu():
        return "cpu"
    raise RuntimeError("This vLLM found no NVIDIA GPU and is not the CPU build. See the README for both installs.")


def check_keywords(given: dict[str, Any]) -> None:
    for name, value in given.items():
        _check(name, value)
    if given.get("device_ids") and executor(given) == "ray":
        raise NotImplementedError("Ray ignores `device_ids`. Choose GPUs with CUDA_VISIBLE_DEVICES as you start Ray.")
    for (name, key), (off, reason) in _REFUSED_INSIDE.items():
        if _inner_settings(given, name).get(key) not in (None, off):
            raise NotImplementedError(f"`{key}` in `{name}` is not supported: {reason}.")
    if device_type() == "cuda":
        check_variables(os.environ)


def check_variables(environment: Mapping[str, str]) -> None:
    for name, (off, reason) in _REFUSED_VARIABLES.items():
        if environment.get(name, off) != off:
            raise NotImplementedError(f"{name}={environment[name]} is not supported: {reason}. Unset it.")


def _inner_settings(given: dict[str, Any], name: str) -> dict[str, Any]:
    """vLLM takes a dict, or an object of its own."""
    settings = given.get(name) or {}
    return settings if isinstance(settings, dict) else vars(settings)


def executor(given: dict[str, Any]) -> str:
    return given.get("distributed_executor_backend") or ("mp" if _n_ranks(given) > 1 else "uni")


def engine_options(model: str, given: dict[str, Any]) -> tuple[dict[str, Any], str | None]:
    """Arguments for vLLM, and what the user should be told of the dtype."""
    checkpoint, config_format = read_config(model, given)
    settings = limits.text_settings(checkpoint, given.get("hf_overrides"))
    if given.get("speculative_config") is not None:
        check_speculation(settings, given)
    defaults: dict[str, Any] = {
        "distributed_executor_backend": executor(given),
        "config_format": config_format,
        "generation_config": "vllm",
        "language_model_only": True,
        "enable_batch_sharded_sampling": False,
        "use_tqdm_on_load": False,
        "disable_log_stats": True,
        "distributed_timeout_seconds": _LONGEST_HOOK_SECONDS,
        "cpu_distributed_timeout_seconds": _LONGEST_HOOK_SECONDS,
    }
    if settings.get("model_type") == "gptj" and not has_own_code("GPTJForCausalLM"):
        defaults["model_class_overrides"] = {"GPTJForCausalLM": f"{_COMPAT}.loading.gptj:GPTJForCausalLM"}
    options = defaults | limits.model_defaults(settings, given)
    options |= {name: value for name, value in given.items() if value is not None} | {"model": model}
    options["hf_overrides"] = limits.hf_overrides(settings, given) or {}
    limits.refuse_wrong_values(settings, options)
    model_config = make_model_config({**options, "dtype": "auto"})
    if device_type() == "cpu":
        limits.refuse_on_the_cpu(model_config.hf_text_config.to_dict(), options)
    card = _card(given)
    if given.get("max_num_seqs") is None and "max_num_seqs" in options and sizes_own_kv_cache(given):
        memory = _memory_bytes(given) * _n_ranks(given)
        options["max_num_seqs"] = limits.recurrent_requests(model_config.hf_text_config.to_dict(), memory)
    traits = _traits(model_config)
    asked = given.get("dtype")
    if isinstance(asked, torch.dtype):
        asked = dtype_name(asked)
    options["dtype"], notice = hardware.choose_dtype(card, traits, {**options, "dtype": asked})
    if "gpu_memory_utilization" not in options:
        # With the KV cache's size given, this share only decides whether vLLM agrees to start.
        options["gpu_memory_utilization"] = 0.01
        options.setdefault("kv_cache_memory_bytes", 1)
    ours = {
        "worker_cls": f"{_COMPAT}.worker.{device_type()}.Worker",
        "compilation_config": _compilation(options, traits),
        "additional_config": dict(options.get("additional_config", {})),
    }
    return options | ours, notice


def read_config(model: str, given: dict[str, Any]) -> tuple[dict[str, Any], str]:
    """The settings and their format. Where there are both, vLLM would take Mistral's, and Hugging Face its own."""
    source = str(given.get("hf_config_path") or model)
    if Path(source).is_file() and source == model:
        raise NotADirectoryError(f"{source} is a file. Pass the folder that holds the checkpoint's config.json.")
    if not Path(source).exists() and (source.startswith((".", "/", "~")) or source.count("/") > 1):
        raise FileNotFoundError(f"There is no folder {source}. Pass a checkpoint's folder, or its Hugging Face name.")
    hub = {"revision": given.get("revision"), "token": given.get("hf_token")}
    if given.get("config_format") != "mistral":
        checkpoint, _ = PretrainedConfig.get_config_dict(source, **hub)
        if checkpoint:
            return checkpoint, "hf"
    if not cached_file(source, "params.json", _raise_exceptions_for_missing_entries=False, **hub):
        raise OSError(f"{model!r} has no config.json, and no params.json in Mistral's format.")
    # vLLM is the reference for this format, so none of the rules for Hugging Face's types of model may apply.
    return mistral_config(source, **hub).get_text_config().to_dict() | {"model_type": "transformer"}, "mistral"


def _card(given: dict[str, Any]) -> hardware.Card:
    if device_type() == "cpu":
        return None
    capabilities = map(current_platform.get_device_capability, range(current_platform.device_count()))
    cards: list[hardware.Card] = [(major, minor) for major, minor in capabilities]
    return hardware.common_card(cards, _chosen_gpus(given))


def _chosen_gpus(given: dict[str, Any]) -> list[int]:
    """By their numbers in this process. vLLM takes UUIDs too."""
    chosen = given.get("device_ids") or [0]
    if not all(isinstance(each, str) for each in chosen):
        return chosen
    visible = range(current_platform.device_count())
    numbers = {current_platform.visible_device_id_to_physical_device_id(each): each for each in visible}
    return [numbers.get(current_platform.device_control_id_to_physical_device_id(each), each) for each in chosen]


def _memory_bytes(given: dict[str, Any]) -> int:
    """Of one rank's device. The host's is shared with much else."""
    if device_type() == "cpu":
        return host_bytes_free() // (2 * _n_ranks(given))
    return current_platform.get_device_total_memory(_chosen_gpus(given)[0])


def _traits(model: ModelConfig) -> hardware.Traits:
    """From vLLM's `ModelConfig`, which has the defaults that a `config.json` leaves out."""
    settings = model.hf_text_config.to_dict()
    layers = [settings, *(settings.get("per_layer_config") or {}).values()]
    head_sizes = {model.get_head_size(), *(each.get(key) for each in layers for key in ("head_dim", "global_head_dim"))}
    float16_fault = None if allows_float16(model) else "This model overflows in float16"
    if "kv_lora_rank" in settings and settings.get("routed_scaling_factor") not in (None, 1):
        float16_fault = "In float16 vLLM divides this model's residual stream by `routed_scaling_factor`"
    return hardware.Traits(
        head_sizes=frozenset(filter(None, head_sizes)),
        own_dtype=dtype_name(model.dtype),
        quantised=model.quantization is not None,
        latent_attention=model.use_mla,
        linear_attention=limits.is_recurrent(settings) and not limits.has_mamba(settings),
        mamba=limits.has_mamba(settings),
        chunked_attention=bool(limits.chunk_size(settings)),
        plain_experts=settings["model_type"] == "gpt_oss" and model.using_transformers_backend(),
        float16_fault=float16_fault,
    )


def sizes_own_kv_cache(given: dict[str, Any]) -> bool:
    by_user = any(given.get(name) is not None for name in ("gpu_memory_utilization", "kv_cache_memory_bytes"))
    return not by_user and not (device_type() == "cpu" and os.environ.get("VLLM_CPU_KVCACHE_SPACE"))


def asks_for_piecewise(given: dict[str, Any]) -> bool:
    mode = (given.get("compilation_config") or {}).get("cudagraph_mode")
    return str(getattr(mode, "name", mode)).upper() == "FULL_AND_PIECEWISE"


def asks_for_warm_up(given: dict[str, Any]) -> bool:
    return bool(_inner_settings(given, "kernel_config").get("enable_jit_warmup"))


def boot_environment(given: dict[str, Any]) -> tuple[dict[str, str], dict[str, str]]:
    """Variables that the user may override, and those that are fixed."""
    defaults = {
        "VLLM_LOGGING_LEVEL": "ERROR",
        "VLLM_USE_BREAKABLE_CUDAGRAPH": "0",
        # By default some models give each rank a share of a large step's rows.
        "VLLM_RESIDUAL_SP_MIN_TOKENS": "0",
        # Requests with seeds never use it, and its warm-up needs nvcc.
        "VLLM_USE_FLASHINFER_SAMPLER": "0",
    }
    if executor(given) != "ray":
        defaults |= {"VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"}
    if device_type() == "cpu":
        # vLLM's own binding wants a NUMA node for each rank.
        threads = max(len(os.sched_getaffinity(0)) // _n_ranks(given), 1)
        defaults |= {"VLLM_CPU_OMP_THREADS_BIND": "nobind", "OMP_NUM_THREADS": str(threads)}
    return defaults, {"VLLM_ENABLE_V1_MULTIPROCESSING": "0", "VLLM_WORKER_MULTIPROC_METHOD": "spawn"}


def _n_ranks(options: dict[str, Any]) -> int:
    return prod(check_int(name, options.get(name, 1), 1) for name in ("tensor_parallel_size", "pipeline_parallel_size"))


def _check(name: str, value: Any) -> None:
    if name not in _KNOWN:
        raise TypeError(f"Neither from_pretrained nor vLLM has an argument `{name}`. {nearest(name, _KNOWN)}")
    if name in _REFUSED and value not in (None, _REFUSED[name][0]):
        raise NotImplementedError(f"`{name}` is not supported: {_REFUSED[name][1]}.")
    if name == "distributed_executor_backend" and value not in (None, "uni", "mp", "ray"):
        raise NotImplementedError(f"distributed_executor_backend={value!r} is not supported: use 'mp' or 'ray'.")


def _compilation(options: dict[str, Any], traits: hardware.Traits) -> dict[str, Any]:
    """CUDA graphs without torch.compile: compiled code would drop the Python side of the taps."""
    given = options.get("compilation_config", {})
    if not isinstance(given, dict) or given.get("mode", 0) not in (0, "NONE", "none"):
        raise NotImplementedError("`compilation_config` must be a dict whose `mode` is 0: hooks need uncompiled code.")
    compilation: dict[str, Any] = {"mode": 0}
    if device_type() == "cuda" and not options.get("enforce_eager"):
        compilation["cudagraph_mode"] = hardware.graph_mode(traits)
        if not any(key in options for key in _GRAPH_SIZE_KEYS) and not any("capture" in key for key in given):
            budget = options.get("max_num_batched_tokens", _GRAPH_SIZES[-1])
            compilation["cudagraph_capture_sizes"] = [size for size in _GRAPH_SIZES if size <= budget]
    if asks_for_piecewise(options) and compilation.get("cudagraph_mode") == "FULL":
        # Without torch.compile vLLM would turn graphs off. Our worker sets this mode.
        return compilation | given | {"cudagraph_mode": "FULL"}
    return compilation | given
