"""One contender's process: boot beside the others, then measure when its turn comes."""

import importlib
import json
import os
import re
import statistics
import sys
import time
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from .profile import report_profiles
from .shapes import SHAPES, Shape
from .turns import reported, wait_for_turn
from .work import ROWS, Row, Work, check


def resident_bytes(field: str) -> int:
    match = re.search(rf"{field}:\s+(\d+) kB", Path("/proc/self/status").read_text())
    return int(match[1]) * 1024 if match else 0


def measure(row: Row, shape: Shape, work: Work) -> dict[str, float]:
    """The first call apart, then the median of the repeats. Every call has prompts that no engine has seen."""
    row = replace(
        row,
        n_prompts=min(work.n_prompts or row.n_prompts, row.n_prompts),
        new_tokens=work.new_tokens or row.new_tokens,
        repeats=work.repeats or row.repeats,
    )
    with suppress(OSError):
        # Resets the peak.
        Path("/proc/self/clear_refs").write_text("5")
    idle, times = resident_bytes("VmRSS"), []
    for _ in range(work.warm_up + row.repeats):
        tokens = row.fresh_prompts(shape)
        started = time.perf_counter()
        result = work.run(tokens)
        times.append(time.perf_counter() - started)
        if len(times) <= 2:
            check(row, shape, work, result)
        del result
    seconds = statistics.median(times[-row.repeats :])
    return {
        "prompts": row.n_prompts,
        "new_tokens": row.new_tokens,
        "repeats": row.repeats,
        "seconds": seconds,
        "first_seconds": times[0],
        "tokens_per_second": row.n_tokens / seconds,
        "peak_host_bytes": resident_bytes("VmHWM") - idle,
    }


def boot(name: str, model: str, shape: Shape) -> Any:
    return importlib.import_module(f"{__package__}.contenders.{name}").Contender(model, shape)


def main(name: str, model: str, shape: str, rows: list[str], profile: list[str]) -> None:
    sizes, started = SHAPES[shape], time.perf_counter()
    contender = boot(name, model, sizes)
    with reported("boot") as result:
        result["seconds"] = time.perf_counter() - started
        result["vllm"] = getattr(sys.modules.get("vllm"), "__version__", None)
    wait_for_turn()
    measured, to_profile = {}, {}
    for row_name in rows:
        row = ROWS[row_name]
        with reported(row_name) as result, torch.no_grad():
            if work := contender.prepare(row):
                # Stock vLLM captures and edits nothing, so several rows are the same work to it.
                key = (row.n_prompts, row.length, row.new_tokens) if name == "stock" else row_name
                measured[key] = measured.get(key) or measure(row, sizes, work)
                result |= measured[key]
                if row_name in profile:
                    to_profile[row_name] = partial(_run_ours, contender, work, row), result["seconds"]
    with torch.no_grad():
        report_profiles(to_profile)


def _run_ours(contender: Any, work: Work, row: Row) -> None:
    contender.bridge.early_exit = row.exits_early
    work.run(row.fresh_prompts(contender.shape))


if __name__ == "__main__":
    main(**json.loads(sys.argv[1]))
    # An engine takes seconds to shut down, and the parent ends its processes anyway.
    os._exit(0)
