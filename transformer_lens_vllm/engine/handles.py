"""The handles of jobs, which make a result or a stream of events from what the ranks wrote."""

import weakref
from collections.abc import AsyncIterator, Callable, Generator
from concurrent.futures import Future
from functools import partial
from typing import Any

import torch
from einops import rearrange
from torch import Tensor

from .._utils.tensors import raw_bytes
from ..protocol.backend import JobResult, TokenEvent
from ..protocol.logits import Unembedding, capture_result
from ..protocol.serving import EarlyRows
from ..protocol.sites import FINAL, LOGITS, has_key_axis, pad_value
from ..protocol.spec import Capture, JobSpec
from ..protocol.tokens import Padding
from .generation.decoding import Decoding
from .job import OWN_PAGES_BYTES, Job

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

    def _assemble(self) -> JobResult:
        return JobResult([self._tensors(number, each.padding) for number, each in enumerate(self._spec.captures)], [])

    def _tensors(self, number: int, filled: Padding | None, n_keys: int | None = None) -> dict[str, Tensor]:
        """A capture's result. `filled` is as much of its padding as the job reached."""
        capture = self._spec.captures[number]
        buffers = self._take_buffers(number)
        real = None if filled is None or filled.is_full else filled.mask()
        pads = None if real is None else (~real).nonzero(as_tuple=True)

        def shaped(site: str, x: Tensor) -> Tensor:
            if capture.padding is None or filled is None:
                return x
            x = x.view(len(filled.lengths), capture.padding.width, *x.shape[1:])
            if filled.width < capture.padding.width or (n_keys and has_key_axis(site) and n_keys < x.shape[-1]):
                # A copy, so that the room that was kept for tokens never made is let go.
                x = x[..., :n_keys] if has_key_axis(site) else x
                x = x[:, : filled.width].clone()
            if pads is not None:
                x[pads] = pad_value(site)
            return rearrange(x, "batch query head key -> batch head query key") if has_key_axis(site) else x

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
            site: _plain_copy(x) if unshares and x.nbytes < OWN_PAGES_BYTES else x.to(output.device)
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


def _plain_copy(x: Tensor) -> Tensor:
    """On this thread alone. torch's threads would each wait for the core on which a worker is polling."""
    copy = torch.empty_like(x)
    raw_bytes(copy)[:] = raw_bytes(x)
    return copy


def _release(reference: weakref.ref[Job], done: Future[None]) -> None:
    job = reference()
    if job is not None:
        job.release()


def _is_plain(capture: Capture) -> bool:
    """Whether its result is its buffers, in their own order."""
    is_computed = capture.reduction or capture.readout or capture.running or LOGITS in capture.sites
    return not (is_computed or any(map(has_key_axis, capture.sites)))
