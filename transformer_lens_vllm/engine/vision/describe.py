"""What a config says of a model's images. Nothing is loaded for this."""

from typing import Any

from ...protocol.images import FAMILIES, VisionInfo
from ...vllm_compat.names import ModelConfig

_CHANNELS = 3


def describe_vision(model: ModelConfig) -> VisionInfo | None:
    """None for a model whose family takes no images here."""
    config = model.hf_config
    if config.model_type not in FAMILIES:
        return None
    tower = config.vision_config
    common = {
        "kind": config.model_type,
        "token": config.image_token_id,
        "patch_size": tower.patch_size,
        "width": tower.hidden_size,
    }
    if FAMILIES[config.model_type].has_grid:
        n_deeper = len(getattr(tower, "deepstack_visual_indexes", None) or ()) * (config.model_type == "qwen3_vl")
        return VisionInfo(
            **common,
            n_blocks=tower.depth,
            shape=(_CHANNELS * tower.temporal_patch_size * tower.patch_size**2,),
            merge_size=tower.spatial_merge_size,
            n_deeper=n_deeper,
            why_not=_why_no_grid(model, n_deeper),
        )
    why_not = None
    if config.model_type == "llava" and tower.model_type not in ("clip_vision_model", "siglip_vision_model"):
        why_not = f"its tower is a {tower.model_type!r}, and Llava is served with CLIP or SigLIP"
    return VisionInfo(
        **common,
        n_blocks=tower.num_hidden_layers,
        shape=(_CHANNELS, tower.image_size, tower.image_size),
        tile_tokens=_tile_tokens(config),
        why_not=why_not,
    )


def _why_no_grid(model: ModelConfig, n_deeper: int) -> str | None:
    if not model.uses_mrope:
        return "its config has no `mrope_section`, without which vLLM gives a token no row and column"
    if model.using_transformers_backend():
        return "an image's positions need vLLM's own code for this family. Boot without `model_impl`"
    if n_deeper >= model.get_total_num_hidden_layers():
        return "it adds an image's features after its last block"
    return None


def _tile_tokens(config: Any) -> int:
    tower = config.vision_config
    n_patches = (tower.image_size // tower.patch_size) ** 2
    if config.model_type == "gemma3":
        return config.mm_tokens_per_image
    if config.model_type == "llava":
        has_class_token = tower.model_type == "clip_vision_model"
        drops_first = config.vision_feature_select_strategy == "default"
        return n_patches + has_class_token - drops_first
    return n_patches // config.scale_factor**2
