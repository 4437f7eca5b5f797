"""Digests of whole files, at the speed of the disk."""

from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache
from pathlib import Path
from typing import TypeVar

from xxhash import xxh3_128

_T = TypeVar("_T")
_U = TypeVar("_U")
# Each block has to win the GIL back from the engine's thread, so hashlib.file_digest's are too small.
_BLOCK_BYTES = 16 * 2**20
_THREADS = 8


def digest(text: str) -> str:
    return xxh3_128(text.encode()).hexdigest()


def file_digest(path: Path) -> str:
    state = xxh3_128()
    block = memoryview(bytearray(min(path.stat().st_size, _BLOCK_BYTES)))
    with path.open("rb", buffering=0) as file:
        for size in iter(lambda: file.readinto(block), 0):
            state.update(block[:size])
    return state.hexdigest()


def remembered_digest(path: Path) -> str:
    """A file is read again only after a write, which moves its ctime even if its mtime is set back."""
    status = path.stat()
    return _digest_at(path, (status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns))


@lru_cache(maxsize=1024)
def _digest_at(path: Path, status: tuple[int, ...]) -> str:
    return file_digest(path)


def in_threads(function: Callable[[_T], _U], items: Iterable[_T]) -> list[_U]:
    with ThreadPoolExecutor(_THREADS, "tl-vllm-digest") as threads:
        return list(threads.map(function, items))
