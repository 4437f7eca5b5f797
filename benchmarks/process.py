"""A contender in a process of its own, which does one call at a time for its parent."""

import gc
import os
import pkgutil
import signal
import subprocess
import sys
import threading
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection, Pipe
from pathlib import Path
from typing import Any

import torch

from .contenders import CONTENDERS
from .shapes import Shape

# The Python of an environment that holds stock vLLM and the peers, if it is not this one.
PEER_PYTHON = "BENCHMARK_PEER_PYTHON"
BOOT_SECONDS = 380
CALL_SECONDS = 120


class ContenderError(Exception):
    """A boot or a call failed, or its check did."""


class ContenderProcess:
    """It starts to boot at once, so that several boot side by side."""

    def __init__(self, name: str, model: Path, shape: Shape) -> None:
        self._log = model.with_name(f"{model.name}-{name}.log")
        self._connection, theirs = Pipe()
        python = os.environ.get(PEER_PYTHON, sys.executable) if CONTENDERS[name].is_foreign else sys.executable
        with theirs, self._log.open("w") as log:
            self._process = subprocess.Popen(
                [python, "-c", f"from {__name__} import serve; serve({theirs.fileno()})"],
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                pass_fds=[theirs.fileno()],
                env=_environment_of(name),
                start_new_session=True,
            )
        self._connection.send((name, str(model), shape))
        self._boot_deadline = time.monotonic() + BOOT_SECONDS

    def wait_for_boot(self) -> dict[str, Any]:
        """Its version, and the seconds that it took."""
        return self._answer(max(self._boot_deadline - time.monotonic(), 0))

    def call(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """`function(contender, *arguments)`, in that process."""
        if self._process.poll() is not None:
            raise ContenderError("Its process has ended.")
        self._connection.send((function, arguments))
        return self._answer(CALL_SECONDS)

    def close(self) -> None:
        """Kill it, with the engines and servers that it started."""
        if self._process.returncode is None:
            _kill_group(self._process.pid)
            self._process.communicate()

    def _answer(self, seconds: float) -> Any:
        with suppress(EOFError, ConnectionError):
            if self._connection.poll(seconds):
                answer = self._connection.recv()
                if isinstance(answer, ContenderError):
                    raise answer
                return answer
        self.close()
        raise ContenderError(f"It gave no answer. Its log ends:\n{self._log.read_text(errors='replace')[-6000:]}")


def _environment_of(name: str) -> dict[str, str]:
    environment = os.environ | {"VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": "127.0.0.1", "VLLM_LENS_DISABLE": "1"}
    # Without that variable, vllm-lens patches every engine in its environment.
    if name == "vllm_lens":
        del environment["VLLM_LENS_DISABLE"]
    return environment


def _kill_group(leader: int) -> None:
    with suppress(ProcessLookupError):
        os.killpg(leader, signal.SIGKILL)


def serve(descriptor: int) -> None:
    """The child's side."""
    threading.Thread(target=_end_with_parent, daemon=True).start()
    with Connection(descriptor) as connection:
        name, model, shape = connection.recv()
        started = time.perf_counter()
        try:
            contender = pkgutil.resolve_name(f"{__package__}.contenders.{CONTENDERS[name].path}")(model, shape)
        except Exception:
            traceback.print_exc()
            # An engine's processes would hold the connection open.
            _kill_group(os.getpid())
        # So that collecting between calls takes no time.
        gc.collect()
        gc.freeze()
        connection.send({"version": contender.version, "boot_seconds": round(time.perf_counter() - started)})
        while True:
            function, arguments = connection.recv()
            try:
                connection.send(function(contender, *arguments))
            except Exception:
                connection.send(ContenderError(traceback.format_exc()))


def release_memory(contender: Any) -> None:
    """Leave the card's free memory to the next row."""
    gc.collect()
    torch.cuda.empty_cache()


def _end_with_parent() -> None:
    """A signal to the parent misses this group, so it ends by itself when the parent's end of stdin closes."""
    os.read(sys.stdin.fileno(), 1)
    _kill_group(os.getpid())
