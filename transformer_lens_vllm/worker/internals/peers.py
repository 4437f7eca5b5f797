"""Agreement between ranks outside a step."""

from typing import Any

import torch
from vllm.distributed import get_world_group


def from_every_rank(own: Any) -> list[Any]:
    world = get_world_group()
    everyones = [own] * world.world_size
    if world.world_size > 1:
        torch.distributed.all_gather_object(everyones, own, group=world.cpu_group)
    return everyones
