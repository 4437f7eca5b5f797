"""One request's generated tokens as they arrive: when it stops, and its logits processors."""

import copy
from collections.abc import Callable, Sequence
from typing import Any

import torch

from .batch import Batch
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
        criteria: Sequence[Callable[..., Any]],
        decode: Callable[[list[int]], str],
    ) -> None:
        self.prompt = prompt
        self.tokens: list[int] = []
        self.ended = False
        self._limit = limit
        self._sampling = sampling
        self._stop_tokens = stop_tokens
        self._processors = processors
        self._criteria = criteria
        self._decode = decode
        self._scores: torch.Tensor | None = None

    @property
    def needs_logits(self) -> bool:
        return bool(self._processors or self._criteria or self._sampling.penalties)

    def take(self, token: int) -> None:
        self.tokens.append(token)
        self.ended = len(self.tokens) == self._limit or self._meets_a_stop()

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
        self._scores = logits
        return _fit_to_sample(logits) if self._processors else logits

    def _meets_a_stop(self) -> bool:
        if len(self.tokens) <= self._sampling.options.get("min_tokens", 0):
            return False
        if self.tokens[-1] in self._stop_tokens:
            return True
        for string in self._sampling.stop_strings:
            # A token holds at least one byte, and the string must end inside the newest token.
            tail = (self.prompt + self.tokens)[-len(string.encode()) - 2 :]
            if self._decode(tail).count(string) > self._decode(tail[:-1]).count(string):
                return True
        if not self._criteria or self._scores is None:
            return False
        ids = torch.tensor([self.prompt + self.tokens], device=self._scores.device)
        return any(bool(criterion(ids, self._scores[None])) for criterion in self._criteria)


def _fit_to_sample(logits: torch.Tensor) -> torch.Tensor:
    """Given an infinity or a NaN, vLLM's sampler picks token 0 and says nothing."""
    top = logits.max().item()
    if not top > -torch.inf:
        raise ValueError("After the logits processors, the logits hold NaN or are all -inf. Leave one token possible.")
    return (logits - top).nan_to_num(0.0, neginf=-torch.inf) if top > _LARGEST_LOGIT else logits
