"""Copies of edits, so that a call keeps the values that they had when it was made."""

import copy
from typing import Any

from torch import Tensor

from ...edits.kinds import Edit, MaskAttention, PerPrompt, is_plain
from ...protocol.ops import map_directions


class EditCopier:
    """Copies each edit and tensor once, however many hooks and prompts share it."""

    def __init__(self, allows_gradients: bool) -> None:
        self._allows_gradients = allows_gradients
        # The original is held too, so that its id stays its own.
        self._copies: dict[int, tuple[Any, Any]] = {}

    def hook(self, function: Any) -> Any:
        if is_plain(function, may_resolve=True):
            return self._copy(function)
        if isinstance(function, Edit | PerPrompt):
            # As a method, a subclass is a Python hook like any other.
            return function.__call__
        return function

    def _copy(self, original: Any) -> Any:
        """Of a tensor, an `Edit` or a `PerPrompt`."""
        if id(original) not in self._copies:
            self._copies[id(original)] = original, self._make(original)
        return self._copies[id(original)][1]

    def _make(self, original: Any) -> Any:
        if isinstance(original, Tensor):
            if self._allows_gradients and original.requires_grad:
                return original.clone()
            return original.detach().to("cpu", copy=True)
        frozen = copy.copy(original)
        if isinstance(original, PerPrompt):
            frozen.edits = [self._copy(edit) if is_plain(edit, may_resolve=True) else edit for edit in original.edits]
            return frozen
        frozen.value = self._copy(original.value)
        frozen.positions = copy.copy(original.positions)
        if isinstance(original, MaskAttention):
            frozen.keys = copy.copy(original.keys)
            frozen.heads = copy.copy(original.heads)
        frozen.bounds, frozen.conditions = map_directions(self._copy, original.bounds, original.conditions)
        if isinstance(original.scale, Tensor):
            scale = self._copy(original.scale)
            frozen.scale = scale if scale.requires_grad else float(scale)
        return frozen
