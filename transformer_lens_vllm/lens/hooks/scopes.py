"""Which calls get the hooks of a `with` block, when several threads or tasks share a bridge."""

import asyncio
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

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
