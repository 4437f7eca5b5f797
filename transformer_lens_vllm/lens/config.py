"""`cfg` and the tokenizer, as TransformerLens would make them for the same checkpoint."""

import copy
import os
import string
from pathlib import Path
from typing import Any

from transformer_lens.factories.architecture_adapter_factory import ArchitectureAdapterFactory
from transformer_lens.model_bridge.sources._bridge_builder import build_bridge_config_from_hf, configure_tokenizer
from transformer_lens.model_bridge.sources._hf_format import determine_architecture_from_hf_config
from transformer_lens.tools.model_registry.registry_io import resolve_model_alias
from transformers import AutoTokenizer

from ..engine.engine import Engine
from ..plan.sites import POS_EMBED, block_site

_TOKENIZER_FILES = ("*token*", "*vocab*", "*tekken*", "*.model")


def official_name(name: str | Path) -> str:
    """Expand TransformerLens' short names, such as "pythia-70m", unless a folder has that name; and `~`."""
    name = os.path.expanduser(name)
    return name if Path(name).exists() else resolve_model_alias(name) or name


def make_cfg(engine: Engine, name: str) -> tuple[Any, Any]:
    """The config, and TransformerLens' adapter for this architecture if it has one."""
    model, catalogue = engine.config.model_config, engine.catalogue
    hf_config = copy.deepcopy(model.hf_config)
    try:
        architecture = determine_architecture_from_hf_config(hf_config)
    except ValueError:
        architecture = model.architecture
    cfg = build_bridge_config_from_hf(hf_config, architecture, name, model.dtype)
    try:
        # An adapter writes its architecture's defaults, such as the BOS rule, into the config.
        adapter = ArchitectureAdapterFactory.select_architecture_adapter(cfg)
        cfg = adapter.cfg
    except ValueError:
        adapter = None
    conventions = catalogue.overlay.conventions
    cfg.device = str(engine.device)
    cfg.n_ctx = engine.n_ctx
    cfg.n_layers, cfg.d_model = catalogue.n_layers, model.get_hidden_size()
    cfg.d_vocab = cfg.d_vocab_out = model.get_vocab_size()
    cfg.normalization_type = "LN" if conventions.norm == "layer" else "RMS"
    cfg.parallel_attn_mlp = conventions.residual == "parallel"
    if adapter is None:
        cfg.gated_mlp = block_site(0, "mlp.hook_pre_linear") in catalogue.sites
        cfg.final_rms = cfg.uses_rms_norm = conventions.norm != "layer"
        cfg.positional_embedding_type = "standard" if POS_EMBED in catalogue.sites else "rotary"
    return cfg, adapter


def lacks_tokenizer_files(name: str) -> bool:
    folder = Path(name)
    return folder.is_dir() and not any(any(folder.glob(pattern)) for pattern in _TOKENIZER_FILES)


def load_tokenizer(engine: Engine, cfg: Any, given: Any) -> tuple[Any, str]:
    """The tokenizer; or None, and why there is none. Token ids need none."""
    model = engine.config.model_config
    if given is None:
        if model.skip_tokenizer_init:
            missing = lacks_tokenizer_files(model.tokenizer)
            return None, f"{model.tokenizer} has no tokenizer files" if missing else "skip_tokenizer_init is on"
        hub = {"revision": model.tokenizer_revision, "token": model.hf_token}
        try:
            given = AutoTokenizer.from_pretrained(model.tokenizer, trust_remote_code=model.trust_remote_code, **hub)
            _require_vocabulary(given)
        except ValueError as error:
            if model.tokenizer != model.model:
                raise
            return None, f"{model.tokenizer} has no usable tokenizer files ({' '.join(str(error).split())})"
    return configure_tokenizer(given, cfg), ""


def _require_vocabulary(tokenizer: Any) -> None:
    """Without files, transformers makes some families' tokenizers out of their special tokens alone."""
    if tokenizer.vocab_size <= len(tokenizer.all_special_ids):
        ids = tokenizer.encode(" ".join(string.ascii_letters + string.digits), add_special_tokens=False)
        if set(ids) <= set(tokenizer.all_special_ids):
            raise ValueError(f"The tokenizer in {tokenizer.name_or_path} has no vocabulary.")
