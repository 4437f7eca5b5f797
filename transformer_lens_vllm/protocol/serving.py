"""What a server asks of a backend beyond what a bridge does. It shares the engine's process."""

from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Any, Protocol

from msgspec import Struct
from torch import Tensor

from .backend import Backend, Callback, JobHandle, TokenEvent, TokenizerFiles, Usage
from .spec import JobSpec


class EarlyRows(Struct, tag=True):
    """A part of a capture's result, along its first axis, that is ready while later prompts still run."""

    capture: int
    site: str
    # Of the whole result.
    length: int
    start: int
    values: Tensor


class EngineHandle(JobHandle, Protocol):
    """A job that can be read while it runs."""

    @property
    def done(self) -> Future[Any]:
        """Set once the job is over, however it ended."""

    @property
    def error(self) -> BaseException | None:
        """What `result` would raise."""

    @property
    def pausing(self) -> frozenset[int]:
        """The callbacks for which its pass is set aside. Any other holds the engine while it runs."""

    def wait(self, on_progress: Callable[[int], None]) -> None:
        """As `result`, but it takes nothing and raises no error of the job's, so the last events can still be read."""

    def discard(self) -> None:
        """Cancel, and free the job's memory even if a cycle of references keeps this handle."""

    def take_rows(self) -> list[EarlyRows]:
        """Those since the last call, in order. The result has them too."""

    def on_events(self, notify: Callable[[], None]) -> None:
        """In place of `events`. `notify` runs now, after each new event and at the job's end, and must not block."""

    def take_events(self) -> list[TokenEvent]:
        """Those since the last call."""

    def row_bytes(self, prompt: int, start: int, stop: int) -> list[dict[str, memoryview]]:
        """For each capture on the CPU, its sites or its readout's parts, at positions that an event has passed."""


class EngineBackend(Backend, Protocol):
    """One whose engine is in this process."""

    def submit(
        self, spec: JobSpec, callbacks: Sequence[Callback] = (), blocking: bool = False, is_validated: bool = False
    ) -> EngineHandle:
        """With `is_validated`, the caller has run `validate_job`."""

    def usage(self) -> Usage: ...

    def check_health(self) -> None:
        """Raise if the engine has stopped or lost a worker. Otherwise an idle one learns of that from its next job."""

    def tokenizer_files(self) -> TokenizerFiles: ...

    def processor_files(self) -> bytes: ...
