"""One contender's process: boot beside the others, then measure when its turn comes."""

import gc
import importlib
import json
import os
import re
import statistics
import sys
import time
import traceback
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import torch

from .work import ROWS, SHAPES, Row, Shape, Work, check

READY = "benchmark: ready"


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
        tokens = row.fresh_prompts()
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
        "tokens_per_second": row.n_prompts * (row.new_tokens or row.length) / seconds,
        "peak_host_bytes": resident_bytes("VmHWM") - idle,
    }


def main(name: str, model: str, shape_name: str, results_file: str, *row_names: str) -> None:
    shape = SHAPES[shape_name]
    contender = importlib.import_module(f"{__package__}.contenders.{name}").Contender(model, shape)
    gc.collect()
    print(READY, flush=True)
    sys.stdin.readline()
    torch.seed()
    results, measured = {}, {}
    for row_name in row_names:
        row = ROWS[row_name]
        try:
            with torch.no_grad():
                if work := contender.prepare(row):
                    # Stock vLLM captures and edits nothing, so several rows are the same work to it.
                    key = (row.n_prompts, row.length, row.new_tokens) if name == "stock" else row_name
                    results[row_name] = measured[key] = measured.get(key) or measure(row, shape, work)
        except Exception as error:
            traceback.print_exc()
            results[row_name] = {"error": f"{type(error).__name__}: {error}"[:200]}
        Path(results_file).write_text(json.dumps(results))


if __name__ == "__main__":
    main(*sys.argv[1:])
    # An engine takes seconds to shut down, and the parent ends its processes anyway.
    os._exit(0)
