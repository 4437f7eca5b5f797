"""Several calls in flight, so that the engine has work while the caller uses a result."""

from collections import deque
from collections.abc import Generator, Iterable
from typing import Any

from .call import Call

# One runs, one waits behind it, and one covers the time that the caller takes to come back.
_IN_FLIGHT = 3


def in_order(calls: Iterable[Call]) -> Generator[Any, None, None]:
    """Each call's result. Closing the generator cancels the calls that have started."""
    waiting = iter(calls)
    started: deque[Call] = deque()

    def start_more() -> None:
        # Python hooks run on the caller's thread, and would stall the engine while the caller is away.
        while len(started) < _IN_FLIGHT and not (started and started[-1].job.lockstep):
            if (call := next(waiting, None)) is None:
                return
            started.append(call)
            if not call.job.lockstep:
                call.lens.engine.submit(call.job, blocking=False)

    try:
        start_more()
        while started:
            if started[0].job.lockstep:
                started[0].lens.engine.submit(started[0].job, blocking=True)
            started[0].job.wait(show_progress=False)
            result = started.popleft().result()
            start_more()
            yield result
    finally:
        for call in started:
            call.job.cancel()
