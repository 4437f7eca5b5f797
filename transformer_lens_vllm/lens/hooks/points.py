"""The bridge's `HookPoint`s, and which calls get the hooks of a `with` block when threads or tasks share a bridge."""

import asyncio
import threading
from collections.abc import Callable, Iterator, Set
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, Literal

from torch import Tensor
from transformer_lens.hook_points import HookPoint, LensHandle

from ..sealed import Sealed, refuse_change

# Held while a point's hooks are read or changed, which is never while one runs.
LOCK = threading.RLock()

Direction = Literal["fwd", "bwd"]
# A point's name and a value -> what the caller's hooks there make of it.
PointRunner = Callable[[str, Tensor], Tensor]

_entered: ContextVar[tuple["Scope", ...]] = ContextVar("entered", default=())


class Scope:
    """One `with bridge.hooks(...)` block."""

    def __init__(self) -> None:
        self.thread = threading.get_ident()
        try:
            self.in_task = asyncio.current_task() is not None
        except RuntimeError:
            self.in_task = False


class Scopes:
    """A bridge's open blocks."""

    def __init__(self) -> None:
        # By the id of a hook's handle. A hook that is in none is the whole bridge's.
        self.of_hook: dict[int, Scope] = {}
        self._open: set[Scope] = set()
        self._outside_tasks: set[Scope] = set()

    @contextmanager
    def entered(self) -> Iterator[Scope]:
        scope = Scope()
        self._open.add(scope)
        if not scope.in_task:
            self._outside_tasks.add(scope)
        _entered.set((*_entered.get(), scope))
        try:
            yield scope
        finally:
            self._open.discard(scope)
            self._outside_tasks.discard(scope)
            # Not `reset`: a generator may leave its block out of order, or in another context.
            _entered.set(tuple(other for other in _entered.get() if other is not scope))

    def own(self) -> set[Scope]:
        """The blocks that the caller is in. One around an event loop also holds tasks that are older than it."""
        thread = threading.get_ident()
        around = {scope for scope in self._outside_tasks.copy() if scope.thread == thread}
        return around | self._open.intersection(_entered.get())

    def of_other_threads(self) -> set[Scope]:
        thread = threading.get_ident()
        return {scope for scope in self._open.copy() if scope.thread != thread}


def refuse_other_threads_block(method: str, what: str) -> RuntimeError:
    """A pool's thread does not inherit the block that gave it its work, so it looks like any unrelated thread."""
    return RuntimeError(
        f"Another thread has a `with bridge.{method}(...)` block open, and this one has none, so it is unclear whether "
        f"this call should get that block's {what}. Open a block in this thread: with the same {what} to get them, or "
        f"an empty `with bridge.{method}():` to keep them out."
    )


class BridgeHookPoint(Sealed, HookPoint):
    """Notes that it was given a hook, so that a call need not look through a thousand points for the few that were."""

    fwd_hooks: list[LensHandle]
    bwd_hooks: list[LensHandle]
    _changeable = tuple(
        "training ctx fwd_hooks bwd_hooks _is_adding _forward_hooks _backward_hooks _is_full_backward_hook".split()
    )

    def __init__(self, name: str, used: dict[str, "BridgeHookPoint"], scopes: Scopes, run: PointRunner) -> None:
        super().__init__()
        self.name = name
        self._used = used
        self._scopes = scopes
        self._is_adding = False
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
            self._used[self.name] = self
            self._is_adding = True
            try:
                return super().add_hook(hook, dir, is_permanent, level, prepend)
            finally:
                self._is_adding = False

    def remove_hooks(self, *args: Any, **kwargs: Any) -> None:
        """Spares the blocks of other tasks and threads."""
        with LOCK:
            own = self._scopes.own()
            all_forward = self.fwd_hooks
            all_backward = self.bwd_hooks
            self.fwd_hooks = self.handles_for(own, "fwd")
            self.bwd_hooks = self.handles_for(own, "bwd")
            try:
                super().remove_hooks(*args, **kwargs)
            finally:
                self.fwd_hooks = [each for each in all_forward if self._is_attached(each)]
                self.bwd_hooks = [each for each in all_backward if self._is_attached(each)]

    def remove_handle(self, handle: LensHandle) -> None:
        handle.hook.remove()
        self.fwd_hooks = [each for each in self.fwd_hooks if each is not handle]
        self.bwd_hooks = [each for each in self.bwd_hooks if each is not handle]

    def handles_for(self, scopes: Set[Scope], dir: Direction) -> list[LensHandle]:
        """The bridge-wide hooks and those of these blocks, but for any removed through torch's handle."""
        scope_of = self._scopes.of_hook.get
        seen = {None, *scopes}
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
