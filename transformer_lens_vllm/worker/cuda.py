"""The worker class on NVIDIA GPUs."""

from typing import Any

from vllm.v1.worker.gpu_worker import Worker as GPUWorker

from .entry import LensWorker
from .failures import ReportsFailures
from .internals.graphs import keeping_passes, plan_piecewise_prompts, wants_whole_graphs


class Worker(ReportsFailures, LensWorker, GPUWorker):
    """vLLM's GPU worker, with our taps."""

    def load_model(self, *args: Any, **kwargs: Any) -> None:
        self._lens_graphs_prompts = wants_whole_graphs(self.vllm_config)
        super().load_model(*args, **kwargs)

    def compile_or_warm_up_model(self) -> Any:
        if (rank := self._lens) is None:
            return super().compile_or_warm_up_model()
        if self._lens_graphs_prompts:
            layers, is_forced = rank.layout.plain_attention(), self._lens_settings().piecewise_prompts
            plan_piecewise_prompts(self.model_runner, layers, is_forced, rank.graph_pass, rank.run_pass)
        with keeping_passes(self.model_runner, rank.graph_pass):
            return super().compile_or_warm_up_model()
