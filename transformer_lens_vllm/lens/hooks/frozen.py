"""Copies of edits, so that a call keeps the values that they had when it was made."""

import copy
from typing import Any

from torch import Tensor

from ...edits import Edit, PerPrompt


def is_built_in(function: Any) -> bool:
    """Whether the engine can do what calling this would do. A subclass may do anything."""
    if isinstance(function, Edit):
        # A call asks the edit for each prompt's positions, so a `resolve` of its own acts there too.
        return function.own_methods() <= {"resolve"}
    return isinstance(function, PerPrompt) and type(function).__call__ is PerPrompt.__call__


class EditCopier:
    """Copies each edit and tensor once, however many hooks and prompts share it."""

    def __init__(self, keeps_graph: bool) -> None:
        self._keeps_graph = keeps_graph
        # The original is held too, so that its id stays its own.
        self._copies: dict[int, tuple[Any, Any]] = {}

    def hook(self, function: Any) -> Any:
        if is_built_in(function):
            return self._copy(function)
        # As a method, a subclass is a Python hook like any other.
        return function.__call__ if isinstance(function, Edit | PerPrompt) else function

    def _copy(self, original: Tensor | Edit | PerPrompt) -> Any:
        if id(original) not in self._copies:
            self._copies[id(original)] = original, self._make(original)
        return self._copies[id(original)][1]

    def _make(self, original: Any) -> Any:
        if isinstance(original, Tensor):
            is_learned = self._keeps_graph and original.requires_grad
            return original.clone() if is_learned else original.detach().to("cpu", copy=True)
        frozen = copy.copy(original)
        if isinstance(original, Edit):
            frozen.value, frozen.positions = self._copy(original.value), copy.copy(original.positions)
            frozen.conditions = tuple(
                each._replace(direction=self._copy(each.direction)) for each in original.conditions
            )
            if original.bounds and original.bounds.read is not None:
                frozen.bounds = original.bounds._replace(read=self._copy(original.bounds.read))
            if isinstance(original.scale, Tensor):
                scale = self._copy(original.scale)
                frozen.scale = scale if scale.requires_grad else float(scale)
        else:
            frozen.edits = [self._copy(edit) if is_built_in(edit) else edit for edit in original.edits]
        return frozen
