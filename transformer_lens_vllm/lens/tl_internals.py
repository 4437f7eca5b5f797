"""Every use of TransformerLens' private modules. Check this file against each new release of it."""

from transformer_lens.model_bridge.sources._bridge_builder import build_bridge_config_from_hf, configure_tokenizer
from transformer_lens.model_bridge.sources._hf_format import determine_architecture_from_hf_config

__all__ = ["build_bridge_config_from_hf", "configure_tokenizer", "determine_architecture_from_hf_config"]
