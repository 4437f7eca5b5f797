"""LoRA adapters, checked before a worker sees them."""

import json
from pathlib import Path
from typing import Any

from huggingface_hub import snapshot_download
from safetensors import safe_open
from vllm.lora.request import LoRARequest

_VOCABULARY_MODULES = ("lm_head", "embed_out", "embed_tokens", "embed_in", "wte")


class Adapters:
    def __init__(self, lora_config: Any) -> None:
        self._config = lora_config
        self._known: dict[str, LoRARequest] = {}

    def get(self, source: str | Path | LoRARequest) -> LoRARequest:
        """The adapter in a folder, on the Hugging Face Hub, or named by one of vLLM's requests."""
        if self._config is None:
            raise ValueError("To use `lora`, boot with from_pretrained(..., enable_lora=True).")
        location = source.lora_path if isinstance(source, LoRARequest) else str(source)
        folder = Path(location).expanduser()
        if not folder.exists() and location.count("/") == 1 and not location.startswith((".", "/", "~")):
            folder = Path(snapshot_download(location))
        weights = folder / "adapter_model.safetensors"
        if not (weights.is_file() and (folder / "adapter_config.json").is_file()):
            raise FileNotFoundError(f"{folder} needs an adapter_config.json and an {weights.name}, as PEFT saves them.")
        # The name enters the prefix cache's keys, so an adapter that was saved again is a new one.
        name = f"{folder.resolve()}@{weights.stat().st_mtime_ns}"
        if name not in self._known:
            self._check(folder, weights)
            self._known[name] = LoRARequest(name, len(self._known) + 1, str(folder))
        return self._known[name]

    def _check(self, folder: Path, weights: Path) -> None:
        config = json.loads((folder / "adapter_config.json").read_text())
        if config["r"] > self._config.max_lora_rank:
            raise ValueError(f"{folder} has rank {config['r']}. Boot with max_lora_rank={config['r']} or more.")
        for feature in ("use_dora", "modules_to_save", "rank_pattern", "alpha_pattern"):
            if config.get(feature):
                raise NotImplementedError(f"{folder} uses `{feature}`, which vLLM cannot apply. Merge it instead.")
        with safe_open(weights, "pt") as file:
            modules = {part for key in file.keys() for part in key.split(".")}  # noqa: SIM118
        if changed := modules.intersection(_VOCABULARY_MODULES):
            raise NotImplementedError(
                f"{folder} adapts {sorted(changed)}, and logits are computed from the base weights. Merge it instead."
            )
