"""Activations of a whole corpus: streamed, written to disk, and read back."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from .batches import ActivationBatch
    from .corpus.inputs import Texts
    from .storage.reader import Harvest
    from .top_activations import Example, TopActivations

__all__ = ["ActivationBatch", "Example", "Harvest", "Texts", "TopActivations"]

_HOMES = {
    "ActivationBatch": ".batches",
    "Harvest": ".storage.reader",
    "Texts": ".corpus.inputs",
    "Example": ".top_activations",
    "TopActivations": ".top_activations",
}


def __getattr__(name: str) -> object:
    # Loaded on first use: a program that only reads a harvest must not pay for importing TransformerLens.
    if name in _HOMES:
        return getattr(import_module(_HOMES[name], __name__), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
