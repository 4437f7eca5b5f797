"""The recording of CUDA graphs. A graph fixes choices that its attention kernel made for the dummy batch."""

from collections.abc import Callable, Hashable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from functools import cache, partial
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.cuda import CUDAGraph
from torch.utils._pytree import tree_map_only
from vllm import envs
from vllm.config import CUDAGraphMode, VllmConfig
from vllm.forward_context import get_forward_context
from vllm.model_executor.offloader.base import get_offloader
from vllm.sequence import IntermediateTensors
from vllm.utils.torch_utils import weak_ref_tensor
from vllm.v1.worker.gpu import cudagraph_utils
from vllm.v1.worker.gpu.cudagraph_utils import BatchExecutionDescriptor, CudaGraphManager
from vllm.v1.worker.gpu.model_runner import GPUModelRunner

from ..._utils.wrapping import replaced, wrap

_NO_WINDOW = (-1, -1)
# Others may note things in their metadata during the recorded pass, which would be stale in a later one.
_STATELESS_BUILDERS = ("FlashAttentionMetadataBuilder", "TritonAttentionMetadataBuilder")  # vllm's names
# A later engine may be given the same stream and workspace, so these outlive their own.
_WORKSPACE_OWNERS: list[CUDAGraph] = []


class GraphMemory(NamedTuple):
    """Where vLLM recorded its graphs. Later ones that do so too share their memory."""

    stream: torch.cuda.Stream
    pool: Any
    can_cut: bool


# (the step's shape, its forward pass, where to record it, whether its attention stays outside graphs) -> its output.
RunPass = Callable[[Hashable, Callable[[], Any], GraphMemory, bool], Any]


def graph_rows(config: VllmConfig) -> int:
    """The most tokens that a CUDA graph may hold; 0 where none are captured."""
    compilation = config.compilation_config
    if config.model_config.enforce_eager or compilation.cudagraph_mode == CUDAGraphMode.NONE:
        return 0
    return max(compilation.cudagraph_capture_sizes or [0])


def records_prompts(config: VllmConfig) -> bool:
    """vLLM lowers the mode at boot where its attention kernel can be recorded for decoding alone."""
    return config.compilation_config.cudagraph_mode.mixed_mode() != CUDAGraphMode.NONE


def wants_whole_graphs(config: VllmConfig) -> bool:
    """Ask before the KV cache is made, which is when vLLM may lower the mode."""
    return config.compilation_config.cudagraph_mode == CUDAGraphMode.FULL


def record_carefully(runner: GPUModelRunner) -> None:
    """Have the runner record graphs that are right for every step that may replay them."""
    for builder in _metadata_builders(runner):
        if hasattr(builder, "aot_sliding_window"):
            wrap(builder, "build_for_cudagraph_capture", partial(_schedule_inside_graph, builder))
    if runner.cudagraph_manager.cudagraph_mode == CUDAGraphMode.FULL:
        add_decode_graphs(runner.cudagraph_manager)


def _metadata_builders(runner: GPUModelRunner) -> list[Any]:
    return [builder for groups in runner.attn_groups for group in groups for builder in group.metadata_builders]


@contextmanager
def keeping_passes(runner: GPUModelRunner, kernels: Callable[[], AbstractContextManager[None]]) -> Iterator[None]:
    """Record with `kernels`, and keep the forward pass of each graph, so that `unrecorded` can run it again."""
    can_run_again = all(type(builder).__name__ in _STATELESS_BUILDERS for builder in _metadata_builders(runner))
    capture = CudaGraphManager.capture

    def capture_and_keep(manager: CudaGraphManager, make_pass: Callable[..., Any], *args: Any, **kwargs: Any) -> None:
        @cache
        def on_recording_stream() -> None:
            _allocate_lasting_workspaces()
            manager.lens_memory = GraphMemory(torch.cuda.current_stream(), manager.pool, _can_record_later())

        def make_kept_pass(
            graph: BatchExecutionDescriptor, *args: Any, **kwargs: Any
        ) -> Callable[[CUDAGraphMode], None]:
            on_recording_stream()
            forward = make_pass(graph, *args, **kwargs)

            def run(mode: CUDAGraphMode) -> None:
                if can_run_again and graph.cg_mode == CUDAGraphMode.FULL:
                    manager.lens_passes[graph] = partial(run, mode)
                with kernels():
                    forward(mode)

            return run

        manager.lens_passes = {}
        capture(manager, make_kept_pass, *args, **kwargs)

    with replaced(CudaGraphManager, "capture", capture_and_keep):
        yield


def plan_piecewise_prompts(
    runner: GPUModelRunner,
    attention_layers: list[nn.Module],
    is_forced: bool,
    kernels: Callable[[], AbstractContextManager[None]],
    run_pass: RunPass,
) -> None:
    """Where attention can be recorded for decoding alone, have prompts take graphs that are cut at those layers.

    vLLM's own such graphs need `torch.compile`, or a variable that is read when its layers are imported.
    """
    manager = runner.cudagraph_manager
    if not (is_forced or manager.cudagraph_mode == CUDAGraphMode.FULL_DECODE_ONLY):
        return
    layers = runner.compilation_config.static_forward_context
    cached = {layers[name] for groups in runner.attn_groups for group in groups for name in group.layer_names}
    if _prefetches_weights() or not cached <= set(attention_layers):
        return

    def run(**inputs: Any) -> Any:
        batch = get_forward_context().batch_descriptor
        shape = (batch.num_tokens, batch.num_active_loras)
        forward = partial(runner.model, **inputs)
        with kernels():
            return run_pass(shape, forward, manager.lens_memory, True)

    runner.compilation_config.cudagraph_mode = CUDAGraphMode.FULL_AND_PIECEWISE
    manager.cudagraph_mode = CUDAGraphMode.FULL_AND_PIECEWISE
    manager.use_breakable_cg = True
    manager.breakable_cg_runner = run
    manager.lens_is_piecewise = True
    manager._candidates.clear()
    manager._capture_descs.clear()
    manager._init_candidates()


def _can_record_later() -> bool:
    """Two all-reduces that a user may choose keep state that only vLLM's own recording at boot prepares."""
    needs_boot = envs.VLLM_ALLREDUCE_USE_FLASHINFER_PCIE_IPC or envs.VLLM_USE_NCCL_SYMM_MEM
    return not needs_boot and not _prefetches_weights()


def _prefetches_weights() -> bool:
    """That runs on a second stream, from layer to layer, and a graph cannot end while it does."""
    return type(get_offloader()).__name__ == "PrefetchOffloader"


def borrowed(value: Any) -> Any:
    """The same, with tensors that do not own their memory, so that later graphs can share it."""
    if isinstance(value, IntermediateTensors):
        return IntermediateTensors(borrowed(value.tensors))
    return tree_map_only(torch.Tensor, weak_ref_tensor, value)


def _allocate_lasting_workspaces() -> None:
    """Graphs write to cuBLAS' workspaces for their stream, which plain vLLM frees as it shuts down.

    Memory that is first taken inside a graph stays mapped for as long as that graph lives.
    """
    x = torch.ones(64, 64, device="cuda", dtype=torch.float16)
    stream = torch.cuda.current_stream()
    graph = CUDAGraph()
    stream.synchronize()
    with torch.cuda.stream(torch.cuda.default_stream()):
        # This thread's handles cannot be made inside a graph.
        torch.addmm(x[0], x @ x, x)
    with torch.cuda.graph(graph, stream=stream):
        torch.addmm(x[0], x @ x, x)
    _WORKSPACE_OWNERS.append(graph)


def can_run_unrecorded(manager: CudaGraphManager, graph: BatchExecutionDescriptor) -> bool:
    if graph.cg_mode == CUDAGraphMode.PIECEWISE:
        return hasattr(manager, "lens_is_piecewise")
    return graph in getattr(manager, "lens_passes", ())


def unrecorded(
    manager: CudaGraphManager, graph: BatchExecutionDescriptor, run_pass: RunPass
) -> AbstractContextManager[None]:
    """Have a replay give the graph's Python to `run_pass`: the same kernels on the same shapes, so the same bits."""
    replay = partial(run_pass, graph, manager.lens_passes[graph], manager.lens_memory, False)
    return replaced(manager, "graphs", {graph: SimpleNamespace(replay=replay)})


def quiet_recording(runner: GPUModelRunner) -> AbstractContextManager[None]:
    """vLLM draws a progress bar for its graphs, whatever `use_tqdm_on_load` says."""
    if runner.vllm_config.load_config.use_tqdm_on_load:
        return nullcontext()
    return replaced(cudagraph_utils, "tqdm", partial(cudagraph_utils.tqdm, disable=True))


def add_decode_graphs(manager: CudaGraphManager) -> None:
    """vLLM records whole graphs for prompts or for decoding, never both, and the former's tiles are too large."""
    planned = manager._capture_descs.get(CUDAGraphMode.FULL, [])
    lengths = sorted({1, 1 + manager.vllm_config.num_speculative_tokens})
    planned += [
        replace(graph, max_query_len=length)
        for graph in planned
        for length in lengths
        if length < graph.num_tokens <= length * graph.num_reqs
    ]
    # Largest first, so that the others fit in its memory.
    planned.sort(key=lambda graph: -graph.num_tokens)


def decode_graph(manager: CudaGraphManager, choice: BatchExecutionDescriptor, length: int) -> Any:
    """The graph to replay in place of vLLM's choice, in a step that has at most `length` tokens of each request."""
    twin = replace(choice, max_query_len=length)
    return twin if twin in manager.graphs else choice


def _schedule_inside_graph(builder: Any, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """FlashAttention 3 lays out its schedule by its mask, and drops a mask that would hide nothing in this step.

    vLLM makes the schedule anew before each replay. Where the recorded kernel has a mask, the two may then disagree.
    """
    metadata = original(*args, **kwargs)
    if metadata.max_query_len > 1 or builder.aot_sliding_window != _NO_WINDOW:
        metadata.scheduler_metadata = None
    return metadata
