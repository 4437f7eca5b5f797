"""Where this package's time goes, on the host and on a GPU."""

import cProfile
import pstats
from collections import Counter
from pathlib import Path
from typing import Any

import torch
from torch.autograd import DeviceType
from torch.profiler import ProfilerActivity, profile

from .rows import Row, Work

N_KERNELS = 20
N_FUNCTIONS = 40


def covered(spans: list[tuple[float, float]]) -> float:
    """Copies overlap the kernels, so their times do not add up."""
    total, reached = 0.0, float("-inf")
    for start, end in sorted(spans):
        total += max(end - max(start, reached), 0)
        reached = max(reached, end)
    return total


def device_profile(call: Work) -> str:
    """Kernels by their time. The profiler slows the host, so compare their sum with the row's time without it."""
    with profile(activities=[ProfilerActivity.CUDA]) as recorded:
        call()
        torch.cuda.synchronize()
    events = [event for event in recorded.events() if event.device_type == DeviceType.CUDA]
    busy = covered([(event.time_range.start, event.time_range.end) for event in events]) / 1e6
    by_kernel: Counter[str] = Counter()
    for event in events:
        by_kernel[event.name] += event.time_range.elapsed_us()
    lines = [f"{micros / 1e3:10.2f} ms  {name[:90]}" for name, micros in by_kernel.most_common(N_KERNELS)]
    return "\n".join([f"The GPU works for {busy * 1e3:.1f} ms, in {len(events)} kernels and copies", *lines])


def host_profile(call: Work) -> str:
    """Functions by their own time. From Python 3.12 on, cProfile sees the engine's thread too."""
    with cProfile.Profile() as recorded:
        call()
    stats = pstats.Stats(recorded).sort_stats("tottime")
    lines = ["    own ms   total ms   calls"]
    for file, line, function in stats.fcn_list[:N_FUNCTIONS]:
        _, n_calls, own, total, _ = stats.stats[file, line, function]
        place = f"{'/'.join(Path(file).parts[-2:])}:{line} " if line else ""
        lines.append(f"{own * 1e3:10.2f} {total * 1e3:10.2f} {n_calls:7}  {place}{function[:70]}")
    return "\n".join(lines)


@torch.no_grad()
def profile_row(contender: Any, row: Row, brief: bool) -> str:
    """In the contender's process."""
    profiles = [host_profile(row.prepare(contender, brief))]
    if torch.cuda.is_available():
        profiles.append(device_profile(row.prepare(contender, brief)))
    return "\n".join(profiles)
