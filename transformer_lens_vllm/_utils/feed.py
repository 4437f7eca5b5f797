"""Items that one thread adds while another thread or an event loop reads them."""

import asyncio
from collections import deque
from collections.abc import AsyncIterator, Callable
from concurrent.futures import Future
from typing import Any, Generic, TypeVar

_T = TypeVar("_T")


class Feed(Generic[_T]):
    """A queue with one reader, which may come late, and whose loop may close first."""

    def __init__(self) -> None:
        self._items: deque[_T] = deque()
        self._notify: Callable[[], None] = lambda: None

    def add(self, item: _T) -> None:
        self._items.append(item)
        self._notify()

    def listen(self, notify: Callable[[], None], done: Future[Any]) -> None:
        """`notify` runs after each later item, and once `done` is."""
        self._notify = notify
        done.add_done_callback(lambda _: notify())

    def take(self) -> list[_T]:
        return [self._items.popleft() for _ in range(len(self._items))]

    async def until(self, done: Future[Any]) -> AsyncIterator[_T]:
        """Every item that was added before `done`."""
        loop = asyncio.get_running_loop()
        changed = asyncio.Event()

        def notify() -> None:
            if not loop.is_closed():
                loop.call_soon_threadsafe(changed.set)

        self.listen(notify, done)
        while not done.done() or self._items:
            if self._items:
                yield self._items.popleft()
            else:
                await changed.wait()
                changed.clear()
