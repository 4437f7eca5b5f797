"""One call as plain data, and the checks that it must pass before it runs."""

import math
from collections.abc import Iterable, Iterator
from itertools import chain
from typing import Literal

import torch
from jaxtyping import Float
from msgspec import Struct
from msgspec.structs import astuple
from torch import Tensor

from .model_info import ModelInfo
from .ops import CallbackOp, EditOp, Positions, Write
from .padding import Padding
from .sites import LOGITS, has_key_axis

# Model Runner V2 keeps these in tables of a fixed width, and dies of a longer list.
MOST_LISTED = {"allowed_token_ids": 1024, "logit_bias": 1024, "stop_tokens": 128}


class Capture(Struct, frozen=True):
    """Keep each prompt's `positions` at `sites`. `unembed.hook_out` gives logits before any cap or scale."""

    sites: list[str]
    positions: list[Positions]
    # Where each prompt's positions lie in a `[batch, pos, ...]` result. None packs them as `[token, ...]`.
    padding: Padding | None
    device: str = "cpu"
    # "mean" makes one vector of each packed prompt. "loss" makes the loss at each position of all the logits.
    reduction: Literal["mean", "loss"] | None = None
    # The part of the vocabulary that logits are wanted for; None for all.
    logit_tokens: list[int] | None = None
    # Whether each `TokenEvent` carries these sites at its own position.
    streamed: bool = False


class SamplerSpec(Struct, frozen=True, kw_only=True):
    """How the next token is chosen. The fields mean what they do in vLLM's `SamplingParams`."""

    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0
    min_p: float = 0.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    min_tokens: int = 0
    logit_bias: dict[int, float] | None = None
    allowed_token_ids: list[int] | None = None


class Penalties(Struct, frozen=True):
    """TransformerLens' penalties, which count the prompt's tokens too."""

    frequency: float
    repetition: float


class GenerationSpec(Struct, frozen=True, kw_only=True):
    """How prompts are continued, and when each stops. Captures are cut back to the positions that ran."""

    max_new_tokens: int
    sampler: SamplerSpec
    # One for each prompt.
    seeds: list[int | None]
    stop_tokens: frozenset[int] = frozenset()
    stop_strings: tuple[str, ...] = ()
    penalties: Penalties | None = None
    # Prompt -> the number of its `LogitsCallback`.
    logits_callbacks: dict[int, int] = {}
    # The number of a `StopCallback`.
    stop_callback: int | None = None
    # Whether the job's handle has events.
    streams: bool = False


class JobSpec(Struct, frozen=True, kw_only=True):
    """All that a backend is told of one call. Python functions go beside it, and it names them by number."""

    prompts: list[list[int]]
    # Patterns lay each prompt's keys out as this does.
    padding: Padding
    writes: dict[str, list[Write]] = {}
    tensors: list[Float[Tensor, "rows places *features"]] = []
    captures: list[Capture] = []
    generation: GenerationSpec | None = None
    # Prompt -> its LoRA adapter's folder, or name on the Hub.
    loras: dict[int, str] = {}
    centre_logits: bool = False
    # Masked scores are the least finite number, or else -inf.
    finite_mask: bool = True
    # Whether blocks above the last site that is watched may be skipped.
    early_exit: bool = True

    @property
    def n_new(self) -> int:
        """The most tokens that each prompt may generate."""
        return self.generation.max_new_tokens if self.generation else 0

    def hooked_sites(self) -> set[str]:
        """The sites that have a Python hook."""
        return {site for site, writes in self.writes.items() if any(isinstance(each, CallbackOp) for each in writes)}

    def validate(self, info: ModelInfo, n_callbacks: int = 0) -> None:
        """Raise ValueError unless this model can run the job as it stands. Ranks trust what has passed."""
        for problem in chain(
            _prompt_problems(self, info),
            _generation_problems(self, info, n_callbacks),
            _write_problems(self, info, n_callbacks),
            _capture_problems(self, info),
        ):
            raise ValueError(f"This job cannot run: {problem}.")


def _prompt_problems(spec: JobSpec, info: ModelInfo) -> Iterator[str]:
    lengths = list(map(len, spec.prompts))
    if not lengths or not all(lengths):
        yield "it needs at least one prompt, and each prompt a token"
    if max(lengths) + spec.n_new > info.limits.n_ctx:
        yield f"a prompt would pass the context limit of {info.limits.n_ctx}"
    if not _are_tokens(chain.from_iterable(spec.prompts), info):
        yield f"a prompt holds an id outside 0 to {info.d_vocab - 1}"
    if not spec.padding.holds(lengths):
        yield "its padding does not fit its prompts"
    if not _are_indices(spec.loras, len(lengths)):
        yield "a LoRA adapter is given for a prompt that it does not have"


def _generation_problems(spec: JobSpec, info: ModelInfo, n_callbacks: int) -> Iterator[str]:
    if (generation := spec.generation) is None:
        return
    sampler, n_prompts = generation.sampler, len(spec.prompts)
    if generation.max_new_tokens < 1:
        yield "max_new_tokens must be at least 1"
    if len(generation.seeds) != n_prompts or not _are_indices(filter(None, generation.seeds), 2**63):
        yield "each prompt needs a seed from 0 to 2**63 - 1, or None"
    numbers = [
        *astuple(sampler),
        *(sampler.logit_bias or {}).values(),
        *astuple(generation.penalties or Penalties(0, 1)),
    ]
    if not all(math.isfinite(each) for each in numbers if isinstance(each, float)) or sampler.temperature < 0:
        yield "the sampler's numbers must be finite, and its temperature not negative"
    listed = {
        "logit_bias": sampler.logit_bias,
        "allowed_token_ids": sampler.allowed_token_ids,
        "stop_tokens": generation.stop_tokens,
    }
    for name, tokens in listed.items():
        if not _are_tokens(tokens or (), info):
            yield f"{name} holds an id outside 0 to {info.d_vocab - 1}"
        # Stop tokens reach the sampler only so that `min_tokens` can mask them.
        if len(tokens or ()) > MOST_LISTED[name] and (name != "stop_tokens" or sampler.min_tokens):
            yield f"{name} can hold {MOST_LISTED[name]} tokens"
    if not all(generation.stop_strings):
        yield "a stop string is empty"
    named = [each for each in (generation.stop_callback, *generation.logits_callbacks.values()) if each is not None]
    if not (_are_indices(named, n_callbacks) and _are_indices(generation.logits_callbacks, n_prompts)):
        yield "its generation names a callback or a prompt that it does not have"


def _write_problems(spec: JobSpec, info: ModelInfo, n_callbacks: int) -> Iterator[str]:
    if not all(x.dim() >= 2 and x.dtype == torch.float32 and x.is_cpu for x in spec.tensors):
        yield "its tensors must be `[rows, places, *features]`, in float32 on the CPU"
    for site, writes in spec.writes.items():
        if site not in info.sites:
            yield f"this model has no site {site!r}"
        shape = info.sites[site].token_shape(site, spec.padding.width + spec.n_new)
        for write in writes:
            if isinstance(write, CallbackOp):
                if not 0 <= write.callback < n_callbacks:
                    yield f"it has no callback {write.callback}, which {site} names"
            elif not info.sites[site].writable:
                yield f"{site} can be read and not written"
            elif not _edit_fits(write, spec, shape):
                yield f"an edit at {site} names a prompt, position, feature or value that is not there"


def _edit_fits(edit: EditOp, spec: JobSpec, shape: tuple[int, ...]) -> bool:
    lengths, index = spec.padding.lengths, edit.feature_index
    prompts = edit.prompts or ()
    if not (0 <= edit.value < len(spec.tensors) and edit.positions.is_sound() and len(index) <= len(shape)):
        return False
    if not _are_indices(prompts, len(lengths)) or len(set(prompts)) < len(prompts):
        return False
    n_rows, n_places, *features = spec.tensors[edit.value].shape
    last_place = 0
    if n_places != 1:
        longest = max(map(lengths.__getitem__, prompts or range(len(lengths))))
        last_place = max(edit.positions.within(0, longest + spec.n_new)[1][-1:], default=0)
    return (
        0 <= edit.row < n_rows
        and 0 <= edit.offset < n_places - last_place
        and all(0 <= each < size for each, size in zip(index, shape, strict=False))
        and len(features) == len(shape) - len(index)
        and all(size in (1, full) for size, full in zip(features, shape[len(index) :], strict=True))
    )


def _capture_problems(spec: JobSpec, info: ModelInfo) -> Iterator[str]:
    ends = [length + spec.n_new for length in spec.padding.lengths]
    for capture in spec.captures:
        sites, positions = capture.sites, capture.positions
        if unknown := [site for site in sites if site not in info.sites and site != LOGITS]:
            yield f"this model has no site {unknown[0]!r}"
        if len(positions) != len(ends) or not all(
            each.is_sound() and (each.stop <= end or not each) for each, end in zip(positions, ends, strict=True)
        ):
            yield "a capture must name positions that exist, for each prompt"
        lengths = list(map(len, positions))
        if capture.padding is None:
            if spec.generation or capture.reduction == "loss" or any(map(has_key_axis, sites)):
                yield "a generation, a loss and a pattern need a capture with padding"
        elif not capture.padding.holds(lengths):
            yield "a capture's padding does not fit its positions"
        if spec.generation and (capture.reduction or any(each.picks for each in positions)):
            yield "a generation captures ranges of positions, and reduces none"
        if capture.reduction == "mean" and (capture.padding or not all(lengths)):
            yield "a mean needs a packed capture with a position of each prompt"
        is_whole = lengths == ends and not any(each.picks for each in positions)
        if capture.reduction == "loss" and (sites != [LOGITS] or capture.logit_tokens or not is_whole):
            yield "a loss needs all the logits, and no other site"
        if capture.streamed and not (is_whole and spec.generation and spec.generation.streams):
            yield "a streamed capture needs every position of a generation that streams"
        if capture.logit_tokens is not None and not (LOGITS in sites and _are_tokens(capture.logit_tokens, info)):
            yield f"logit_tokens needs a capture of {LOGITS}, and ids from 0 to {info.d_vocab - 1}"


def _are_tokens(tokens: Iterable[int], info: ModelInfo) -> bool:
    return _are_indices(tokens, info.d_vocab)


def _are_indices(numbers: Iterable[int], size: int) -> bool:
    numbers = list(numbers)
    return not numbers or (min(numbers) >= 0 and max(numbers) < size)
