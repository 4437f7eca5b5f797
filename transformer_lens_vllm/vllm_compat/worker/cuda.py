"""The worker class on NVIDIA GPUs."""

from contextlib import nullcontext
from typing import Any

from vllm.v1.worker.gpu_worker import Worker as GPUWorker

from ...worker.kernels.tuning import quick_tuning
from ...worker.rank import ReportsFailures
from .communicator import reduce_as_rows
from .cuda_graphs import keeping_passes, plan_piecewise_prompts, quiet_recording, record_carefully, wants_whole_graphs
from .entry import LensWorker
from .warm_up import top_k_compiled_at_first_use


class Worker(ReportsFailures, LensWorker, GPUWorker):
    """vLLM's GPU worker, with our taps."""

    def load_model(self, *args: Any, **kwargs: Any) -> None:
        self._lens_graphs_prompts = wants_whole_graphs(self.vllm_config)
        reduce_as_rows()
        with nullcontext() if self._lens_settings().warms_samplers else top_k_compiled_at_first_use():
            super().load_model(*args, **kwargs)

    def determine_available_memory(self) -> int:
        with quick_tuning():
            return super().determine_available_memory()

    def compile_or_warm_up_model(self) -> Any:
        rank = self._lens
        runner = self.model_runner
        if rank is None:
            return super().compile_or_warm_up_model()
        if self._lens_graphs_prompts:
            layers = rank.layout.plain_attention()
            is_forced = self._lens_settings().piecewise_prompts
            plan_piecewise_prompts(runner, layers, is_forced, rank.graph_pass, rank.run_pass)
        record_carefully(runner)
        with keeping_passes(runner, rank.graph_pass), quiet_recording(runner), quick_tuning():
            return super().compile_or_warm_up_model()
