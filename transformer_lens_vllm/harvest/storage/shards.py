"""Writing shards beside the engine's work.

The safetensors library writes only tensors that are whole in memory. A shard's prompts are known before they run, and
so is its layout, which lets each batch go from its capture buffer straight to its place in the file.
"""

import hashlib
import json
import os
import struct
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from math import prod
from pathlib import Path
from secrets import token_hex
from typing import Self

import torch
from safetensors import SafetensorError, safe_open

from ..._utils.digests import file_digest, in_threads
from ..._utils.tensors import dtype_named, raw_bytes
from ..batches import ActivationBatch
from ..corpus.prompts import RowPrompt
from .manifest import PARTIAL, Manifest, Settings, Shard, remove_partial_shards, shard_name

INDEX = ("token_ids", "offsets", "rows")
# Beside those, where only chosen tokens are kept.
POSITION = "position"
_DTYPES = {"float32": "F32", "float16": "F16", "bfloat16": "BF16", "int64": "I64", "int32": "I32"}
# Batches that may wait for the disk, and shards that may wait to be synced, before the engine has to wait too.
_PENDING_BATCHES = 4
_PENDING_SHARDS = 2


def index_of(prompts: list[RowPrompt]) -> dict[str, torch.Tensor]:
    batch = ActivationBatch.of(prompts, {})
    index = {name: getattr(batch, name) for name in INDEX}
    return index if batch.positions is None else index | {POSITION: batch.positions}


def digest_of_prompts(prompts: list[RowPrompt]) -> str:
    """Of all their tokens, of which ones are kept, and of their images."""
    whole = digest_of(index_of([prompt._replace(chosen=None) for prompt in prompts]))
    flags = b"".join(prompt.chosen.tobytes() for prompt in prompts if prompt.chosen is not None)
    flags += "".join(tile.digest for prompt in prompts for tile in prompt.tiles).encode()
    return hashlib.sha256(whole.encode() + flags).hexdigest() if flags else whole


def digest_of(index: dict[str, torch.Tensor]) -> str:
    return hashlib.sha256(b"".join(raw_bytes(index[name]) for name in INDEX)).hexdigest()


def verify_shard(folder: Path, shard: Shard) -> None:
    path = folder / shard.file
    if shard.xxh128 is not None:
        is_intact = file_digest(path) == shard.xxh128
    else:
        try:
            with safe_open(path, framework="pt") as file:
                is_intact = digest_of({name: file.get_tensor(name) for name in INDEX}) == shard.prompts_sha256
        except SafetensorError:
            is_intact = False
    if not is_intact:
        raise ValueError(
            f"{path} is damaged, or is another shard under this name: it does not match its checksum in the manifest. "
            "Restore it, or harvest to a new folder."
        )


def verify_shards(folder: Path, shards: list[Shard]) -> None:
    in_threads(lambda shard: verify_shard(folder, shard), shards)


class OpenShard:
    """A shard's file while its batches arrive."""

    def __init__(self, path: Path, prompts: list[RowPrompt], settings: Settings) -> None:
        index = index_of(prompts)
        hooks = settings.hooks
        pooled = settings.pool is not None
        n_tokens = len(index["token_ids"])
        layout = {name: ([len(x)], "int64") for name, x in index.items()}
        layout |= {name: ([len(prompts) if pooled else n_tokens, *h.shape], h.dtype) for name, h in hooks.items()}
        entries = {}
        starts = {}
        size = 0
        # Widest first, so that every tensor is aligned for mapping.
        for name, (shape, dtype) in sorted(layout.items(), key=lambda item: -dtype_named(item[1][1]).itemsize):
            starts[name], size = size, size + prod(shape) * dtype_named(dtype).itemsize
            entries[name] = {"dtype": _DTYPES[dtype], "shape": shape, "data_offsets": [starts[name], size]}
        header = json.dumps(entries).encode()
        header += b" " * (-len(header) % 8)
        header = struct.pack("<Q", len(header)) + header

        # A replica that was given up on may still be writing the same shard.
        self.partial = path.with_name(f"{path.name}.{token_hex(4)}{PARTIAL}")
        self.record = Shard(path.name, len(prompts), n_tokens, len(header) + size, digest_of_prompts(prompts))
        self.prompts_left = len(prompts)
        self.writes: list[Future[None]] = []
        self._next = {name: len(header) + start for name, start in starts.items()}
        self.partial.write_bytes(header)
        self.write(self.place(index), sync=False)

    def place(self, tensors: dict[str, torch.Tensor]) -> list[tuple[int, torch.Tensor]]:
        pieces = [(self._next[name], x) for name, x in tensors.items()]
        for name, x in tensors.items():
            self._next[name] += x.nbytes
        return pieces

    def write(self, pieces: list[tuple[int, torch.Tensor]], sync: bool = True) -> None:
        with self.partial.open("r+b") as file:
            for start, x in pieces:
                file.seek(start)
                file.write(raw_bytes(x))
            if sync:
                # Or the disk would stand idle until the whole shard is in the page cache.
                file.flush()
                os.fdatasync(file.fileno())

    def add_checksum(self) -> None:
        for write in self.writes:
            write.result()
        self.record.xxh128 = file_digest(self.partial)


class ShardWriter:
    """Call `begin` with each shard's prompts, and `add` with its batches, both in order.

    `prepare` runs beside the engine, before the manifest lists a shard.
    """

    def __init__(self, folder: Path, manifest: Manifest, prepare: Callable[[], None]) -> None:
        self._folder = folder
        self._manifest = manifest
        self._n_begun = len(manifest.shards)
        self._open: deque[OpenShard] = deque()
        self._writers = ThreadPoolExecutor(_PENDING_BATCHES, "harvest-write")
        self._hashers = ThreadPoolExecutor(_PENDING_SHARDS, "harvest-hash")
        self._committer = ThreadPoolExecutor(1, "harvest-commit")
        self._writes: deque[Future[None]] = deque()
        self._commits: deque[Future[None]] = deque()
        self._last_commit = self._committer.submit(prepare)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, *exception: object) -> None:
        """Shards whose batches have all run are kept, even after an error."""
        self._writers.shutdown()
        self._hashers.shutdown()
        self._committer.shutdown()
        remove_partial_shards(self._folder)
        if kind is None:
            self._last_commit.result()

    def begin(self, prompts: list[RowPrompt]) -> None:
        self._open.append(OpenShard(self._folder / shard_name(self._n_begun), prompts, self._manifest.settings))
        self._n_begun += 1

    def add(self, batch: ActivationBatch) -> None:
        shard = self._open[0]
        _wait_for_room(self._writes, _PENDING_BATCHES)
        shard.writes.append(self._writers.submit(shard.write, shard.place(batch.activations)))
        self._writes.append(shard.writes[-1])
        shard.prompts_left -= len(batch.rows)
        if not shard.prompts_left:
            _wait_for_room(self._commits, _PENDING_SHARDS)
            whole = self._hashers.submit(self._open.popleft().add_checksum)
            self._last_commit = self._committer.submit(self._commit, shard, whole, self._last_commit)
            self._commits.append(self._last_commit)

    def _commit(self, shard: OpenShard, whole: Future[None], previous: Future[None]) -> None:
        # A shard that failed must stop those after it, or the harvest would have a gap.
        previous.result()
        whole.result()
        self._manifest.add(shard.record, shard.partial)


def _wait_for_room(pending: deque[Future[None]], most: int) -> None:
    while pending and (len(pending) >= most or pending[0].done()):
        pending.popleft().result()
