"""Keeps each pass of a busy front end's event loop short.

A request needs dozens of passes to reach the engine. If each pass served every stream, a new request would wait that
many rounds of chunks, and the engine would run short of work.
"""

import asyncio
from collections import OrderedDict


class Turns:
    """In each pass it sets a few of the events that are due, in the order in which they came."""

    def __init__(self, at_once: int) -> None:
        self._at_once = at_once
        self._due: OrderedDict[asyncio.Event, None] = OrderedDict()

    def set_in_turn(self, event: asyncio.Event) -> None:
        """An event that is due already keeps its place."""
        if not self._due:
            asyncio.get_running_loop().call_soon(self._set_some)
        self._due[event] = None

    async def wait(self) -> None:
        turn = asyncio.Event()
        self.set_in_turn(turn)
        await turn.wait()

    def _set_some(self) -> None:
        for _ in range(min(self._at_once, len(self._due))):
            event, _ = self._due.popitem(last=False)
            event.set()
        if self._due:
            asyncio.get_running_loop().call_soon(self._set_some)
