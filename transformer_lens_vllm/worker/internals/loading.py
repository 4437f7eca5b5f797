"""The model loader."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

from torch import nn

from ...plan.wrapping import replaced


@contextmanager
def careful_loading(config: Any) -> Iterator[None]:
    """Keep the loader from doing things that would make our values wrong or our presence felt."""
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
        # The CPU build drops each weight once it has a packed copy, and users read weights.
        replaced(
            layer_utils,
            "dispatch_cpu_unquantized_gemm",
            lambda layer, remove_weight, **kwargs: pack_for_cpu(layer, remove_weight=False, **kwargs),
        ),
    ):
        yield


def repair(model: nn.Module) -> None:
    """Mend what stock vLLM gets wrong in a loaded model."""
    for module in model.modules():
        # The Transformers backend hands Hugging Face's GPT-2 a shape that it flattens into one long row.
        if type(module).__name__ == "GPT2Attention" and hasattr(module.c_proj, "nf"):
            module.c_proj.register_forward_pre_hook(lambda linear, inputs: inputs[0].view(1, -1, linear.nx))
