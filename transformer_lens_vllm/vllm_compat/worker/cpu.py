"""The worker class on the CPU build. It has a module to itself because importing vLLM's patches torch."""

import os
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch
from vllm.distributed import get_pp_group
from vllm.v1.worker.cpu_worker import CPUWorker

from ..._utils.wrapping import replaced, wrap
from ...worker.rank import ReportsFailures
from .entry import LensWorker
from .runner import is_runner_v1


class Worker(ReportsFailures, LensWorker, CPUWorker):
    """vLLM's CPU worker, with our taps."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        # With unbound threads, binding memory would only move the user's whole process to one NUMA node, noisily.
        unbound = os.environ.get("VLLM_CPU_OMP_THREADS_BIND") == "nobind"
        with replaced(torch.ops._C, "init_cpu_memory_env", lambda nodes: None) if unbound else nullcontext():
            super().__init__(*args, **kwargs)

    def load_model(self, *args: Any, **kwargs: Any) -> None:
        super().load_model(*args, **kwargs)
        _clear_windowed_blocks_too(self.model_runner)
        if is_runner_v1(self.model_runner):
            _rank_tokens_uncompiled(self.model_runner)
            if not get_pp_group().is_first_rank:
                _allocate_pipeline_input(self.model_runner)


def _rank_tokens_uncompiled(runner: Any) -> None:  # vllm<0.35
    """For log-probabilities vLLM compiles one comparison, which on the CPU stalls a step and needs a C++ compiler."""
    # Runner V1's, which the CUDA releases lack.
    from vllm.v1.sample import sampler

    def count(x: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
        return (x >= values).count_nonzero(dim=-1)

    def gather(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        with replaced(sampler, "batched_count_greater_than", count):
            return original(*args, **kwargs)

    if isinstance(getattr(runner, "sampler", None), sampler.Sampler):
        wrap(runner.sampler, "gather_logprobs", gather)


def _allocate_pipeline_input(runner: Any) -> None:
    """The CPU build skips the profiling run that would allocate a later stage's input buffer."""
    if runner.intermediate_tensors is None:
        runner.intermediate_tensors = runner.get_model().make_empty_intermediate_tensors(
            batch_size=runner.max_num_tokens, dtype=runner.model_config.dtype, device=runner.device
        )


def _clear_windowed_blocks_too(runner: Any) -> None:  # vllm<0.35
    """Told to clear new KV blocks, the CPU build passes over layers that have a sliding window."""
    layers = runner.compilation_config.static_forward_context

    def clear(original: Callable[..., None], block_ids: list[int]) -> None:
        original(block_ids)
        for layer in layers.values():
            if getattr(layer, "sliding_window", None):
                layer.kv_cache[block_ids] = 0

    if hasattr(runner, "_zero_block_ids"):
        wrap(runner, "_zero_block_ids", clear)
