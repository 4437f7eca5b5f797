"""The model loader."""

import copy
import inspect
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any

from torch import Tensor, nn
from torch.nn import functional
from transformers import DeepseekV3Config
from vllm.config import ModelConfig, VllmConfig
from vllm.model_executor.layers import activation
from vllm.model_executor.layers.linear import LinearBase
from vllm.model_executor.layers.rotary_embedding.base import RotaryEmbeddingBase
from vllm.model_executor.model_loader.default_loader import DefaultModelLoader
from vllm.model_executor.model_loader.utils import get_model_cls
from vllm.platforms import current_platform

from ..._utils.wrapping import replaced, wrap
from ..substitutes.mamba import floor_time_steps
from ..worker.lora import unembed_without_adapters
from ..worker.modules import is_elsewhere, is_quantised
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


def fix_upstream_bugs(model: nn.Module) -> None:
    """Mend what stock vLLM gets wrong in a loaded model."""
    from vllm.model_executor.models.transformers.base import Base

    if isinstance(model, Base):
        _repair_backend(model)
    _unshare_activations(model)
    unembed_without_adapters(model)
    module: Any
    for module in model.modules():
        # The Transformers backend hands Hugging Face's GPT-2 a shape that it flattens into one long row.
        if type(module).__name__ == "GPT2Attention" and hasattr(module.c_proj, "nf"):
            module.c_proj.register_forward_pre_hook(lambda linear, inputs: inputs[0].view(1, -1, linear.nx))
        if isinstance(module, RotaryEmbeddingBase) and current_platform.is_cpu():
            wrap(module, "_forward_method", partial(_rotate_on_the_cpu, module))
        # Hugging Face gives DeepSeek's latent norms this epsilon, whatever `rms_norm_eps` says.
        if type(module).__name__ in ("DeepseekV2MLAAttention", "DeepseekV2Attention"):
            for name, norm in module.named_children():
                if name in ("q_a_layernorm", "kv_a_layernorm"):
                    norm.variance_epsilon = 1e-6
        # vLLM's own class of parameter serves loading, and sends every later operation through Python.
        if isinstance(module, LinearBase) and not is_quantised(module):
            module.weight.__class__ = nn.Parameter
        # It runs under `no_grad`.
        if type(module).__name__ in ("CohereForCausalLM", "Cohere2MoeForCausalLM"):
            module.forward = partial(inspect.unwrap(type(module).forward), module)
        # Cohere's norms would be compiled as they meet new shapes.
        if type(module).__module__.endswith(".commandr") and type(module).__name__ in ("LayerNorm", "RMSNorm"):
            module.forward = partial(_cohere_norm, module)
        if type(getattr(module, "router", None)).__name__ == "CPURouter":
            _route_in_one_group(module.router)
        # Its code has this number, and no attribute.
        if type(module).__name__ == "OlmoLayerNorm":
            module.eps = 1e-5
        # BLOOM was trained with the tanh form.
        if type(module).__name__ == "BloomMLP" and isinstance(module.gelu_impl, nn.Module):
            module.gelu_impl = nn.GELU(approximate="tanh")
        # Hugging Face puts this floor under Nemotron-H's time steps.
        if type(module).__name__ == "NemotronHMambaDecoderLayer" and module.config.time_step_min:
            floor_time_steps(module.mixer, module.config.time_step_min)


def _rotate_on_the_cpu(rotary: Any, kernel: Any, positions: Tensor, query: Tensor, *args: Any, **kwargs: Any) -> Any:
    """The kernel takes a token's heads to be one row, and misreads queries that have an axis for them."""
    return (kernel if query.dim() == 2 else rotary.forward_native)(positions, query, *args, **kwargs)


def _cohere_norm(norm: Any, hidden: Tensor, residual: Tensor | None = None) -> tuple[Tensor, Tensor | None]:
    function = functional.layer_norm if type(norm).__name__ == "LayerNorm" else functional.rms_norm
    normalized = function(hidden.float(), hidden.shape[-1:], eps=norm.variance_epsilon)
    return (normalized * norm.weight).to(hidden.dtype), residual


def _route_in_one_group(router: Any) -> None:
    """Without groups, the CPU's router knows only a plain softmax, and drops any bias or factor."""
    if router.use_grouped_topk or router.custom_routing_function or router.scoring_func not in ("softmax", "sigmoid"):
        return
    has_bias = router.e_score_correction_bias is not None
    if has_bias or router.scoring_func == "sigmoid" or router.routed_scaling_factor != 1:
        router.use_grouped_topk = True
        router.num_expert_group = 1
        router.topk_group = 1


def _unshare_activations(model: nn.Module) -> None:
    """vLLM gives all models of a process the same activation modules, and what we put on one would outlive us."""
    own: dict[nn.Module, nn.Module] = {}
    for parent in list(model.modules()):
        for name, child in parent.named_children():
            if type(child).__module__ == activation.__name__:
                setattr(parent, name, own.setdefault(child, copy.copy(child)))


def _repair_backend(backend: Any) -> None:
    settings = backend.text_config
    if settings.model_type.startswith("granite") and backend.pp_group.is_last_rank:
        backend.logits_processor.scale = 1 / settings.logits_scaling
    if backend.pp_group.is_first_rank:
        return
    # A later pipeline stage passes the stream in as embeddings, and Hugging Face adds positions or a factor again.
    blocks = next(each for each in backend.model.get_decoder().modules() if isinstance(each, nn.ModuleList))
    received: list[Any] = []

    def keep(module: nn.Module, args: Any, kwargs: dict[str, Any]) -> None:
        received[:] = [kwargs["inputs_embeds"]]

    backend.model.register_forward_pre_hook(keep, with_kwargs=True)
    first = next(block for block in blocks if not is_elsewhere(block))
    first.register_forward_pre_hook(lambda block, args: (received.pop(), *args[1:]) if args else None)
