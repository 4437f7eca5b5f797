"""A call that is ready to run, whether it is to block or to be awaited."""

import time
from collections.abc import Callable, Coroutine
from dataclasses import dataclass
from typing import Any, Generic, NoReturn, TypeVar

from tqdm.auto import tqdm

from ...protocol.backend import Backend, Callback, JobHandle, JobResult
from ...protocol.spec import JobSpec

_T = TypeVar("_T")
_SECONDS_BEFORE_PROGRESS_BAR = 2.0


@dataclass
class Call(Generic[_T]):
    """A job, and the function that makes the user's value of its result."""

    backend: Backend
    spec: JobSpec
    callbacks: list[Callback]
    finish: Callable[[JobResult], _T]
    # Runs when the job is over, even if it failed.
    on_end: Callable[[], None] = lambda: None

    def submit(self, blocking: bool) -> JobHandle:
        return self.backend.submit(self.spec, self.callbacks, blocking)

    def run(self, show_progress: bool = True) -> _T:
        bar = _LateProgressBar(len(self.spec.prompts))
        handle = self.submit(blocking=True)
        try:
            result = handle.result(bar.update if show_progress else None)
        except BaseException:
            handle.cancel()
            raise
        finally:
            bar.close()
            self.on_end()
        return self.finish(result)

    async def run_async(self) -> _T:
        try:
            result = await self.submit(blocking=False)
        finally:
            self.on_end()
        return self.finish(result)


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
