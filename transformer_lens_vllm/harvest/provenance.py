"""Describing a harvest's model and input, so that a different one is noticed on resuming."""

import hashlib
import json
import random
import re
import time
import warnings
from collections.abc import Callable, Iterable, Sized
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import msgspec
from huggingface_hub import try_to_load_from_cache

from .._utils.tensors import raw_bytes
from ..edits import Edit
from ..lens.hooks.registry import AttachedHook
from ..protocol.overlay import Conventions, Overlay
from .digests import digest, in_threads, remembered_digest
from .inputs import Texts
from .manifest import Settings
from .rows import Blank, RowError, checked_kind, rows_of
from .stream import ActivationStream
from .tokenization import Tokenization

_SAMPLE_ROWS = 256
_WINDOWS, _WINDOW_BYTES = 64, 4096
# Weights, configs and code. The tokenizer's effect is in each shard's token ids, and a trainer's state has none.
_MODEL_FILE = re.compile(
    r"(?!(tokenizer|generation)_config|optimizer|scheduler|scaler|rng_state|training_args)"
    r".*(\.(safetensors|bin|pt|pth|gguf|py|index\.json)|config\.json)|params\.json"
)


def settings_of(stream: ActivationStream, tokenization: Tokenization) -> Settings:
    context, info = stream.context, stream.context.info
    name = context.cfg.model_name
    folder = Path(name).resolve() if Path(name).is_dir() else None
    digests = {"overlay": _overlay_digest(info.overlay)}
    if info.provenance.has_own_config:
        config = {
            key: x for key, x in context.backend.hf_config.to_diff_dict().items() if key != "transformers_version"
        }
        digests["config"] = digest(json.dumps(config, sort_keys=True, default=str))
    return Settings(
        model=folder.name if folder else name,
        revision=_fingerprint(folder) if folder else _commit(name, info.provenance.revision),
        dtype=info.dtype,
        engine={"overlay": info.overlay.name, **info.provenance.options},
        hooks=stream.hooks,
        processing=asdict(stream.context.processing),
        edits=list(map(_describe, stream.attached)),
        pool=stream.pool,
        pack=tokenization.pack,
        max_length=tokenization.max_length,
        too_long=tokenization.too_long,
        prepend_bos=tokenization.prepend_bos,
        digests=digests,
    )


def _overlay_digest(overlay: Overlay) -> str:
    # Without the defaults, so that a convention which a later release adds changes no digest.
    usual = msgspec.to_builtins(Conventions())
    conventions = {key: x for key, x in msgspec.to_builtins(overlay.conventions).items() if x != usual[key]}
    return digest(json.dumps([overlay.model, overlay.block, conventions], sort_keys=True))


def checkpoint_digest(stream: ActivationStream) -> Callable[[], dict[str, str]]:
    """A function that reads all of a local checkpoint, which can take minutes, and gives its entry of `digests`."""
    folder = Path(stream.context.cfg.model_name).absolute()
    if not folder.is_dir():
        return dict
    paths = sorted(path for path in folder.iterdir() if _MODEL_FILE.fullmatch(path.name) and path.is_file())
    booted = stream.context.info.provenance.booted_ns
    if newer := [path for path in paths if booted < path.stat().st_mtime_ns <= time.time_ns()]:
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
    cached = try_to_load_from_cache(name, "config.json", revision=revision)
    return Path(cached).parent.name if isinstance(cached, str) else revision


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


def _describe(hook: AttachedHook) -> str:
    edit = hook.function
    if not isinstance(edit, Edit) or any(
        getattr(type(edit), name) is not getattr(Edit, name) for name in ("__call__", "resolve", "arranged")
    ):
        raise ValueError(
            f"A Python hook is attached to {hook.point.name}, and a manifest cannot record what it does. "
            "Detach it, use `edits`, or stream with iter_activations."
        )
    value = hashlib.sha256(raw_bytes(edit.value.detach().cpu().float().contiguous())).hexdigest()[:32]
    where = f"positions={edit.positions}" + (f" part={edit.part}" if edit.part else "")
    return f"{hook.site}: {edit.kind} {tuple(edit.value.shape)} {value} scale={edit.scale} {where}"


@dataclass(frozen=True)
class Survey:
    """What a first pass found out about an input."""

    sha256: str
    # Estimates, from a sample of the rows.
    n_prompts: int
    n_tokens: int


def survey(texts: Iterable[Any], tokenization: Tokenization) -> Survey | None:
    """A first pass over an input that can be read twice."""
    texts = rows_of(texts)
    if not (isinstance(texts, Sized) or (isinstance(texts, Texts) and texts.is_local)) or _is_iterator(texts):
        return None
    whole, choose, n_rows = hashlib.sha256(), random.Random(0), 0
    sample: list[Any] = []
    for n_rows, row in enumerate(texts, start=1):
        if row is not Blank.ROW:
            checked_kind(n_rows - 1, row)
        whole.update(repr(row.tolist() if hasattr(row, "tolist") else row).encode() + b"\n")
        if len(sample) < _SAMPLE_ROWS:
            sample.append(row)
        elif (place := choose.randrange(n_rows)) < _SAMPLE_ROWS:
            sample[place] = row
    lenient = tokenization
    if tokenization.too_long == "refuse" and not tokenization.pack:
        lenient = replace(tokenization, too_long="truncate")
    try:
        lengths = [len(prompt.ids) for prompt in lenient.prompts(row for row in sample if row is not Blank.ROW)]
    except RowError:
        # The sample has lost its row numbers. Reading in order finds the first bad row, before anything is written.
        for _ in tokenization.prompts(texts):
            pass
        raise
    scale = n_rows / max(len(sample), 1)
    return Survey(whole.hexdigest(), round(len(lengths) * scale), round(sum(lengths) * scale))


def _is_iterator(texts: object) -> bool:
    # A progress bar around a generator has a length too.
    return hasattr(getattr(texts, "iterable", texts), "__next__")
