"""Host memory that a GPU can write to, private to one process or shared by the processes of one host."""

import ctypes
import mmap
import os
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import torch
from msgspec import Struct

from .hints import readable_bytes
from .tensors import dtype_named

SHARED_FOLDER = "/dev/shm"
_HUGE_PAGE = 2 * 2**20
_TOUCH_BYTES = 32 * 2**20
_POPULATE_WRITE = 23  # MADV_POPULATE_WRITE, which the mmap module does not name
_PORTABLE_AND_MAPPED = 3
_libc = ctypes.CDLL(None)


class SharedHandle(Struct, frozen=True):
    """How another process of the same user opens shared pages. They have no name, so none can be left behind."""

    pid: int
    fd: int
    inode: int
    size: int


class SharedTensor(Struct):
    """Where in some shared pages a tensor lies."""

    pages: SharedHandle
    offset: int
    shape: tuple[int, ...]
    dtype: str


def shared_bytes_free() -> int:
    try:
        folder = os.statvfs(SHARED_FOLDER)
    except OSError:
        return 0
    return folder.f_bavail * folder.f_frsize


def return_free_heap() -> None:
    """glibc keeps freed tensors in the arena of the thread that made them, where no later engine would find them."""
    if hasattr(_libc, "malloc_trim"):
        _libc.malloc_trim(0)


class Pages:
    """One mapping. It is unmapped when it is closed and the last tensor on it is gone."""

    def __init__(self, mapping: mmap.mmap, fd: int | None = None) -> None:
        self.mapping = mapping
        self.size = len(mapping)
        self._address = ctypes.addressof(ctypes.c_char.from_buffer(mapping))
        self._fd = fd
        self._pinned = False

    @classmethod
    def private(cls, size: int) -> "Pages":
        mapping = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
        if size >= _HUGE_PAGE:
            with suppress(OSError):
                mapping.madvise(mmap.MADV_HUGEPAGE)
        return cls(mapping)

    @classmethod
    def shared(cls, size: int) -> "Pages":
        fd = os.open(SHARED_FOLDER, os.O_TMPFILE | os.O_RDWR, 0o600)
        try:
            # Reserved now, because a write to a full tmpfs would kill the writer with SIGBUS.
            os.posix_fallocate(fd, 0, size)
            return cls(mmap.mmap(fd, size), fd)
        except OSError:
            os.close(fd)
            raise

    @classmethod
    def attach(cls, handle: SharedHandle) -> "Pages":
        with open(f"/proc/{handle.pid}/fd/{handle.fd}", "r+b") as file:
            status = os.fstat(file.fileno())
            if status.st_ino != handle.inode or status.st_blocks * 512 < handle.size:
                raise OSError(f"{SHARED_FOLDER} does not hold the {readable_bytes(handle.size)} that were reserved.")
            return cls(mmap.mmap(file.fileno(), handle.size))

    def handle(self) -> SharedHandle:
        assert self._fd is not None
        return SharedHandle(os.getpid(), self._fd, os.fstat(self._fd).st_ino, self.size)

    def pin(self, device: torch.device) -> None:
        """Fault the pages in on several threads, which is many times faster than the driver's one, then lock them."""
        starts = range(0, self.size, _TOUCH_BYTES)
        with ThreadPoolExecutor(min(8, len(starts))) as threads:
            if len(starts) > 1:
                list(threads.map(self._touch, starts))
            # A failure stays set on its thread, where the next kernel launch would raise it.
            status = threads.submit(self._register, device).result()
        if status:
            raise OSError(f"CUDA could not pin {readable_bytes(self.size)} of host memory (error {status}).")
        self._pinned = True

    def _register(self, device: torch.device) -> int:
        torch.cuda.set_device(device)
        return int(torch.cuda.cudart().cudaHostRegister(self._address, self.size, _PORTABLE_AND_MAPPED))

    def _touch(self, start: int) -> None:
        # On a kernel too old for this advice, pinning faults the pages in by itself.
        size = min(_TOUCH_BYTES, self.size - start)
        _libc.madvise(ctypes.c_void_p(self._address + start), ctypes.c_size_t(size), _POPULATE_WRITE)

    def close(self) -> None:
        if self._pinned:
            torch.cuda.cudart().cudaHostUnregister(self._address)
            self._pinned = False
        if self._fd is not None:
            os.close(self._fd)
            self._fd = None


def tensor_on(buffer: object, offset: int, shape: tuple[int, ...], dtype: str) -> torch.Tensor:
    """A tensor that keeps `buffer` alive and whose storage is its own bytes only."""
    count = torch.Size(shape).numel()
    if not count:
        return torch.empty(shape, dtype=dtype_named(dtype))
    return torch.frombuffer(buffer, dtype=dtype_named(dtype), count=count, offset=offset).view(shape)
