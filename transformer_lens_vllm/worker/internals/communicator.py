"""The shared memory through which CPU ranks exchange tensors."""

from pathlib import Path

from vllm.distributed import get_pp_group, get_tp_group


def unlink_exchange_memory() -> None:
    """Every peer has mapped it by now, and a worker that is killed could not remove it later."""
    for group in (get_tp_group(), get_pp_group()):
        exchange = getattr(group.device_communicator, "dist_module", None)
        if name := getattr(exchange, "group_name", None):
            Path("/dev/shm", f"{name}_{group.rank_in_group}").unlink(missing_ok=True)
