"""Describing a harvest's model and input, so that a different one is noticed on resuming."""

import hashlib
import random
from collections.abc import Iterable, Sized
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from huggingface_hub import try_to_load_from_cache

from ..edits import Edit
from ..lens.hooks import Attached
from ..plan.wire import dtype_name, raw_bytes
from .inputs import Texts
from .manifest import Settings
from .prompts import Tokenization
from .rows import Blank, RowError, checked_kind, rows_of
from .stream import Stream

_SAMPLE_ROWS = 256
_WINDOWS, _WINDOW_BYTES = 64, 4096


def settings_of(stream: Stream, tokenization: Tokenization) -> Settings:
    engine = stream.lens.engine
    model, name = engine.config.model_config, stream.lens.cfg.model_name
    folder = Path(name).resolve() if Path(name).is_dir() else None
    options = {
        "overlay": engine.catalogue.overlay.name,
        "quantization": model.quantization,
        "kv_cache_dtype": engine.config.cache_config.cache_dtype,
        "hf_overrides": getattr(model.hf_overrides, "__qualname__", model.hf_overrides),
        "random_weights": engine.config.load_config.load_format == "dummy",
    }
    return Settings(
        model=folder.name if folder else name,
        revision=_fingerprint(folder) if folder else _commit(name, model.revision),
        dtype=dtype_name(model.dtype),
        engine={key: str(value) for key, value in options.items() if value and value != "auto"},
        hooks=stream.hooks,
        processing=asdict(stream.lens.processing),
        edits=list(map(_describe, stream.attached)),
        pool=stream.pool,
        pack=tokenization.pack,
        max_length=tokenization.max_length,
        too_long=tokenization.too_long,
        prepend_bos=tokenization.prepend_bos,
    )


def _commit(name: str, revision: str | None) -> str | None:
    """The hub's cache keeps each file in a folder that is named after its commit."""
    cached = try_to_load_from_cache(name, "config.json", revision=revision)
    return Path(cached).parent.name if isinstance(cached, str) else revision


def _fingerprint(folder: Path) -> str:
    """Of evenly spaced samples of a checkpoint, because reading all of a large one takes minutes."""
    digest = hashlib.sha256()
    for path in sorted(folder.iterdir()):
        if path.name == "config.json" or path.suffix in (".safetensors", ".bin", ".pt"):
            size = path.stat().st_size
            with path.open("rb") as file:
                for start in range(0, size, max(size // _WINDOWS, _WINDOW_BYTES)):
                    file.seek(start)
                    digest.update(file.read(_WINDOW_BYTES))
    return f"files-{digest.hexdigest()[:32]}"


def _describe(hook: Attached) -> str:
    edit = hook.function
    if not isinstance(edit, Edit):
        raise ValueError(
            f"A Python hook is attached to {hook.point.name}, and a manifest cannot record what it does. "
            "Detach it, use `edits`, or stream with iter_activations."
        )
    value = hashlib.sha256(raw_bytes(edit.value.detach().cpu().float().contiguous())).hexdigest()[:32]
    return f"{hook.site}: {edit.kind} {tuple(edit.value.shape)} {value} scale={edit.scale} positions={edit.positions}"


@dataclass(frozen=True)
class Survey:
    sha256: str
    # Estimates, from a sample of the rows.
    n_prompts: int
    n_tokens: int


def survey(texts: Iterable[Any], tokenization: Tokenization) -> Survey | None:
    """A first pass over an input that can be read twice."""
    texts = rows_of(texts)
    if not (isinstance(texts, Sized) or (isinstance(texts, Texts) and texts.is_local)) or _is_iterator(texts):
        return None
    digest, choose, n_rows = hashlib.sha256(), random.Random(0), 0
    sample: list[Any] = []
    for n_rows, row in enumerate(texts, start=1):
        if row is not Blank.ROW:
            checked_kind(n_rows - 1, row)
        digest.update(repr(row.tolist() if hasattr(row, "tolist") else row).encode() + b"\n")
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
    return Survey(digest.hexdigest(), round(len(lengths) * scale), round(sum(lengths) * scale))


def _is_iterator(texts: object) -> bool:
    # A progress bar around a generator has a length too.
    return hasattr(getattr(texts, "iterable", texts), "__next__")
