"""Taking up a harvest that was cut short, if the rest would be as its beginning is."""

import warnings
from collections.abc import Iterator
from itertools import chain, islice
from pathlib import Path

import msgspec

from .corpus.prompts import RowPrompt
from .harvester import Harvester
from .storage.manifest import MANIFEST, Manifest, Settings
from .storage.provenance import EMBEDDING_RULE
from .storage.shards import digest_of_prompts

_NEW_FOLDER = "Use the same as before to resume it, or harvest to a new folder."
# How the names of architectures begin that had other values than Hugging Face's up to release 0.2.
_MENDED = ("Apertus", "Cohere2", "Zamba2")
_MENDED_ON_THE_CPU = ("Ernie4_5_Moe", "Lfm2", "MiniMaxM2")


def resumed(folder: Path, wanted: Manifest, harvester: Harvester) -> Manifest:
    """The folder's own manifest, or `wanted` where it has no shard yet."""
    if not (folder / MANIFEST).exists():
        return wanted
    found = Manifest.load(folder)
    if not found.shards:
        return wanted
    if not found.complete and found.settings.too_long == "refuse":
        # No written prompt was too long, so choosing what to do with such prompts changes none of them.
        found.settings.too_long = wanted.settings.too_long
    if found.settings.digests.get("overlay") == wanted.settings.digests["overlay"]:
        # A later release may ship the same overlay under the family's own name.
        found.settings.engine["overlay"] = wanted.settings.engine["overlay"]
    _refuse_mended_values(folder, found, harvester)
    _refuse_other_settings(folder, found.settings, wanted.settings)
    if found.input_sha256 and wanted.input_sha256 and found.input_sha256 != wanted.input_sha256:
        raise ValueError(f"{folder} holds a harvest of another input. {_NEW_FOLDER}")
    if found.settings.digests:
        _refuse_other_digests(folder, found.settings.digests, wanted.settings.digests | harvester.read_checkpoint())
    n_unchecked = sum(shard.xxh128 is None for shard in found.shards)
    if n_unchecked:
        warnings.warn(
            f"{n_unchecked:,} shards in {folder} were written without checksums. Their tokens are checked, but not "
            "their activations, and their checkpoint only by samples.",
            stacklevel=4,
        )
    if wanted.input_sha256 or not found.complete:
        found.input_sha256 = wanted.input_sha256
    return found


def unwritten(prompts: Iterator[RowPrompt], manifest: Manifest, folder: Path) -> Iterator[RowPrompt]:
    """The prompts after those on disk, which must be the very ones that the input begins with."""
    for shard in manifest.shards:
        again = list(islice(prompts, shard.n_prompts))
        if not again or digest_of_prompts(again) != shard.prompts_sha256:
            raise ValueError(f"{folder} holds a harvest of another input or tokenizer: see {shard.file}. {_NEW_FOLDER}")
    following = list(islice(prompts, 1))
    if following and manifest.complete:
        raise ValueError(f"{folder} holds a finished harvest of another input, which was shorter. {_NEW_FOLDER}")
    if not following and not manifest.shards:
        raise ValueError("There is nothing to harvest: the input is empty, or every row of it was skipped.")
    return chain(following, prompts)


def _refuse_mended_values(folder: Path, found: Manifest, harvester: Harvester) -> None:
    cfg = harvester.tokenization.text.cfg
    mended = _MENDED + _MENDED_ON_THE_CPU * (str(cfg.device) == "cpu")
    if found.written_by.startswith(("0.1.", "0.2.")) and cfg.architecture.startswith(mended):
        raise ValueError(
            f"Release {found.written_by} began {folder}, and ran this family otherwise than Hugging Face does. "
            "The rest would have other values, so harvest to a new folder."
        )


def _refuse_other_settings(folder: Path, found: Settings, wanted: Settings) -> None:
    before = msgspec.to_builtins(found)
    now = msgspec.to_builtins(wanted)
    del now["digests"]
    changes = [f"{key} was {before[key]!r} and is now {now[key]!r}" for key in now if before[key] != now[key]]
    if changes:
        raise ValueError(f"{folder} holds a harvest with other settings: {'; '.join(changes)}. {_NEW_FOLDER}")
    if EMBEDDING_RULE in wanted.digests and EMBEDDING_RULE not in found.digests:
        raise ValueError(
            f"An earlier release began {folder}, in which an edit at hook_embed missed this model's per-layer "
            "embeddings. Its values are wrong, so harvest to a new folder."
        )


def _refuse_other_digests(folder: Path, found: dict[str, str], wanted: dict[str, str]) -> None:
    changed = [key for key in found | wanted if found.get(key) != wanted.get(key)]
    if changed:
        raise ValueError(
            f"{folder} holds a harvest with other settings: the {' and the '.join(changed)} changed. {_NEW_FOLDER}"
        )
