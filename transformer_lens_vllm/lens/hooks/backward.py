"""Backward hooks, which mean what they do on TransformerLens' hook points."""

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor

from .autograd_start import starting_autograd
from .padded_rows import PaddedRows
from .python_hooks import checked_result, untupled
from .registry import AttachedHook


class GradientChange(NamedTuple):
    """What a backward hook did."""

    # The gradient that it was given, as it left it. A write through `.data` or NumPy leaves no other trace.
    in_place: Tensor
    returned: Tensor | None


GradientCallback = Callable[[Tensor], GradientChange | None]


def run_backward_hook(hook: AttachedHook, layout: PaddedRows | None, gradient: Tensor) -> GradientChange:
    """`layout` is None for a gradient that is padded already."""
    shown = gradient.clone() if layout is None else layout.pad(hook.site, gradient, filler=0.0)
    result = untupled(hook.function(shown, hook=hook.point))
    returned = None if result is None else checked_result(hook, result, shown)
    if layout is None:
        return GradientChange(shown, returned)
    return GradientChange(
        layout.unpad(hook.site, shown), None if returned is None else layout.unpad(hook.site, returned)
    )


def with_backward_hooks(x: Tensor, forward: Callable[[Tensor], Tensor], hooks: list[GradientCallback]) -> Tensor:
    """Each hook gets the gradient at `forward`'s result. One that it returns stands for the gradient at `x`."""
    returned: list[Tensor] = []

    def at_result(gradient: Tensor | None) -> Tensor | None:
        returned.clear()
        if gradient is None:
            return None
        for hook in hooks:
            change = hook(gradient)
            if change is None:
                continue
            gradient = change.in_place
            if change.returned is not None:
                returned[:] = [change.returned]
        return returned.pop() if returned and is_plain else gradient

    if hooks and not x.requires_grad:
        # No leaf, since a hook may edit it in place.
        x = x.detach().requires_grad_().clone()
        with starting_autograd():
            y = forward(x)
    else:
        y = forward(x)
    is_plain = y is x
    if not hooks or not y.requires_grad:
        return y
    if x.requires_grad and not is_plain:
        x.register_hook(lambda _: returned.pop() if returned else None)
    # A node of its own, since a hook may return a tensor that has other uses.
    y = y.view_as(y)
    y.register_hook(at_result)
    return y
