"""LoRA adapters, checked before a worker sees them. The workers check that they fit the model."""

import json
import re
from pathlib import Path
from threading import Lock
from typing import Any

from huggingface_hub import snapshot_download
from safetensors import SafetensorError, safe_open

from .._utils.digests import digest, file_digest, remembered_digest
from ..vllm_compat.names import LoRARequest, VllmConfig

_WEIGHTS, _CONFIG = "adapter_model.safetensors", "adapter_config.json"
_VOCABULARY_MODULES = ("lm_head", "embed_out", "embed_tokens", "embed_in", "wte")
_VISION_MODULES = ("visual", "vision_tower", "vision_model", "multi_modal_projector", "connector")
# PEFT's options that vLLM applies, or that leave a trained adapter's function alone. Any other must be off.
_FREE_OPTIONS = """
    r lora_alpha use_rslora target_modules exclude_modules layers_to_transform layers_pattern auto_mapping
    base_model_name_or_path revision peft_version task_type inference_mode lora_dropout fan_in_fan_out
    ensure_weight_tying megatron_core qalora_group_size runtime_config eva_config corda_config loftq_config
    lora_ga_config astra_config
""".split()
_ALLOWED_VALUES: dict[str, tuple[object, ...]] = {
    "peft_type": ("LORA",),
    "bias": ("none",),
    # The others, such as PiSSA, change the base weights when PEFT loads the adapter.
    "init_lora_weights": (True, "gaussian", "eva", "orthogonal", "mica", "lora_ga"),
}


class LoraRegistry:
    """The adapters that have been checked, each with the id by which vLLM knows it."""

    def __init__(self, config: VllmConfig) -> None:
        self._config = config.lora_config
        self._hub: dict[str, Any] = {
            "token": config.model_config.hf_token,
            "cache_dir": config.load_config.download_dir,
        }
        # A Hub name keeps the revision that it first had, so that a push changes nothing in a running experiment.
        self._downloaded: dict[str, Path] = {}
        self._known: dict[str, LoRARequest] = {}
        self._lock = Lock()

    def get(self, location: str) -> LoRARequest:
        """The adapter in a folder, or on the Hugging Face Hub."""
        if self._config is None:
            raise ValueError("To use `lora`, boot with from_pretrained(..., enable_lora=True).")
        folder = self._folder(location)
        name = _name_of(folder)
        with self._lock:
            if name not in self._known:
                self._check(folder, self._config.max_lora_rank)
                self._known[name] = LoRARequest(name, len(self._known) + 1, str(folder))
            return self._known[name]

    def _folder(self, location: str) -> Path:
        folder = self._downloaded.get(location, Path(location).expanduser())
        is_name = location.count("/") == 1 and not location.startswith((".", "/", "~"))
        is_new_name = is_name and location not in self._downloaded and not folder.exists()
        if is_new_name:
            folder = Path(snapshot_download(location, allow_patterns=[_CONFIG, _WEIGHTS], **self._hub))
        if not ((folder / _CONFIG).is_file() and (folder / _WEIGHTS).is_file()):
            raise FileNotFoundError(f"{location} needs an {_CONFIG} and an {_WEIGHTS}, as PEFT saves them.")
        if is_new_name:
            folder = self._downloaded.setdefault(location, folder)
        return folder.resolve()

    def _check(self, folder: Path, max_rank: int) -> None:
        try:
            config = json.loads((folder / _CONFIG).read_bytes())
            with safe_open(folder / _WEIGHTS, "pt") as file:
                shapes = {key: file.get_slice(key).get_shape() for key in file.keys()}  # noqa: SIM118
        except (ValueError, SafetensorError) as error:
            raise ValueError(f"The adapter in {folder} is damaged: {error}") from None
        for option, value in config.items():
            if value and option not in _FREE_OPTIONS and value not in _ALLOWED_VALUES.get(option, ()):
                raise NotImplementedError(
                    f"{folder} uses `{option}` ({value!r:.60}), which vLLM cannot apply. Merge it instead."
                )
        if "r" not in config or not shapes:
            raise ValueError(f"{folder} holds no LoRA adapter: it has no rank `r`, or no tensors.")
        if config["r"] > max_rank:
            raise ValueError(f"{folder} has rank {config['r']}. Boot with max_lora_rank={config['r']} or more.")
        parts = {part for key in shapes for part in key.split(".")}
        changed = parts.intersection(_VOCABULARY_MODULES)
        if changed:
            raise NotImplementedError(
                f"{folder} adapts {sorted(changed)}, and logits are computed from the base weights. Merge it instead."
            )
        for key in shapes:
            module = re.sub(r"\.lora_[AB]\.weight$", "", key)
            a, b = (shapes.get(f"{module}.lora_{side}.weight", []) for side in "AB")
            if not (len(a) == len(b) == 2 and a[0] == b[1] == config["r"]):
                raise ValueError(f"In {folder}, `{key}` is not one of a pair of LoRA matrices of rank {config['r']}.")
            if not _is_targeted(module.removeprefix("base_model.model."), config):
                raise ValueError(f"In {folder}, the config leaves `{key}` out of its targets, so PEFT would ignore it.")


def _name_of(folder: Path) -> str:
    """The name enters the prefix cache's keys, so an adapter that was changed is a new one."""
    stat = (folder / _WEIGHTS).stat()
    # A copy can keep a file's time of modification, but not its time of change.
    return f"{folder}@{stat.st_ino}.{stat.st_mtime_ns}.{stat.st_ctime_ns}.{file_digest(folder / _CONFIG)}"


def require_unchanged(adapter: LoRARequest) -> None:
    if _name_of(Path(adapter.lora_path)) != adapter.lora_name:
        raise RuntimeError(f"{adapter.lora_path} was changed after this call was made and before it began. Call again.")


def lora_digest(adapter: LoRARequest) -> str:
    """What tells one adapter from another, wherever its files lie."""
    folder = Path(adapter.lora_path)
    return digest(file_digest(folder / _CONFIG) + remembered_digest(folder / _WEIGHTS))


def refuse_in_tower(adapter: LoRARequest) -> None:
    """For a prompt that has an image. Text never meets such tensors."""
    with safe_open(Path(adapter.lora_path) / _WEIGHTS, "pt") as file:
        keys = [key for key in file.keys() if not set(key.split(".")).isdisjoint(_VISION_MODULES)]  # noqa: SIM118
    if keys:
        raise NotImplementedError(
            f"{adapter.lora_path} adapts the vision tower, as in `{keys[0]}`, and that runs with no adapter. "
            "To use it with images, merge it instead."
        )


def _is_targeted(module: str, config: dict[str, Any]) -> bool:
    def matches(names: str | list[str]) -> bool:
        if isinstance(names, str):
            return names == "all-linear" or bool(re.fullmatch(names, module))
        return any(f".{module}".endswith(f".{name}") for name in names)

    layers = config.get("layers_to_transform")
    layer = re.search(r"\.(\d+)\.", module)
    layers = [layers] if isinstance(layers, int) else layers
    targets = config.get("target_modules") or "all-linear"
    # PEFT takes a module that is named in full whatever its layer.
    in_layers = not layers or module in targets or (layer is not None and int(layer[1]) in layers)
    return matches(targets) and in_layers and not matches(config.get("exclude_modules") or [])
