"""`cfg`, as TransformerLens would make it for the same checkpoint."""

import copy
import os
from pathlib import Path
from typing import Any

from transformer_lens.config import TransformerBridgeConfig
from transformer_lens.factories.architecture_adapter_factory import ArchitectureAdapterFactory
from transformer_lens.model_bridge.architecture_adapter import ArchitectureAdapter
from transformer_lens.tools.model_registry.registry_io import resolve_model_alias

from .._utils.tensors import dtype_named
from ..protocol.backend import Backend
from ..protocol.sites import POS_EMBED, block_site
from . import tl_internals

# The fields that a bridge reads at each call, or that only say where it came from and where its results lie.
_SETTINGS = frozenset(
    """
    use_attn_result use_attn_in use_hook_mlp_in use_split_qkv_input default_prepend_bos n_ctx device seed
    model_name tokenizer_name tokenizer_prepends_bos tokenizer_appends_eos
    """.split()
)
_FIELDS = frozenset(vars(TransformerBridgeConfig(d_model=1, d_head=1, n_layers=1, n_ctx=1)))


class LiveConfig(TransformerBridgeConfig):
    """A running bridge's `cfg`. A change that the engine would not follow raises. Its copies are plain configs."""

    __slots__ = ()

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        # For `dataclasses.replace` and `from_dict`.
        return TransformerBridgeConfig(*args, **kwargs)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "ungroup_grouped_query_attention" and value and self.n_key_value_heads not in (None, self.n_heads):
            raise NotImplementedError(
                f"cfg.{name} is not supported: the engine's attention reads one key and one value for each of "
                f"{self.n_key_value_heads} groups of heads. To read them by query head, use "
                f"`x.repeat_interleave({self.n_heads // self.n_key_value_heads}, dim=2)`."
            )
        is_fixed = name in _FIELDS and name not in _SETTINGS
        if is_fixed and _meaning(name, value) != _meaning(name, getattr(self, name)):
            raise NotImplementedError(
                f"cfg.{name} describes the model that was loaded, and the engine would not follow a change. "
                "Pass `hf_config_overrides` or another argument to from_pretrained, or change a copy of cfg."
            )
        super().__setattr__(name, value)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return object.__new__, (TransformerBridgeConfig,), self.__getstate__()


def _meaning(name: str, value: Any) -> Any:
    # Any number up to 0 means no cap.
    return max(value or 0, 0) if name.endswith("soft_cap") else value


def official_name(name: str | Path) -> str:
    """Expand TransformerLens' short names, such as "pythia-70m", unless a folder has that name; and `~`."""
    name = os.path.expanduser(name)
    return name if Path(name).exists() else resolve_model_alias(name) or name


def make_cfg(backend: Backend) -> tuple[TransformerBridgeConfig, ArchitectureAdapter | None]:
    """The config, and TransformerLens' adapter for this architecture if it has one."""
    info = backend.info
    hf_config = copy.deepcopy(backend.hf_config)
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
    cfg.n_layers = info.n_layers
    cfg.d_model = info.d_model
    cfg.d_vocab = info.d_vocab
    cfg.d_vocab_out = info.d_vocab
    cfg.normalization_type = "LN" if conventions.norm == "layer" else "RMS"
    cfg.parallel_attn_mlp = conventions.residual == "parallel"
    # A bridge's norms show their whole gain, where Gemma's checkpoints store one less.
    cfg.rmsnorm_uses_offset = False
    if adapter is None:
        cfg.gated_mlp = block_site(0, "mlp.hook_pre_linear") in info.sites
        cfg.uses_rms_norm = conventions.norm != "layer"
        cfg.final_rms = cfg.uses_rms_norm
        cfg.positional_embedding_type = "standard" if POS_EMBED in info.sites else "rotary"
    cfg.__class__ = LiveConfig
    return cfg, adapter
