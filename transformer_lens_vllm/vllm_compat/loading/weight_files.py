"""Which files hold a checkpoint's weights. Left alone, vLLM reads every file that has the right suffix."""

import json
from collections.abc import Callable
from fnmatch import fnmatch
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from transformers import utils as hf
from vllm.config import VllmConfig

from .weight_check import CheckpointError

# In Hugging Face's order of preference.
_SAFETENSORS = (hf.SAFE_WEIGHTS_NAME, hf.SAFE_WEIGHTS_INDEX_NAME)
_PICKLES = (hf.WEIGHTS_NAME, hf.WEIGHTS_INDEX_NAME)
_NAMES_OF_FORMAT = {
    **dict.fromkeys(("auto", "hf"), _SAFETENSORS + _PICKLES),
    **dict.fromkeys(("safetensors", "fastsafetensors", "instanttensor"), _SAFETENSORS),
}


def choose_files(
    config: VllmConfig, original: Callable[..., Any], source: str, *args: Any, **kwargs: Any
) -> tuple[Any, ...]:
    """In place of the loader's `_prepare_weights`, which still serves checkpoints with none of the usual names."""
    is_usual = source == config.model_config.model and config.model_config.config_format != "mistral"
    files = _hugging_faces_files(config) if is_usual else None
    if not files:
        found = original(source, *args, **kwargs)
        _refuse_rivals(found[1])
        return found
    return str(Path(files[0]).parent), files, files[0].endswith(".safetensors"), hf.SAFE_WEIGHTS_INDEX_NAME


def _refuse_rivals(files: list[str]) -> None:
    """Of two saved steps in one folder, whichever vLLM read last would win."""
    holders: dict[str, str] = {}
    for path in sorted(files) if len(files) > 1 else ():
        for name in _tensor_names(path):
            if holders.setdefault(name, path) != path:
                raise CheckpointError(
                    f"{holders[name]} and {path} both hold `{name}`. Keep one checkpoint in the folder, or name one "
                    "file as `transformers_weights` in its config."
                )


def _tensor_names(path: str) -> list[str]:
    if not path.endswith(".safetensors"):
        return list(torch.load(path, map_location="meta", weights_only=True))
    with safe_open(path, "pt") as file:
        return list(file.keys())


def _hugging_faces_files(config: VllmConfig) -> list[str] | None:
    model = config.model_config
    load = config.load_config
    hub = {"revision": model.revision, "token": model.hf_token, "cache_dir": load.download_dir}
    find = partial(
        hf.cached_file,
        model.model,
        _raise_exceptions_for_missing_entries=False,
        _raise_exceptions_for_connection_errors=False,
        **hub,
    )
    if config.lora_config is None and find(hf.ADAPTER_CONFIG_NAME):
        raise ValueError(
            f"Its {hf.ADAPTER_CONFIG_NAME} makes Hugging Face apply an adapter. Boot with enable_lora=True, and pass "
            "`lora=` to the calls that should use it."
        )
    names = _NAMES_OF_FORMAT.get(load.load_format, ())
    named = getattr(model.hf_config, "transformers_weights", None)
    if names and named:
        names = (named,)
    for name in names:
        if any(fnmatch(name.removesuffix(".index.json"), pattern) for pattern in load.ignore_patterns or ()):
            continue
        path = find(name)
        if path:
            if not name.endswith(".index.json"):
                return [path]
            shards = sorted(set(json.loads(Path(path).read_bytes())["weight_map"].values()))
            return hf.hub.cached_files(model.model, shards, **hub)
    return None
