"""Several calls in flight, so that the engine has work while the caller uses a result."""

from collections import deque
from collections.abc import Generator, Iterable
from typing import TypeVar

from ...protocol.backend import JobHandle
from ..jobs.call import Call

# One runs, one waits behind it, and one covers the time that the caller takes to come back.
_IN_FLIGHT = 3
_T = TypeVar("_T")


def prefetch(calls: Iterable[Call[_T]]) -> Generator[_T, None, None]:
    """Each call's value, in order. Closing the generator cancels the calls that have started."""
    waiting = iter(calls)
    queued: deque[Call[_T]] = deque()
    # Of the first of those. Python hooks run on the caller's thread, so a call that has any starts only in its turn.
    handles: deque[JobHandle] = deque()

    def start_more() -> None:
        while len(handles) == len(queued) < _IN_FLIGHT:
            call = next(waiting, None)
            if call is None:
                return
            queued.append(call)
            if not call.spec.hooked_sites():
                handles.append(call.submit(blocking=False))

    try:
        start_more()
        while queued:
            if not handles:
                handles.append(queued[0].submit(blocking=True))
            value = queued.popleft().finish(handles[0].result())
            handles.popleft()
            start_more()
            yield value
    finally:
        for handle in handles:
            handle.cancel()
