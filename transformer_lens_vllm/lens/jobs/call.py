"""A call that is ready to run, whether it is to block or to be awaited."""

import time
from collections.abc import Callable, Coroutine
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Generic, NoReturn, TypeVar

from tqdm.auto import tqdm

from ...protocol.backend import Backend, Callback, JobHandle, JobResult
from ...protocol.spec import JobSpec

_T = TypeVar("_T")
_SECONDS_BEFORE_PROGRESS_BAR = 2.0


class Restart(Exception):
    """Raised by a callback, to end its job and run the call's `restart` in its place."""


@dataclass
class Call(Generic[_T]):
    """A job, and the function that makes the user's value of its result."""

    backend: Backend
    spec: JobSpec
    callbacks: list[Callback]
    finish: Callable[[JobResult], _T]
    restart: Callable[[], "Call[_T]"]
    # Runs when the job is over, even if it failed.
    on_end: Callable[[], None] = lambda: None

    def submit(self, blocking: bool) -> JobHandle:
        return self.backend.submit(self.spec, self.callbacks, blocking)

    def run(self, show_progress: bool = True) -> _T:
        try:
            with suppress(Restart):
                return self.finish(self._result(show_progress))
            return self.restart().run(show_progress)
        finally:
            self.on_end()

    async def run_async(self) -> _T:
        try:
            with suppress(Restart):
                return self.finish(await self.submit(blocking=False))
            return await self.restart().run_async()
        finally:
            self.on_end()

    def _result(self, show_progress: bool) -> JobResult:
        bar = _LateProgressBar(len(self.spec.prompts))
        handle = self.submit(blocking=True)
        try:
            return handle.result(bar.update if show_progress else None)
        except BaseException:
            handle.cancel()
            raise
        finally:
            bar.close()


def awaitable(build: Callable[[], Call[_T]]) -> Coroutine[Any, Any, _T]:
    """Built now, so that it has the hooks of the `with` block in which it was made, whenever it is awaited."""

    async def fail(error: Exception) -> NoReturn:
        raise error

    try:
        return build().run_async()
    except Exception as error:
        return fail(error)


class _LateProgressBar:
    """It is made only for a call that turns out slow, because making one costs as much as a short call."""

    def __init__(self, n_prompts: int) -> None:
        self._n_prompts = n_prompts
        self._started = time.monotonic()
        self._bar: tqdm | None = None

    def update(self, n_finished: int) -> None:
        if self._bar is None and time.monotonic() - self._started > _SECONDS_BEFORE_PROGRESS_BAR:
            self._bar = tqdm(total=self._n_prompts, unit="prompt", leave=False)
        if self._bar is not None:
            self._bar.update(n_finished - self._bar.n)

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()
