"""One call as plain data: its spec, and the plan in which the ranks get that."""

from itertools import accumulate
from typing import Any, Literal, Self

import numpy as np
from jaxtyping import Float
from msgspec import Struct
from msgspec.structs import replace
from torch import Tensor

from .images import TilePlace
from .model_info import ModelInfo
from .ops import UNBOUNDED, CallbackOp, Positions, Write, lengths_of
from .pooling import COUNTS, RunningPool, pooled_dtype
from .readouts import ReadoutOp
from .sites import FINAL, LOGITS, SAMPLER, depth_of, has_key_axis
from .tokens import Padding

# Model Runner V2 keeps these in tables of a fixed width, and dies of a longer list.
MOST_LISTED = {"allowed_token_ids": 1024, "logit_bias": 1024, "stop_tokens": 128}
LOGIT_BYTES = 4
SLOPES = "slopes"


# A job may have 100,000 of these, which the garbage collector need not walk.
class Prompt(Struct, frozen=True, array_like=True, gc=False):
    """What the model is given for one row of a batch, with no padding."""

    tokens: list[int]


class Targets(Struct, frozen=True):
    """Tokens to score, each with the row of a packed capture whose logits predict it."""

    rows: list[int]
    tokens: list[int]


class Capture(Struct, frozen=True):
    """Keep each prompt's `positions` at `sites`. `unembed.hook_out` gives logits before any cap or scale."""

    sites: list[str]
    positions: list[Positions]
    # Where each prompt's positions lie in a `[batch, pos, ...]` result. None packs them as `[token, ...]`.
    padding: Padding | None
    device: str = "cpu"
    # "mean" and "max" make one vector of each packed prompt. "loss" makes the loss at each position of all the logits.
    # "log_probs" makes one number of each of `targets`.
    reduction: Literal["mean", "max", "loss", "log_probs"] | None = None
    # The part of the vocabulary that logits are wanted for; None for all.
    logit_tokens: list[int] | None = None
    # Whether each `TokenEvent` carries these sites at its own position.
    streamed: bool = False
    # With one, there is one site, and the result has the readout's parts in its place.
    readout: ReadoutOp | None = None
    targets: Targets | None = None
    # With one, the result is the buffers of its totals.
    running: RunningPool | None = None
    # With "loss" or "log_probs": whether the result also has `SLOPES`, each number's gradient at its final state.
    with_slopes: bool = False

    def model_sites(self) -> list[str]:
        """Ranks make no logits, so the final state is read in their place, and unembedded afterwards."""
        return list(dict.fromkeys(FINAL if site == LOGITS else site for site in self.sites))

    def gives_scores(self) -> bool:
        """Whether its result is a number for each token that is predicted."""
        return self.reduction in ("loss", "log_probs")

    def n_rows(self) -> int:
        """Of each of its buffers."""
        if self.running:
            return len(self.positions) * self.running.depth
        if self.padding:
            return len(self.positions) * self.padding.width
        return sum(lengths_of(self.positions))

    def first_rows(self) -> list[int]:
        """Where each prompt starts in its buffers."""
        if self.padding:
            return self.padding.first_rows()
        return list(accumulate(lengths_of(self.positions[:-1]), initial=0))

    def row_contents(self, info: ModelInfo, n_keys: int) -> dict[str, tuple[tuple[int, ...], str]]:
        """The shape and dtype of one row of each buffer, by site or by the part of its readout."""
        contents = {}
        if self.readout:
            contents = self.readout.parts(info.sites[self.sites[0]].shape)
        else:
            for site in self.model_sites():
                contents[site] = (info.sites[site].token_shape(site, n_keys), info.sites[site].dtype)
        if self.running and contents:
            kind = self.running.kind
            contents = {name: (shape, pooled_dtype(kind, dtype)) for name, (shape, dtype) in contents.items()}
            if self.running.depth > 1:
                contents[COUNTS] = ((), "int64")
        return contents

    def row_logit_bytes(self, info: ModelInfo) -> int:
        """What the logits of one row take, which are made once the buffers are full."""
        if LOGITS not in self.sites or self.gives_scores():
            return 0
        return len(self.logit_tokens or range(info.d_vocab)) * LOGIT_BYTES


class StructuredOutputs(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """A grammar that the new tokens must follow, as in vLLM's `StructuredOutputsParams`. JSON is given as text."""

    json: str | None = None
    regex: str | None = None
    choice: list[str] | None = None
    grammar: str | None = None
    json_object: bool | None = None
    structural_tag: str | None = None
    disable_any_whitespace: bool = False
    disable_additional_properties: bool = False
    whitespace_pattern: str | None = None
    # With a reasoning parser, the grammar holds from the end of the model's reasoning.
    reasoning_ended: bool | None = None
    reasoning_parser_kwargs: dict[str, Any] | None = None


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
    structured_outputs: StructuredOutputs | None = None
    # How many of the likeliest tokens are reported beside each new token, and each of the prompt's.
    logprobs: int | None = None
    prompt_logprobs: int | None = None


class Penalties(Struct, frozen=True):
    """TransformerLens' penalties, which count the prompt's tokens too."""

    frequency: float
    repetition: float


class StopRule(Struct, frozen=True):
    """A reply ends with its first token at which a readout is `above` this, for output `index` or for any.

    `capture` is the number of that readout's, which keeps every generated position on the CPU.
    """

    capture: int
    above: float
    index: int | None = None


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
    stop_when: StopRule | None = None
    # Whether the job's handle has events.
    streams: bool = False
    # Whether each event waits until the captures can be read up to its position, as it does for a streamed one.
    flushes: bool = False

    def stop_reason(
        self, token: int, n_tokens: int, ends_a_string: bool
    ) -> Literal["stop_token", "stop_string", "length"] | None:
        """Why a reply ends with `token`, if it does. It has `n_tokens` with that one."""
        if n_tokens > self.sampler.min_tokens:
            if token in self.stop_tokens:
                return "stop_token"
            if ends_a_string:
                return "stop_string"
        if n_tokens == self.max_new_tokens:
            return "length"
        return None


class JobSpec(Struct, frozen=True, kw_only=True):
    """All that a backend is told of one call. Python functions go beside it, and it names them by number."""

    prompts: list[Prompt]
    # Patterns lay each prompt's keys out as this does.
    padding: Padding
    writes: dict[str, list[Write]] = {}
    tensors: list[Float[Tensor, "rows places *features"]] = []
    captures: list[Capture] = []
    generation: GenerationSpec | None = None
    # Prompt -> its LoRA adapter's folder, or name on the Hub.
    loras: dict[int, str] = {}
    # Prompt -> where its images lie, in order. Their features are among the writes.
    tiles: dict[int, list[TilePlace]] = {}
    # Whether a tile's tokens attend to its later ones too.
    tiles_are_two_way: bool = False
    centre_logits: bool = False
    # Masked scores are the least finite number, or else -inf.
    finite_mask: bool = True
    # Whether blocks above the last site that is watched may be skipped.
    early_exit: bool = True
    # That of the `WeightUpdate` for which the writes were made. None runs on any weights.
    weights_epoch: int | None = 0
    # Jobs whose salts differ share no cached prefixes.
    cache_salt: str | None = None
    # Jobs of one group start in order, and groups take turns. A job with a group leaves room for other groups.
    group: int | None = None
    # Whose group it is, where there are several owners. They take turns, and leave room for each other, too.
    owner: str | None = None
    # Whether a forward pass with Python hooks takes the direct lane if it can, where a group's job pauses for them.
    prefers_pauses: bool = False
    # The rest is for forward passes alone. Blocks below this one are skipped, so a write must set its input.
    first_layer: int = 0
    # What the position embeddings are given, in place of each prompt's 0, 1, 2.
    position_ids: list[list[int]] | None = None
    # Whether callbacks get rows under autograd, as their answers then are. Captures never are.
    gradients: bool = False
    # Whether the backward pass runs each block again, to save memory. None: where memory is short.
    recompute: bool | None = None
    # Whether the blocks below its lowest callback run as the others do, so that no further hook would change a bit.
    graph_throughout: bool = False

    @property
    def n_new(self) -> int:
        """The most tokens that each prompt may generate."""
        return self.generation.max_new_tokens if self.generation else 0

    @property
    def n_keys(self) -> int:
        """The width of the rows in which attention scores and patterns lay out each prompt's keys."""
        return self.padding.width + self.n_new

    @property
    def two_way_tiles(self) -> dict[int, list[TilePlace]]:
        """Up to the end of its last one, such a prompt must run in one step, with nothing from the prefix cache."""
        return self.tiles if self.tiles_are_two_way else {}

    def runs_last_token(self) -> bool:
        """Whether a capture has a row for the last token of a generation, which would else never run."""
        n_new = self.n_new
        for capture in self.captures:
            for positions, length in zip(capture.positions, self.padding.lengths, strict=True):
                if positions.stop == length + n_new:
                    return True
        return False

    def hooked_sites(self) -> set[str]:
        """The model's sites that have a Python hook."""
        hooked = set()
        for site, writes in self.writes.items():
            if site != SAMPLER and any(isinstance(write, CallbackOp) for write in writes):
                hooked.add(site)
        return hooked

    def captured_sites(self) -> set[str]:
        return {site for capture in self.captures for site in capture.model_sites()}

    def sites(self) -> set[str]:
        """The model's sites that are written or captured."""
        return self.captured_sites() | (self.writes.keys() - {SAMPLER})

    def first_captured(self) -> list[int]:
        """For each prompt, the first position that any capture keeps."""
        starts = [[UNBOUNDED] * len(self.padding.lengths)]
        for capture in self.captures:
            start_of = {each: each.start if each else UNBOUNDED for each in set(capture.positions)}
            starts.append(list(map(start_of.__getitem__, capture.positions)))
        return np.min(starts, axis=0).tolist()

    def first_needed(self) -> list[int]:
        """For each prompt, the first position that must run even if the prefix cache holds it."""
        if self.hooked_sites() or any(map(has_key_axis, self.sites())):
            return [0] * len(self.padding.lengths)
        needed = self.first_captured()
        for prompt in self.two_way_tiles:
            needed[prompt] = 0
        return needed


class Piece(Struct, frozen=True):
    """The prompts of one pass of the direct lane.

    Where they share work, each is the same as its source at the positions before its start, and in the blocks below
    `first_layer`. A source comes earlier in the piece, or is the prompt itself. A piece that `follows` has its sources
    in its lead, the last piece that does not, and has their tokens.
    """

    prompts: list[int]
    sources: list[int] = []
    starts: list[int] = []
    first_layer: int = 0
    follows: bool = False
    # Of a lead. Kernels multiply later values by zero, so a source's edit that overflows would spoil the positions that
    # others take from it. The pass then fails, and the plan's last pieces, which share nothing, replace the rest.
    checks_overflow: bool = False
    # For the boot check, in place of the plan's.
    depth: int | None = None


class RankPlan(Struct, kw_only=True):
    """A job's spec, with what the engine has decided for it. vLLM's requests carry only its id and a prompt's index."""

    spec: JobSpec
    # For each capture, the row of its buffers at which each prompt starts.
    first_rows: list[list[int]]
    id: int = 0
    # Blocks from this one on need not run.
    depth: int | None = None
    is_direct: bool = False
    # In the direct lane: its passes, and vLLM's id of each prompt's adapter, or 0.
    pieces: list[Piece] = []
    lora_ids: list[int] = []
    # With gradients, the blocks below this one run without.
    graph_from: int = 0
    # The callbacks for whose answers a pass is set aside, so that other steps can run.
    pausing: frozenset[int] = frozenset()
    # Whether a rank may record a CUDA graph for it, during which nobody in its process may wait for the whole device.
    may_record: bool = False
    takes_drafts: bool = False
    # For the boot check: whether to take no CUDA graph, and whether to look for kernels that have no backward.
    eager: bool = False
    watches_kernels: bool = False

    @classmethod
    def of(cls, spec: JobSpec, n_layers: int, is_direct: bool = False) -> Self:
        return cls(
            spec=_for_ranks(spec, is_direct),
            first_rows=[capture.first_rows() for capture in spec.captures],
            depth=depth_needed(spec, n_layers),
            is_direct=is_direct,
        )


def _for_ranks(spec: JobSpec, is_direct: bool) -> JobSpec:
    """Without what the engine alone reads, since it may travel to every rank."""
    captures = [
        Capture(each.model_sites(), each.positions, None, readout=each.readout, running=each.running)
        for each in spec.captures
    ]
    generation = None
    if spec.generation:
        generation = GenerationSpec(max_new_tokens=spec.n_new, sampler=SamplerSpec(), seeds=[])
    return replace(
        spec,
        # The scheduler brings the tokens of its jobs.
        prompts=spec.prompts if is_direct else [],
        # These go beside the plan, which a rank's last step still holds when the job is closed.
        tensors=[],
        captures=captures,
        generation=generation,
        loras={},
        centre_logits=False,
        early_exit=False,
    )


def depth_needed(spec: JobSpec, n_layers: int) -> int | None:
    """How many blocks must run; None if the whole model must."""
    if spec.generation or not spec.early_exit:
        return None
    deepest = 0
    for site in spec.hooked_sites() | spec.captured_sites():
        depth = depth_of(site, n_layers)
        if depth is None:
            return None
        deepest = max(deepest, depth)
    return deepest
