"""The presets and SAEs that a server was started with, which requests name."""

from pathlib import Path
from typing import Any

from msgspec.structs import replace

from .. import edits
from .._utils.checks import check_int
from .._utils.hints import nearest
from ..edits.files import EditHooks
from ..protocol.model_info import ModelInfo
from ..protocol.readouts import ReadoutOp
from ..readouts import Readout
from ..readouts.encoders import as_readout
from .settings import ServerSettings

# Before the keys of the weights that all users share. A user's own are hexadecimal.
SERVED = "served/"


class Catalogue:
    """It reads its files when it is made, which needs no model."""

    def __init__(self, settings: ServerSettings) -> None:
        self.presets = {name: _load_preset(path) for name, path in settings.presets.items()}
        self.saes = {name: _load_sae(Path(folder).expanduser()) for name, folder in settings.saes.items()}

    def features(self, name: str, hook: str | None, top_k: int) -> Readout:
        if name not in self.saes:
            raise ValueError(
                f"This server has no SAE {name!r}. SAEs are named at its start, with --sae NAME=FOLDER. "
                + nearest(name, self.saes)
            )
        op, own_hook = self.saes[name]
        if (hook := own_hook if hook is None else hook) is None:
            raise ValueError(f"The SAE {name!r} does not say which hook it reads. Give the readout a `hook`.")
        return _ServedFeatures(hook, replace(op, top_k=check_int("top_k", top_k, 1, op.d_out)))


class _ServedFeatures(Readout):
    """`readouts.Features`, without copying the SAE for each request."""

    def __init__(self, hook: str, op: ReadoutOp) -> None:
        super().__init__(hook)
        self._op = op

    def _lowered(self, info: ModelInfo) -> ReadoutOp:
        return self._op


def _load_preset(path: str) -> EditHooks:
    hooks = edits.load(path)
    if any(isinstance(edit, edits.PerPrompt) for _, edit in hooks):
        raise ValueError(f"{path} holds a PerPrompt, and a preset edits every prompt alike. Save one for each.")
    return hooks


def _load_sae(folder: Path) -> tuple[ReadoutOp, str | None]:
    """Its encoder, and the hook that it says it reads."""
    if not (folder / "cfg.json").is_file():
        raise FileNotFoundError(f"{folder} has no cfg.json. --sae takes a folder that SAELens or sparsify saved.")
    sae: Any
    if (folder / "sae.safetensors").is_file():
        from sparsify import SparseCoder

        sae, hook = SparseCoder.load_from_disk(folder, device="cpu"), None
    else:
        from sae_lens import SAE

        sae = SAE.load_from_disk(folder, device="cpu")
        hook = sae.cfg.metadata.hook_name
    op = as_readout(sae, top_k=1)
    if not isinstance(op, ReadoutOp) or op.weights is None:
        raise ValueError(f"The engine cannot run the encoder in {folder}. Use readouts.Features on a connected bridge.")
    return replace(op, weights=replace(op.weights, key=SERVED + op.weights.key)), hook
