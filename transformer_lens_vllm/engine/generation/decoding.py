"""A generation as its tokens arrive: when each prompt stops, and which tokens can be streamed."""

from collections.abc import Sequence

import torch
from jaxtyping import Float
from msgspec.structs import replace
from torch import Tensor

from ..._utils.detokenizer import StopStrings
from ..._utils.feed import Feed
from ...protocol.backend import Backend, Callback, Spans
from ...protocol.logits import Unembedding
from ...protocol.ops import CallbackOp, choosing_positions
from ...protocol.sites import FINAL, SAMPLER
from ...protocol.spec import Capture, JobSpec
from ..job import NO_TOKEN, Job
from ..scheduling.loop import Loop
from .criteria import CriteriaRunner
from .stop_when import ReadoutWatch

# How far a reply may run past its `stop_when`, where nobody sees those tokens.
_UNWATCHED_TOKENS = 8


def with_decoding(spec: JobSpec, callbacks: Sequence[Callback]) -> JobSpec:
    """A generation's spec, with the last callback and the last capture that `Decoding` may need for itself."""
    generation = spec.generation
    assert generation is not None
    if generation.penalties or generation.logits_callbacks:
        spec = replace(spec, writes=spec.writes | {SAMPLER: [CallbackOp(len(callbacks))]})
    if generation.stop_callback is not None:
        # The final states that chose the tokens. They are far smaller than the logits that the criteria see.
        states = Capture([FINAL], choosing_positions(spec.padding.lengths, spec.n_new), None)
        spec = replace(spec, captures=[*spec.captures, states])
    return spec


class Decoding:
    """Takes a job's tokens on the engine's thread. The job holds it, so it does not hold the job."""

    def __init__(self, job: Job, backend: Backend, unembedding: Unembedding, loop: Loop) -> None:
        """The job's spec is one that `with_decoding` made."""
        spec = job.spec
        generation = spec.generation
        assert generation is not None
        self.runs_last_token = job.requests[0].max_tokens > spec.n_new
        # (prompt, indices among its new tokens)
        self.ready: Feed[tuple[int, range]] = Feed()
        self._requests = job.requests
        self._outputs = job.outputs
        self._n_new = spec.n_new
        self._streams = generation.streams
        self._streams_captures = generation.flushes or any(capture.streamed for capture in spec.captures)
        self._device = torch.device(backend.info.device)
        self._unembedding = unembedding
        plan = job.plan
        # The plan gets its id as the job is submitted.
        self._flush = lambda: loop.flush(plan.id)
        self._n_run = [0] * len(job.requests)
        self._n_announced = [0] * len(job.requests)

        if generation.stop_strings:
            if backend.tokenizer is None:
                raise ValueError("Stop strings need a tokenizer. Pass `tokenizer=` to from_pretrained.")
            for request in job.requests:
                request.stop_strings = StopStrings(generation.stop_strings, backend.tokenizer, request.prompt.tokens)
        for prompt, number in generation.logits_callbacks.items():
            job.requests[prompt].on_logits = job.callbacks[number]
        self._watch: ReadoutWatch | None = None
        if generation.stop_when:
            rule = generation.stop_when
            period = 1 if job.callbacks or self._streams else _UNWATCHED_TOKENS
            first_rows = job.plan.first_rows[rule.capture]
            self._watch = ReadoutWatch(rule, job.outputs[rule.capture], first_rows, period, self._flush)
        if SAMPLER in spec.writes:
            job.callbacks.append(self.on_logits)
        self._criteria: CriteriaRunner | None = None
        if generation.stop_callback is not None:
            self._criteria = CriteriaRunner(job.callbacks[generation.stop_callback], job.requests)
            if not self.runs_last_token:
                job.callbacks = list(map(self._criteria.until_all_end, job.callbacks))
        job.on_token = self.on_token

    def on_token(self, prompt: int, token: int) -> bool:
        """Whether the prompt's request is over."""
        request = self._requests[prompt]
        if self._watch is not None:
            self._watch.check(prompt, request, is_last=request.ended or token == NO_TOKEN)
        n_before = len(request.generated)
        had_ended = request.ended
        if not had_ended:
            if token == NO_TOKEN:
                raise ValueError(
                    f"No token can be sampled for prompt {prompt} after {n_before} new tokens: its logits hold NaN or "
                    "inf, or rule out every token. Look for an edit that is not finite or overflows the model's dtype, "
                    "and for sampling options that exclude each other."
                )
            request.take(token)
        if self._streams:
            self._n_run[prompt] = n_before if self.runs_last_token else len(request.generated)
        has_judged = self._criteria is not None and self._criteria.catch_up(self._logits_at)
        if self._streams and has_judged:
            for each in range(len(self._requests)):
                self._announce_certain(each)
        elif self._streams:
            self._announce_certain(prompt)
        return had_ended if self.runs_last_token else request.ended

    def on_logits(self, spans: Spans, logits: Float[Tensor, "batch d_vocab"]) -> Float[Tensor, "batch d_vocab"]:
        rows = logits.to(self._device, torch.float32, copy=True)
        answers = []
        for (prompt, start, length), row in zip(spans, rows, strict=True):
            answer = self._requests[prompt].process(start + length, row)
            answers.append(answer.to(row))
        return torch.stack(answers)

    def _announce_certain(self, prompt: int) -> None:
        """The tokens that no stopping criterion can still take back."""
        request = self._requests[prompt]
        n_announced = self._n_announced[prompt]
        n_certain = min(self._n_run[prompt], len(request.generated))
        if self._criteria is not None:
            n_certain = min(n_certain, self._criteria.n_judged)
        if n_certain > n_announced:
            if self._streams_captures:
                self._flush()
            self.ready.add((prompt, range(n_announced, n_certain)))
            self._n_announced[prompt] = n_certain

    def _logits_at(self, step: int) -> Float[Tensor, "batch d_vocab"]:
        self._flush()
        states = self._outputs[-1].buffers[FINAL]
        return self._unembedding.logits(states[step :: self._n_new])
