"""TransformerLens' loading arguments, as what a backend boots from."""

from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from huggingface_hub import snapshot_download
from transformer_lens.tools.model_registry.checkpoints import get_checkpoint_labels
from transformers import PreTrainedModel

from .._utils.checks import check_int
from . import tl_internals
from .config import official_name

# TransformerLens' arguments that we cannot honour: the value that asks for nothing, and what to do in their place.
UNSUPPORTED = {
    "load_weights": (True, "for random weights, pass `hf_model=AutoModelForCausalLM.from_config(config)`"),
    "model_class": (None, "only causal language models are served"),
    "device_map": (None, "pass `n_devices` or `tensor_parallel_size`"),
    "max_memory": (None, "pass `kv_cache_memory_bytes` or `gpu_memory_utilization`"),
    "offload_folder": (None, "the weights must fit on the devices"),
}
# Our keyword -> vLLM's for the same setting.
_RENAMED = {"n_ctx": "max_model_len", "n_devices": "pipeline_parallel_size", "hf_config_overrides": "hf_overrides"}
_BESIDE_WEIGHTS = ["*.json", "*.txt", "*.model", "*.tiktoken", "*.jinja", "*.py"]


@dataclass
class Checkpoint:
    """A model by the name that its user knows, and where its files are."""

    name: str
    source: str
    # The backend's.
    options: dict[str, Any]
    # What `cfg` is to say of it.
    facts: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def named(cls, model_name: str | Path, options: dict[str, Any], **renamed: Any) -> "Checkpoint":
        name = official_name(model_name)
        if name in tl_internals.TL_LEGACY_MODEL_NAMES:
            raise NotImplementedError(f"{name} is in TransformerLens' own format, which only TransformerLens loads.")
        options = dict(_supported(options))
        for ours, value in renamed.items():
            if ours != "hf_config_overrides" and value is not None:
                value = check_int(ours, value, 2 if ours == "n_ctx" else 1)
            if value is not None and options.setdefault(_RENAMED[ours], value) != value:
                raise ValueError(f"{ours} and {_RENAMED[ours]} are the same setting. Pass one.")
        return cls(name, name, options, {"model_name": name, "n_devices": renamed.get("n_devices") or 1})

    def choose_step(self, index: int | None, value: int | None) -> None:
        """One of the checkpoints that were saved during training, by its place or by its label."""
        choices = [each for each in (index, value, self.options.get("revision")) if each is not None]
        if len(choices) > 1:
            raise ValueError("checkpoint_index, checkpoint_value and revision each choose a checkpoint. Pass one.")
        if index is not None:
            index = check_int("checkpoint_index", index)
        if value is not None:
            value = check_int("checkpoint_value", value)
        self.options["revision"] = tl_internals.resolve_checkpoint_to_revision(self.name, index, value)
        labels, _ = get_checkpoint_labels(self.name)
        if value is None:
            value = labels[index]
        self.facts |= {"checkpoint_value": value, "checkpoint_index": labels.index(value)}

    def download_to(self, cache_dir: str | Path, with_weights: bool) -> None:
        """vLLM's `download_dir` would hold the weights alone, and leave the other files to the default cache."""
        if Path(self.source).exists():
            return
        hub: dict[str, Any] = {"revision": self.options.get("revision"), "token": self.options.get("hf_token")}
        for weights in ("*.safetensors", "pytorch_model*.bin", "consolidated*.safetensors"):
            wanted = [*_BESIDE_WEIGHTS, weights] if with_weights else _BESIDE_WEIGHTS
            ignored = ["*/*"]
            if "consolidated" not in weights:
                ignored.append("consolidated*")
            self.source = snapshot_download(
                self.name,
                cache_dir=Path(cache_dir).expanduser(),
                allow_patterns=wanted,
                ignore_patterns=ignored,
                **hub,
            )
            if not with_weights or any(Path(self.source).glob(weights)):
                return

    def save(self, hf_model: PreTrainedModel, cleanup: ExitStack) -> None:
        """vLLM loads from files. These last until `cleanup`, since a harvest identifies its model by them."""
        if not isinstance(hf_model, PreTrainedModel):
            raise TypeError(
                f"hf_model must be a model of transformers, not a {type(hf_model).__name__}. "
                "Of a PEFT model, pass `merge_and_unload()`."
            )
        folder = Path(cleanup.enter_context(TemporaryDirectory(prefix="tl-vllm-"))) / Path(self.name).name
        hf_model.save_pretrained(folder)
        if self.options["dtype"] is None:
            self.options["dtype"] = hf_model.dtype
        if self.options["tokenizer"] is None and not self.options.get("skip_tokenizer_init"):
            self.options["tokenizer"] = self.source
        self.source = str(folder)


def _supported(options: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    for name, value in options.items():
        if name not in UNSUPPORTED:
            yield name, value
        elif value != UNSUPPORTED[name][0]:
            raise NotImplementedError(f"`{name}={value!r}` is not supported: {UNSUPPORTED[name][1]}.")
