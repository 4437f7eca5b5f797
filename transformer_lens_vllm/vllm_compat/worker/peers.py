"""Agreement between ranks outside a step."""

import time
from typing import Any

import torch
from vllm.distributed import get_world_group

# Ranks leave a collective just before they load, so they begin within moments of each other.
_ARRIVAL_SECONDS = 120


def absent_ranks() -> list[int]:
    """The ranks that do not run this code too. A collective would wait for them for ever."""
    world = get_world_group()
    if world.world_size == 1:
        return []
    store = torch.distributed.distributed_c10d._get_default_store()
    deadline = time.monotonic() + _ARRIVAL_SECONDS
    store.set(f"{__package__}/{world.rank}", "")
    while True:
        absent = [rank for rank in range(world.world_size) if not store.check([f"{__package__}/{rank}"])]
        if not absent or time.monotonic() > deadline:
            return absent
        time.sleep(0.05)


def from_every_rank(own: Any) -> list[Any]:
    world = get_world_group()
    everyones = [own] * world.world_size
    if world.world_size > 1:
        torch.distributed.all_gather_object(everyones, own, group=world.cpu_group)
    return everyones
