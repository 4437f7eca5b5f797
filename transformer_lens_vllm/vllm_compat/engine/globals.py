"""The module globals in which vLLM keeps one engine's state."""

import sys
from weakref import WeakKeyDictionary

from vllm import envs, forward_context
from vllm.distributed import parallel_state
from vllm.model_executor.model_loader.reload import layerwise
from vllm.model_executor.offloader import base as offloader
from vllm.platforms import current_platform, interface
from vllm.v1.worker import workspace

# Streams, buffers and kernels that vLLM makes at first use, for the current GPU. Some of these modules need FlashInfer,
# so they are left for vLLM to import.
_MADE_AT_FIRST_USE = {  # vllm's names
    "vllm.utils.torch_utils": ("_aux_stream",),
    "vllm.lora.layers.utils": ("_lora_aux_cuda_stream",),
    "vllm.model_executor.layers.attention.mm_encoder_attention": ("_flashinfer_workspace_buffer",),
    "vllm.model_executor.layers.mamba.ops.ssu_dispatch": ("_mamba_ssu_backend",),
    "vllm.v1.attention.backends.flashinfer": ("trtllm_workspace_buffer", "_fi_multi_ctas_kv_counter"),
    "vllm.v1.attention.backends.mla.flashinfer_mla": ("_fi_workspace", "_fi_multi_ctas_kv_counter"),
    "vllm.v1.attention.backends.mla.flashinfer_mla_sparse": ("_fi_sparse_workspace", "_fi_sparse_kv_counters"),
    # Each engine samples on a stream of its own, so two may be in these at once.
    "vllm.v1.sample.ops.topk_topp_triton": (
        *("_BUFFERS", "_SYNC"),  # vllm>=0.36
        *("_TRITON_BUFFER_CACHE", "_TRITON_SPLIT_CACHE"),  # vllm<0.36
    ),
}


class EngineGlobals:
    """The values that are not in place: an engine's while it is idle, and the process's while it runs."""

    def __init__(self) -> None:
        self._values = _fresh_values()
        self._unimported = dict(_MADE_AT_FIRST_USE)

    def swap(self) -> None:
        for module in [name for name in self._unimported if name in sys.modules]:
            self._follow(module)
        for (owner, name), value in self._values.items():
            self._values[owner, name] = getattr(owner, name)
            setattr(owner, name, value)

    def release(self) -> None:
        """Let go of the engine's state, which holds device memory."""
        self._values = {}
        self._unimported = {}

    def _follow(self, module: str) -> None:
        """Whoever imported it since the last swap owns what it holds, so the other side starts with nothing."""
        owner = sys.modules[module]
        for name in self._unimported.pop(module):
            # No release has all of them.
            if hasattr(owner, name):
                self._values[owner, name] = {} if isinstance(getattr(owner, name), dict) else None


def has_process_groups() -> bool:
    return parallel_state._WORLD is not None


def _fresh_values() -> dict[tuple[object, str], object]:
    """As they are before any engine."""
    groups = [name for name, kind in parallel_state.__annotations__.items() if "GroupCoordinator | None" in str(kind)]
    return {
        **{(parallel_state, name): None for name in groups if name != "_groups"},
        # Its values refer to its weak keys, so it would keep a closed model alive.
        (layerwise, "LAYERWISE_INFO"): WeakKeyDictionary(),
        (workspace, "_manager"): None,
        (interface, "_assigned_physical_gpu_ids"): None,
        (forward_context, "_forward_context"): None,
        (offloader, "_instance"): offloader.NoopOffloader(),
        (type(current_platform), "_global_graph_pool"): None,
        # vLLM freezes its view of the environment at boot by wrapping this function.
        (envs, "__getattr__"): getattr(envs.__getattr__, "__wrapped__", envs.__getattr__),
    }
