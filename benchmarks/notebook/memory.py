"""A row's GPU memory, and the ballast that makes a larger card one of 80 GB."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from ..turns import Result

# An A100 or H100 "of 80 GB" offers a little more than this.
CARD_BYTES = 79 * 2**30


@contextmanager
def watch_memory(result: Result, others_bytes: int, within_80_gb: bool) -> Iterator[None]:
    """Put the peaks into `result`, also when the work fails. No figure counts the ballast.

    `others_bytes` is what torch holds in the other contenders' processes. Their CUDA contexts count as ours.
    """
    torch.cuda.empty_cache()
    total, before = torch.cuda.mem_get_info()[1], torch.cuda.memory_allocated()
    excess = max(total - others_bytes - CARD_BYTES, 0) if within_80_gb else 0
    ballast = torch.empty(excess, dtype=torch.uint8, device="cuda")
    result |= {"ballast_bytes": excess, "others_bytes": others_bytes, "free_bytes": torch.cuda.mem_get_info()[0]}
    torch.cuda.reset_peak_memory_stats()
    try:
        yield
    finally:
        outside_torch = total - torch.cuda.mem_get_info()[0] - others_bytes - torch.cuda.memory_reserved()
        reserved = torch.cuda.max_memory_reserved() - excess
        result |= {
            "before_bytes": before,
            "peak_extra_bytes": torch.cuda.max_memory_allocated() - excess - before,
            "peak_reserved_bytes": reserved,
            "peak_process_bytes": reserved + outside_torch,
        }
        del ballast
        torch.cuda.empty_cache()
