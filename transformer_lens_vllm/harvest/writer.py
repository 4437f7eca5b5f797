"""Harvesting to a folder, and taking up a harvest that was cut short."""

import errno
import shutil
import sys
import warnings
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import Any

import msgspec
from filelock import FileLock, Timeout
from tqdm.auto import tqdm

from .._utils.checks import check_int
from .._utils.hints import readable_bytes
from .._utils.version import __version__
from .corpus.prompts import RowPrompt, grouped
from .corpus.survey import Survey, survey
from .harvester import Harvester
from .storage.manifest import FORMAT_WITH_POSITIONS, LOCK, MANIFEST, Manifest, check_folder
from .storage.provenance import EMBEDDING_RULE
from .storage.reader import Harvest
from .storage.shards import digest_of_prompts, verify_shards

_SHARD_BYTES = 512 * 2**20
# A shard's prompts are tokenized before its first batch runs.
_SHARD_TOKENS = 2**18
_SHARD_PIXEL_BYTES = 2**30
_NEW_FOLDER = "Use the same as before to resume it, or harvest to a new folder."


def write_harvest(
    harvester: Harvester, texts: Iterable[Any], folder: Path, shard_tokens: int | None, verbose: bool
) -> Harvest:
    settings = harvester.settings
    batching = harvester.batching
    tokenization = harvester.tokenization
    if shard_tokens is None:
        fitting = _SHARD_TOKENS if settings.pool else min(_SHARD_TOKENS, _SHARD_BYTES // batching.entry_bytes)
        shard_tokens = max(fitting, batching.n_tokens)
    shard_tokens = check_int("shard_tokens", shard_tokens, 1)
    batching = batching._replace(n_tokens=min(batching.n_tokens, shard_tokens))
    check_folder(folder)
    seen = survey(texts, tokenization)
    wanted = Manifest(written_by=__version__, settings=settings, input_sha256=seen.sha256 if seen else None)
    if settings.positions is not None:
        wanted.format = FORMAT_WITH_POSITIONS
    folder.mkdir(parents=True, exist_ok=True)
    try:
        with FileLock(folder / LOCK, timeout=0):
            manifest = _resumed(folder, wanted, harvester.read_checkpoint)
            prompts = _unwritten(tokenization.prompts(texts), manifest, folder)
            verify_shards(folder, manifest.shards)
            if not manifest.complete:
                plans = grouped(batching.batches(prompts), partial(_size, shard_tokens), shard_tokens, shard_tokens)
                with _progress_bar(batching.entry_bytes, manifest, seen, folder, verbose) as bar:
                    manifest.save(folder)
                    harvester.write(plans, manifest, folder, bar.update)
                    bar.total = bar.n
                manifest.complete = True
                manifest.save(folder)
    except Timeout:
        raise RuntimeError(f"Another harvest is writing to {folder}. Wait for it, or use a new folder.") from None
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise
        raise OSError(
            error.errno, f"{error.strerror}: {folder}. Finished shards are safe. Make room, and run this again."
        ) from None
    return Harvest(folder)


def _resumed(folder: Path, wanted: Manifest, read_checkpoint: Callable[[], dict[str, str]]) -> Manifest:
    if not (folder / MANIFEST).exists() or not (found := Manifest.load(folder)).shards:
        return wanted
    if not found.complete and found.settings.too_long == "refuse":
        # No written prompt was too long, so choosing what to do with such prompts changes none of them.
        found.settings.too_long = wanted.settings.too_long
    before = msgspec.to_builtins(found.settings)
    now = msgspec.to_builtins(wanted.settings)
    del now["digests"]
    if changes := [f"{key} was {before[key]!r} and is now {now[key]!r}" for key in now if before[key] != now[key]]:
        raise ValueError(f"{folder} holds a harvest with other settings: {'; '.join(changes)}. {_NEW_FOLDER}")
    if found.input_sha256 and wanted.input_sha256 and found.input_sha256 != wanted.input_sha256:
        raise ValueError(f"{folder} holds a harvest of another input. {_NEW_FOLDER}")
    if EMBEDDING_RULE in wanted.settings.digests.keys() - found.settings.digests.keys():
        raise ValueError(
            f"An earlier release began {folder}, in which an edit at hook_embed missed this model's per-layer "
            "embeddings. Its values are wrong, so harvest to a new folder."
        )
    if recorded := found.settings.digests:
        digests = wanted.settings.digests | read_checkpoint()
        if changed := [key for key in recorded | digests if recorded.get(key) != digests.get(key)]:
            raise ValueError(
                f"{folder} holds a harvest with other settings: the {' and the '.join(changed)} changed. {_NEW_FOLDER}"
            )
    if unchecked := sum(shard.xxh128 is None for shard in found.shards):
        warnings.warn(
            f"{unchecked:,} shards in {folder} were written without checksums. Their tokens are checked, but not their "
            "activations, and their checkpoint only by samples.",
            stacklevel=4,
        )
    found.input_sha256 = wanted.input_sha256 or (found.input_sha256 if found.complete else None)
    return found


def _unwritten(prompts: Iterator[RowPrompt], manifest: Manifest, folder: Path) -> Iterator[RowPrompt]:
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


def _progress_bar(entry_bytes: int, manifest: Manifest, seen: Survey | None, folder: Path, verbose: bool) -> tqdm:
    free = shutil.disk_usage(folder).free
    pool = manifest.settings.pool
    if seen is None:
        size = f"{readable_bytes(entry_bytes * 10**6)} for each million {'prompts' if pool else 'tokens'}"
    else:
        total = (seen.n_prompts if pool else seen.n_tokens) * entry_bytes + 8 * seen.n_tokens
        size = f"about {seen.n_tokens:,} tokens and {readable_bytes(total)}"
        if total - sum(shard.n_bytes for shard in manifest.shards) > free:
            warnings.warn(f"This harvest has {size}, and only {readable_bytes(free)} are free.", stacklevel=4)
    done = sum(shard.n_tokens for shard in manifest.shards)
    if verbose:
        resuming = f" Resuming after {done:,} tokens." if done else ""
        print(f"Harvesting {size} to {folder}, where {readable_bytes(free)} are free.{resuming}", file=sys.stderr)
    return tqdm(total=seen and seen.n_tokens, initial=done, unit="token", unit_scale=True, disable=not verbose)


def _size(shard_tokens: int, batch: list[RowPrompt]) -> int:
    """In tokens. A shard's images wait in memory, so they count too."""
    n_bytes = sum(each.tile.pixels.nbytes for prompt in batch for each in prompt.tiles)
    return max(sum(len(prompt.ids) for prompt in batch), shard_tokens * n_bytes // _SHARD_PIXEL_BYTES)
