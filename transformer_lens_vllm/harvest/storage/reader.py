"""Reading a harvest. It needs neither the model nor vLLM."""

import mmap
import operator
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import safe_open
from torch import Tensor
from torch.utils.data import Dataset

from ..._utils.digests import in_threads
from ..._utils.tensors import dtype_named
from ..batches import ActivationBatch
from .manifest import Manifest
from .shards import INDEX, POSITION, verify_shard

# Linux allows a process about 65,000 mappings.
_MOST_MAPPED = 8192


class Harvest(Dataset[dict[str, Tensor]]):
    """A harvest on disk, as a memory-mapped dataset. It has an item for each token, or if pooled for each prompt.

    An item maps each hook's name to its activation, and "row" to the input's row. Unless the harvest was pooled, it
    also has the token's "token_id" and "position". A slice or a list of indices gives the same, stacked.

    Args:
        folder: Where `bridge.harvest` wrote it.
        allow_incomplete: Read the finished shards of an unfinished harvest.
        verify: Compare each shard with its checksum when it is first read.

    Raises:
        ValueError: The harvest is unfinished or damaged.

    Examples:
        >>> harvest = Harvest("out/")
        >>> for items in torch.utils.data.DataLoader(harvest, batch_size=4096, shuffle=True):
        ...     train(items["blocks.6.hook_resid_post"])
    """

    def __init__(self, folder: str | Path, allow_incomplete: bool = False, verify: bool = True) -> None:
        self.folder = Path(folder).expanduser().absolute()
        self.manifest = Manifest.load(self.folder)
        if not self.manifest.complete and not allow_incomplete:
            raise ValueError(
                f"The harvest in {folder} is not finished. Run it again to resume it, or pass allow_incomplete=True."
            )
        self._pooled = self.manifest.settings.pool is not None
        self._first_prompts = np.cumsum([0, *(shard.n_prompts for shard in self.manifest.shards)])
        first_tokens = np.cumsum([0, *(shard.n_tokens for shard in self.manifest.shards)])
        self._first_items = self._first_prompts if self._pooled else first_tokens
        self.hook_names = list(self.manifest.settings.hooks)
        self.n_prompts, self.n_tokens = int(self._first_prompts[-1]), int(first_tokens[-1])
        self._mapped: dict[int, ActivationBatch] = {}
        self._verifies = verify
        # Each shard's ctime when it was verified. Forked workers share this memory, so later epochs verify nothing.
        self._verified = np.frombuffer(mmap.mmap(-1, 8 * (len(self.manifest.shards) + 1)), np.int64)

    def __repr__(self) -> str:
        return f"Harvest({str(self.folder)!r}, {self.n_prompts:,} prompts, {self.n_tokens:,} tokens, {self.hook_names})"

    def __len__(self) -> int:
        return int(self._first_items[-1])

    def __getstate__(self) -> dict[str, Any]:
        # A DataLoader's workers map the files for themselves.
        return {**vars(self), "_mapped": {}}

    def __getitem__(self, index: int | slice | Sequence[int] | Tensor) -> dict[str, Tensor]:
        wanted = np.arange(*index.indices(len(self))) if isinstance(index, slice) else np.asarray(index)
        if wanted.size and wanted.dtype.kind not in "iu":
            raise TypeError(f"A harvest is indexed by integers or a slice, not {index!r}. Try harvest[:][name].")
        items = self._gather(_within(wanted.astype(np.int64).ravel(), len(self), "item"))
        return {name: x.view((*wanted.shape, *x.shape[1:])) for name, x in items.items()}

    def __getitems__(self, indices: list[int]) -> list[dict[str, Tensor]]:
        """A DataLoader fetches each batch through this, in one pass over the shards."""
        items = self[indices]
        return [dict(zip(items, values, strict=True)) for values in zip(*items.values(), strict=True)]

    def prompt(self, number: int) -> ActivationBatch:
        """One prompt's activations and tokens."""
        (number,) = _within(np.array([operator.index(number)]), self.n_prompts, "prompt").tolist()
        which = int(np.searchsorted(self._first_prompts, number, side="right")) - 1
        shard = self._shard(which)
        own = number - self._first_prompts[which]
        start, stop = shard.offsets[own : own + 2].tolist()
        entries = slice(own, own + 1) if self._pooled else slice(start, stop)
        activations = {name: x[entries].clone() for name, x in shard.activations.items()}
        ids = shard.token_ids[start:stop].clone()
        rows = shard.rows[own : own + 1].clone()
        positions = None if shard.positions is None else shard.positions[start:stop].clone()
        return ActivationBatch(activations, ids, torch.tensor([0, stop - start]), rows, positions)

    def shards(self) -> Iterator[ActivationBatch]:
        """Each shard in order, mapped and not copied. This is the quickest way to read everything."""
        return map(self._map, range(len(self.manifest.shards)))

    def verify(self) -> None:
        """Compare every shard with its checksum now, several at a time."""
        self._verified[:] = 0
        in_threads(self._verify, range(len(self.manifest.shards)))

    def _verify(self, number: int) -> None:
        shard = self.manifest.shards[number]
        # 0 stands for "never", and some file systems give it as every file's time.
        changed = (self.folder / shard.file).stat().st_ctime_ns + 1
        if self._verified[number] != changed:
            verify_shard(self.folder, shard)
            self._verified[number] = changed

    def _gather(self, indices: np.ndarray) -> dict[str, Tensor]:
        items = {
            name: torch.empty(len(indices), *hook.shape, dtype=dtype_named(hook.dtype))
            for name, hook in self.manifest.settings.hooks.items()
        }
        for name in ("row",) if self._pooled else ("row", "token_id", "position"):
            items[name] = torch.empty(len(indices), dtype=torch.int64)
        owners = np.searchsorted(self._first_items, indices, side="right") - 1
        by_owner = owners.argsort(kind="stable")
        numbers, starts = np.unique(owners[by_owner], return_index=True)
        for which, places in zip(numbers.tolist(), np.split(by_owner, starts)[1:], strict=True):
            shard = self._shard(which)
            own = torch.from_numpy(indices[places] - self._first_items[which])
            found = {name: x[own] for name, x in shard.activations.items()}
            prompts = own if self._pooled else torch.searchsorted(shard.offsets, own, right=True) - 1
            found["row"] = shard.rows[prompts]
            if not self._pooled:
                found["token_id"] = shard.token_ids[own]
                found["position"] = own - shard.offsets[prompts] if shard.positions is None else shard.positions[own]
            for name, x in found.items():
                items[name][torch.from_numpy(places)] = x
        return items

    def _shard(self, number: int) -> ActivationBatch:
        if number not in self._mapped:
            if len(self._mapped) == _MOST_MAPPED:
                del self._mapped[next(iter(self._mapped))]
            self._mapped[number] = self._map(number)
        return self._mapped[number]

    def _map(self, number: int) -> ActivationBatch:
        if self._verifies:
            self._verify(number)
        with safe_open(self.folder / self.manifest.shards[number].file, framework="pt") as file:
            index = INDEX if self.manifest.settings.positions is None else (*INDEX, POSITION)
            return ActivationBatch(
                {name: file.get_tensor(name) for name in self.hook_names}, *map(file.get_tensor, index)
            )


def _within(indices: np.ndarray, size: int, what: str) -> np.ndarray:
    outside = indices[(indices < -size) | (indices >= size)]
    if len(outside):
        raise IndexError(f"There is no {what} {outside[0]}: this harvest has {size}.")
    return np.where(indices < 0, indices + size, indices)
