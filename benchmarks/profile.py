"""Where this package's time goes, on the host and on a GPU."""

import cProfile
import pstats
from collections import Counter
from collections.abc import Callable
from pathlib import Path

import torch
from torch.autograd import DeviceType
from torch.profiler import ProfilerActivity, profile

from .turns import reported

N_KERNELS, N_FUNCTIONS = 20, 40


def covered(spans: list[tuple[float, float]]) -> float:
    """Copies overlap the kernels, so their times do not add up."""
    total, reached = 0.0, float("-inf")
    for start, end in sorted(spans):
        total += max(end - max(start, reached), 0)
        reached = max(reached, end)
    return total


def device_profile(call: Callable[[], object], seconds: float, n_kernels: int) -> str:
    """The profiler slows the host, so `seconds` is the whole call's time without it."""
    with profile(activities=[ProfilerActivity.CUDA]) as recorded:
        call()
        torch.cuda.synchronize()
    events = [event for event in recorded.events() if event.device_type == DeviceType.CUDA]
    busy = covered([(event.time_range.start, event.time_range.end) for event in events]) / 1e6
    by_kernel: Counter[str] = Counter()
    for event in events:
        by_kernel[event.name] += event.time_range.elapsed_us()
    head = f"{seconds * 1e3:.1f} ms, of which the GPU works for {busy * 1e3:.1f} ({busy / seconds:.0%})"
    lines = [f"{micros / 1e3:10.2f} ms  {name[:90]}" for name, micros in by_kernel.most_common(n_kernels)]
    return "\n".join([f"{head}, in {len(events)} kernels and copies", *lines])


def host_profile(call: Callable[[], object], n_functions: int) -> str:
    """Functions by their own time. From Python 3.12 on, cProfile sees the engine's thread too."""
    with cProfile.Profile() as recorded:
        call()
    stats = pstats.Stats(recorded).sort_stats("tottime")
    lines = ["    own ms   total ms   calls"]
    for file, line, function in stats.fcn_list[:n_functions]:
        _, n_calls, own, total, _ = stats.stats[file, line, function]
        place = f"{'/'.join(Path(file).parts[-2:])}:{line} " if line else ""
        lines.append(f"{own * 1e3:10.2f} {total * 1e3:10.2f} {n_calls:7}  {place}{function[:70]}")
    return "\n".join(lines)


def report_profiles(calls: dict[str, tuple[Callable[[], object], float]]) -> None:
    """Of each row's call, with its seconds. The host's come first: the GPU's profiler leaves later launches slower."""
    for name, (call, _) in calls.items():
        with reported(f"host profile of {name}") as result:
            result["text"] = host_profile(call, N_FUNCTIONS)
    for name, (call, seconds) in calls.items() if torch.cuda.is_available() else ():
        with reported(f"GPU profile of {name}") as result:
            result["text"] = device_profile(call, seconds, N_KERNELS)
