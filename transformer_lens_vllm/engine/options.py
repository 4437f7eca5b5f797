"""From a user's keywords to vLLM's: defaults that suit a notebook, and refusals of what we cannot serve."""

import dataclasses
import os
from math import prod
from typing import Any

import torch
from transformers import PretrainedConfig
from vllm.engine.arg_utils import EngineArgs
from vllm.platforms import current_platform

from ..plan.messages import nearest
from ..plan.numbers import whole
from ..plan.wire import dtype_name
from . import limits

_SPECULATIVE = "speculative decoding runs positions that are then thrown away"
_DATA_PARALLEL = "data parallelism runs separate engines; boot one bridge for each"
_KV_CONNECTOR = "a KV connector brings in positions that never ran here"
_SPLITS_ROWS = "it divides a step's tokens between ranks or micro-batches"
# Keyword -> the value that leaves the feature off, and why it must stay so.
_REFUSED: dict[str, tuple[object, str]] = {
    **dict.fromkeys(("speculative_config", "spec_method", "spec_model", "spec_tokens"), (None, _SPECULATIVE)),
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
    "generation_config": ("vllm", "sampling follows the arguments of `generate` alone"),
    "override_generation_config": (None, "sampling follows the arguments of `generate` alone"),
}
_WEIGHT_PROCESSING = ("fold_ln", "center_writing_weights", "center_unembed", "fold_value_biases")
_GRAPH_SIZES = (1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 192, 256, 384, 512, 768, 1024)
_GRAPH_SIZE_KEYS = ("cudagraph_capture_sizes", "max_cudagraph_capture_size")


def device_type() -> str:
    kind = "cuda" if current_platform.is_cuda() else "cpu" if current_platform.is_cpu() else None
    if kind is None:
        raise RuntimeError("This vLLM found no NVIDIA GPU and is not the CPU build. See the README for both installs.")
    return kind


def engine_options(model: str, given: dict[str, Any]) -> dict[str, Any]:
    known = {field.name for field in dataclasses.fields(EngineArgs)}
    for name, value in given.items():
        _check(name, value, known)
    hub = {"revision": given.get("revision"), "token": given.get("hf_token")}
    checkpoint = PretrainedConfig.get_config_dict(given.get("hf_config_path") or model, **hub)[0]
    if not checkpoint:
        raise OSError(f"{model!r} has no config.json.")
    quantised = "quantization_config" in checkpoint or given.get("quantization")
    defaults: dict[str, Any] = {
        # TransformerLens' default.
        "dtype": "auto" if quantised else "float32",
        "distributed_executor_backend": "mp" if _n_ranks(given) > 1 else "uni",
        "generation_config": "vllm",
        "language_model_only": True,
        "enable_batch_sharded_sampling": False,
        "use_tqdm_on_load": False,
        "disable_log_stats": True,
    }
    settings = limits.text_settings(checkpoint, given.get("hf_overrides"))
    options = {name: value for name, value in (defaults | limits.model_defaults(settings)).items() if name in known}
    options |= {name: value for name, value in given.items() if value is not None}
    if isinstance(options["dtype"], torch.dtype):
        options["dtype"] = dtype_name(options["dtype"])
    limits.refuse_wrong_values(settings, options)
    if "gpu_memory_utilization" not in options:
        # With the KV cache's size given, this share only decides whether vLLM agrees to start.
        options["gpu_memory_utilization"] = 0.01
        options.setdefault("kv_cache_memory_bytes", 1)
    return {
        **options,
        "model": model,
        "worker_cls": f"{__package__.rpartition('.')[0]}.worker.{device_type()}.Worker",
        "compilation_config": _compilation(options, limits.is_recurrent(settings)),
        "additional_config": dict(options.get("additional_config", {})),
    }


def sizes_own_kv_cache(given: dict[str, Any]) -> bool:
    by_user = any(given.get(name) is not None for name in ("gpu_memory_utilization", "kv_cache_memory_bytes"))
    return not by_user and not (device_type() == "cpu" and os.environ.get("VLLM_CPU_KVCACHE_SPACE"))


def boot_environment(options: dict[str, Any]) -> dict[str, str]:
    defaults = {"VLLM_LOGGING_LEVEL": "ERROR", "VLLM_USE_BREAKABLE_CUDAGRAPH": "0"}
    if options["distributed_executor_backend"] != "ray":
        defaults |= {"VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"}
    if device_type() == "cpu":
        # vLLM's own binding wants a NUMA node for each rank.
        threads = max(len(os.sched_getaffinity(0)) // _n_ranks(options), 1)
        defaults |= {"VLLM_CPU_OMP_THREADS_BIND": "nobind", "OMP_NUM_THREADS": str(threads)}
    fixed = {"VLLM_ENABLE_V1_MULTIPROCESSING": "0", "VLLM_WORKER_MULTIPROC_METHOD": "spawn"}
    return {name: value for name, value in defaults.items() if name not in os.environ} | fixed


def _n_ranks(options: dict[str, Any]) -> int:
    return prod(whole(name, options.get(name, 1), 1) for name in ("tensor_parallel_size", "pipeline_parallel_size"))


def _check(name: str, value: Any, known: set[str]) -> None:
    if name in _WEIGHT_PROCESSING:
        raise TypeError(f"`{name}` belongs to `bridge.enable_compatibility_mode(...)`; call that after loading.")
    if name not in known:
        raise TypeError(f"Neither from_pretrained nor vLLM has an argument `{name}`. {nearest(name, known)}")
    if name in _REFUSED and value not in (None, _REFUSED[name][0]):
        raise NotImplementedError(f"`{name}` is not supported: {_REFUSED[name][1]}.")
    if name == "distributed_executor_backend" and value not in (None, "uni", "mp", "ray"):
        raise NotImplementedError(f"distributed_executor_backend={value!r} is not supported: use 'mp' or 'ray'.")


def _compilation(options: dict[str, Any], recurrent: bool) -> dict[str, Any]:
    """CUDA graphs without torch.compile: compiled code would drop the Python side of the taps."""
    given = options.get("compilation_config", {})
    if not isinstance(given, dict) or given.get("mode", 0) not in (0, "NONE", "none"):
        raise NotImplementedError("`compilation_config` must be a dict whose `mode` is 0: hooks need uncompiled code.")
    compilation: dict[str, Any] = {"mode": 0}
    if device_type() == "cuda" and not options.get("enforce_eager"):
        # Where the attention backend cannot put prefills in graphs, vLLM keeps to decoding by itself.
        compilation["cudagraph_mode"] = "FULL_DECODE_ONLY" if recurrent else "FULL"
        if not any(key in options for key in _GRAPH_SIZE_KEYS) and not any("capture" in key for key in given):
            budget = options.get("max_num_batched_tokens", _GRAPH_SIZES[-1])
            compilation["cudagraph_capture_sizes"] = [size for size in _GRAPH_SIZES if size <= budget]
    return compilation | given
