"""This rank's weights, by TransformerLens' names and in its layout."""

from collections.abc import Callable
from dataclasses import dataclass

import torch

from .internals.modules import is_quantised
from .layout import NamedModule


@dataclass
class _Entry:
    """How to read one weight, and along which axis ranks split it."""

    named: NamedModule
    read: Callable[[], torch.Tensor | None]
    axis: int
    total: int | None


class Weights:
    """The weights that taps have declared, each read only when it is asked for."""

    def __init__(self) -> None:
        self._entries: dict[str, _Entry] = {}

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

    def names(self) -> list[str]:
        return list(self._entries)

    def is_readable(self, name: str) -> bool:
        return not is_quantised(self._entries[name].named.module)

    def read(self, name: str) -> tuple[torch.Tensor | None, int, int | None]:
        entry = self._entries[name]
        if not self.is_readable(name):
            raise NotImplementedError(
                f"{name} lives in {entry.named.path!r}, which is quantised. Load an unquantised checkpoint to read it."
            )
        return entry.read(), entry.axis, entry.total
