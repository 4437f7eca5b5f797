"""How a generation samples and when it stops, from TransformerLens' arguments or from vLLM's SamplingParams."""

from collections.abc import Sequence
from dataclasses import dataclass, field, fields
from typing import Any

import torch
from vllm import SamplingParams, envs

from ..plan.numbers import finite, token_ids, whole

_REAL_OPTIONS = ("temperature", "top_p", "min_p", "presence_penalty", "frequency_penalty", "repetition_penalty")
_PASSED_ON = (*_REAL_OPTIONS, "top_k", "min_tokens", "logit_bias", "allowed_token_ids")
_HANDLED_HERE = ("n", "seed", "max_tokens", "stop", "stop_token_ids", "ignore_eos", "output_text_buffer_length")
# Model Runner V2 keeps these in tables of a fixed width, and dies of a longer list.
_MOST_LISTED = {"allowed_token_ids": 1024, "logit_bias": 1024, "stop_token_ids": 64}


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
    def of(cls, arguments: SamplingArguments, params: SamplingParams | None, d_vocab: int) -> "Sampling":
        if params is None:
            return cls._of_arguments(arguments)
        if given := [each.name for each in fields(arguments) if getattr(arguments, each.name) != each.default]:
            raise ValueError(f"Pass `{given[0]}` or `sampling_params`, not both.")
        if not isinstance(params, SamplingParams):
            raise TypeError(f"sampling_params must be one vllm.SamplingParams, not a {type(params).__name__}.")
        return cls._of_params(params, d_vocab)

    @classmethod
    def _of_params(cls, params: SamplingParams, d_vocab: int) -> "Sampling":
        default = SamplingParams()
        for name in params.__struct_fields__:
            known = name in _PASSED_ON or name in _HANDLED_HERE or name.startswith("_")
            if not known and getattr(params, name) != getattr(default, name):
                raise NotImplementedError(f"SamplingParams.{name} is not supported. Leave it at its default.")
        listed = {name: token_ids(name, getattr(params, name) or (), d_vocab) for name in _MOST_LISTED}
        for name, most in _MOST_LISTED.items():
            # Stop tokens reach vLLM only so that `min_tokens` can mask them.
            if len(listed[name]) > most and (name != "stop_token_ids" or params.min_tokens):
                raise ValueError(f"SamplingParams.{name} can hold {most} tokens. For more, use logits_processors.")
        biases = [finite("logit_bias", bias) for bias in (params.logit_bias or {}).values()]
        options = {
            **{name: finite(name, getattr(params, name)) for name in _REAL_OPTIONS},
            **{name: whole(name, getattr(params, name)) for name in ("top_k", "min_tokens")},
            "logit_bias": dict(zip(listed["logit_bias"], biases, strict=True)) or None,
            "allowed_token_ids": None if params.allowed_token_ids is None else listed["allowed_token_ids"],
        }
        n_new = None if params.max_tokens is None else whole("max_tokens", params.max_tokens, 1)
        counts = n_new, whole("n", params.n, 1), _seed(params.seed)
        return cls(*counts, not params.ignore_eos, _strings(params.stop), options, frozenset(listed["stop_token_ids"]))

    @classmethod
    def _of_arguments(cls, given: SamplingArguments) -> "Sampling":
        temperature, frequency, repetition = (
            finite(name, getattr(given, name)) for name in ("temperature", "freq_penalty", "repetition_penalty")
        )
        top_p = 1.0 if given.top_p is None else finite("top_p", given.top_p)
        rules = [
            (temperature >= 0, "temperature cannot be negative"),
            (0 < top_p <= 1, "top_p must be above 0 and at most 1"),
            (frequency >= 0, "freq_penalty cannot be negative"),
            (repetition > 0, "repetition_penalty must be above 0"),
        ]
        for holds, rule in rules:
            if not holds:
                raise ValueError(f"{rule}.")
        options = {
            "temperature": temperature if given.do_sample else 0.0,
            "top_k": 0 if given.top_k is None else whole("top_k", given.top_k, 1),
            "top_p": top_p,
        }
        penalties = {}
        if frequency:
            # vLLM's own counts only generated tokens, and acts before the temperature.
            penalties = {"frequency": frequency * (temperature or 1.0), "repetition": repetition}
        else:
            options["repetition_penalty"] = repetition
        # The limit that SamplingParams has too. Far beyond it, the rows alone would fill the host's memory.
        n_samples = whole("n", given.n, 1, envs.VLLM_MAX_N_SEQUENCES)
        counts = whole("max_new_tokens", given.max_new_tokens, 1), n_samples, _seed(given.seed)
        return cls(*counts, given.stop_at_eos, _strings(given.stop_strings), options, penalties=penalties)

    def seeds(self, n_rows: int) -> Sequence[int | None]:
        """With `seed`, a prompt's samples do not depend on its neighbours. Without, they follow torch's generator."""
        if not self.options["temperature"]:
            return [None] * n_rows
        if self.seed is None:
            return torch.randint(2**62, (n_rows,), device="cpu").tolist()
        # vLLM takes 63 bits, and reads -1 as no seed.
        return [(self.seed + row % self.n) % 2**63 for row in range(n_rows)]

    def penalise(self, tokens: list[int], logits: torch.Tensor) -> torch.Tensor:
        counts = torch.bincount(torch.tensor(tokens, device=logits.device), minlength=len(logits))
        repetition = self.penalties["repetition"]
        lowered = torch.where(logits > 0, logits / repetition, logits * repetition)
        return torch.where(counts > 0, lowered, logits) - self.penalties["frequency"] * counts


def _seed(given: Any) -> int | None:
    return None if given is None else whole("seed", given)


def _strings(given: Any) -> tuple[str, ...]:
    strings = () if given is None else tuple(given) if isinstance(given, list | tuple | set) else (given,)
    if not all(isinstance(string, str) and string for string in strings):
        raise ValueError(f"A stop string must be text and cannot be empty: {given!r}. For ids, use eos_token_id.")
    return strings
