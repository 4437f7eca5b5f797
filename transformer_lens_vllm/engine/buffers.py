"""The memory that captures land in, which is the memory of the tensors that the user gets."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from math import prod

import torch

from .._utils.memory import require_memory
from .._utils.pages import Pages, SharedTensor, tensor_on
from .._utils.tensors import dtype_named, raw_bytes
from ..protocol.model_info import SiteInfo
from ..protocol.ranks import RankCapture
from .job import Job
from .page_pool import PagePool, close_all, pinned_pages, shared_pages

# A larger tensor has pages of its own, so that keeping it keeps nothing else.
OWN_PAGES_BYTES = 16 * 2**20
_ALIGNMENT = 256
_SMALLER_CAPTURE = (
    "Ask for less with names_filter or pos_slice, pass fewer prompts, or stream with iter_activations or harvest"
)


@dataclass
class BufferSpec:
    """The buffer of one site, or of one part of a readout, in one capture."""

    capture: int
    site: str
    shape: tuple[int, ...]
    dtype: str

    def __post_init__(self) -> None:
        self.size = -(-prod(self.shape) * dtype_named(self.dtype).itemsize // _ALIGNMENT) * _ALIGNMENT


def plain_copy(x: torch.Tensor) -> torch.Tensor:
    """On this thread alone. torch's threads would each wait for the core on which a worker is polling."""
    copy = torch.empty_like(x)
    raw_bytes(copy)[:] = raw_bytes(x)
    return copy


class Allocator:
    """Gives a job buffers that its ranks can write to directly, where there are such."""

    def __init__(
        self, sites: dict[str, SiteInfo], worker_device: torch.device | None, forget: Callable[[list[int]], None] | None
    ) -> None:
        """`worker_device` is that of a rank in this process. `forget` makes ranks that share our memory unmap pages."""
        self._sites = sites
        self._worker_device = worker_device
        self._forget = forget
        self._pool: PagePool | None = None
        if forget is not None:
            self._pool = PagePool(shared_pages, self._unshare)
        elif worker_device is not None and worker_device.type == "cuda":
            self._pool = PagePool(partial(pinned_pages, worker_device), close_all)

    def allocate(self, job: Job) -> None:
        """Fill in `job.outputs`, and `job.shared` if other processes can write to them."""
        on_host: list[BufferSpec] = []
        on_device: list[BufferSpec] = []
        needs: dict[torch.device, int] = {}
        for number, (capture, output) in enumerate(zip(job.plan.captures, job.outputs, strict=True)):
            specs = [
                BufferSpec(number, name, (output.n_rows, *shape), dtype)
                for name, (shape, dtype) in self._contents(capture, job.plan.width).items()
            ]
            direct = output.device.type == "cuda" and output.device == self._worker_device
            (on_device if direct else on_host).extend(specs)
            for device in {output.device} if direct else {output.device, torch.device("cpu")}:
                needs[device] = needs.get(device, 0) + sum(wanted.size for wanted in specs)
        for device, size in needs.items():
            remedy = _SMALLER_CAPTURE + (", or pass device='cpu'" if device.type == "cuda" else "")
            require_memory(size, device, "This capture", remedy, self._pool.idle_bytes if self._pool else int)
        self._allocate_plain(job, on_device, self._worker_device)
        if on_device and job.plan.direct is None:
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

    def _contents(self, capture: RankCapture, width: int) -> dict[str, tuple[tuple[int, ...], str]]:
        if capture.readout:
            return capture.readout.parts(self._sites[capture.sites[0]].shape)
        return {site: (self._sites[site].token_shape(site, width), self._sites[site].dtype) for site in capture.sites}

    def _allocate_plain(self, job: Job, specs: list[BufferSpec], device: torch.device | None) -> None:
        for wanted in specs:
            buffer = torch.empty(wanted.shape, dtype=dtype_named(wanted.dtype), device=device)
            job.outputs[wanted.capture].buffers[wanted.site] = buffer

    def _allocate_pooled(self, job: Job, specs: list[BufferSpec], pool: PagePool) -> None:
        sized = [(wanted, wanted.size) for wanted in specs]
        groups = [[each] for each in sized if each[1] >= OWN_PAGES_BYTES]
        if small := [each for each in sized if each[1] < OWN_PAGES_BYTES]:
            groups.append(small)
        leases = pool.lease([sum(size for _, size in group) for group in groups])
        shared: list[dict[str, SharedTensor]] = [{} for _ in job.outputs]
        job.shared = shared if self._forget else None
        for group, (pages, owner) in zip(groups, leases, strict=True):
            offset, handle = 0, pages.handle() if self._forget else None
            for wanted, size in group:
                job.outputs[wanted.capture].buffers[wanted.site] = tensor_on(owner, offset, wanted.shape, wanted.dtype)
                if handle:
                    shared[wanted.capture][wanted.site] = SharedTensor(handle, offset, wanted.shape, wanted.dtype)
                offset += size

    def _unshare(self, many: list[Pages]) -> None:
        if many and self._forget:
            self._forget([pages.handle().inode for pages in many])
        close_all(many)
