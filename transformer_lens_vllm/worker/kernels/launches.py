"""Programmatic dependent launch: from Hopper on, a kernel may start while the one before it ends."""

from functools import cache

import torch
import triton
import triton.language as tl


@triton.jit
def wait_for_inputs(EARLY: tl.constexpr):  # type: ignore[no-untyped-def]
    """Before this, a kernel may read only what the kernel just before it does not write, and may write nothing."""
    if EARLY:
        tl.extra.cuda.gdc_wait()
        tl.extra.cuda.gdc_launch_dependents()


def early_launch(x: torch.Tensor) -> dict[str, bool]:
    """The launch options of a kernel that calls `wait_for_inputs`."""
    return _options(x.device)


@cache
def _options(device: torch.device) -> dict[str, bool]:
    is_able = device.type == "cuda" and torch.cuda.get_device_capability(device) >= (9, 0)
    return {"EARLY": True, "launch_pdl": True} if is_able else {"EARLY": False}
