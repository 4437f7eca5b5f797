"""How vLLM's ranks talk to each other: its shared memory, and its collectives inside our CUDA graphs."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from torch import Tensor
from vllm import _custom_ops
from vllm.distributed import get_tp_group, parallel_state

from ..._utils.pages import SHARED_FOLDER
from ..._utils.wrapping import replaced, wrap

if TYPE_CHECKING:
    from vllm.distributed.device_communicators.cuda_communicator import CudaCommunicator
    from vllm.distributed.device_communicators.custom_all_reduce import CustomAllreduce

_COLLECTIVES = ("all_reduce", "all_gather", "reduce_scatter")


def unlink_exchange_memory() -> None:
    """Every peer has mapped it by now, and a worker that is killed could not remove it later."""
    for group in filter(None, (reference() for reference in parallel_state._groups.values())):
        messages = getattr(group.mq_broadcaster, "buffer", None)
        if messages is not None and messages.is_creator:
            messages.shared_memory.unlink()
            # Or vLLM would unlink it again.
            messages.is_creator = False
        cpu_tensors = getattr(group.device_communicator, "dist_module", None)
        name = getattr(cpu_tensors, "group_name", None)
        if name:
            Path(SHARED_FOLDER, f"{name}_{group.rank_in_group}").unlink(missing_ok=True)


def reduce_as_rows() -> None:
    """FlashInfer's all-reduce, the first choice on Hopper, passes over the Transformers backend's 3-D tensors."""

    def all_reduce(original: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
        return original(x[0])[None] if x.dim() == 3 and len(x) == 1 else original(x)

    group = get_tp_group()
    if group.world_size > 1:
        wrap(group, "all_reduce", all_reduce)


@contextmanager
def recording_collectives(before_each: Callable[[], object]) -> Iterator[None]:
    """Around a recording of ours. Its collectives can be replayed at once, and it leaves nothing to give back."""

    def run(collective: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
        before_each()
        return collective(*args, **kwargs)

    group = get_tp_group()
    with ExitStack() as stack:
        if group.world_size > 1:
            for name in _COLLECTIVES:
                stack.enter_context(replaced(group, name, partial(run, getattr(group, name))))
            communicator: CudaCommunicator = group.device_communicator
            custom = communicator.ca_comm
            if custom is not None:
                stack.enter_context(replaced(custom, "_all_reduce_chunk", partial(_reduce_in_first_slot, custom)))
        yield


def _reduce_in_first_slot(custom: "CustomAllreduce", x: Tensor, out: Tensor, registered: bool) -> None:
    """vLLM's own all-reduce, through the buffer that its eager calls use.

    A recorded call reads its peers' addresses from the next free slot of a table. vLLM fills such slots only as its own
    recording ends, and never frees one. But the table's first slot holds that buffer's addresses, and to a new handle
    on the same table the first slot is the next free one.
    """
    handle = _custom_ops.init_custom_ar(custom.meta_ptrs, custom.rank_data, custom.rank, custom.fully_connected)
    try:
        _custom_ops.all_reduce(handle, x, out, custom.buffer_ptrs[custom.rank], custom.max_size)
    finally:
        _custom_ops.dispose(handle)
