"""`cfg`, as TransformerLens would make it for the same checkpoint."""

import copy
import os
from pathlib import Path

from transformer_lens.config import TransformerBridgeConfig
from transformer_lens.factories.architecture_adapter_factory import ArchitectureAdapterFactory
from transformer_lens.model_bridge.architecture_adapter import ArchitectureAdapter
from transformer_lens.tools.model_registry.registry_io import resolve_model_alias

from .._utils.tensors import dtype_named
from ..protocol.backend import Backend
from ..protocol.sites import POS_EMBED, block_site
from . import tl_internals


def official_name(name: str | Path) -> str:
    """Expand TransformerLens' short names, such as "pythia-70m", unless a folder has that name; and `~`."""
    name = os.path.expanduser(name)
    return name if Path(name).exists() else resolve_model_alias(name) or name


def make_cfg(backend: Backend) -> tuple[TransformerBridgeConfig, ArchitectureAdapter | None]:
    """The config, and TransformerLens' adapter for this architecture if it has one."""
    info, hf_config = backend.info, copy.deepcopy(backend.hf_config)
    try:
        architecture = tl_internals.determine_architecture_from_hf_config(hf_config)
    except ValueError:
        architecture = info.architecture
    cfg = tl_internals.build_bridge_config_from_hf(hf_config, architecture, info.name, dtype_named(info.dtype))
    try:
        # An adapter writes its architecture's defaults, such as the BOS rule, into the config.
        adapter = ArchitectureAdapterFactory.select_architecture_adapter(cfg)
        cfg = adapter.cfg
    except ValueError:
        adapter = None
    conventions = info.overlay.conventions
    cfg.device = info.device
    cfg.n_ctx = info.limits.n_ctx
    cfg.n_layers, cfg.d_model = info.n_layers, info.d_model
    cfg.d_vocab = cfg.d_vocab_out = info.d_vocab
    cfg.normalization_type = "LN" if conventions.norm == "layer" else "RMS"
    cfg.parallel_attn_mlp = conventions.residual == "parallel"
    # A bridge's norms show their whole gain, where Gemma's checkpoints store one less.
    cfg.rmsnorm_uses_offset = False
    if adapter is None:
        cfg.gated_mlp = block_site(0, "mlp.hook_pre_linear") in info.sites
        cfg.final_rms = cfg.uses_rms_norm = conventions.norm != "layer"
        cfg.positional_embedding_type = "standard" if POS_EMBED in info.sites else "rotary"
    return cfg, adapter
