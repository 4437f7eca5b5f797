"""Every use of TransformerLens' private modules. Check this file against each new release of it."""

from transformer_lens.model_bridge.sources._bridge_builder import build_bridge_config_from_hf, configure_tokenizer
from transformer_lens.model_bridge.sources._hf_format import determine_architecture_from_hf_config
from transformer_lens.model_bridge.sources.tl_legacy import TL_LEGACY_MODEL_NAMES
from transformer_lens.model_bridge.sources.transformers.helpers import (
    _resolve_checkpoint_to_revision as resolve_checkpoint_to_revision,
)

__all__ = [
    "TL_LEGACY_MODEL_NAMES",
    "build_bridge_config_from_hf",
    "configure_tokenizer",
    "determine_architecture_from_hf_config",
    "resolve_checkpoint_to_revision",
]
