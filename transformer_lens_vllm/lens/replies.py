"""One request's generated tokens as they arrive: when it stops, and its logits processors."""

import copy
from collections.abc import Callable, Sequence
from typing import Any

import torch

from .sampling import Sampling

LogitsProcessor = Callable[[list[int], torch.Tensor], torch.Tensor]
LogitsProcessors = Sequence[LogitsProcessor] | Sequence[Sequence[LogitsProcessor] | None] | None


def processors_by_prompt(given: LogitsProcessors, n_prompts: int) -> list[Sequence[LogitsProcessor]]:
    entries: list[Any] = [given] if callable(given) else list(given or ())
    if all(map(callable, entries)):
        return [entries] * n_prompts
    if len(entries) != n_prompts or not all(
        each is None or (isinstance(each, list | tuple) and all(map(callable, each))) for each in entries
    ):
        raise ValueError(
            f"logits_processors is a list of functions, or one such list (or None) for each of {n_prompts} prompts."
        )
    return [each or () for each in entries]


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
        # Copies, so that what one remembers of its prompt stays apart from the others'.
        self._processors = copy.deepcopy(list(processors))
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
        return logits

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
