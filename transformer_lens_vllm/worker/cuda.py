"""The worker class on NVIDIA GPUs."""

from vllm.v1.worker.gpu_worker import Worker as GPUWorker

from .entry import LensWorker


class Worker(LensWorker, GPUWorker):
    pass
