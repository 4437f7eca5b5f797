"""The memory that captures land in, which is the memory of the tensors that the user gets."""

import threading
import weakref
from collections import deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from math import prod

import numpy as np
import torch

from ..plan.memory import host_bytes_free
from ..plan.messages import readable_bytes
from ..plan.pages import Pages, SharedTensor, shared_bytes_free, tensor_on
from ..plan.report import SiteInfo
from ..plan.sites import has_key_axis
from ..plan.wire import dtype_named, raw_bytes
from .job import Job

# A larger tensor has pages of its own, so that keeping it keeps nothing else.
OWN_PAGES_BYTES = 16 * 2**20
_ALIGNMENT = 256
# Asking the system what is free takes longer than a small call does.
_UNCHECKED_BYTES = 64 * 2**20
_SMALLER_CAPTURE = (
    "Ask for less with names_filter or pos_slice, pass fewer prompts, or stream with iter_activations or harvest"
)


@dataclass
class _Wish:
    capture: int
    site: str
    shape: tuple[int, ...]
    dtype: str

    @property
    def size(self) -> int:
        return -(-prod(self.shape) * dtype_named(self.dtype).itemsize // _ALIGNMENT) * _ALIGNMENT


def require_memory(size: int, device: torch.device, what: str, remedy: str, reusable: Callable[[], int] = int) -> None:
    if size < _UNCHECKED_BYTES:
        return
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        free = torch.cuda.mem_get_info(device)[0] + cached
    else:
        free = host_bytes_free() + reusable()
    if size > free:
        raise MemoryError(
            f"{what} needs {readable_bytes(size)} on {device}, where {readable_bytes(free)} are free. {remedy}."
        )


def plain_copy(x: torch.Tensor) -> torch.Tensor:
    """On this thread alone. torch's threads would each wait for the core on which a worker is polling."""
    copy = torch.empty_like(x)
    raw_bytes(copy)[:] = raw_bytes(x)
    return copy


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
            surplus, owed = [], sum(missing)
            while self._idle and owed > 0:
                surplus.append(self._take(next(iter(self._idle))))
                owed -= surplus[-1].size
            self._discard(surplus)
            try:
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
                _close_all(self._idle.popitem()[1])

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


def _pinned(device: torch.device, sizes: list[int]) -> list[Pages]:
    def make(size: int) -> Pages:
        pages = Pages.private(size)
        pages.pin(device)
        return pages

    # The driver locks some pages while the next are faulted in.
    return _make_all(make, sizes, n_threads=3)


def _shared(sizes: list[int]) -> list[Pages]:
    if sum(sizes) > shared_bytes_free():
        raise OSError("Too little shared memory is free.")
    return _make_all(Pages.shared, sizes, n_threads=8)


def _make_all(make: Callable[[int], Pages], sizes: list[int], n_threads: int) -> list[Pages]:
    if len(sizes) < 2:
        return list(map(make, sizes))
    with ThreadPoolExecutor(n_threads) as threads:
        futures = [threads.submit(make, size) for size in sizes]
    if error := next(filter(None, (future.exception() for future in futures)), None):
        _close_all([future.result() for future in futures if not future.exception()])
        raise error
    return [future.result() for future in futures]


def _close_all(many: list[Pages]) -> None:
    for pages in many:
        pages.close()


class Allocator:
    def __init__(
        self, sites: dict[str, SiteInfo], worker_device: torch.device | None, forget: Callable[[list[int]], None] | None
    ) -> None:
        """`worker_device` is that of a rank in this process. `forget` makes ranks that share our memory unmap pages."""
        self._sites = sites
        self._worker_device = worker_device
        self._forget = forget
        self._pool: PagePool | None = None
        if forget is not None:
            self._pool = PagePool(_shared, self._unshare)
        elif worker_device is not None and worker_device.type == "cuda":
            self._pool = PagePool(partial(_pinned, worker_device), _close_all)

    def allocate(self, job: Job) -> None:
        """Fill in `job.outputs`, and `job.shared` if other processes can write to them."""
        on_host: list[_Wish] = []
        on_device: list[_Wish] = []
        needs: dict[torch.device, int] = {}
        for number, (capture, output) in enumerate(zip(job.plan.captures, job.outputs, strict=True)):
            wishes = [self._wish(number, site, output.n_rows, job.plan.width) for site in capture.sites]
            direct = output.device.type == "cuda" and output.device == self._worker_device
            (on_device if direct else on_host).extend(wishes)
            for device in {output.device} if direct else {output.device, torch.device("cpu")}:
                needs[device] = needs.get(device, 0) + sum(wish.size for wish in wishes)
        for device, size in needs.items():
            remedy = _SMALLER_CAPTURE + (", or pass device='cpu'" if device.type == "cuda" else "")
            require_memory(size, device, "This capture", remedy, self._pool.idle_bytes if self._pool else int)
        self._allocate_plain(job, on_device, self._worker_device)
        if on_device:
            # The engine's stream will write to memory that kernels on the caller's may still be using.
            torch.cuda.current_stream(self._worker_device).synchronize()
        if self._pool is None or not on_host:
            self._allocate_plain(job, on_host, torch.device("cpu"))
            return
        try:
            self._allocate_pooled(job, on_host, self._pool)
        except OSError:
            # With too little shared or pinned memory, rows travel as they do between hosts.
            job.paged = True
            self._allocate_plain(job, on_host, torch.device("cpu"))

    def close(self) -> None:
        if self._pool is not None:
            self._pool.close()

    def _wish(self, capture: int, site: str, n_rows: int, width: int) -> _Wish:
        info = self._sites[site]
        return _Wish(capture, site, (n_rows, *info.shape, *([width] if has_key_axis(site) else [])), info.dtype)

    def _allocate_plain(self, job: Job, wishes: list[_Wish], device: torch.device | None) -> None:
        for wish in wishes:
            buffer = torch.empty(wish.shape, dtype=dtype_named(wish.dtype), device=device)
            job.outputs[wish.capture].buffers[wish.site] = buffer

    def _allocate_pooled(self, job: Job, wishes: list[_Wish], pool: PagePool) -> None:
        sized = [(wish, wish.size) for wish in wishes]
        groups = [[each] for each in sized if each[1] >= OWN_PAGES_BYTES]
        if small := [each for each in sized if each[1] < OWN_PAGES_BYTES]:
            groups.append(small)
        leases = pool.lease([sum(size for _, size in group) for group in groups])
        job.shared = [{} for _ in job.outputs] if self._forget else None
        for group, (pages, owner) in zip(groups, leases, strict=True):
            offset, handle = 0, pages.handle() if self._forget else None
            for wish, size in group:
                job.outputs[wish.capture].buffers[wish.site] = tensor_on(owner, offset, wish.shape, wish.dtype)
                if handle:
                    job.shared[wish.capture][wish.site] = SharedTensor(handle, offset, wish.shape, wish.dtype)
                offset += size

    def _unshare(self, many: list[Pages]) -> None:
        if many and self._forget:
            self._forget([pages.handle().inode for pages in many])
        _close_all(many)
