"""A generation as its tokens arrive: when each prompt stops, and which tokens can be streamed."""

from collections.abc import Callable, Sequence

import torch
from jaxtyping import Float
from torch import Tensor

from .._utils.feed import Feed
from ..protocol.backend import Backend, Callback, Spans
from ..protocol.logits import Unembedding
from ..protocol.sites import FINAL
from ..protocol.spec import JobSpec
from .criteria import CriteriaRunner
from .job import NO_TOKEN, CaptureBuffers
from .sequences import SequenceState
from .stop_when import ReadoutWatch

# How far a reply may run past its `stop_when`, where nobody sees those tokens.
_UNWATCHED_TOKENS = 8


class Decoding:
    """Takes a job's tokens on the engine's thread."""

    def __init__(
        self,
        spec: JobSpec,
        callbacks: Sequence[Callback],
        backend: Backend,
        unembedding: Unembedding,
        outputs: list[CaptureBuffers],
        flush: Callable[[], None],
        is_due: Callable[[], bool],
    ) -> None:
        """`flush` waits until the rows captured so far can be read. `is_due` says when to stream tokens."""
        generation, n_prompts = spec.generation, len(spec.prompts)
        assert generation is not None
        if generation.stop_strings and backend.tokenizer is None:
            raise ValueError("Stop strings need a tokenizer. Pass `tokenizer=` to from_pretrained.")
        on_logits = {prompt: callbacks[number] for prompt, number in generation.logits_callbacks.items()}
        self.sequences = [
            SequenceState(prompt, generation, on_logits.get(row), backend.tokenizer)
            for row, prompt in enumerate(spec.prompts)
        ]
        number = generation.stop_callback
        self.criteria = None if number is None else CriteriaRunner(callbacks[number], self.sequences)
        # The final hidden states that chose the tokens, for the criteria. They are far smaller than their logits.
        self.states = CaptureBuffers(n_prompts * spec.n_new, torch.device("cpu"))
        # vLLM never runs the last sampled token. For a capture that has a row for it, one more is sampled and dropped.
        self.runs_last_token = any(
            positions.stop == length + spec.n_new
            for capture in spec.captures
            for positions, length in zip(capture.positions, spec.padding.lengths, strict=True)
        )
        # (prompt, indices among its new tokens)
        self.ready: Feed[tuple[int, range]] = Feed()
        self._n_new = spec.n_new
        self._streams = generation.streams
        self._streams_captures = generation.flushes or any(capture.streamed for capture in spec.captures)
        self._device = torch.device(backend.info.device)
        self._unembedding = unembedding
        self._flush = flush
        self._is_due = is_due
        self._n_run, self._n_announced = [0] * n_prompts, [0] * n_prompts
        self._watch = None
        if rule := generation.stop_when:
            padding, period = (
                spec.captures[rule.capture].padding,
                1 if callbacks or self._streams else _UNWATCHED_TOKENS,
            )
            assert padding is not None
            self._watch = ReadoutWatch(rule, outputs[rule.capture], padding.first_rows(), period, flush)

    def on_token(self, prompt: int, token: int) -> bool:
        """Whether the prompt's request is over."""
        sequence = self.sequences[prompt]
        if self._watch is not None:
            self._watch.check(prompt, sequence, is_last=sequence.ended or token == NO_TOKEN)
        n_before, had_ended = len(sequence.tokens), sequence.ended
        if not had_ended:
            if token == NO_TOKEN:
                raise ValueError(
                    f"No token can be sampled for prompt {prompt} after {n_before} new tokens: its logits hold NaN or "
                    "inf, or rule out every token. Look for an edit that is not finite or overflows the model's dtype, "
                    "and for sampling options that exclude each other."
                )
            sequence.take(token)
        if self._streams:
            self._n_run[prompt] = n_before if self.runs_last_token else len(sequence.tokens)
        judged = self.criteria is not None and self.criteria.catch_up(self._logits_at)
        if self._streams:
            for each in range(len(self.sequences)) if judged else [prompt]:
                self._announce_certain(each)
        return had_ended if self.runs_last_token else sequence.ended

    def on_logits(self, spans: Spans, logits: Float[Tensor, "batch d_vocab"]) -> Float[Tensor, "batch d_vocab"]:
        pairs = zip(spans, logits.to(self._device, torch.float32, copy=True), strict=True)
        return torch.stack([self.sequences[row].process(start + length, x).to(x) for (row, start, length), x in pairs])

    def _announce_certain(self, prompt: int) -> None:
        """The tokens that no stopping criterion can still take back."""
        sequence, n_announced = self.sequences[prompt], self._n_announced[prompt]
        n_certain = min(self._n_run[prompt], len(sequence.tokens))
        if self.criteria is not None:
            n_certain = min(n_certain, self.criteria.n_judged)
        if n_certain > n_announced and (not n_announced or sequence.ended or self._is_due()):
            if self._streams_captures:
                self._flush()
            self.ready.add((prompt, range(n_announced, n_certain)))
            self._n_announced[prompt] = n_certain

    def _logits_at(self, step: int) -> Float[Tensor, "batch d_vocab"]:
        self._flush()
        return self._unembedding.logits(self.states.buffers[FINAL][step :: self._n_new])
