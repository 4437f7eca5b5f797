"""The `Backend` that runs jobs on a vLLM engine of this process."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from jaxtyping import Shaped
from torch import Tensor
from transformers import PreTrainedTokenizerBase

from ..protocol.backend import Callback, JobHandle, StepCounts
from ..protocol.logits import Unembedding
from ..protocol.spec import JobSpec
from .boot.options import check_device
from .boot.tokenizer import lacks_tokenizer_files, load_tokenizer
from .decoding import Decoding
from .engine import Engine
from .handle import GenerationHandle, LocalHandle
from .lora import LoraRegistry
from .lowering import forward_job, generation_job, rank_plan

_UNEMBEDDING = ("unembed.W_U", "unembed.b_U")


class LocalBackend:
    """Boots an engine, and turns each `JobSpec` into a job of that engine."""

    def __init__(
        self,
        name: str,
        overlay: str | Path | None,
        device: str | torch.device | None,
        tokenizer: PreTrainedTokenizerBase | str | Path | None,
        options: dict[str, Any],
    ) -> None:
        """`options` are vLLM's."""
        check_device(device)
        if isinstance(tokenizer, str | Path):
            options, tokenizer = options | {"tokenizer": os.path.expanduser(tokenizer)}, None
        elif tokenizer is not None:
            options = options | {"skip_tokenizer_init": True}
        elif lacks_tokenizer_files(name):
            # vLLM would load one, and for some families fail.
            options = {"skip_tokenizer_init": True} | options
        self.engine = Engine(name, overlay, options)
        config = self.engine.runtime.configuration.vllm
        self.info = self.engine.runtime.info
        self.hf_config = config.model_config.hf_config
        try:
            self.tokenizer, self.why_no_tokenizer = (
                load_tokenizer(config.model_config) if tokenizer is None else (tokenizer, "")
            )
        except BaseException:
            self.engine.close()
            raise
        self._loras = LoraRegistry(config.lora_config)
        self._unembeddings = {centred: Unembedding(self, centred) for centred in (False, True)}
        # Most calls need the unembedding, which may have to be gathered from several ranks.
        self._kept_weights: dict[str, Tensor | None] = {}

    def submit(self, spec: JobSpec, callbacks: Sequence[Callback] = (), blocking: bool = False) -> JobHandle:
        self.engine.require_ready()
        spec.validate(self.info, len(callbacks))
        plan, unembedding = rank_plan(spec, self.info), self._unembeddings[spec.centre_logits]
        if spec.generation is None:
            job = forward_job(spec, plan, callbacks, self.info)
            handle = LocalHandle(spec, job, unembedding)
        else:
            decoding = Decoding(spec, callbacks, self, unembedding, lambda: self.engine.runtime.loop.flush(plan.id))
            job = generation_job(spec, plan, callbacks, self.info, decoding)
            handle = GenerationHandle(spec, job, unembedding, decoding)
        loras = {location: self._loras.get(location) for location in set(spec.loras.values())}
        for prompt, location in spec.loras.items():
            job.requests[prompt].lora = loras[location]
        self.engine.submit(job, blocking)
        return handle

    def weight(self, name: str) -> Shaped[Tensor, "..."] | None:
        if name not in _UNEMBEDDING:
            return self.engine.weight(name)
        if name not in self._kept_weights:
            self._kept_weights[name] = self.engine.weight(name)
        return self._kept_weights[name]

    def step_counts(self) -> StepCounts:
        return self.engine.step_counts()

    def is_closed(self) -> bool:
        return self.engine.is_stopped()

    def close(self, wait: bool = True) -> None:
        if wait:
            self.engine.refuse_reentry()
        self._kept_weights.clear()
        self.engine.close(wait)
