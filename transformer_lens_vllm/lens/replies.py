"""One request's generated tokens as they arrive: when it stops, and its logits processors."""

import copy
from collections.abc import Callable, Sequence
from typing import Any

import torch

from .batch import Batch
from .detokenizer import StopStrings
from .sampling import Sampling

LogitsProcessor = Callable[[list[int], torch.Tensor], torch.Tensor]
LogitsProcessors = Sequence[LogitsProcessor] | Sequence[Sequence[LogitsProcessor] | None] | None
# Answers return to the sampler in the model's dtype, which may be float16.
_LARGEST_LOGIT = 6e4


def processors_by_row(given: LogitsProcessors, batch: Batch, tokenizer: Any) -> list[list[LogitsProcessor]]:
    """Copies, so that what one remembers of its row stays apart from the others'. The tokenizer is too slow to copy."""
    entries: list[Any] = [given] if callable(given) else list(given or ())
    if all(map(callable, entries)):
        entries = [entries] * batch.n_prompts
    if len(entries) != batch.n_prompts or not all(
        each is None or (isinstance(each, list | tuple) and all(map(callable, each))) for each in entries
    ):
        raise ValueError(
            "logits_processors is a list of functions, or one such list (or None) for each of "
            f"{batch.n_prompts} prompts."
        )
    try:
        return [
            copy.deepcopy(list(each), {id(tokenizer): tokenizer}) if each else []
            for each in entries
            for _ in range(batch.n_samples)
        ]
    except (TypeError, RuntimeError) as error:
        raise TypeError(
            f"Each prompt gets its own copy of a logits processor, and this one cannot be copied ({error}). "
            "Wrap it in a function, which all prompts then share."
        ) from None


class Reply:
    def __init__(
        self,
        prompt: list[int],
        limit: int,
        sampling: Sampling,
        stop_tokens: frozenset[int],
        processors: Sequence[LogitsProcessor],
        keeps_scores: bool,
        decode: Callable[[list[int]], str],
    ) -> None:
        self.prompt = prompt
        self.tokens: list[int] = []
        self.ended = False
        self._limit = limit
        self._sampling = sampling
        self._stop_tokens = stop_tokens
        self._processors = processors
        self._keeps_scores = keeps_scores
        self._stop_strings = StopStrings(sampling.stop_strings, decode, prompt) if sampling.stop_strings else None
        self._min_tokens = sampling.options.get("min_tokens", 0)
        # Step -> its logits after the processors, until the stopping criteria have seen them.
        self.processed: dict[int, torch.Tensor] = {}

    @property
    def needs_logits(self) -> bool:
        return bool(self._processors or self._sampling.penalties)

    def take(self, token: int) -> None:
        self.tokens.append(token)
        self.ended = len(self.tokens) == self._limit or self._meets_a_stop()

    def stop_after(self, n_tokens: int) -> None:
        if n_tokens > self._min_tokens:
            del self.tokens[n_tokens:]
            self.processed.clear()
            self.ended = True

    def process(self, n_run: int, logits: torch.Tensor) -> torch.Tensor:
        """The logits after `n_run` positions, which are processed only if they choose this reply's next token."""
        if self.ended or n_run != len(self.prompt) + len(self.tokens):
            return logits
        if self._sampling.penalties:
            logits = self._sampling.penalise(self.prompt + self.tokens, logits)
        for processor in self._processors:
            result = processor(list(self.tokens), logits)
            if not isinstance(result, torch.Tensor) or result.shape != logits.shape:
                raise ValueError(f"{processor!r} must return logits of shape {tuple(logits.shape)}.")
            logits = result.detach()
        if self._keeps_scores and self.needs_logits:
            self.processed[len(self.tokens)] = logits.to("cpu", copy=True)
        return _fit_to_sample(logits) if self._processors else logits

    def _meets_a_stop(self) -> bool:
        token = self.tokens[-1]
        ends_a_string = self._stop_strings is not None and self._stop_strings.ends_with(token)
        return len(self.tokens) > self._min_tokens and (ends_a_string or token in self._stop_tokens)


def _fit_to_sample(logits: torch.Tensor) -> torch.Tensor:
    """Given an infinity or a NaN, vLLM's sampler picks token 0 and says nothing."""
    top = logits.max().item()
    if not top > -torch.inf:
        raise ValueError("After the logits processors, the logits hold NaN or are all -inf. Leave one token possible.")
    return (logits - top).nan_to_num(0.0, neginf=-torch.inf) if top > _LARGEST_LOGIT else logits
