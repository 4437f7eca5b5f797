"""One checked call of a row, in the process that holds the contender."""

import gc
import time
from typing import Any

import torch

from .rows import Row

Figures = dict[str, float]


def time_call(contender: Any, row: Row, seed: int, brief: bool = False) -> Figures | None:
    """Until the device is done. Contenders with the same seed get the same prompts. None if it cannot do the row."""
    torch.manual_seed(seed)
    with torch.no_grad():
        work = row.prepare(contender, brief)
        if work is None:
            return None
        gc.collect()
        # An engine in another process has finished when it answers.
        on_gpu = torch.cuda.is_initialized()
        if on_gpu:
            torch.cuda.synchronize()
            torch.cuda.reset_peak_memory_stats()
        held = torch.cuda.memory_allocated()
        started = time.perf_counter()
        check = work()
        if on_gpu:
            torch.cuda.synchronize()
        figures = {"seconds": time.perf_counter() - started}
        if on_gpu:
            figures["peak_bytes"] = torch.cuda.max_memory_allocated() - held
        return figures | (check() or {})
