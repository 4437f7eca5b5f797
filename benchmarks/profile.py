"""Where this package's time goes on a GPU: `python -m benchmarks.profile SHAPE ROW ...`."""

import argparse
import tempfile
from collections import Counter
from pathlib import Path

import torch
from torch.autograd import DeviceType
from torch.profiler import ProfilerActivity, profile

from .contenders.ours import Contender
from .measure import measure
from .work import ROWS, SHAPES

N_KERNELS = 40


def covered(spans: list[tuple[float, float]]) -> float:
    """Copies overlap the kernels, so their times do not add up."""
    total, reached = 0.0, float("-inf")
    for start, end in sorted(spans):
        total += max(end - max(start, reached), 0)
        reached = max(reached, end)
    return total


@torch.no_grad()
def print_profile(contender: Contender, row_name: str) -> None:
    """The profiler slows the host, so the whole call is timed without it."""
    row = ROWS[row_name]
    work = contender.prepare(row)
    seconds = measure(row, contender.shape, work)["seconds"]
    with profile(activities=[ProfilerActivity.CUDA]) as recorded:
        work.run(row.fresh_prompts())
        torch.cuda.synchronize()
    events = [event for event in recorded.events() if event.device_type == DeviceType.CUDA]
    busy = covered([(event.time_range.start, event.time_range.end) for event in events])
    print(f"{row_name}: {seconds * 1e3:.1f} ms, of which the GPU works for {busy / 1e3:.1f}")
    by_kernel: Counter[str] = Counter()
    for event in events:
        by_kernel[event.name] += event.time_range.elapsed_us()
    for name, microseconds in by_kernel.most_common(N_KERNELS):
        print(f"{microseconds / 1e3:10.2f} ms  {name[:90]}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shape", choices=SHAPES)
    parser.add_argument("rows", nargs="+", choices=ROWS)
    options = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("a profile is of GPU time. Run it on a machine with a GPU.")
    with tempfile.TemporaryDirectory() as folder:
        SHAPES[options.shape].save(Path(folder))
        contender = Contender(folder, SHAPES[options.shape])
        for row_name in options.rows:
            print_profile(contender, row_name)


if __name__ == "__main__":
    main()
