"""Pinned or shared host pages, leased to captures and used again."""

import threading
import weakref
from collections import deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch

from .._utils.pages import Pages, shared_bytes_free


class PagePool:
    """Fresh pinned or shared pages cost more than the capture itself, so those of dropped caches are used again."""

    def __init__(self, make: Callable[[list[int]], list[Pages]], discard: Callable[[list[Pages]], None]) -> None:
        self._make = make
        self._discard = discard
        # Finalisers append from any thread, at any moment, so they take no lock.
        self._returned: deque[Pages] = deque()
        self._idle: dict[int, list[Pages]] = {}
        self._lock = threading.Lock()
        self._closed = False

    def idle_bytes(self) -> int:
        with self._lock:
            self._sort_returned()
            return sum(size * len(many) for size, many in self._idle.items())

    def lease(self, sizes: list[int]) -> list[tuple[Pages, np.ndarray]]:
        """Pages for each size. They come back when the array, and every tensor on it, is gone."""
        sizes = [_size_class(size) for size in sizes]
        with self._lock:
            self._sort_returned()
            found = [self._take(size) if size in self._idle else None for size in sizes]
            missing = [size for size, pages in zip(sizes, found, strict=True) if pages is None]
            # Give up as much as is newly taken, so that idle pages never add to the peak.
            surplus = []
            owed = sum(missing)
            while self._idle and owed > 0:
                surplus.append(self._take(next(iter(self._idle))))
                owed -= surplus[-1].size
        # Outside the lock, since a large capture's pages take seconds.
        try:
            self._discard(surplus)
            fresh = iter(self._make(missing))
        except BaseException:
            self._returned += filter(None, found)
            raise
        return [self._lend(pages or next(fresh)) for pages in found]

    def close(self) -> None:
        with self._lock:
            self._closed = True
            self._sort_returned()
            while self._idle:
                close_all(self._idle.popitem()[1])

    def _sort_returned(self) -> None:
        while self._returned:
            pages = self._returned.popleft()
            self._idle.setdefault(pages.size, []).append(pages)

    def _take(self, size: int) -> Pages:
        pages = self._idle[size].pop()
        if not self._idle[size]:
            del self._idle[size]
        return pages

    def _lend(self, pages: Pages) -> tuple[Pages, np.ndarray]:
        owner = np.frombuffer(pages.mapping, dtype=np.uint8)
        weakref.finalize(owner, self._give_back, pages).atexit = False
        return pages, owner

    def _give_back(self, pages: Pages) -> None:
        if self._closed:
            pages.close()
        else:
            self._returned.append(pages)


def _size_class(size: int) -> int:
    """Round up by at most an eighth, so that batches of about the same size can use each other's pages."""
    step = max(1 << max(size.bit_length() - 4, 0), 4096)
    return max(-(-size // step), 1) * step


def pinned_pages(device: torch.device, sizes: list[int]) -> list[Pages]:
    def make(size: int) -> Pages:
        pages = Pages.private(size)
        pages.pin(device)
        return pages

    # The driver locks some pages while the next are faulted in.
    return _make_all(make, sizes, n_threads=3)


def shared_pages(sizes: list[int]) -> list[Pages]:
    if sum(sizes) > shared_bytes_free():
        raise OSError("Too little shared memory is free.")
    return _make_all(Pages.shared, sizes, n_threads=8)


def _make_all(make: Callable[[int], Pages], sizes: list[int], n_threads: int) -> list[Pages]:
    if len(sizes) < 2:
        return list(map(make, sizes))
    with ThreadPoolExecutor(n_threads) as threads:
        futures = [threads.submit(make, size) for size in sizes]
    error = next(filter(None, (future.exception() for future in futures)), None)
    if error:
        close_all([future.result() for future in futures if not future.exception()])
        raise error
    return [future.result() for future in futures]


def close_all(many: list[Pages]) -> None:
    for pages in many:
        pages.close()
