"""What the jobs of one connected bridge share, so that its Python hooks hold up nobody else."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from weakref import WeakValueDictionary

from ..jobs import Jobs

_SECONDS_BETWEEN_REPORTS = 0.2


class ConnectedBridge:
    """It lasts while the bridge has a job."""

    def __init__(self, jobs: Jobs) -> None:
        self.jobs = jobs
        self._turn = threading.Lock()
        self._seconds_left = jobs.limits.hook_budget
        self._charged = time.monotonic()

    @contextmanager
    def turn(self, on_wait: Callable[[], None]) -> Iterator[None]:
        """Its passes with hooks run one at a time, since each holds memory while it pauses."""
        while not self._turn.acquire(timeout=_SECONDS_BETWEEN_REPORTS):
            on_wait()
        try:
            yield
        finally:
            self._turn.release()

    @contextmanager
    def working(self, change: int = 1) -> Iterator[None]:
        """While one of its jobs needs the engine."""
        self.jobs.count_work(self, change)
        try:
            yield
        finally:
            self.jobs.count_work(self, -change)

    def resting(self) -> AbstractContextManager[None]:
        """Inside `working`, while that job waits for its client."""
        return self.working(-1)

    def keeps_others_waiting(self) -> bool:
        return self.jobs.others_work(self)

    def charge(self, seconds: float) -> None:
        """Others have just waited this long for a hook. The time between such waits is earned back."""
        budget = self.jobs.limits.hook_budget
        now = time.monotonic()
        earned = max(now - seconds - self._charged, 0)
        self._seconds_left = min(self._seconds_left + earned, budget) - seconds
        self._charged = now
        if self._seconds_left < 0:
            self._seconds_left = 0
            raise TimeoutError(
                f"This call's Python hooks kept other users waiting for more than this server's --hook-budget of "
                f"{budget:g} s. In a generation, use `edits` and readouts, or hooks that are quicker than a step."
            )


class Bridges:
    """By key and by the name that each gave itself."""

    def __init__(self, jobs: Jobs) -> None:
        self._jobs = jobs
        self._known: WeakValueDictionary[tuple[str, str], ConnectedBridge] = WeakValueDictionary()
        self._lock = threading.Lock()

    def get(self, user: str, name: str) -> ConnectedBridge:
        with self._lock:
            return self._known.setdefault((user, name), ConnectedBridge(self._jobs))
