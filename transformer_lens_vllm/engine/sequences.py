"""One request's generated tokens as they arrive: when it stops, and its logits processors."""

import torch
from transformers import PreTrainedTokenizerBase

from .._utils.detokenizer import StopStrings
from ..protocol.backend import LogitsCallback, StopReason
from ..protocol.spec import GenerationSpec, Penalties

# Answers return to the sampler in the model's dtype, which may be float16.
_LARGEST_LOGIT = 6e4


class SequenceState:
    """One prompt's continuation."""

    def __init__(
        self,
        prompt: list[int],
        spec: GenerationSpec,
        on_logits: LogitsCallback | None,
        tokenizer: PreTrainedTokenizerBase | None,
    ) -> None:
        self.prompt = prompt
        self.tokens: list[int] = []
        self.stop_reason: StopReason | None = None
        self.needs_logits = bool(on_logits or spec.penalties)
        self._spec = spec
        self._on_logits = on_logits
        self._stop_strings = StopStrings(spec.stop_strings, tokenizer, prompt) if spec.stop_strings else None
        self._limit, self._min_tokens, self._stop_tokens = (
            spec.max_new_tokens,
            spec.sampler.min_tokens,
            spec.stop_tokens,
        )
        # Step -> its logits after the processors, until the stopping criteria have seen them.
        self.processed: dict[int, torch.Tensor] = {}

    @property
    def ended(self) -> bool:
        return self.stop_reason is not None

    def take(self, token: int) -> None:
        self.tokens.append(token)
        ends_a_string = self._stop_strings is not None and self._stop_strings.ends_with(token)
        if (ends_a_string or token in self._stop_tokens) and len(self.tokens) > self._min_tokens:
            self.stop_reason = "stop_token" if token in self._stop_tokens else "stop_string"
        elif len(self.tokens) == self._limit:
            self.stop_reason = "length"

    def stop_after(self, n_tokens: int, reason: StopReason) -> bool:
        """Whether that is allowed, which it is not before `min_tokens`."""
        if n_tokens > self._min_tokens:
            del self.tokens[n_tokens:]
            self.processed = {step: logits for step, logits in self.processed.items() if step < n_tokens}
            self.stop_reason = reason
        return n_tokens > self._min_tokens

    def process(self, n_run: int, logits: torch.Tensor) -> torch.Tensor:
        """The logits after `n_run` positions, which are processed only if they choose this sequence's next token."""
        if self.ended or n_run != len(self.prompt) + len(self.tokens):
            return logits
        if self._spec.penalties:
            logits = _penalise(self._spec.penalties, self.prompt + self.tokens, logits)
        if self._on_logits:
            logits = self._on_logits(list(self.tokens), logits)
        if self._spec.stop_callback is not None and self.needs_logits:
            self.processed[len(self.tokens)] = logits.to("cpu", copy=True)
        return _fit_to_sample(logits) if self._on_logits else logits


def _penalise(penalties: Penalties, tokens: list[int], logits: torch.Tensor) -> torch.Tensor:
    counts = torch.bincount(torch.tensor(tokens, device=logits.device), minlength=len(logits))
    lowered = torch.where(logits > 0, logits / penalties.repetition, logits * penalties.repetition)
    return torch.where(counts > 0, lowered, logits) - penalties.frequency * counts


def _fit_to_sample(logits: torch.Tensor) -> torch.Tensor:
    """Given an infinity or a NaN, vLLM's sampler picks token 0 and says nothing."""
    top = logits.max().item()
    if not top > -torch.inf:
        raise ValueError("After the logits processors, the logits hold NaN or are all -inf. Leave one token possible.")
    return (logits - top).nan_to_num(0.0, neginf=-torch.inf) if top > _LARGEST_LOGIT else logits
