"""The `Backend` that runs jobs on a vLLM engine of this process."""

import os
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from jaxtyping import Shaped
from msgspec.structs import replace
from torch import Tensor
from transformers import PreTrainedTokenizerBase

from .._utils.checks import check_int
from ..protocol.backend import Callback, StepCounts, TokenizerFiles, Usage, WeightUpdate
from ..protocol.logits import Unembedding
from ..protocol.model_info import READOUT_BYTES
from ..protocol.spec import JobSpec
from ..protocol.validation import validate_job
from ..vllm_compat.names import VllmConfig
from .boot.describe import hugging_face_config
from .boot.devices import check_device
from .boot.direct_check import direct_problem
from .boot.options import device_type
from .boot.tokenizer import lacks_tokenizer_files, load_tokenizer, tokenizer_files
from .engine import Engine
from .generation.decoding import Decoding, with_decoding
from .handle import GenerationHandle, LocalHandle
from .job import Job
from .lora import LoraRegistry
from .lora_digest import lora_digest
from .readouts import ReadoutUpload
from .scheduling.request import requests_of
from .weights import EngineWeights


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
        """`options` are vLLM's, and `max_readout_bytes`."""
        check_device(device, device_type(), options.get("device_ids"))
        options = dict(options)
        readout_bytes = check_int("max_readout_bytes", options.pop("max_readout_bytes", READOUT_BYTES), 0)
        if isinstance(tokenizer, str | Path):
            options["tokenizer"] = os.path.expanduser(tokenizer)
            tokenizer = None
        elif tokenizer is not None:
            options["skip_tokenizer_init"] = True
        elif lacks_tokenizer_files(name):
            # vLLM would load one, and for some families fail.
            options.setdefault("skip_tokenizer_init", True)
        self.engine = Engine(name, overlay, options)
        config = self.engine.runtime.configuration.vllm
        info = self.engine.runtime.info
        self.info = replace(info, limits=replace(info.limits, readout_bytes=readout_bytes))
        self.hf_config = hugging_face_config(config.model_config)
        self.tokenizer = tokenizer
        self.why_no_tokenizer = ""
        try:
            if tokenizer is None:
                self.tokenizer, self.why_no_tokenizer = load_tokenizer(config.model_config)
        except BaseException:
            self.engine.close()
            raise
        self._loras = LoraRegistry(config)
        self._weights = EngineWeights(self.engine)

    def submit(
        self, spec: JobSpec, callbacks: Sequence[Callback] = (), blocking: bool = False, is_validated: bool = False
    ) -> LocalHandle:
        self.engine.require_ready()
        if not is_validated:
            validate_job(spec, self.info, len(callbacks))
        with self._weights.submitting(spec) as unembedding:
            return self._start(spec, callbacks, blocking, unembedding)

    def _start(
        self, spec: JobSpec, callbacks: Sequence[Callback], blocking: bool, unembedding: Unembedding
    ) -> LocalHandle:
        runtime = self.engine.runtime
        adapters = {location: self._loras.get(location) for location in set(spec.loras.values())}
        loras = {prompt: adapters[location] for prompt, location in spec.loras.items()}

        def fits_in_lockstep() -> bool:
            return runtime.loop.admission.why_not_alone(requests_of(spec, loras)) is None

        is_direct = runtime.lanes.takes_direct(spec, blocking, fits_in_lockstep)
        if spec.gradients and self._why_no_gradients:
            raise NotImplementedError(f"This model has no gradients here: {self._why_no_gradients}.")
        if spec.generation is None:
            job = Job(spec, self.info, callbacks, loras, is_direct)
            handle = LocalHandle(spec, job, unembedding)
        else:
            job = Job(with_decoding(spec, callbacks), self.info, callbacks, loras)
            decoding = Decoding(job, self, unembedding, runtime.loop)
            handle = GenerationHandle(spec, job, unembedding, decoding)
        job.readouts = ReadoutUpload(job.plan, self.info, spec.centre_logits, self._weights.for_logit_lens)
        self.engine.submit(job, blocking)
        return handle

    @cached_property
    def _why_no_gradients(self) -> str | None:
        """Found on the first call that wants them."""
        known = self.engine.runtime.lanes.support.why_no_gradients
        return known or direct_problem(self.info, self.engine.run, gradients=True)

    def weight(self, name: str) -> Shaped[Tensor, "..."] | None:
        return self._weights.weight(name)

    def set_weights(self, update: WeightUpdate) -> None:
        self._weights.set(update)

    def reset_weights(self) -> None:
        self._weights.reset()

    def adapter_digest(self, location: str) -> str:
        return lora_digest(self._loras.get(location))

    def is_in_hook(self) -> bool:
        return self.engine.is_in_hook()

    def step_counts(self) -> StepCounts:
        return self.engine.step_counts()

    def usage(self) -> Usage:
        return self.engine.runtime.loop.usage()

    def check_health(self) -> None:
        self.engine.check_workers()
        self.engine.raise_if_stopped()

    def tokenizer_files(self) -> TokenizerFiles:
        return tokenizer_files(self.engine_config().model_config)

    def engine_config(self) -> VllmConfig:
        return self.engine.runtime.configuration.vllm

    def is_closed(self) -> bool:
        return self.engine.is_stopped()

    def close(self, wait: bool = True) -> None:
        if wait:
            self.engine.refuse_reentry()
        self._weights.forget()
        self.engine.close(wait)
