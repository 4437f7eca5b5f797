"""What stock vLLM gets wrong in a model, and can be mended once that is loaded."""

import copy
import inspect
from functools import partial
from typing import Any

from torch import Tensor, nn
from torch.nn import functional
from vllm.model_executor.layers import activation
from vllm.model_executor.layers.linear import LinearBase
from vllm.model_executor.layers.rotary_embedding.base import RotaryEmbeddingBase
from vllm.platforms import current_platform

from ..._utils.wrapping import wrap
from ..substitutes.mamba import floor_time_steps
from ..worker.lora import unembed_without_adapters
from ..worker.modules import is_elsewhere, is_quantised


def fix_upstream_bugs(model: nn.Module) -> None:
    """Mend what stock vLLM gets wrong in a loaded model."""
    from vllm.model_executor.models.transformers.base import Base

    if isinstance(model, Base):
        _repair_backend(model)
    _unshare_activations(model)
    unembed_without_adapters(model)
    settings: Any = getattr(model, "config", None)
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
        # Cohere's `forward` is wrapped in `no_grad`, which would stop every gradient.
        if type(module).__name__ in ("CohereForCausalLM", "Cohere2MoeForCausalLM"):
            module.forward = partial(inspect.unwrap(type(module).forward), module)
        # Cohere's norms would be compiled as they meet new shapes.
        if type(module).__module__.endswith(".commandr") and type(module).__name__ in ("LayerNorm", "RMSNorm"):
            module.forward = partial(_cohere_norm, module)
        if type(getattr(module, "router", None)).__name__ == "CPURouter":
            _route_in_one_group(module.router)
        # OLMo's norm has this epsilon in its code, and no attribute for the taps to read.
        if type(module).__name__ == "OlmoLayerNorm":
            module.eps = 1e-5
        # BLOOM was trained with the tanh form.
        if type(module).__name__ == "BloomMLP" and isinstance(module.gelu_impl, nn.Module):
            module.gelu_impl = nn.GELU(approximate="tanh")
        # Hugging Face puts this floor under Nemotron-H's and Zamba2's time steps.
        if type(module).__name__ == "NemotronHMambaDecoderLayer" and module.config.time_step_min:
            floor_time_steps(module.mixer, module.config.time_step_min)
        if type(module).__name__ == "Zamba2MambaDecoderLayer" and settings.time_step_min:
            floor_time_steps(module.mamba, settings.time_step_min)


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
