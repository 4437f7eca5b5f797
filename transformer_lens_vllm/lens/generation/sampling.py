"""How a generation samples and when it stops, from TransformerLens' arguments or from vLLM's SamplingParams."""

import json
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from typing import TYPE_CHECKING, Any

import msgspec
import torch

from ..._utils.checks import check_int, finite, token_ids
from ...protocol.model_info import ModelInfo
from ...protocol.spec import MOST_LISTED, Penalties, SamplerSpec, StructuredOutputs
from ...protocol.validation import raise_first

if TYPE_CHECKING:
    from vllm import SamplingParams


_REAL_OPTIONS = ("temperature", "top_p", "min_p", "presence_penalty", "frequency_penalty", "repetition_penalty")
_LOGPROBS = ("logprobs", "prompt_logprobs")
_PASSED_ON = (
    *_REAL_OPTIONS,
    "top_k",
    "min_tokens",
    "logit_bias",
    "allowed_token_ids",
    "structured_outputs",
    *_LOGPROBS,
)
_HANDLED_HERE = ("n", "seed", "max_tokens", "stop", "stop_token_ids", "ignore_eos", "output_text_buffer_length")
# Half of the room for stop tokens is kept for the model's own.
_MOST_LISTED = {
    "allowed_token_ids": MOST_LISTED["allowed_token_ids"],
    "logit_bias": MOST_LISTED["logit_bias"],
    "stop_token_ids": MOST_LISTED["stop_tokens"] // 2,
}


@dataclass(frozen=True)
class SamplingArguments:
    """TransformerLens' arguments, with its defaults, and those that we add."""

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
    logprobs: int | None = None
    structured_outputs: Mapping[str, Any] | None = None


@dataclass(frozen=True)
class Sampling:
    """A generation's checked settings, from either kind of arguments."""

    # None: until the context is full.
    max_new_tokens: int | None
    n: int
    seed: int | None
    stop_at_eos: bool
    stop_strings: tuple[str, ...]
    sampler: SamplerSpec
    stop_tokens: frozenset[int] = frozenset()
    # Where TransformerLens' frequency penalty is on, both of its penalties are applied before the sampler.
    penalties: Penalties | None = None

    @classmethod
    def of(cls, arguments: SamplingArguments, params: "SamplingParams | None", info: ModelInfo) -> "Sampling":
        if params is None:
            return cls._of_arguments(arguments, info.limits.samples)
        given = [each.name for each in fields(arguments) if getattr(arguments, each.name) != each.default]
        if given:
            raise ValueError(f"Pass `{given[0]}` or `sampling_params`, not both.")
        # Whoever has made one has imported vLLM, which this module must work without.
        if not isinstance(params, getattr(sys.modules.get("vllm"), "SamplingParams", ())):
            raise TypeError(f"sampling_params must be one vllm.SamplingParams, not a {type(params).__name__}.")
        return cls._of_params(params, info.d_vocab)

    @classmethod
    def _of_params(cls, params: "SamplingParams", d_vocab: int) -> "Sampling":
        default = type(params)(prompt_logprobs=params.prompt_logprobs)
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
        options: dict[str, Any] = {
            **{name: finite(name, getattr(params, name)) for name in _REAL_OPTIONS},
            **{name: check_int(name, getattr(params, name)) for name in ("top_k", "min_tokens")},
            "logit_bias": dict(zip(listed["logit_bias"], biases, strict=True)) or None,
            "allowed_token_ids": None if params.allowed_token_ids is None else listed["allowed_token_ids"],
            "structured_outputs": _structured_outputs(params.structured_outputs and vars(params.structured_outputs)),
            **{name: _optional_int(name, getattr(params, name), 0) for name in _LOGPROBS},
        }
        return cls(
            max_new_tokens=_optional_int("max_tokens", params.max_tokens, 1),
            n=check_int("n", params.n, 1),
            seed=_optional_int("seed", params.seed),
            stop_at_eos=not params.ignore_eos,
            stop_strings=_strings(params.stop),
            sampler=SamplerSpec(**options),
            stop_tokens=frozenset(listed["stop_token_ids"]),
        )

    @classmethod
    def _of_arguments(cls, given: SamplingArguments, most_samples: int) -> "Sampling":
        temperature = finite("temperature", given.temperature)
        frequency = finite("freq_penalty", given.freq_penalty)
        repetition = finite("repetition_penalty", given.repetition_penalty)
        top_p = 1.0 if given.top_p is None else finite("top_p", given.top_p)
        problems = [
            (temperature < 0, "temperature cannot be negative."),
            (not 0 < top_p <= 1, "top_p must be above 0 and at most 1."),
            (frequency < 0, "freq_penalty cannot be negative."),
            (repetition <= 0, "repetition_penalty must be above 0."),
        ]
        raise_first(problems)
        sampler = SamplerSpec(
            temperature=temperature if given.do_sample else 0.0,
            top_k=_optional_int("top_k", given.top_k, 1) or 0,
            top_p=top_p,
            repetition_penalty=1.0 if frequency else repetition,
            structured_outputs=_structured_outputs(given.structured_outputs),
            logprobs=_optional_int("logprobs", given.logprobs, 0),
        )
        # vLLM's own frequency penalty counts only generated tokens, and acts before the temperature.
        penalties = Penalties(frequency * (sampler.temperature or 1.0), repetition) if frequency else None
        return cls(
            max_new_tokens=check_int("max_new_tokens", given.max_new_tokens, 1),
            # The limit that SamplingParams has too. Far beyond it, the rows alone would fill the host's memory.
            n=check_int("n", given.n, 1, most_samples),
            seed=_optional_int("seed", given.seed),
            stop_at_eos=given.stop_at_eos,
            stop_strings=_strings(given.stop_strings),
            sampler=sampler,
            penalties=penalties,
        )

    def seeds(self, n_rows: int) -> list[int | None]:
        """With `seed`, a prompt's samples do not depend on its neighbours. Without, they follow torch's generator."""
        if not self.sampler.temperature:
            return [None] * n_rows
        if self.seed is None:
            return torch.randint(2**62, (n_rows,), device="cpu").tolist()
        # vLLM takes 63 bits, and reads -1 as no seed.
        return [(self.seed + row % self.n) % 2**63 for row in range(n_rows)]


def _structured_outputs(given: Mapping[str, Any] | None) -> StructuredOutputs | None:
    if given is None:
        return None
    if not isinstance(given, Mapping):
        raise TypeError(f"`structured_outputs` is a dict, such as {{'regex': '[0-9]+'}}, not {given!r}.")
    options = {name: value for name, value in given.items() if not name.startswith("_") and value is not None}
    if isinstance(options.get("json"), dict):
        options["json"] = json.dumps(options["json"])
    try:
        return msgspec.convert(options, StructuredOutputs)
    except msgspec.ValidationError as error:
        raise ValueError(f"`structured_outputs` takes the fields of vLLM's StructuredOutputsParams. {error}") from None


def _optional_int(name: str, given: int | None, least: int | None = None) -> int | None:
    return None if given is None else check_int(name, given, least)


def _strings(given: str | Sequence[str] | None) -> tuple[str, ...]:
    if given is None:
        return ()
    strings = tuple(given) if isinstance(given, list | tuple | set) else (given,)
    if not all(isinstance(string, str) and string for string in strings):
        raise ValueError(f"A stop string must be text and cannot be empty: {given!r}. For ids, use eos_token_id.")
    return strings
