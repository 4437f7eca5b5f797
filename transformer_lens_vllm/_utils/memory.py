"""How much memory this process may still take. In a container that is less than the machine has free."""

import gc
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import torch

from .hints import readable_bytes
from .pages import return_free_heap

_GROUPS = Path("/sys/fs/cgroup")
_MEMBERSHIP = Path("/proc/self/cgroup")
# By the controller's name, which version 2 leaves empty: the limit, the use, and the counts of the page cache.
_FILES = {
    "": ("memory.max", "memory.current", ("inactive_file", "active_file")),
    "memory": ("memory.limit_in_bytes", "memory.usage_in_bytes", ("total_inactive_file", "total_active_file")),
}
# Asking the system what is free takes longer than a small call does.
_UNCHECKED_BYTES = 64 * 2**20


def require_memory(size: int, device: torch.device, what: str, remedy: str, reusable: Callable[[], int] = int) -> None:
    if size < _UNCHECKED_BYTES or (device.type == "cuda" and size <= _cached_bytes(device)):
        return
    free = bytes_free(device) + (0 if device.type == "cuda" else reusable())
    if size > free:
        lack = f"{what} needs {readable_bytes(size)} on {device}, where {readable_bytes(free)} are free."
        raise MemoryError(f"{lack} {remedy}." if remedy else lack)


def bytes_free(device: torch.device) -> int:
    if device.type != "cuda":
        return host_bytes_free()
    return torch.cuda.mem_get_info(device)[0] + _cached_bytes(device)


def _cached_bytes(device: torch.device) -> int:
    # `memory_reserved` flattens every statistic first, which takes a millisecond.
    counts = torch.cuda.memory_stats_as_nested_dict(device)
    return counts["reserved_bytes"]["all"]["current"] - counts["allocated_bytes"]["all"]["current"] if counts else 0


def host_bytes_free() -> int:
    return max(min([psutil.virtual_memory().available, *_room_in_groups()]), 0)


def _room_in_groups() -> Iterator[int]:
    for line in _MEMBERSHIP.read_text().splitlines() if _MEMBERSHIP.exists() else ():
        _, controller, path = line.split(":", 2)
        if controller not in _FILES:
            continue
        limit, used, cached = _FILES[controller]
        own = Path(path.lstrip("/"))
        for group in (_GROUPS / controller / each for each in (own, *own.parents)):
            # A group may be hidden from its container, or have the limit "max".
            with suppress(OSError, ValueError):
                room = int((group / limit).read_text()) - int((group / used).read_text())
                counts = dict(map(str.split, (group / "memory.stat").read_text().splitlines()))
                yield room + sum(int(counts.get(name, 0)) for name in cached)


@contextmanager
def collector_paused() -> Iterator[None]:
    """No automatic garbage collection, on any thread."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def return_free_memory() -> None:
    """Give the system what the allocators hold of tensors that are gone."""
    return_free_heap()
    if torch.cuda.is_initialized():
        torch.cuda.empty_cache()
