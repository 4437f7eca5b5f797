"""This rank's weights, by TransformerLens' names and in its layout."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import nn

from .._utils.memory import bytes_free
from ..protocol.model_info import W_E, W_U
from ..protocol.ranks import WeightShard
from ..vllm_compat.worker.modules import is_quantised, shapes_only, why_unreadable
from ..vllm_compat.worker.weight_edits import Head, repack
from .layout import NamedModule

# Of a GPU's free memory, for the originals of edited weights. A copy to the host takes a second for each gigabyte.
_SHARE_FOR_ORIGINALS = 0.25


@dataclass
class _Entry:
    """How to read one weight, and along which axis ranks split it."""

    named: NamedModule
    read: Callable[[], torch.Tensor | None]
    axis: int
    total: int | None

    def is_writable(self, tensor: torch.Tensor) -> bool:
        """Whether what was read is the module's own memory, and not computed from it."""
        if is_quantised(self.named.module):
            return False
        address = tensor.untyped_storage().data_ptr()
        return any(each.untyped_storage().data_ptr() == address for each in self.named.module.parameters())


class Weights:
    """The weights that taps have declared, each read only when it is asked for."""

    def __init__(self) -> None:
        self._entries: dict[str, _Entry] = {}
        self.n_writes = 0
        self._head: Head | None = None
        # Only of those that were written to.
        self._originals: dict[str, torch.Tensor] = {}

    def add(
        self,
        name: str,
        named: NamedModule,
        read: Callable[[], torch.Tensor | None],
        axis: int = 0,
        total: int | None = None,
    ) -> None:
        """Ranks may split `axis`, whose whole size is `total`. `read` gives None for a bias that the model lacks."""
        self._entries[name] = _Entry(named, read, axis, total)

    def find_head(self, model: nn.Module) -> None:
        if W_U in self._entries:
            self._head = Head(model, self._entries[W_U].named)

    def names(self) -> list[str]:
        return list(self._entries)

    def shards(self) -> dict[str, WeightShard]:
        """Of the weights that the model has and that can be read."""
        shards = {}
        for name, entry in self._entries.items():
            with shapes_only(entry.named.module):
                tensor = entry.read() if self.is_readable(name) else None
            if tensor is not None:
                shards[name] = WeightShard(tuple(tensor.shape), entry.axis, entry.total, entry.is_writable(tensor))
        return shards

    def is_tied(self) -> bool:
        return self._head is not None and self._is_plain(W_U) and self._head.is_tied()

    def is_readable(self, name: str) -> bool:
        return why_unreadable(self._entries[name].named.module) is None

    def read(self, name: str) -> tuple[torch.Tensor | None, int, int | None]:
        entry = self._entries[name]
        reason = why_unreadable(entry.named.module, after_trying=True)
        if reason:
            raise NotImplementedError(f"{name} is not available: {reason}. Load a checkpoint in another format.")
        return entry.read(), entry.axis, entry.total

    def write(self, name: str, shard: torch.Tensor, tied: bool) -> None:
        """Between steps. With `tied`, the embedding comes first and the unembedding follows with the same values."""
        with self._writing(name):
            if name in (W_E, W_U) and not tied and self._head and self._shares_vocabulary():
                self._head.untie()
            if name != W_U or not self._shares_vocabulary():
                own = self._memory(name)
                if name not in self._originals:
                    self._originals[name] = self._copy_to_keep(own)
                own.copy_(shard)
            repack(self._entries[name].named.module)

    def reset(self) -> None:
        for name, original in self._originals.items():
            with self._writing(name):
                self._memory(name).copy_(original)
                repack(self._entries[name].named.module)
        if self._head and self._originals.keys() & {W_E, W_U}:
            self._head.retie()
            repack(self._entries[W_U].named.module)
        self._originals.clear()

    @contextmanager
    def _writing(self, name: str) -> Iterator[None]:
        """Writes are in place: CUDA graphs hold a weight's address, and autograd watches its version."""
        self.n_writes += 1
        device = self._memory(name).device
        # Steps, unembeddings and this thread each have their own stream.
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        yield
        if device.type == "cuda":
            torch.cuda.synchronize(device)

    def _copy_to_keep(self, weight: torch.Tensor) -> torch.Tensor:
        kept = sum(each.nbytes for each in self._originals.values() if each.is_cuda)
        has_room = weight.is_cuda and kept + weight.nbytes <= _SHARE_FOR_ORIGINALS * (bytes_free(weight.device) + kept)
        return weight.to(weight.device if has_room else "cpu", copy=True)

    def _memory(self, name: str) -> torch.Tensor:
        tensor = self._entries[name].read()
        assert tensor is not None
        return tensor

    def _is_plain(self, name: str) -> bool:
        return not is_quantised(self._entries[name].named.module)

    def _shares_vocabulary(self) -> bool:
        both = [name for name in (W_E, W_U) if name in self._entries and self._is_plain(name)]
        return len(both) == 2 and self._memory(W_E).data_ptr() == self._memory(W_U).data_ptr()
