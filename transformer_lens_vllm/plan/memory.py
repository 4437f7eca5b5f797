"""How much host memory this process may still take. In a container that is less than the machine has free."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil

_GROUPS = Path("/sys/fs/cgroup")
_MEMBERSHIP = Path("/proc/self/cgroup")
# By the controller's name, which version 2 leaves empty: the limit, the use, and the counts of the page cache.
_FILES = {
    "": ("memory.max", "memory.current", ("inactive_file", "active_file")),
    "memory": ("memory.limit_in_bytes", "memory.usage_in_bytes", ("total_inactive_file", "total_active_file")),
}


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
