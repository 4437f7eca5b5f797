"""The hooks of a module that runs in the user's process, such as a norm that is called by itself."""

from collections.abc import Iterable
from functools import partial

from torch import Tensor

from ...edits import Edit, PerPrompt
from ...protocol.sites import FINAL
from ..saes.attached import AttachedSAE
from .backward import GradientCallback, run_backward_hook, with_backward_hooks
from .points import Direction
from .python_hooks import run_hook
from .registry import AttachedHook, HookRegistry


def run_point(registry: HookRegistry, name: str, x: Tensor) -> Tensor:
    """What the hooks that are attached to this point make of `x`. A point that the model lacks has none."""
    forward = _attached(registry, name, "fwd")
    backward = _attached(registry, name, "bwd")
    callbacks: list[GradientCallback] = [partial(run_backward_hook, hook, None) for hook in backward]
    return with_backward_hooks(x, partial(_run_hooks, forward), callbacks)


def _attached(registry: HookRegistry, name: str, dir: Direction) -> list[AttachedHook]:
    hooks = registry.at_point(name, dir)
    # One site is both the final norm's output and the unembedding's input. Calling both must run each hook once.
    return [hook for hook in hooks if hook.site != FINAL or hook.point.name == name]


def _run_hooks(hooks: Iterable[AttachedHook], x: Tensor) -> Tensor:
    for hook in hooks:
        x = _run(hook, x)
    return x


def _run(hook: AttachedHook, x: Tensor) -> Tensor:
    function = hook.function
    if isinstance(function, AttachedSAE):
        raise NotImplementedError(
            f"An SAE is attached to {hook.point.name}, and runs only in a call of the model or of a block. "
            "Call this module outside `bridge.saes` or after `bridge.reset_saes`, and then the SAE itself."
        )
    if isinstance(function, Edit) and function.positions == "generated":
        # As in a forward pass, no position is.
        return x
    has_positions = x.dim() >= 3 if x.is_floating_point() else x.dim() == 2
    if isinstance(function, Edit | PerPrompt) and not has_positions:
        return _edit_rows(hook, x)
    # A copy, since an edit in place must not reach the caller's tensor or one that autograd keeps.
    return run_hook(hook, x.clone())


def _edit_rows(hook: AttachedHook, x: Tensor) -> Tensor:
    if not (isinstance(hook.function, Edit) and hook.function.selects_all()):
        raise ValueError(
            f"{hook.function!r} on {hook.point.name} chooses among prompts or positions, and this input has the shape "
            f"{tuple(x.shape)}. Give it the axes [batch, pos, ...]."
        )
    features = x.shape[-1:] if x.is_floating_point() else ()
    return run_hook(hook, x.reshape(1, -1, *features).clone()).reshape(x.shape)
