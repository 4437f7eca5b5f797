"""The `device` argument, which must name the device that the engine's first rank will have."""

from collections.abc import Sequence

import torch


def check_device(device: str | torch.device | None, kind: str, device_ids: Sequence[int | str] | None) -> None:
    """`kind` is the type of device that this vLLM runs on."""
    if device is None:
        return
    asked = torch.device(device)
    if asked.type != kind:
        raise ValueError(
            f"This vLLM runs on {kind!r}, not {device!r}. Choose GPUs with `device_ids` or CUDA_VISIBLE_DEVICES."
        )
    first = device_ids[0] if device_ids else 0
    if asked.index not in (None, first):
        raise ValueError(
            f"`device` is {device!r}, and the engine would start on device {first!r}. Leave `device` out, and choose "
            "GPUs with `device_ids` or CUDA_VISIBLE_DEVICES."
        )
