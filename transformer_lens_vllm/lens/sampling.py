"""How a generation samples and when it stops, from TransformerLens' arguments or from vLLM's SamplingParams."""

from collections.abc import Sequence
from dataclasses import dataclass, field, fields
from typing import Any

import torch
from vllm import SamplingParams

_PASSED_ON = (
    *("temperature", "top_p", "top_k", "min_p", "min_tokens", "logit_bias", "allowed_token_ids"),
    *("presence_penalty", "frequency_penalty", "repetition_penalty"),
)
_HANDLED_HERE = ("n", "seed", "max_tokens", "stop", "stop_token_ids", "ignore_eos", "output_text_buffer_length")


@dataclass(frozen=True)
class SamplingArguments:
    """TransformerLens' arguments, with its defaults, and `seed` and `n`."""

    max_new_tokens: int = 10
    stop_at_eos: bool = True
    do_sample: bool = True
    top_k: int | None = None
    top_p: float | None = None
    temperature: float = 1.0
    freq_penalty: float = 0.0
    repetition_penalty: float = 1.0
    stop_strings: str | Sequence[str] | None = None
    seed: int | None = None
    n: int = 1


@dataclass(frozen=True)
class Sampling:
    # None: until the context is full.
    max_new_tokens: int | None
    n: int
    seed: int | None
    stop_at_eos: bool
    stop_strings: tuple[str, ...]
    # Arguments for vLLM's sampler.
    options: dict[str, Any]
    stop_tokens: frozenset[int] = frozenset()
    # Where TransformerLens' frequency penalty is on, both of its penalties are applied by `penalise`.
    penalties: dict[str, float] = field(default_factory=dict)

    @classmethod
    def of(cls, arguments: SamplingArguments, params: SamplingParams | None) -> "Sampling":
        if params is None:
            return cls._of_arguments(arguments)
        if given := [each.name for each in fields(arguments) if getattr(arguments, each.name) != each.default]:
            raise ValueError(f"Pass `{given[0]}` or `sampling_params`, not both.")
        if not isinstance(params, SamplingParams):
            raise TypeError(f"sampling_params must be one vllm.SamplingParams, not a {type(params).__name__}.")
        default = SamplingParams()
        for name in params.__struct_fields__:
            known = name in _PASSED_ON or name in _HANDLED_HERE or name.startswith("_")
            if not known and getattr(params, name) != getattr(default, name):
                raise NotImplementedError(f"SamplingParams.{name} is not supported. Leave it at its default.")
        options = {name: getattr(params, name) for name in _PASSED_ON}
        stops = tuple(params.stop or ()), options, frozenset(params.stop_token_ids or ())
        return cls(params.max_tokens, params.n, params.seed, not params.ignore_eos, *stops)

    @classmethod
    def _of_arguments(cls, given: SamplingArguments) -> "Sampling":
        strings = (given.stop_strings,) if isinstance(given.stop_strings, str) else tuple(given.stop_strings or ())
        rules = [
            (given.max_new_tokens >= 1, "max_new_tokens must be at least 1"),
            (given.n >= 1, "n must be at least 1"),
            (given.temperature >= 0, "temperature cannot be negative"),
            (given.top_k is None or given.top_k >= 1, "top_k must be at least 1"),
            (given.top_p is None or 0 < given.top_p <= 1, "top_p must be above 0 and at most 1"),
            (given.freq_penalty >= 0, "freq_penalty cannot be negative"),
            (given.repetition_penalty > 0, "repetition_penalty must be above 0"),
            (all(strings), "a stop string cannot be empty"),
        ]
        for holds, rule in rules:
            if not holds:
                raise ValueError(f"{rule}.")
        options = {
            "temperature": given.temperature if given.do_sample else 0.0,
            "top_k": given.top_k or 0,
            "top_p": given.top_p or 1.0,
        }
        penalties = {}
        if given.freq_penalty:
            # vLLM's own counts only generated tokens, and acts before the temperature.
            penalties = {
                "frequency": given.freq_penalty * (given.temperature or 1.0),
                "repetition": given.repetition_penalty,
            }
        else:
            options["repetition_penalty"] = given.repetition_penalty
        return cls(given.max_new_tokens, given.n, given.seed, given.stop_at_eos, strings, options, penalties=penalties)

    def seeds(self, n_rows: int) -> Sequence[int | None]:
        """With `seed`, a prompt's samples do not depend on its neighbours. Without, they follow torch's generator."""
        if not self.options["temperature"]:
            return [None] * n_rows
        if self.seed is None:
            return torch.randint(2**62, (n_rows,), device="cpu").tolist()
        return [self.seed + row % self.n for row in range(n_rows)]

    def penalise(self, tokens: list[int], logits: torch.Tensor) -> torch.Tensor:
        counts = torch.bincount(torch.tensor(tokens, device=logits.device), minlength=len(logits))
        repetition = self.penalties["repetition"]
        lowered = torch.where(logits > 0, logits / repetition, logits * repetition)
        return torch.where(counts > 0, lowered, logits) - self.penalties["frequency"] * counts
