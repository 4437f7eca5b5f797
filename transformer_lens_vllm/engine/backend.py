"""The `Backend` that runs jobs on a vLLM engine of this process."""

import os
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from jaxtyping import Shaped
from msgspec.structs import replace
from torch import Tensor
from transformers import PreTrainedTokenizerBase, ProcessorMixin

from .._utils.checks import check_int
from ..protocol.backend import Callback, StepCounts, TokenizerFiles, Usage, WeightUpdate
from ..protocol.images import EncodedTiles, Tile
from ..protocol.logits import Unembedding
from ..protocol.model_info import READOUT_BYTES
from ..protocol.spec import JobSpec
from ..protocol.validation import validate_job
from .boot.describe import hugging_face_config
from .boot.devices import check_device
from .boot.direct_check import direct_problem
from .boot.options import device_type
from .boot.tokenizer import lacks_tokenizer_files, load_tokenizer, tokenizer_files, zipped
from .engine import Engine
from .generation.decoding import Decoding, with_decoding
from .handles import GenerationHandle, LocalHandle
from .job import Job
from .lora import LoraRegistry, lora_digest, refuse_in_tower
from .readouts import ReadoutUpload
from .scheduling.request import requests_of
from .vision.describe import describe_vision
from .weights import EngineWeights

if TYPE_CHECKING:
    from .vision.tower import Tower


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
        vision = describe_vision(config.model_config)
        self.info = replace(info, limits=replace(info.limits, readout_bytes=readout_bytes), vision=vision)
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

        for adapter in {loras[prompt] for prompt in loras.keys() & spec.tiles.keys()}:
            refuse_in_tower(adapter)

        def fits_in_lockstep() -> bool:
            return runtime.loop.admission.why_not_alone(requests_of(spec, loras)) is None

        shared = runtime.lanes.shared_pieces(spec)
        is_direct = shared is not None or runtime.lanes.takes_direct(spec, blocking, fits_in_lockstep)
        if spec.gradients and self._why_no_gradients:
            raise NotImplementedError(f"This model has no gradients here: {self._why_no_gradients}.")
        if spec.generation is None:
            job = Job(spec, self.info, callbacks, loras, is_direct)
            job.plan.pieces = shared or []
            handle = LocalHandle(spec, job, unembedding)
        else:
            job = Job(with_decoding(spec, callbacks), self.info, callbacks, loras)
            decoding = Decoding(job, self, unembedding, runtime.loop)
            handle = GenerationHandle(spec, job, unembedding, decoding)
        if any(capture.readout for capture in spec.captures):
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

    def load_processor(self) -> ProcessorMixin:
        from .vision.loading import load_processor

        return load_processor(self.engine.runtime.configuration.vllm)

    def processor_files(self) -> bytes:
        return zipped(self.load_processor())

    def encode_tiles(self, tiles: list[Tile], sites: list[str]) -> EncodedTiles:
        self.engine.require_ready()
        return self._tower.encode(tiles, sites)

    @cached_property
    def _tower(self) -> "Tower":
        # transformers takes a while to import its code for images.
        from .vision.tower import Tower

        if self.info.vision is None:
            raise NotImplementedError("This model takes no images here.")
        return Tower(self.engine.runtime.configuration.vllm, self.info, self.info.vision)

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
        return tokenizer_files(self.engine.runtime.configuration.vllm.model_config)

    def is_closed(self) -> bool:
        return self.engine.is_stopped()

    def close(self, wait: bool = True) -> None:
        if wait:
            self.engine.refuse_reentry()
        self._weights.forget()
        vars(self).pop("_tower", None)
        self.engine.close(wait)
