"""The shared memory through which vLLM's ranks talk to each other."""

from pathlib import Path

from vllm.distributed import parallel_state

from ..._utils.pages import SHARED_FOLDER


def unlink_exchange_memory() -> None:
    """Every peer has mapped it by now, and a worker that is killed could not remove it later."""
    for group in filter(None, (reference() for reference in parallel_state._groups.values())):
        messages = getattr(group.mq_broadcaster, "buffer", None)
        if messages is not None and messages.is_creator:
            messages.shared_memory.unlink()
            # Or vLLM would unlink it again.
            messages.is_creator = False
        cpu_tensors = getattr(group.device_communicator, "dist_module", None)
        if name := getattr(cpu_tensors, "group_name", None):
            Path(SHARED_FOLDER, f"{name}_{group.rank_in_group}").unlink(missing_ok=True)
