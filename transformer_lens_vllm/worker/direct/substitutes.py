"""What the direct lane runs in place of kernels that need a KV cache, or that have no backward."""

from collections.abc import Callable
from typing import Any

from ..._utils.wrapping import wrap
from ...protocol.model_info import DirectSupport
from ..taps.registry import TapRegistry
from .step import DirectStep

# (step, the original method, its arguments) -> its result.
Substitute = Callable[..., Any]


class Substitutes:
    """Installs substitutes, before the taps so that those enclose them, and notes what this model cannot do."""

    def __init__(self, taps: TapRegistry) -> None:
        self.config = taps.config
        self.support = DirectSupport()
        self._taps = taps

    def always(self, owner: object, method: str, substitute: Substitute) -> None:
        """In every direct pass."""
        taps = self._taps

        def choose(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            if isinstance(step := taps.step, DirectStep):
                return substitute(step, original, *args, **kwargs)
            return original(*args, **kwargs)

        wrap(owner, method, choose)

    def for_gradients(self, owner: object, method: str, substitute: Substitute) -> None:
        """In direct passes with gradients."""
        taps = self._taps

        def choose(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            if (step := taps.step).gradients:
                return substitute(step, original, *args, **kwargs)
            return original(*args, **kwargs)

        wrap(owner, method, choose)

    def refuse(self, reason: str) -> None:
        self.support.why_not = self.support.why_not or reason

    def refuse_gradients(self, reason: str) -> None:
        self.support.why_no_gradients = self.support.why_no_gradients or reason

    def prefer_scheduler(self) -> None:
        """A substitute is slower than its kernel, so only calls that need the direct lane should take it."""
        self.support.is_slower = True
