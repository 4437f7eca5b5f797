"""What TransformerLens' components have beside their weights."""

from collections.abc import Callable
from typing import Any

from torch import nn
from transformer_lens.hook_points import HookPoint

_POINTS = {"input": "hook_in", "output": "hook_out"}


class Component(nn.Module):
    """Hooks on a module's input and output, and what tools read of its structure."""

    _path: str

    @property
    def submodules(self) -> dict[str, nn.Module]:
        return {name: part for name, part in self._modules.items() if isinstance(part, Component)}

    @property
    def hook_aliases(self) -> dict[str, str]:
        """Edge attribution refuses a block whose attention reaches the stream through a norm."""
        return {"hook_attn_out": "ln1_post.hook_out"} if "ln1_post" in self._modules else {}

    @property
    def hook_out_is_single_residual_stream(self) -> bool:
        return "hook_resid_post" in self._modules

    def get_hooks(self) -> dict[str, HookPoint]:
        return {name: part for name, part in self._modules.items() if isinstance(part, HookPoint)}

    def add_hook(self, hook_fn: Callable[..., Any], hook_name: str = "output") -> None:
        """Attach a hook to this module's "output" or "input"."""
        leaf = _leaf(hook_name)
        if leaf not in self._modules:
            raise ValueError(f"This model has no hook {self._path}.{leaf}. `bridge.hook_dict` has them all.")
        self.get_hooks()[leaf].add_hook(hook_fn)

    def remove_hooks(self, hook_name: str | None = None) -> None:
        for leaf in self.get_hooks().keys() & map(_leaf, _POINTS if hook_name is None else [hook_name]):
            self.get_hooks()[leaf].remove_hooks("both")


def _leaf(hook_name: str) -> str:
    if hook_name not in _POINTS:
        raise ValueError(f"hook_name must be 'output' or 'input', not {hook_name!r}.")
    return _POINTS[hook_name]
