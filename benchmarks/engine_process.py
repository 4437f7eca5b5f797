"""A contender in a process of its own, which does one call at a time for its parent."""

import os
import subprocess
import sys
import threading
from collections.abc import Callable
from dataclasses import replace
from functools import cache
from multiprocessing.connection import Connection, Pipe
from typing import Any

import torch

from .measure import boot, measure
from .shapes import SHAPES
from .turns import environment_of, kill_group, python_of
from .work import ROWS, Work


class Engine:
    """The contender of this process."""

    @classmethod
    def boot(cls, name: str, model: str, shape: str) -> None:
        cls.shape, cls.contender = SHAPES[shape], boot(name, model, SHAPES[shape])
        torch.seed()

    @classmethod
    @cache
    def work(cls, row: str) -> Work | None:
        return cls.contender.prepare(ROWS[row])

    @classmethod
    @torch.no_grad()
    def time_call(cls, row: str) -> float | None:
        """The seconds of one checked call, scaled to the whole row if it does less. None if it cannot do the row."""
        work = cls.work(row)
        if not work:
            return None
        result = measure(ROWS[row], cls.shape, replace(work, repeats=1, warm_up=False))
        return ROWS[row].n_tokens / result["tokens_per_second"]


class EngineProcess:
    """That process, as the parent sees it. If a call raises, the process prints the error and ends."""

    def __init__(self, name: str) -> None:
        self._connection, theirs = Pipe()
        with theirs:
            self._process = subprocess.Popen(
                [python_of(name), "-c", f"from {__name__} import serve; serve({theirs.fileno()})"],
                stdin=subprocess.PIPE,
                pass_fds=[theirs.fileno()],
                env=environment_of(name),
                start_new_session=True,
            )

    def begin(self, function: Callable[..., Any], *arguments: Any) -> None:
        self._connection.send((function, arguments))

    def result(self, seconds: float) -> Any:
        if not self._connection.poll(seconds):
            raise TimeoutError(f"A contender gave no answer in {seconds} s.")
        return self._connection.recv()

    def close(self) -> None:
        """Kill it, with the engine processes that it started."""
        kill_group(self._process.pid)
        self._process.communicate()


def serve(descriptor: int) -> None:
    threading.Thread(target=_end_with_parent, daemon=True).start()
    with Connection(descriptor) as connection:
        while True:
            function, arguments = connection.recv()
            connection.send(function(*arguments))


def _end_with_parent() -> None:
    """A signal to the parent misses this group, so it ends by itself when the parent's end of stdin closes."""
    os.read(sys.stdin.fileno(), 1)
    kill_group(os.getpid())
