"""The worker class on NVIDIA GPUs."""

from typing import Any

from vllm.v1.worker.gpu_worker import Worker as GPUWorker

from .entry import LensWorker
from .failures import ReportsFailures
from .internals.graphs import keeping_passes
from .internals.kernel_overrides import kernel_overrides


class Worker(ReportsFailures, LensWorker, GPUWorker):
    """vLLM's GPU worker, with our taps."""

    def compile_or_warm_up_model(self) -> Any:
        with keeping_passes(self.model_runner, kernel_overrides(self.model_runner.get_model())):
            return super().compile_or_warm_up_model()
