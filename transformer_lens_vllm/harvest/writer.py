"""Harvesting to a folder."""

import errno
import shutil
import sys
import warnings
from collections.abc import Iterable
from functools import partial
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout
from tqdm.auto import tqdm

from .._utils.checks import check_int
from .._utils.hints import readable_bytes
from .._utils.version import __version__
from .corpus.prompts import RowPrompt, grouped
from .corpus.survey import Survey, survey
from .harvester import Harvester
from .resuming import resumed, unwritten
from .storage.manifest import FORMAT_WITH_POSITIONS, LOCK, Manifest, check_folder
from .storage.reader import Harvest
from .storage.shards import verify_shards

_SHARD_BYTES = 512 * 2**20
# A shard's prompts are tokenized before its first batch runs.
_SHARD_TOKENS = 2**18
_SHARD_PIXEL_BYTES = 2**30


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
            manifest = resumed(folder, wanted, harvester)
            prompts = unwritten(tokenization.prompts(texts), manifest, folder)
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
