"""The presets and SAEs that a server was started with, which requests name."""

from pathlib import Path
from typing import Any, NamedTuple

from msgspec.structs import replace

from ... import edits
from ..._utils.checks import check_int
from ..._utils.hints import nearest
from ...edits.files import EditHooks
from ...protocol.readouts import ReadoutOp, ReadoutWeights
from ...readouts import Features, Readout
from ...readouts.encoders import Encoder, as_readout, centring
from ...readouts.training import Training
from ..settings import ServerSettings

# Before the keys of the weights that all users share. A user's own are hexadecimal.
SERVED = "served/"


class Catalogue:
    """It reads its files when it is made, which needs no model."""

    def __init__(self, settings: ServerSettings) -> None:
        self.presets = {name: _load_preset(path) for name, path in settings.presets.items()}
        self.saes = {name: _load_sae(Path(folder).expanduser()) for name, folder in settings.saes.items()}

    def weights(self) -> dict[str, ReadoutWeights]:
        """The SAEs', by key. The engine's process has them too, so a job carries only the key."""
        encoders = [op for sae, _ in self.saes.values() for op in (sae.op, sae.centring) if op is not None]
        return {op.weights.key: op.weights for op in encoders if op.weights is not None}

    def features(self, name: str, hook: str | None, top_k: int) -> Readout:
        if name not in self.saes:
            raise ValueError(
                f"This server has no SAE {name!r}. SAEs are named at its start, with --sae NAME=FOLDER. "
                + nearest(name, self.saes)
            )
        sae, own_hook = self.saes[name]
        if hook is None:
            hook = own_hook
        if hook is None:
            raise ValueError(f"The SAE {name!r} does not say which hook it reads. Give the readout a `hook`.")
        return _ServedFeatures(hook, sae, check_int("top_k", top_k, 1, sae.op.d_out))


class _ServedSAE(NamedTuple):
    """An encoder, and what its config says of its input."""

    op: ReadoutOp
    # If it was trained on a centred stream, the encoder that centres a raw one.
    centring: ReadoutOp | None
    training: Training


class _ServedFeatures(Features):
    """`readouts.Features`, without copying the SAE for each request."""

    def __init__(self, hook: str, sae: _ServedSAE, top_k: int) -> None:
        Readout.__init__(self, hook)
        self._training = sae.training
        self._encoder = replace(sae.op, top_k=top_k)
        if sae.centring is not None:
            self._centring = replace(sae.centring, top_k=top_k)


def _load_preset(path: str) -> EditHooks:
    hooks = edits.load(path)
    if any(isinstance(edit, edits.PerPrompt) for _, edit in hooks):
        raise ValueError(f"{path} holds a PerPrompt, and a preset edits every prompt alike. Save one for each.")
    return hooks


def _load_sae(folder: Path) -> tuple[_ServedSAE, str | None]:
    """The SAE, and the hook that it says it reads."""
    if not (folder / "cfg.json").is_file():
        raise FileNotFoundError(f"{folder} has no cfg.json. --sae takes a folder that SAELens or sparsify saved.")
    sae: Any
    if (folder / "sae.safetensors").is_file():
        from sparsify import SparseCoder

        sae = SparseCoder.load_from_disk(folder, device="cpu")
        hook = None
    else:
        from sae_lens import SAE

        sae = SAE.load_from_disk(folder, device="cpu")
        hook = sae.cfg.metadata.hook_name
    op = as_readout(sae, top_k=1)
    training = Training.of(sae)
    if not isinstance(op, ReadoutOp) or training.head is not None:
        raise ValueError(f"The engine cannot run the encoder in {folder}. Use readouts.Features on a connected bridge.")
    centred = _shared(centring(op)) if training.steps.get("center_writing_weights") else None
    return _ServedSAE(_shared(op), centred, training), hook


def _shared(op: Encoder) -> ReadoutOp:
    assert isinstance(op, ReadoutOp) and op.weights is not None
    return replace(op, weights=replace(op.weights, key=SERVED + op.weights.key))
