"""A pass that can wait for a hook while the rank runs other steps."""

import queue
import threading
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch

from ..tensor_parallel import PeerError


class Paused(Exception):
    """The pass waits for an answer. To run it again goes on from there."""


class PausingPass:
    """It has a thread of its own, for its stack. That runs only while the rank's thread waits in `advance`."""

    def __init__(self, work: Callable[["PausingPass"], Any], device: torch.device) -> None:
        # What the rank's thread is to do next. It goes on waiting if the second is false.
        self._asked: queue.SimpleQueue[tuple[Callable[[], Any], bool]] = queue.SimpleQueue()
        # What the pass is to do next, for its value or its error.
        self._told: queue.SimpleQueue[Callable[[], Any]] = queue.SimpleQueue()
        stream = torch.cuda.current_stream(device) if device.type == "cuda" else None
        self._thread = threading.Thread(target=self._run, args=(work, stream), name="tl-vllm-pass", daemon=True)
        self._thread.start()

    def advance(self) -> Any:
        """The work's result. Raises `Paused`, or the work's error."""
        self._told.put(lambda: None)
        while True:
            task, is_last = self._asked.get()
            if is_last:
                return task()
            self._told.put(_outcome(task))

    def abandon(self) -> None:
        """For one that is paused. Every rank does this, so none needs telling."""
        self._told.put(partial(_raise, PeerError))
        self._thread.join()

    # The rest runs on the pass's thread.

    def pause(self) -> None:
        self._asked.put((partial(_raise, Paused), True))
        self._told.get()()

    def on_ranks_thread(self, function: Callable[..., Any], *args: Any) -> Any:
        self._asked.put((partial(function, *args), False))
        return self._told.get()()

    def _run(self, work: Callable[["PausingPass"], Any], stream: torch.cuda.Stream | None) -> None:
        self._told.get()
        with torch.cuda.stream(stream) if stream else nullcontext():
            outcome = _outcome(partial(work, self))
        self._asked.put((outcome, True))


def _outcome(work: Callable[[], Any]) -> Callable[[], Any]:
    """A function that returns or raises what `work` did."""
    try:
        value = work()
    except Exception as error:
        # Without its traceback, which would hold the pass's tensors.
        return partial(_raise, error.with_traceback(None))
    return lambda: value


def _raise(error: Exception | type[Exception]) -> None:
    raise error
