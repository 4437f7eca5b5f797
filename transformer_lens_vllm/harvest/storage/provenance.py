"""Describing a harvest's model and settings, so that different ones are noticed on resuming."""

import hashlib
import json
import re
import time
import warnings
from collections.abc import Callable, Iterator
from dataclasses import asdict, is_dataclass
from pathlib import Path

import torch
from huggingface_hub import try_to_load_from_cache
from xxhash import xxh3_128

from ..._utils.digests import digest, in_threads, remembered_digest
from ..._utils.tensors import raw_bytes
from ...edits.kinds import Edit, MaskAttention, is_plain
from ...lens.hooks.registry import AttachedHook
from ...lens.jobs.readouts import BoundReadout
from ...lens.saes.attached import AttachedSAE
from ...lens.weights.edit_log import EditLog
from ...protocol.model_info import CheckpointIdentity, ModelInfo
from ...protocol.overlay import Overlay
from ...protocol.readouts import ReadoutOp, ReadoutWeights
from ...protocol.sites import EMBED, block_site
from ...readouts.encoders import CopiedSAE
from ..corpus.tokenization import Tokenization
from ..stream import ActivationStream
from .manifest import Settings
from .shards import INDEX

# Names that a shard or a harvest's item already has.
_RESERVED = frozenset([*INDEX, "row", "token_id", "position", "__metadata__"])
# Among the digests of a harvest whose SAEs may have other values than release 0.2 gave them.
FEATURES_RULE = "features_rule"
# Among those of a harvest whose edit of the embedding reaches per-layer embeddings, as it did not up to that release.
EMBEDDING_RULE = "embedding_rule"
_WINDOWS, _WINDOW_BYTES = 64, 4096
# Weights, configs and code. The tokenizer's effect is in each shard's token ids, and a trainer's state has none.
_MODEL_FILE = re.compile(
    r"(?!(tokenizer|generation)_config|optimizer|scheduler|scaler|rng_state|training_args)"
    r".*(\.(safetensors|bin|pt|pth|gguf|py|index\.json)|config\.json)|params\.json"
)


def settings_of(stream: ActivationStream, tokenization: Tokenization) -> Settings:
    context = stream.context
    info = stream.context.info
    model, revision = _name_and_revision(info)
    digests = {"overlay": _overlay_digest(info.overlay)}
    if info.provenance.has_own_config:
        config = {
            key: x for key, x in context.backend.hf_config.to_diff_dict().items() if key != "transformers_version"
        }
        digests["config"] = digest(json.dumps(config, sort_keys=True, default=str))
    if tokenization.chat_template_kwargs:
        digests["chat_template_kwargs"] = digest(
            json.dumps(tokenization.chat_template_kwargs, sort_keys=True, default=str)
        )
    if stream.readouts:
        digests["readouts"] = digest(json.dumps(sorted(map(_describe_readout, stream.readouts))))
    if stream.differs_from_0_2:
        digests[FEATURES_RULE] = "2"
    edits_embedding = any(hook.site == EMBED for hook in stream.attached)
    if edits_embedding and block_site(0, "hook_per_layer_out") in info.sites:
        digests[EMBEDDING_RULE] = "2"
    engine = {"overlay": info.overlay.name, **info.provenance.options}
    for location, adapter_digest in context.adapter_digests.items():
        # As of the model, a folder's own name, so that it may move.
        engine["lora"] = Path(location).resolve().name if Path(location).expanduser().is_dir() else location
        digests["lora"] = adapter_digest
    return Settings(
        model=model,
        revision=revision,
        dtype=info.dtype,
        engine=engine,
        hooks=stream.hooks,
        # Early harvests do not name this flag.
        processing={
            flag: on
            for flag, on in asdict(context.processing).items()
            if on or flag != "refactor_factored_attn_matrices"
        },
        edits=[*_edited_weights(context.weights.edit_log), *map(_describe, stream.attached)],
        pool=stream.pool,
        pack=tokenization.pack,
        max_length=tokenization.max_length,
        too_long=tokenization.too_long,
        prepend_bos=tokenization.prepend_bos,
        positions=None if tokenization.choice.positions is None else repr(tokenization.choice.positions),
        digests=digests,
    )


def _overlay_digest(overlay: Overlay) -> str:
    # Without the defaults, so that a convention which a later release adds changes no digest.
    conventions = overlay.conventions.without_defaults()
    return digest(json.dumps([overlay.model, overlay.block, conventions], sort_keys=True))


def checkpoint_identity(info: ModelInfo) -> CheckpointIdentity:
    """It reads all of a local checkpoint."""
    return CheckpointIdentity(*_name_and_revision(info), checkpoint_digest(info)())


def _name_and_revision(info: ModelInfo) -> tuple[str, str | None]:
    known = info.provenance.checkpoint
    if known:
        return known.model, known.revision
    folder = Path(info.name).resolve()
    if folder.is_dir():
        return folder.name, _fingerprint(folder)
    return info.name, _commit(info.name, info.provenance.revision)


def checkpoint_digest(info: ModelInfo) -> Callable[[], dict[str, str]]:
    """A function that reads all of a local checkpoint, which can take minutes, and gives its entry of `digests`."""
    if info.provenance.checkpoint:
        return info.provenance.checkpoint.digests.copy
    folder = Path(info.name).absolute()
    if not folder.is_dir():
        return dict
    paths = sorted(path for path in folder.iterdir() if _MODEL_FILE.fullmatch(path.name) and path.is_file())
    booted = info.provenance.booted_ns
    newer = [path for path in paths if booted < path.stat().st_mtime_ns <= time.time_ns()]
    if newer:
        warnings.warn(
            f"{newer[0]} was saved after this bridge loaded the model, so no other bridge can resume this harvest. "
            "To use the saved model, boot again.",
            stacklevel=4,
        )
        return lambda: {"checkpoint": f"unknown-{booted}"}
    names = [path.name for path in paths]
    return lambda: {"checkpoint": digest(json.dumps([names, in_threads(remembered_digest, paths)]))}


def _commit(name: str, revision: str | None) -> str | None:
    """The hub's cache keeps each file in a folder that is named after its commit."""
    cached = (try_to_load_from_cache(name, file, revision=revision) for file in ("config.json", "params.json"))
    return next((Path(path).parent.name for path in cached if isinstance(path, str)), revision)


def _fingerprint(folder: Path) -> str:
    """Of evenly spaced samples. It is all that early harvests know of their checkpoint, so it must stay as it is."""
    sampled = hashlib.sha256()
    for path in sorted(folder.iterdir()):
        if path.name == "config.json" or path.suffix in (".safetensors", ".bin", ".pt"):
            size = path.stat().st_size
            with path.open("rb") as file:
                for start in range(0, size, max(size // _WINDOWS, _WINDOW_BYTES)):
                    file.seek(start)
                    sampled.update(file.read(_WINDOW_BYTES))
    return f"files-{sampled.hexdigest()[:32]}"


def _edited_weights(edit_log: EditLog) -> Iterator[str]:
    for name in sorted(edit_log.edited):
        raw = edit_log.raw(name)
        if raw is not None:
            value = xxh3_128(raw_bytes(raw.cpu().float().contiguous())).hexdigest()
            kind = "processed weight" if name.rpartition(".")[0] in edit_log.uncentred else "weight"
            yield f"{name}: edited {kind} {value}"


def _describe(hook: AttachedHook) -> str:
    edit = hook.function
    if isinstance(edit, AttachedSAE):
        raise ValueError(
            f"An SAE is attached to {edit.hook_name}, and a manifest cannot record what it does. "
            "Call bridge.reset_saes(), or stream with iter_activations."
        )
    if not (isinstance(edit, Edit) and is_plain(edit)):
        raise ValueError(
            f"A Python hook is attached to {hook.point.name}, and a manifest cannot record what it does. "
            "Detach it, use `edits`, or stream with iter_activations."
        )
    if isinstance(edit, MaskAttention):
        return f"{hook.site}: {edit!r}"
    value, *directions = (
        hashlib.sha256(raw_bytes(x.detach().cpu().float().contiguous())).hexdigest()[:32]
        for x in (edit.value, *edit.directions())
    )
    where = f"positions={edit.positions}" + (f" part={edit.part}" if edit.part else "")
    if edit.bounds or edit.conditions:
        levels = [*(edit.bounds or ())[1:], *(each.above for each in edit.conditions)]
        where += f" along={directions} levels={levels}"
    return f"{hook.site}: {edit.kind} {tuple(edit.value.shape)} {value} scale={edit.scale} {where}"


def _describe_readout(readout: BoundReadout) -> str:
    op = readout.op
    taken = _RESERVED.intersection(readout.names.values())
    if taken:
        raise ValueError(f"A harvest has its own {min(taken)!r}. Give that readout another name.")
    if isinstance(op, ReadoutOp):
        return f"{readout.name} {readout.site}: {_describe_op(op)}"
    if isinstance(op.sae, CopiedSAE):
        return f"{readout.name} {readout.site}: {_describe_op(op.sae.op)} head={op.head}"
    if not isinstance(op.sae, torch.nn.Module):
        raise ValueError(
            f"The encoder of readout {readout.name!r} is no torch module, so a manifest cannot record its weights. "
            "Make it one, or stream with iter_activations."
        )
    weights = ReadoutWeights.of({name: x.cpu().contiguous() for name, x in op.sae.state_dict().items()})
    config = getattr(op.sae, "cfg", None)
    # Anything else may print its address.
    settings = config if is_dataclass(config) else None
    return f"{readout.name} {readout.site}: {type(op.sae).__qualname__} {weights.key} {settings}"


def _describe_op(op: ReadoutOp) -> str:
    return f"{op.kind} {op.weights and op.weights.key} {op.n_active}"
