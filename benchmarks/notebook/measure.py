"""One library on one shape, in a process of its own."""

import gc
import json
import os
import statistics
import sys
import time
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from ..measure import boot
from ..profile import report_profiles
from ..shapes import Shape
from ..turns import Result, reported, wait_for_turn
from .memory import watch_memory
from .rows import OURS, ROWS, SHAPES, Call, Check, Row, forward

MOST_REPEATS = 15


class Session:
    """A model, loaded as a notebook loads it."""

    def __init__(self, contender: str, shape: Shape, folder: Path) -> None:
        shape.save(folder)
        self.model: Any = boot(contender, str(folder), shape).bridge
        self.shape, self.is_ours, self.device = shape, contender == OURS, torch.device(self.model.cfg.device)
        self.on_gpu = self.device.type == "cuda"
        if not self.is_ours:
            self.model.original_model.requires_grad_(False)

    def run(self, row: Row, warm_up: bool = False) -> tuple[float, Check]:
        """Seconds until the GPU is done, on prompts that no engine has seen. The check keeps the results alive."""
        tokens = torch.randint(1, self.shape.d_vocab, (row.n_prompts, row.length), device=self.device)
        self._synchronize()
        started = time.perf_counter()
        with torch.set_grad_enabled(row.has_gradients):
            check = row.work(Call(self.model, self.shape, tokens, self.is_ours, warm_up))
        self._synchronize()
        return time.perf_counter() - started, check

    def measure(self, row: Row, result: Result, row_seconds: float, others_bytes: int = 0) -> None:
        """Two warm-ups, then repeats until `row_seconds` are spent. A failed check leaves the figures in `result`."""
        gc.collect()
        with watch_memory(result, others_bytes, row.within_80_gb) if self.on_gpu else nullcontext():
            warming = replace(row, work=partial(forward, "logits")) if row.once else row
            result["first_seconds"], times = self.run(warming, warm_up=True)[0], []
            # The second call of a kind may record a CUDA graph.
            gc.collect()
            result["second_seconds"] = self.run(warming, warm_up=True)[0]
            while not times or (sum(times) < row_seconds and len(times) < MOST_REPEATS and not row.once):
                # No call's results may count towards the next one's memory.
                check = None
                gc.collect()
                seconds, check = self.run(row)
                times.append(seconds)
        result |= {"seconds": statistics.median(times), "times": times}
        check()

    def _synchronize(self) -> None:
        if self.on_gpu:
            torch.cuda.synchronize()


def main(contender: str, shape: str, folder: str, rows: list[str], profile: list[str], row_seconds: float) -> None:
    started = time.perf_counter()
    session = Session(contender, SHAPES[shape], Path(folder))
    with reported("boot") as result:
        result["seconds"], result["allocated_bytes"] = time.perf_counter() - started, torch.cuda.memory_allocated()
        result["card"] = torch.cuda.get_device_name() if session.on_gpu else "cpu"
    torch.cuda.empty_cache()
    others_bytes, to_profile = wait_for_turn(), {}
    # So that collecting between calls takes no time.
    gc.freeze()
    for name in rows:
        with reported(name) as result:
            session.measure(ROWS[name], result, row_seconds, others_bytes)
        if name in profile and "seconds" in result:
            to_profile[name] = partial(session.run, ROWS[name]), result["seconds"]
    if session.is_ours:
        report_profiles(to_profile)


if __name__ == "__main__":
    main(**json.loads(sys.argv[1]))
    # An engine takes seconds to shut down, and the parent ends its processes anyway.
    os._exit(0)
