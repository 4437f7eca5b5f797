"""The memory that captures land in, which is the memory of the tensors that the user gets."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from math import prod

import torch

from ..._utils.memory import require_memory
from ..._utils.pages import Pages, SharedTensor, tensor_on
from ..._utils.tensors import dtype_named, raw_bytes
from ...protocol.model_info import ModelInfo
from ..job import Job
from .page_pool import PagePool, close_all, pinned_pages, shared_pages

# A larger tensor has pages of its own, so that keeping it keeps nothing else.
OWN_PAGES_BYTES = 16 * 2**20
_ALIGNMENT = 256
_SMALLER_CAPTURE = (
    "Ask for less with names_filter or pos_slice, pass fewer prompts, or stream with iter_activations or harvest"
)
_FEWER_LOGITS = "Pass a names_filter and return_type=None or 'loss', use positions or logit_tokens, or fewer prompts"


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
        self, info: ModelInfo, worker_device: torch.device | None, forget: Callable[[list[int]], None] | None
    ) -> None:
        """`worker_device` is that of a rank in this process. `forget` makes ranks that share our memory unmap pages."""
        self._info = info
        self._worker_device = worker_device
        self._forget = forget
        self._pool: PagePool | None = None
        if forget is not None:
            self._pool = PagePool(shared_pages, self._unshare)
        elif worker_device is not None and worker_device.type == "cuda":
            self._pool = PagePool(partial(pinned_pages, worker_device), close_all)

    def allocate(self, job: Job) -> None:
        """Fill in `job.outputs`, and `job.shared` if other processes can write to them."""
        if job.spec.generation is None:
            self._require_room_for_logits(job)
        on_host: list[BufferSpec] = []
        on_device: list[BufferSpec] = []
        needs: dict[torch.device, int] = {}
        for number, capture in enumerate(job.spec.captures):
            output = job.outputs[number]
            contents = capture.row_contents(self._info, job.spec.n_keys)
            specs = [
                BufferSpec(number, name, (output.n_rows, *shape), dtype) for name, (shape, dtype) in contents.items()
            ]
            devices = {output.device}
            if output.device.type == "cuda" and output.device == self._worker_device:
                on_device += specs
            else:
                on_host += specs
                devices.add(torch.device("cpu"))
            for device in devices:
                needs[device] = needs.get(device, 0) + sum(wanted.size for wanted in specs)
        for device, size in needs.items():
            remedy = _SMALLER_CAPTURE
            if device.type == "cuda":
                remedy += ", or pass device='cpu'"
            require_memory(size, device, "This capture", remedy, self._pool.idle_bytes if self._pool else int)
        self._allocate_plain(job, on_device, self._worker_device)
        if on_device and not job.plan.is_direct:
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

    def _require_room_for_logits(self, job: Job) -> None:
        for capture, output in zip(job.spec.captures, job.outputs, strict=True):
            size = output.n_rows * capture.row_logit_bytes(self._info)
            if size:
                require_memory(size, torch.device(self._info.device), "Holding the logits", _FEWER_LOGITS)

    def _allocate_plain(self, job: Job, specs: list[BufferSpec], device: torch.device | None) -> None:
        for wanted in specs:
            buffer = torch.empty(wanted.shape, dtype=dtype_named(wanted.dtype), device=device)
            job.outputs[wanted.capture].buffers[wanted.site] = buffer

    def _allocate_pooled(self, job: Job, specs: list[BufferSpec], pool: PagePool) -> None:
        groups = [[wanted] for wanted in specs if wanted.size >= OWN_PAGES_BYTES]
        small = [wanted for wanted in specs if wanted.size < OWN_PAGES_BYTES]
        if small:
            groups.append(small)
        leases = pool.lease([sum(wanted.size for wanted in group) for group in groups])
        shared: list[dict[str, SharedTensor]] = [{} for _ in job.outputs]
        if self._forget:
            job.shared = shared
        for group, (pages, owner) in zip(groups, leases, strict=True):
            handle = pages.handle() if self._forget else None
            offset = 0
            for wanted in group:
                job.outputs[wanted.capture].buffers[wanted.site] = tensor_on(owner, offset, wanted.shape, wanted.dtype)
                if handle:
                    shared[wanted.capture][wanted.site] = SharedTensor(handle, offset, wanted.shape, wanted.dtype)
                offset += wanted.size

    def _unshare(self, many: list[Pages]) -> None:
        if many and self._forget:
            self._forget([pages.handle().inode for pages in many])
        close_all(many)
