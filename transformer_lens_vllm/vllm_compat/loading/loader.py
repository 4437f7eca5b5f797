"""The model loader."""

import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any

from transformers import DeepseekV3Config
from vllm.config import ModelConfig, VllmConfig
from vllm.model_executor.model_loader.default_loader import DefaultModelLoader
from vllm.model_executor.model_loader.utils import get_model_cls

from ..._utils.wrapping import replaced
from .quantised import load_recorded
from .replay import CheckpointFiles
from .weight_check import load_checked
from .weight_files import choose_files


@contextmanager
def careful_loading(config: VllmConfig) -> Iterator[None]:
    """Keep the loader from doing things that would make our values wrong or our presence felt."""
    from vllm.model_executor.layers import rotary_embedding
    from vllm.model_executor.layers import utils as layer_utils
    from vllm.model_executor.models.transformers.base import Base

    pack_for_cpu = layer_utils.dispatch_cpu_unquantized_gemm
    make_mapper = Base._create_hf_to_vllm_mapper

    def map_whole_names(backend: Any) -> None:
        # GPT-2 says to skip the buffer "attn.bias", and the backend would skip "c_attn.bias" with it.
        skipped = [rf"(?<!_)(?:{key})" for key in backend.model._keys_to_ignore_on_load_unexpected or ()]
        with replaced(backend.model, "_keys_to_ignore_on_load_unexpected", skipped):
            make_mapper(backend)

    # We boot with room for one token beyond the context, and LongRoPE would switch its factors over that token.
    rope = getattr(config.model_config.hf_text_config, "rope_parameters", None) or {}
    spare = int(rope.get("rope_type") == "longrope")
    # On the CPU, requests with no adapter get the one in the last slot, so that slot must stay empty.
    lora = config.lora_config if config.device_config.device_type == "cpu" else None
    with (
        replaced(config.model_config, "max_model_len", config.model_config.max_model_len - spare),
        replaced(lora, "max_loras", lora.max_loras + 1) if lora else nullcontext(),
        # The Transformers backend rewrites Hugging Face's own class for torch.compile, which we never use.
        replaced(Base, "_decorate_cls_for_torch_compile", lambda *args, **kwargs: None),
        replaced(Base, "_create_hf_to_vllm_mapper", map_whole_names),
        _whole_sums(config),
        _llama4_as_saved(config),
        _without_indexer(config),
        _built_as_in_hugging_face(config),
        _checked_weights(config),
        # vLLM shares rotary tables between all models of a process, whatever their device and context length.
        replaced(rotary_embedding, "_ROPE_DICT", {}),
        # The CPU build drops each weight once it has a packed copy, and users read weights.
        replaced(
            layer_utils,
            "dispatch_cpu_unquantized_gemm",
            lambda layer, remove_weight, **kwargs: pack_for_cpu(layer, remove_weight=False, **kwargs),
        ),
    ):
        yield


def _checked_weights(config: VllmConfig) -> AbstractContextManager[None]:
    load = DefaultModelLoader.load_weights

    def load_weights(loader: Any, model: Any, model_config: ModelConfig) -> None:
        if config.speculative_config and model_config is not config.model_config:
            # A draft head takes some weights from the model, and decides no value.
            load(loader, model, model_config)
            return
        files = CheckpointFiles()
        choose = partial(choose_files, config, loader._prepare_weights)

        def prepare(*args: Any, **kwargs: Any) -> tuple[Any, ...]:
            found = choose(*args, **kwargs)
            files.add(found[1])
            return found

        fill = model.load_weights
        # vLLM's own check would find nothing more, and its switch turns ours off.
        if loader.enable_weights_track is not False:
            fill = partial(load_checked, config, model, fill)
        with (
            replaced(loader, "_prepare_weights", prepare),
            replaced(model, "load_weights", partial(load_recorded, model, files, fill)),
            replaced(loader, "enable_weights_track", False),
        ):
            load(loader, model, model_config)

    return replaced(DefaultModelLoader, "load_weights", load_weights)


def _whole_sums(config: VllmConfig) -> AbstractContextManager[None]:
    """With FlashInfer, vLLM's CUDA code for Qwen3.5 leaves each branch's output as one partial sum on each rank."""
    if config.parallel_config.tensor_parallel_size == 1 or "qwen3_5" not in config.model_config.hf_config.model_type:
        return nullcontext()
    code = sys.modules[get_model_cls(config.model_config).__module__]
    fusion = "flashinfer_trtllm_fused_allreduce_norm"
    return replaced(code, fusion, None) if hasattr(code, fusion) else nullcontext()


def _built_as_in_hugging_face(config: VllmConfig) -> AbstractContextManager[None]:
    kind = config.model_config.hf_text_config.model_type
    if kind not in ("apertus", "cohere2", "cohere2_moe") or config.model_config.using_transformers_backend():
        return nullcontext()
    code: Any = sys.modules[get_model_cls(config.model_config).__module__]
    if kind == "apertus":
        # vLLM keeps the activation's parameters in bfloat16, whatever the model's dtype.
        return replaced(code, "XIELU", partial(code.XIELU, dtype=config.model_config.dtype))
    attention = code.Attention

    def narrower(*args: Any, per_layer_sliding_window: int | None, **kwargs: Any) -> Any:
        # vLLM's window has one key more.
        window = per_layer_sliding_window and per_layer_sliding_window - 1
        return attention(*args, per_layer_sliding_window=window, **kwargs)

    return replaced(code, "Attention", narrower)


def _without_indexer(config: VllmConfig) -> AbstractContextManager[None]:
    """Where sparse attention would keep every key, DeepSeek-V3's code runs. It goes by whether a setting exists."""
    model = config.model_config
    length = getattr(model.hf_config, "index_topk", 0)
    if model.architecture != "DeepseekV3ForCausalLM" or model.max_model_len - 1 > length:
        return nullcontext()
    settings = {key: x for key, x in vars(model.hf_config).items() if not key.startswith(("index", "layer_types"))}
    dense = DeepseekV3Config()
    vars(dense).update(settings)
    return replaced(model, "hf_config", dense)


@contextmanager
def _llama4_as_saved(config: VllmConfig) -> Iterator[None]:
    """vLLM reorders the dimensions of Llama 4's queries and keys to suit its usual rotation, and hooks show them."""
    if config.model_config.hf_text_config.model_type != "llama4_text":
        yield
        return
    from vllm.model_executor.models import llama4

    get_rope = llama4.get_rope
    with (
        replaced(llama4, "get_rope", lambda *args, **kwargs: get_rope(*args, **kwargs | {"is_neox_style": False})),
        replaced(llama4.Llama4ForCausalLM, "permute_qk_weight_for_rotary", lambda _, name, weight: (name, weight)),
    ):
        yield
