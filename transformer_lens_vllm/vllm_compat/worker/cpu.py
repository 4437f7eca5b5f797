"""The worker class on the CPU build. It has a module to itself because importing vLLM's patches torch."""

import os
from contextlib import nullcontext
from typing import Any

import torch
from vllm.distributed import get_pp_group
from vllm.v1.worker.cpu_worker import CPUWorker

from ..._utils.wrapping import replaced
from ...worker.rank import ReportsFailures
from .entry import LensWorker
from .runner import allocate_pipeline_input, clear_windowed_blocks_too, rank_tokens_uncompiled


class Worker(ReportsFailures, LensWorker, CPUWorker):
    """vLLM's CPU worker, with our taps."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        # With unbound threads, binding memory would only move the user's whole process to one NUMA node, noisily.
        unbound = os.environ.get("VLLM_CPU_OMP_THREADS_BIND") == "nobind"
        with replaced(torch.ops._C, "init_cpu_memory_env", lambda nodes: None) if unbound else nullcontext():
            super().__init__(*args, **kwargs)

    def load_model(self, *args: Any, **kwargs: Any) -> None:
        super().load_model(*args, **kwargs)
        clear_windowed_blocks_too(self.model_runner)
        rank_tokens_uncompiled(self.model_runner)
        if not get_pp_group().is_first_rank:
            allocate_pipeline_input(self.model_runner)
