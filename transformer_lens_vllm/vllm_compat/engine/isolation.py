"""vLLM assumes that it has the process to itself, and keeps an engine's state in module globals.

This hides each engine from the user and from the others.
"""

import gc
import logging
import os
import random
import sys
import threading
import types
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import ClassVar
from weakref import WeakKeyDictionary

import numpy as np
import torch
from transformers import DeepseekV3Config
from vllm import envs, forward_context
from vllm.distributed import parallel_state
from vllm.model_executor.model_loader.reload import layerwise
from vllm.model_executor.offloader import base as offloader
from vllm.platforms import current_platform, interface
from vllm.v1.worker import workspace

from ..._utils.wrapping import replaced
from ...engine.boot.requirements import restore_environment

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
THREAD_NAME = "tl-vllm-engine"
# A boot changes what belongs to the whole process, and then puts back what it found.
_BOOTING = threading.RLock()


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


class Isolation:
    """One engine's own copy of vLLM's module globals, which are in place only while that engine runs."""

    _lock = threading.RLock()
    _living: ClassVar[set["Isolation"]] = set()
    _default_group_is_ours = False

    def __init__(self) -> None:
        self._globals = EngineGlobals()
        self._pid = os.getpid()

    @classmethod
    def is_inherited(cls) -> bool:
        """Whether this process was forked from one with an engine, whose threads and locks did not come along."""
        return any(each._pid != os.getpid() for each in cls._living.copy())

    @contextmanager
    def entered(self) -> Iterator[None]:
        self._enter()
        try:
            yield
        finally:
            self._leave()

    @contextmanager
    def while_running(self) -> Iterator[None]:
        """`entered`, for a thread that cannot know whether the engine still lives."""
        with self.entered():
            if self not in self._living:
                raise RuntimeError("This bridge is closed, and the backward pass needs its model.")
            yield

    @contextmanager
    def suspended(self) -> Iterator[None]:
        """Step aside while a user's hook runs, which may call another bridge."""
        self._leave()
        try:
            yield
        finally:
            self._enter()

    def join(self) -> None:
        with self._lock:
            if not torch.distributed.is_initialized():
                Isolation._default_group_is_ours = True
            self._living.add(self)

    def depart(self) -> bool:
        """Whether anyone else still needs torch's default process group."""
        with self._lock:
            if self not in self._living:
                return True
            self._living.remove(self)
            needed = bool(self._living) or not self._default_group_is_ours or has_process_groups()
            if not needed:
                Isolation._default_group_is_ours = False
            return needed

    def release(self) -> None:
        """Let go of the engine's state, which holds device memory."""
        self._globals.release()

    def _enter(self) -> None:
        self._lock.acquire()
        self._globals.swap()

    def _leave(self) -> None:
        self._globals.swap()
        self._lock.release()


@contextmanager
def undisturbed_process(defaults: dict[str, str], fixed: dict[str, str]) -> Iterator[None]:
    """Boot with these variables, of which the user's override `defaults`. Then put back all that a boot changes."""
    with (
        _BOOTING,
        _restoring_process(defaults | dict(os.environ) | fixed, "VLLM_LOGGING_LEVEL" not in os.environ),
        # For Kimi K2 vLLM renames this class, and Hugging Face would then load DeepSeek-V3 with random experts.
        replaced(DeepseekV3Config, "model_type", DeepseekV3Config.model_type),
    ):
        yield


@contextmanager
def _restoring_process(environment: dict[str, str], quiet: bool) -> Iterator[None]:
    variables = dict(os.environ)
    main = sys.modules["__main__"]
    seeds = random.getstate(), np.random.get_state(), torch.get_rng_state()
    cuda_seeds = torch.cuda.get_rng_state_all() if torch.cuda.is_available() else []
    set_num_threads = torch.set_num_threads
    threads = torch.get_num_threads()
    precision = torch.get_float32_matmul_precision()
    logger = logging.getLogger("vllm")
    level = logger.level
    os.environ.update(environment)
    if quiet:
        logger.setLevel(logging.ERROR)
    # Spawned workers import the main module again, which would run a script that has no `__main__` guard twice.
    sys.modules["__main__"] = types.ModuleType("__main__")
    if torch.cuda.is_initialized():
        # Once frozen, garbage would hold on to GPU memory that the model needs.
        gc.collect()
    # vLLM collects garbage several times as it boots, and need not walk the user's objects each time.
    gc.freeze()
    try:
        with warnings.catch_warnings():
            if quiet:
                warnings.filterwarnings("ignore", module=r"vllm\.")
            yield
    finally:
        sys.modules["__main__"] = main
        restore_environment(variables)
        random.setstate(seeds[0])
        np.random.set_state(seeds[1])
        torch.set_rng_state(seeds[2])
        if cuda_seeds:
            torch.cuda.set_rng_state_all(cuda_seeds)
        torch.set_num_threads = set_num_threads
        set_num_threads(threads)
        torch.set_float32_matmul_precision(precision)
        gc.unfreeze()
        if quiet:
            logger.setLevel(level)
            for handler in logger.handlers:
                handler.setLevel(level)
                handler.addFilter(_is_not_our_chatter)


def _is_not_our_chatter(record: logging.LogRecord) -> bool:
    return record.levelno >= logging.ERROR or record.threadName != THREAD_NAME
