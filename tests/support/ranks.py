"""Set-up for tests of several ranks. Each worker imports this module, as its `worker_extension_cls`."""

import gc
import os
import signal
from datetime import timedelta

import psutil
import torch

# Sent to a worker, these start or end a fault in it.
FULL_MEMORY, FAILING_STEP, SHORT_TIMEOUT, FULL_WHILE_RECORDING = (signal.SIGRTMIN + number for number in (3, 4, 5, 6))
# These need several GPUs. vLLM's own all-reduce does not, and stays on.
_NO_PEERS = {
    "NCCL_SOCKET_IFNAME": "lo",
    "NCCL_IB_DISABLE": "1",
    "NCCL_NVLS_ENABLE": "0",
    "VLLM_ALLREDUCE_USE_SYMM_MEM": "0",
    "VLLM_ALLREDUCE_USE_FLASHINFER": "0",
}


def workers(pid=None):
    """A process's, by default this one's, in no order: vLLM may start them side by side."""
    return [child for child in psutil.Process(pid).children() if "Worker" in child.name() + "".join(child.cmdline())]


def ask_workers(bridge, question):
    """Each rank's answer to a method of the extension."""
    return bridge._context.backend.engine.runtime.loop._core.ask_workers(question)


def workers_of(bridge):
    """In the order of their ranks."""
    return list(map(psutil.Process, ask_workers(bridge, "tests_pid")))


def prepare_ranks(patch):
    """Let faults be sent to the workers of later boots, and where GPUs are too few, put all ranks on the first."""
    from vllm.engine.arg_utils import EngineArgs

    create = EngineArgs.create_engine_config

    def create_engine_config(arguments, *args, **kwargs):
        n_ranks = arguments.tensor_parallel_size * arguments.pipeline_parallel_size
        if n_ranks > 1:
            arguments.worker_extension_cls = f"{__name__}.Extension"
        if n_ranks > torch.cuda.device_count() > 0:
            # vLLM refuses `device_ids` that repeat.
            arguments._resolve_device_ids = lambda: [0] * n_ranks
            # The bridge puts the environment back after its boot.
            os.environ.update(_NO_PEERS, TESTS_SHARE_GPU="1")
        return create(arguments, *args, **kwargs)

    patch.setattr(EngineArgs, "create_engine_config", create_engine_config)


def _out_of_memory(*args, **kwargs):
    raise torch.OutOfMemoryError("this rank is full")


def _fill_memory(*_, einsum=torch.einsum):
    """The taps of patterns and of `hook_result` need this function, and the models do not."""
    torch.einsum = _out_of_memory if torch.einsum is einsum else einsum


def _fail_halfway_through_a_recording(module, inputs):
    if getattr(module, "layer_idx", None) == 2 and torch.cuda.is_current_stream_capturing():
        _out_of_memory()


_recording_faults = []


def _fill_memory_while_recording(*_):
    if _recording_faults:
        _recording_faults.pop().remove()
    else:
        fault = torch.nn.modules.module.register_module_forward_pre_hook(_fail_halfway_through_a_recording)
        _recording_faults.append(fault)


def _trust_peers():
    """Two processes on one card can map each other's memory, which vLLM's own checks do not expect."""
    from vllm.distributed.device_communicators import custom_all_reduce

    custom_all_reduce._can_p2p = lambda rank, world_size: True
    custom_all_reduce.current_platform.is_fully_connected = lambda devices: True


_all_reduces = {"recorded": 0, "dimensions": set()}


def _watch_all_reduces():
    """Those that reach the kernel of vLLM's own."""
    from vllm import _custom_ops

    kernel = _custom_ops.all_reduce

    def all_reduce(handle, x, *args):
        _all_reduces["recorded"] += torch.cuda.is_current_stream_capturing()
        _all_reduces["dimensions"].add(x.dim())
        return kernel(handle, x, *args)

    _custom_ops.all_reduce = all_reduce


def _report_all_reduces(worker):
    from vllm import _custom_ops
    from vllm.distributed import get_tp_group

    unfilled = _custom_ops.get_graph_buffer_ipc_meta(get_tp_group().device_communicator.ca_comm._ptr)[1]
    return _all_reduces | {"dimensions": sorted(_all_reduces["dimensions"]), "unfilled_slots": len(unfilled)}


def _record_many(worker):
    """Whether the last of 2,000 graphs sums rightly. They hold 70,000 all-reduces, and the table has 65,536 slots."""
    from vllm.distributed import get_tp_group

    from transformer_lens_vllm.vllm_compat.worker.communicator import recording_collectives

    group, x = get_tp_group(), torch.full((1, 128), worker.rank + 1.0, device="cuda")
    graphs, pool = [torch.cuda.CUDAGraph() for _ in range(2000)], torch.cuda.graph_pool_handle()
    with recording_collectives(before_each=lambda: None), torch.cuda.stream(torch.cuda.Stream()):
        for graph in graphs:
            graph.capture_begin(pool)
            sums = [group.device_communicator.ca_comm.custom_all_reduce(x) for _ in range(35)]
            graph.capture_end()
    graph.replay()
    return all(bool((each == 3).all()) for each in sums)


def _shorten_timeout(*_):
    from vllm.distributed import get_tp_group

    torch.distributed.distributed_c10d._set_pg_timeout(timedelta(seconds=2), get_tp_group().cpu_group)


def _count_graphs(worker):
    """The cuts that are alive, so that one which only a garbage collection would free counts too."""
    return sum(type(each).__name__ == "_CutBackward" for each in gc.get_objects())


def __getattr__(name):
    """A worker asks for the class before it joins the others."""
    if name != "Extension":
        raise AttributeError(name)
    if os.environ.get("TESTS_SHARE_GPU"):
        # NCCL refuses two ranks on one device of one host.
        os.environ["NCCL_HOSTID"] = f"host-{os.getpid()}"
        _trust_peers()
    if torch.cuda.is_available():
        _watch_all_reduces()
    signal.signal(FULL_WHILE_RECORDING, _fill_memory_while_recording)
    signal.signal(FULL_MEMORY, _fill_memory)
    signal.signal(FAILING_STEP, lambda *_: torch.nn.modules.module.register_module_forward_pre_hook(_out_of_memory))
    signal.signal(SHORT_TIMEOUT, _shorten_timeout)
    questions = {
        "tests_pid": lambda _: os.getpid(),
        "tests_graphs": _count_graphs,
        "tests_all_reduces": _report_all_reduces,
        "tests_record_many": _record_many,
    }
    return type("Extension", (), questions)
