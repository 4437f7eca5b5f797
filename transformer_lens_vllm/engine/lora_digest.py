"""What tells one LoRA adapter from another, wherever its files lie."""

from functools import lru_cache
from pathlib import Path

from xxhash import xxh3_128

from ..vllm_compat.names import LoRARequest

_FILES = ("adapter_config.json", "adapter_model.safetensors")
_BLOCK_BYTES = 16 * 2**20


def lora_digest(adapter: LoRARequest) -> str:
    return _digest(adapter.lora_path, adapter.lora_name)


@lru_cache(maxsize=256)
def _digest(folder: str, version: str) -> str:
    """An adapter's name changes whenever its files do, so each version is read once."""
    state = xxh3_128()
    for name in _FILES:
        with (Path(folder) / name).open("rb") as file:
            for block in iter(lambda: file.read(_BLOCK_BYTES), b""):
                state.update(block)
    return state.hexdigest()
