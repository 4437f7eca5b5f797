"""TransformerLens' interface on vLLM's engine."""

from importlib import import_module
from typing import TYPE_CHECKING

from ._utils.version import __version__

if TYPE_CHECKING:
    from .bridge import VLLMBridge

__all__ = ["VLLMBridge", "__version__", "edits", "harvest", "patching", "readouts", "spans"]


def __getattr__(name: str) -> object:
    # Loaded on first use: workers and the command line must not pay for importing TransformerLens.
    if name == "VLLMBridge":
        return import_module(".bridge", __name__).VLLMBridge
    if name in ("edits", "harvest", "patching", "readouts", "spans"):
        return import_module(f".{name}", __name__)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
