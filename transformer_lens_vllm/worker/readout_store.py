"""The readouts' weights that stay on a rank's device between jobs."""

from collections import OrderedDict

import torch
from torch import Tensor

from .._utils.memory import require_memory


class ReadoutStore:
    """By key, the least recently used first. A job that is open holds its own, whatever is dropped here."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._weights: OrderedDict[str, dict[str, Tensor]] = OrderedDict()
        self._n_bytes = 0

    def __getitem__(self, key: str) -> dict[str, Tensor]:
        return self._weights[key]

    def make_room(self, sizes: dict[str, int], limit: int) -> list[str]:
        """Drop others until the weights of these keys and sizes fit. Returns the keys that are still to be added."""
        missing = [key for key in sizes if key not in self._weights]
        needed = sum(sizes[key] for key in missing)
        for key in sizes.keys() & self._weights.keys():
            self._weights.move_to_end(key)
        while self._n_bytes + needed > limit and len(self._weights) + len(missing) > len(sizes):
            self._n_bytes -= _size(self._weights.popitem(last=False)[1])
        return missing

    def add(self, key: str, tensors: dict[str, Tensor]) -> None:
        moved = {name: x for name, x in tensors.items() if x.device != self._device}
        require_memory(_size(moved), self._device, "A readout", "Use half precision, or a smaller SAE")
        self._weights[key] = tensors | {name: x.to(self._device) for name, x in moved.items()}
        self._n_bytes += _size(tensors)
        if self._device.type == "cuda":
            # Steps read them on another stream.
            torch.cuda.current_stream(self._device).synchronize()


def _size(tensors: dict[str, Tensor]) -> int:
    return sum(x.nbytes for x in tensors.values())
