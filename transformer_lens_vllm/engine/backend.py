"""The `Backend` that runs jobs on a vLLM engine of this process, and the handles that make their results."""

import os
import weakref
from collections.abc import AsyncIterator, Callable, Generator, Sequence
from concurrent.futures import Future
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from einops import rearrange
from jaxtyping import Shaped
from msgspec.structs import replace
from torch import Tensor
from transformers import PreTrainedTokenizerBase, ProcessorMixin

from .._utils.checks import check_int
from .._utils.tensors import raw_bytes
from ..protocol.backend import Callback, JobResult, StepCounts, TokenEvent, TokenizerFiles, Usage, WeightUpdate
from ..protocol.images import EncodedTiles, Tile
from ..protocol.logits import Unembedding, capture_result
from ..protocol.model_info import READOUT_BYTES
from ..protocol.serving import EarlyRows
from ..protocol.sites import FINAL, LOGITS, has_key_axis, pad_value
from ..protocol.spec import Capture, JobSpec
from ..protocol.tokens import Padding
from ..protocol.validation import validate_job
from .boot.describe import hugging_face_config
from .boot.devices import check_device
from .boot.direct_check import direct_problem
from .boot.options import device_type
from .boot.tokenizer import lacks_tokenizer_files, load_tokenizer, tokenizer_files
from .engine import Engine
from .generation.decoding import Decoding, with_decoding
from .job import OWN_PAGES_BYTES, Job, plain_copy
from .lora import LoraRegistry, refuse_in_tower
from .lora_digest import lora_digest
from .readouts import ReadoutUpload
from .scheduling.request import requests_of
from .vision.describe import describe_vision
from .weights import EngineWeights

if TYPE_CHECKING:
    from .vision.tower import Tower

_NO_EVENTS = "Only a generation that streams has events."


class LocalHandle:
    """The `JobHandle` of a job on the local engine. Its tensors are the very buffers that the ranks wrote to."""

    def __init__(self, spec: JobSpec, job: Job, unembedding: Unembedding) -> None:
        self._spec = spec
        self._job = job
        self._unembedding = unembedding
        self._n_prompts_taken = 0

    def result(self, on_progress: Callable[[int], None] | None = None) -> JobResult:
        self._job.wait(on_progress)
        return self._assemble()

    def wait(self, on_progress: Callable[[int], None]) -> None:
        self._job.wait_until_over(on_progress)

    def take_rows(self) -> list[EarlyRows]:
        start = self._n_prompts_taken
        stop = self._job.n_landed
        self._n_prompts_taken = stop
        found = []
        for number, capture in enumerate(self._spec.captures if start < stop else ()):
            if not _is_plain(capture):
                continue
            padding = capture.padding
            first_rows = self._job.plan.first_rows[number]
            for site, x in self._job.outputs[number].buffers.items():
                if padding is None:
                    own = slice(first_rows[start], first_rows[stop])
                else:
                    own = slice(start, stop)
                    x = x.unflatten(0, (len(first_rows), padding.width))
                    if not padding.is_full:
                        real = Padding(padding.lengths[own], padding.columns[own], padding.width).mask()
                        x[own][~real] = pad_value(site)
                found.append(EarlyRows(number, site, len(x), own.start, x[own]))
        return found

    def __await__(self) -> Generator[Any, None, JobResult]:
        yield from self._job.finished().__await__()
        return self._assemble()

    def events(self) -> AsyncIterator[TokenEvent]:
        raise ValueError(_NO_EVENTS)

    def on_events(self, notify: Callable[[], None]) -> None:
        raise ValueError(_NO_EVENTS)

    def take_events(self) -> list[TokenEvent]:
        raise ValueError(_NO_EVENTS)

    def row_bytes(self, prompt: int, start: int, stop: int) -> list[dict[str, memoryview]]:
        raise ValueError(_NO_EVENTS)

    def cancel(self) -> None:
        self._job.cancel()

    def discard(self) -> None:
        self.cancel()
        # Weakly, since the job holds `done`, and that keeps its callbacks.
        self._job.done.add_done_callback(partial(_release, weakref.ref(self._job)))

    @property
    def done(self) -> Future[None]:
        """Set once the engine has let go of the job."""
        return self._job.done

    @property
    def error(self) -> BaseException | None:
        return self._job.error

    @property
    def pausing(self) -> frozenset[int]:
        return self._job.plan.pausing

    @property
    def n_finished(self) -> int:
        return self._job.n_finished

    def _assemble(self) -> JobResult:
        return JobResult([self._tensors(number, each.padding) for number, each in enumerate(self._spec.captures)], [])

    def _tensors(self, number: int, filled: Padding | None, n_keys: int | None = None) -> dict[str, Tensor]:
        """A capture's result. `filled` is as much of its padding as the job reached."""
        capture = self._spec.captures[number]
        buffers = self._take_buffers(number)
        real = None if filled is None or filled.is_full else filled.mask()
        pads = None if real is None else (~real).nonzero(as_tuple=True)

        def finish(site: str, x: Tensor) -> Tensor:
            if pads is not None:
                x[pads] = pad_value(site)
            return rearrange(x, "batch query head key -> batch head query key") if has_key_axis(site) else x

        def shaped(site: str, x: Tensor) -> Tensor:
            if capture.padding is None or filled is None:
                return x
            x = x.view(len(filled.lengths), capture.padding.width, *x.shape[1:])
            if filled.width < capture.padding.width or (n_keys and has_key_axis(site) and n_keys < x.shape[-1]):
                # A copy, so that the room that was kept for tokens never made is let go.
                x = x[..., :n_keys] if has_key_axis(site) else x
                x = x[:, : filled.width].clone()
            return finish(site, x)

        tensors = {site: shaped(site, x) for site, x in buffers.items()}
        tokens = None
        if filled is not None and capture.reduction == "loss":
            tokens = filled.pad([prompt.tokens for prompt in self._spec.prompts], 0)
        return capture_result(capture, tensors, self._unembedding, real, tokens)

    def _take_buffers(self, number: int) -> dict[str, Tensor]:
        output = self._job.outputs[number]
        buffers = output.buffers
        output.buffers = {}
        # Shared pages hold a file descriptor, too scarce a thing to spend on each small cache.
        unshares = self._job.shared and output.device.type == "cpu"
        return {
            site: plain_copy(x) if unshares and x.nbytes < OWN_PAGES_BYTES else x.to(output.device)
            for site, x in buffers.items()
        }


class GenerationHandle(LocalHandle):
    """The handle of a job that generates, whose captures end where its sequences do."""

    def __init__(self, spec: JobSpec, job: Job, unembedding: Unembedding, decoding: Decoding) -> None:
        super().__init__(spec, job, unembedding)
        self._decoding = decoding
        # By capture: the bytes of each buffer that is sent as it is, and how many make a row.
        self._memory: dict[int, dict[str, tuple[memoryview, int]]] = {}

    async def events(self) -> AsyncIterator[TokenEvent]:
        async for prompt, indices in self._decoding.ready.until(self._job.done):
            for index in indices:
                yield self._event(prompt, index)

    def on_events(self, notify: Callable[[], None]) -> None:
        self._decoding.ready.listen(notify, self._job.done)
        notify()

    def take_events(self) -> list[TokenEvent]:
        return [self._event(prompt, index) for prompt, indices in self._decoding.ready.take() for index in indices]

    def row_bytes(self, prompt: int, start: int, stop: int) -> list[dict[str, memoryview]]:
        """It runs for every token of every stream, so it calls torch only for logits."""
        found = []
        for number, capture in enumerate(self._spec.captures):
            positions = capture.positions[prompt]
            own_start = min(max(start, positions.start), positions.stop)
            own_stop = max(min(stop, positions.stop), own_start)
            first = self._job.plan.first_rows[number][prompt] - positions.start
            rows = {
                name: memory[(first + own_start) * size : (first + own_stop) * size]
                for name, (memory, size) in self._memory_of(number).items()
            }
            if LOGITS in capture.sites and own_start < own_stop:
                rows[LOGITS] = raw_bytes(self._rows(number, prompt, own_start, own_stop)[LOGITS].cpu())
            found.append(rows)
        return found

    def discard(self) -> None:
        super().discard()
        self._memory = {}

    def _memory_of(self, number: int) -> dict[str, tuple[memoryview, int]]:
        memory = self._memory
        if number not in memory:
            capture = self._spec.captures[number]
            buffers = self._job.outputs[number].buffers
            own = {name: x for name, x in buffers.items() if capture.readout or name in capture.sites}
            memory[number] = {name: (raw_bytes(x), x.nbytes // len(x)) for name, x in own.items()}
        return memory[number]

    def _rows(self, number: int, prompt: int, start: int, stop: int) -> dict[str, Tensor]:
        capture = self._spec.captures[number]
        buffers = self._job.outputs[number].buffers
        first = self._job.plan.first_rows[number][prompt] - capture.positions[prompt].start
        rows = {name: x[first + start : first + stop] for name, x in buffers.items()}
        if capture.readout:
            return rows
        if LOGITS in capture.sites:
            rows[LOGITS] = self._unembedding.uncapped(rows[FINAL], capture.logit_tokens)
        column = self._spec.padding.columns[prompt]
        return {
            site: rows[site][..., column : column + stop] if has_key_axis(site) else rows[site]
            for site in capture.sites
        }

    def _event(self, prompt: int, index: int) -> TokenEvent:
        request = self._job.requests[prompt]
        readouts = {}
        activations: dict[str, Tensor] = {}
        position = len(request.prompt.tokens) + index
        for number, capture in enumerate(self._spec.captures):
            if capture.streamed:
                rows = self._rows(number, prompt, position, position + 1)
                own = {name: x[0].to(capture.device, copy=True) for name, x in rows.items()}
                if capture.readout:
                    readouts[number] = own
                else:
                    activations |= own
        is_last = request.ended and index == len(request.generated) - 1
        reason = request.stop_reason if is_last else None
        event = TokenEvent(prompt, position, request.generated[index], is_last, activations, readouts, reason)
        event.logprobs = request.logprobs[index] if request.logprobs else None
        event.prompt_logprobs = None if index else request.prompt_logprobs or None
        return event

    def _assemble(self) -> JobResult:
        generated = [request.generated for request in self._job.requests]
        whole = self._spec.padding.grown(list(map(len, generated)))
        n_run = [length - (not self._decoding.runs_last_token) for length in whole.lengths]
        captures = []
        for number, capture in enumerate(self._spec.captures):
            if capture.padding is None:
                captures.append(self._tensors(number, None))
                continue
            counts = [len(each.within(0, stop)[0]) for each, stop in zip(capture.positions, n_run, strict=True)]
            filled = Padding([0] * len(counts), capture.padding.columns, 0).grown(counts)
            captures.append(self._tensors(number, filled, whole.width))
        result = JobResult(captures, generated, [each.stop_reason or "length" for each in self._job.requests])
        for request, tokens in zip(self._job.requests, generated, strict=True):
            result.logprobs.append(request.logprobs[: len(tokens)])
            result.prompt_logprobs.append(request.prompt_logprobs)
        return result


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
        from .vision.loading import packed_processor

        return packed_processor(self.load_processor())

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


def _release(reference: weakref.ref[Job], done: Future[None]) -> None:
    job = reference()
    if job is not None:
        job.release()


def _is_plain(capture: Capture) -> bool:
    """Whether its result is its buffers, in their own order."""
    is_computed = capture.reduction or capture.readout or capture.running or LOGITS in capture.sites
    return not (is_computed or any(map(has_key_axis, capture.sites)))
