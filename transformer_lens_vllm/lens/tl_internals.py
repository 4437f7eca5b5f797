"""Every use of TransformerLens' private modules. Check this file against each new release of it."""

from transformer_lens.model_bridge.sources._bridge_builder import build_bridge_config_from_hf, configure_tokenizer
from transformer_lens.model_bridge.sources._hf_format import determine_architecture_from_hf_config
from transformer_lens.model_bridge.sources.tl_legacy import TL_LEGACY_MODEL_NAMES
from transformer_lens.model_bridge.sources.transformers.helpers import (
    _resolve_checkpoint_to_revision as resolve_checkpoint_to_revision,
)
from transformer_lens.patching import _check_direct_path_support as check_direct_path_support
from transformer_lens.patching import _split_qkv_input as split_qkv_input

__all__ = [
    "TL_LEGACY_MODEL_NAMES",
    "build_bridge_config_from_hf",
    "check_direct_path_support",
    "configure_tokenizer",
    "determine_architecture_from_hf_config",
    "resolve_checkpoint_to_revision",
    "split_qkv_input",
]
