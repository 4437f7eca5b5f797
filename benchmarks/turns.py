"""Contenders boot side by side, which saves minutes, and measure one at a time while the others are idle."""

import gc
import json
import os
import re
import signal
import subprocess
import sys
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import torch

BOOT_SECONDS = 400
_READY = "benchmark: ready"
_RESULTS_FILE = "BENCHMARK_RESULTS_FILE"
# The Python of an environment that holds stock vLLM and the peers, if it is not this one.
PEER_PYTHON = "BENCHMARK_PEER_PYTHON"
Result = dict[str, Any]


def python_of(name: str) -> str:
    """Peers may need another release of vLLM than this package does. A name may start with a shape's."""
    is_ours = name.split()[-1].startswith(("ours", "disk"))
    return sys.executable if is_ours else os.environ.get(PEER_PYTHON, sys.executable)


def environment_of(name: str) -> dict[str, str]:
    # vllm-lens patches every engine in its environment.
    inherited = {key: value for key, value in os.environ.items() if key != "VLLM_LENS_DISABLE"}
    own = {} if name.endswith("vllm_lens") else {"VLLM_LENS_DISABLE": "1"}
    return inherited | own | {"VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": "127.0.0.1"}


def kill_group(leader: int) -> None:
    """A process that leads its own group, with the engine processes that it started."""
    with suppress(ProcessLookupError):
        os.killpg(leader, signal.SIGKILL)


class Process:
    """One contender, as the parent sees it."""

    def __init__(self, name: str, arguments: list[str], folder: Path) -> None:
        self.log, self.file = folder / f"{name}.log", folder / f"{name}.jsonl"
        self.file.touch()
        with self.log.open("w") as log:
            self.process = subprocess.Popen(
                [python_of(name), "-m", *arguments],
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                env=environment_of(name) | {_RESULTS_FILE: str(self.file)},
                start_new_session=True,
            )

    def wait_for_boot(self, deadline: float) -> int:
        """The GPU memory that it holds while it waits; 0 once it has ended."""
        while self.process.poll() is None:
            if ready := re.search(rf"{_READY} with (\d+) bytes", self.log.read_text(errors="replace")):
                return int(ready[1])
            if time.monotonic() > deadline:
                self.stop()
            time.sleep(0.2)
        return 0

    def take_turn(self, others_bytes: int, seconds: float) -> Iterator[tuple[str, Result]]:
        with suppress(BrokenPipeError), self.process.stdin as pipe:
            pipe.write(f"{others_bytes}\n".encode())
        deadline, n_seen, ended, failed = time.monotonic() + seconds, 0, False, False
        while not ended:
            time.sleep(0.1)
            ended = self.process.poll() is not None or time.monotonic() > deadline
            # What follows the last newline is still being written.
            for row, result in map(json.loads, self.file.read_text().split("\n")[n_seen:-1]):
                n_seen, failed = n_seen + 1, failed or "error" in result
                yield row, result
        self.stop()
        if failed or self.process.returncode:
            log = self.log.read_text(errors="replace")[-2500:]
            print(f"--- {self.log.stem}, exit status {self.process.returncode}\n{log}", file=sys.stderr, flush=True)

    def stop(self) -> None:
        kill_group(self.process.pid)
        self.process.wait()


def take_turns(
    commands: dict[str, list[str]], folder: Path, at_once: int, seconds_each: float
) -> Iterator[tuple[str, str, Result]]:
    """Run each contender's module and arguments. Gives contender, row and result as they come."""
    names = list(commands)
    for first in range(0, len(names), at_once):
        waiting = {name: Process(name, commands[name], folder) for name in names[first : first + at_once]}
        try:
            deadline = time.monotonic() + BOOT_SECONDS
            for name, process in list(waiting.items()):
                held = {other: each.wait_for_boot(deadline) for other, each in waiting.items()}
                for row, result in process.take_turn(sum(held.values()) - held[name], seconds_each):
                    yield name, row, result
                del waiting[name]
        finally:
            for process in waiting.values():
                process.stop()


def wait_for_turn() -> int:
    """In a contender's process. Gives the GPU memory that torch holds for those whose turn is still to come."""
    gc.collect()
    print(f"{_READY} with {torch.cuda.memory_reserved()} bytes", flush=True)
    others_bytes = int(sys.stdin.readline())
    torch.seed()
    return others_bytes


@contextmanager
def reported(row: str) -> Iterator[Result]:
    """In a contender's process. What is put in the result goes to the parent, and so does an error."""
    result: Result = {}
    try:
        yield result
    except Exception as error:
        traceback.print_exc()
        result["error"] = f"{type(error).__name__}: {error}"[:200]
        result["traceback"] = traceback.format_exc()
    if result:
        with open(os.environ[_RESULTS_FILE], "a") as file:
            print(json.dumps([row, result]), file=file)
