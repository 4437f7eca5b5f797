"""The machine that a benchmark runs on, and the check that its card is as fast as it should be."""

import os
import time
from typing import Any

import cpuinfo
import torch

_SIDE = 8192


def describe_machine(least_tflops: float) -> dict[str, Any]:
    """It exits if the card is slower. One can run at a quarter of its rating with normal clocks."""
    machine = {"cpu": cpuinfo.get_cpu_info()["brand_raw"], "cores": os.cpu_count()}
    if torch.cuda.is_available():
        machine |= {"card": torch.cuda.get_device_name(), "tflops": round(_card_tflops())}
    tflops = machine.get("tflops", 0)
    if tflops < least_tflops:
        raise SystemExit(
            f"The GPU here gives {tflops} TFLOP/s in bfloat16, and a healthy H100 or H200 over 500. Take another "
            "machine, or pass --least-tflops for a slower kind of card. To try the benchmark on a CPU, pass --tiny."
        )
    return machine


def _card_tflops() -> float:
    matrix = torch.randn(_SIDE, _SIDE, device="cuda", dtype=torch.bfloat16)
    # The first round warms the card up.
    for repeats in (20, 200):
        torch.cuda.synchronize()
        started = time.perf_counter()
        for _ in range(repeats):
            matrix @ matrix
        torch.cuda.synchronize()
    return repeats * 2 * _SIDE**3 / (time.perf_counter() - started) / 1e12
