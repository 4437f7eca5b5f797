"""The bridge's `HookPoint`s."""

import threading
from collections.abc import Callable, Set
from typing import Any, Literal

from torch import Tensor
from transformer_lens.hook_points import HookPoint, LensHandle

from ..sealed import Sealed, refuse_change
from .scopes import Scope, Scopes

# Held while a point's hooks are read or changed, which is never while one runs.
LOCK = threading.RLock()

Direction = Literal["fwd", "bwd"]
# A point's name and a value -> what the caller's hooks there make of it.
PointRunner = Callable[[str, Tensor], Tensor]


class BridgeHookPoint(Sealed, HookPoint):
    """Notes that it was given a hook, so that a call need not look through a thousand points for the few that were."""

    fwd_hooks: list[LensHandle]
    bwd_hooks: list[LensHandle]
    _changeable = tuple(
        "training ctx fwd_hooks bwd_hooks _is_adding _forward_hooks _backward_hooks _is_full_backward_hook".split()
    )

    def __init__(self, name: str, used: dict[str, "BridgeHookPoint"], scopes: Scopes, run: PointRunner) -> None:
        super().__init__()
        self.name, self._used, self._scopes, self._is_adding = name, used, scopes, False
        self._run = run
        self.seal(name)

    def __call__(self, x: Tensor) -> Tensor:
        """torch would run the hooks of every thread's block, and none of those under the site's other names."""
        return self._run(self.name, x)

    def add_hook(
        self,
        hook: Callable[..., Any],
        dir: Direction = "fwd",
        is_permanent: bool = False,
        level: int | None = None,
        prepend: bool = False,
        alias_names: list[str] | None = None,
    ) -> LensHandle:
        if alias_names is not None:
            raise NotImplementedError("alias_names is not supported. Attach the hook under each name.")
        with LOCK:
            self._used[self.name], self._is_adding = self, True
            try:
                return super().add_hook(hook, dir, is_permanent, level, prepend)
            finally:
                self._is_adding = False

    def remove_hooks(self, *args: Any, **kwargs: Any) -> None:
        """Spares the blocks of other tasks and threads."""
        with LOCK:
            own, everyones = self._scopes.own(), (self.fwd_hooks, self.bwd_hooks)
            self.fwd_hooks, self.bwd_hooks = self.handles_for(own, "fwd"), self.handles_for(own, "bwd")
            try:
                super().remove_hooks(*args, **kwargs)
            finally:
                self.fwd_hooks, self.bwd_hooks = (list(filter(self._is_attached, each)) for each in everyones)

    def remove_handle(self, handle: LensHandle) -> None:
        handle.hook.remove()
        both = self.fwd_hooks, self.bwd_hooks
        self.fwd_hooks, self.bwd_hooks = ([other for other in each if other is not handle] for each in both)

    def handles_for(self, scopes: Set[Scope], dir: Direction) -> list[LensHandle]:
        """The bridge-wide hooks and those of these blocks, but for any removed through torch's handle."""
        scope_of, seen = self._scopes.of_hook.get, {None, *scopes}
        handles = self.fwd_hooks if dir == "fwd" else self.bwd_hooks
        return [each for each in handles if scope_of(each.hook.id) in seen and self._is_attached(each)]

    def _is_attached(self, handle: LensHandle) -> bool:
        return handle.hook.id in self._forward_hooks or handle.hook.id in self._backward_hooks

    def register_forward_hook(self, *args: Any, **kwargs: Any) -> Any:
        self._require_add_hook()
        return super().register_forward_hook(*args, **kwargs)

    def register_full_backward_hook(self, *args: Any, **kwargs: Any) -> Any:
        self._require_add_hook()
        return super().register_full_backward_hook(*args, **kwargs)

    def register_backward_hook(self, *args: Any, **kwargs: Any) -> Any:
        raise refuse_change(self.name)

    def _require_add_hook(self) -> None:
        with LOCK:
            if not self._is_adding:
                raise refuse_change(self.name)
