"""Loading the tower and the processor. Both are Hugging Face's own, and neither is read until an image comes."""

import time
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import torch
from einops import rearrange
from torch import Tensor, nn
from transformers import CONFIG_MAPPING, MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING, AutoProcessor, ProcessorMixin
from transformers.utils import logging

from ..._utils.hints import nearest
from ..._utils.wrapping import wrap
from ...protocol.images import Family
from ...vllm_compat.names import VllmConfig
from .attention import attend_in_grid

_PLAIN_LEAVES = ("position_ids", "inv_freq")


def load_processor(config: VllmConfig) -> ProcessorMixin:
    """From beside the weights, or else from beside the tokenizer."""
    model = config.model_config
    options = getattr(model.multimodal_config, "mm_processor_kwargs", None) or {}
    problem = "it has no processor for images"
    for source, revision in dict.fromkeys([(model.model, model.revision), (model.tokenizer, model.tokenizer_revision)]):
        try:
            processor = AutoProcessor.from_pretrained(source, revision=revision, token=model.hf_token, **options)
        except (OSError, ValueError, AttributeError) as error:
            problem = " ".join(str(error).split())
            continue
        if hasattr(processor, "image_processor"):
            _refuse_unread(processor, options)
            return processor
    raise ValueError(f"Images need the checkpoint's processor, and {model.model} gave none: {problem}")


def _refuse_unread(processor: Any, options: dict[str, Any]) -> None:
    known = {*processor.image_processor.valid_kwargs.__annotations__, *vars(processor)}
    for name in options.keys() - known:
        raise ValueError(f"The processor does not read `{name}` of mm_processor_kwargs. {nearest(name, known)}")


def load_tower(config: VllmConfig, family: Family, device: torch.device, booted_ns: int) -> nn.Module:
    """The model that has `get_image_features`, without its text model."""
    model = config.model_config
    # vLLM has config classes of its own for some families.
    settings = model.hf_config.to_dict() | {"tie_word_embeddings": False}
    settings["text_config"] |= {"tie_word_embeddings": False}
    settings.pop("quantization_config", None)
    hf_config = CONFIG_MAPPING[model.hf_config.model_type].from_dict(settings)
    kind = _without_text_model(MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING[type(hf_config)], family)

    if config.load_config.load_format == "dummy":
        with torch.device("meta"):
            loaded = kind._from_config(hf_config, dtype=torch.float32)
        loaded.to_empty(device=device)
        loaded.initialize_weights()
    else:
        _refuse_newer_weights(Path(model.model), booted_ns)
        loaded = _from_checkpoint(kind, hf_config, config, family)
    tower = loaded.model.eval().requires_grad_(False)
    # The tables of the rotary embedding stay in float32, as in Hugging Face.
    for parameter in tower.parameters():
        parameter.data = parameter.to(device, model.dtype)
    tower.to(device)
    for module in tower.modules():
        if isinstance(module, nn.Conv2d | nn.Conv3d):
            module.forward = partial(_embed_patches, module)  # type: ignore[method-assign]
        if family.has_grid and type(module).__name__.endswith("VisionAttention"):
            wrap(module, "forward", partial(attend_in_grid, module))
    return tower


def _without_text_model(whole: Any, family: Family) -> Any:
    """It is built with no memory behind its weights, so the parts that are dropped cost nothing."""

    def build(self: Any, config: Any) -> None:
        whole.__init__(self, config)
        setattr(self.model, family.decoder, None)
        self.lm_head = None

    # transformers finds the rules that rename a checkpoint's keys by these two.
    return type(whole.__name__, (whole,), {"__init__": build, "__module__": whole.__module__})


def _from_checkpoint(kind: Any, hf_config: Any, config: VllmConfig, family: Family) -> Any:
    model = config.model_config
    verbosity = logging.get_verbosity()
    # It would list every weight of the text model as unexpected.
    logging.set_verbosity_error()
    try:
        loaded, report = kind.from_pretrained(
            model.model,
            config=hf_config,
            # This is torch's default meanwhile, also for the engine's thread.
            dtype=torch.float32,
            revision=model.revision,
            token=model.hf_token,
            cache_dir=config.load_config.download_dir,
            ignore_mismatched_sizes=True,
            output_loading_info=True,
        )
    finally:
        logging.set_verbosity(verbosity)

    parts = (f"model.{family.tower}.", f"model.{family.projector}.")
    lacking = [*report["missing_keys"], *(name for name, *_ in report["mismatched_keys"])]
    extra = [name for name in report["unexpected_keys"] if name.startswith(parts) and not name.endswith(_PLAIN_LEAVES)]
    if lacking or extra:
        raise NotImplementedError(
            f"The vision tower in {model.model} is quantised, incomplete or not that of its config: see "
            f"`{min(lacking or extra)}`. Images need a checkpoint with the tower's plain weights."
        )
    return loaded


def _refuse_newer_weights(folder: Path, booted_ns: int) -> None:
    for path in [*folder.glob("*.safetensors"), *folder.glob("pytorch_model*.bin")]:
        with suppress(FileNotFoundError):
            if booted_ns < path.stat().st_mtime_ns <= time.time_ns():
                raise RuntimeError(f"{path} was saved after the boot, so its tower may be another model's. Boot again.")


def _embed_patches(convolution: Any, pixels: Tensor) -> Tensor:
    """As one product. cuDNN's convolution rounds float32 to TF32, and in three dimensions may be very slow."""
    embed = partial(nn.functional.linear, weight=convolution.weight.flatten(1), bias=convolution.bias)
    if isinstance(convolution, nn.Conv3d):
        # Qwen's processor has cut the patches.
        return embed(pixels.flatten(1))
    size = convolution.kernel_size[0]
    patches = pixels.unfold(2, size, size).unfold(3, size, size)
    patches = rearrange(patches, "tile channel row column y x -> tile row column (channel y x)")
    return rearrange(embed(patches), "tile row column width -> tile width row column")
