"""The first hooks of an autograd graph. TransformerLens' tools differ on whether the model is frozen there."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import torch
from torch import Tensor

_is_at_start = ContextVar("is_at_start", default=False)


class _FirstActivation(Tensor):
    """It has a graph, as in a model whose weights need gradients. It may be asked for one, as in a frozen model."""

    # What is computed from it is a plain tensor.
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __setattr__(self, name: str, value: object) -> None:
        if name == "requires_grad" and value is True:
            self.retain_grad()
        else:
            super().__setattr__(name, value)


@contextmanager
def starting_autograd() -> Iterator[None]:
    """Around the forward hooks of the point at which a graph starts."""
    token = _is_at_start.set(True)
    try:
        yield
    finally:
        _is_at_start.reset(token)


def as_shown(activation: Tensor) -> Tensor:
    if _is_at_start.get() and activation.requires_grad:
        return activation.as_subclass(_FirstActivation)
    return activation
