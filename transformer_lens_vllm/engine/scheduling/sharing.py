"""Planning a direct job so that prompts which agree up to some layer and position are computed once up to there.

An edit at a layer and a position changes nothing below the one or before the other. So of prompts with the same tokens,
one is the base, and each other runs from the layer and the position at which it leaves that. The bases in turn are
sorted, and each runs from the position at which it leaves the one before.
"""

from collections import Counter
from dataclasses import dataclass, field
from itertools import accumulate, compress, count
from operator import attrgetter, ne
from typing import NamedTuple, Self

import numpy as np

from ..._utils.tensors import dtype_named
from ...protocol.model_info import DirectSupport, ModelInfo
from ...protocol.ops import EditOp, is_mask
from ...protocol.sites import has_key_axis, layer_of
from ...protocol.spec import JobSpec, Piece, depth_needed

# A plan must cost at most this share of running every prompt whole.
_MOST_COST = 0.8
# A sweep has no other way to save work, where other jobs may have the prefix cache.
_MOST_COST_OF_A_SWEEP = 0.97
# While the host launches a block, a GPU runs this many tokens times the square of the stream's width.
_LAUNCH_WORK = 1000 * 4096**2
_FLOAT32_COST = 12
_GPU_PASS_TOKENS = (256, 2048)
_CPU_PASS_TOKENS = 16
# On a busy host, launching is not hidden below this many times as many tokens. A pass that small takes in another
# layer's prompts, if their blocks grow by at most the second number.
_BUSY_HOST = 3
_LITTLE_MORE = 1 / 8
# Of a recurrent layer in plain torch.
_RECURRENCE_COST = 2
# For each token of a step. That is less than one block makes of it.
_KEPT_VECTORS = 16
_LEAST_KEPT_BYTES = 2**28
# Other direct jobs wait for these.
_STEPS_AFTER_A_LEAD = 8


@dataclass(frozen=True)
class Budget:
    """What a plan knows of an engine."""

    n_layers: int
    step_tokens: int
    # A pass of fewer tokens takes as long as one of this many.
    pass_tokens: int
    # What a rank may keep of a piece for those that follow it. Half as much may go to the keys that one layer reads.
    kept_bytes: int
    # Of one token, between two blocks.
    stream_bytes: int
    # How many times as long the same work takes in the direct lane as in the scheduler.
    handicap: float

    @classmethod
    def of(cls, info: ModelInfo, support: DirectSupport) -> Self:
        itemsize = dtype_named(info.dtype).itemsize
        n_stages = 1 + max(rank.pp_rank for rank in info.ranks)
        pass_tokens = _CPU_PASS_TOKENS
        # The scheduler keeps most stages busy, and this lane one.
        handicap = max(n_stages / 2, 1)
        if info.device != "cpu":
            width = info.d_model**2 * n_stages / len(info.ranks)
            hidden = _LAUNCH_WORK / width / (_FLOAT32_COST if info.dtype == "float32" else 1)
            pass_tokens = int(np.clip(hidden, *_GPU_PASS_TOKENS))
            handicap *= _RECURRENCE_COST if support.is_slower else 1
        step_tokens = info.limits.step_tokens
        kept_bytes = max(_KEPT_VECTORS * info.d_model * itemsize * step_tokens, _LEAST_KEPT_BYTES)
        # Many models carry the stream in two halves.
        return cls(info.n_layers, step_tokens, pass_tokens, kept_bytes, 2 * info.d_model * itemsize, handicap)


class _Edit(NamedTuple):
    """An edit that not every prompt has, from where it first acts."""

    layer: int
    position: int
    # Its place among the job's writes, and which value it reads.
    write: int
    value: int


class _Member(NamedTuple):
    """A prompt that is the same as `source` in the blocks below `layer`, and at the positions before `start`."""

    prompt: int
    source: int
    layer: int
    start: int
    length: int


class _Family(NamedTuple):
    """Prompts with the same tokens."""

    base: int
    others: list[_Member]

    def n_rows(self) -> int:
        """Of the others."""
        return sum(each.length - each.start for each in self.others)


@dataclass
class _Draft:
    """A piece that is being filled."""

    first_layer: int
    most_rows: int
    most_keys: int
    # Attention lays out the keys of each prompt at the width of the longest.
    width: int
    members: list[_Member] = field(default_factory=list)
    n_rows: int = 0
    n_running: int = 0
    # It takes all the prompts that start up to this many blocks after its first.
    reach: int = 0

    def has_room(self, member: _Member) -> bool:
        n_keys = (self.n_running + 1) * max(self.width, member.length)
        return self.n_rows + member.length - member.start <= self.most_rows and n_keys <= self.most_keys

    def add(self, member: _Member) -> None:
        self.members.append(member)
        if member.start < member.length:
            self.n_rows += member.length - member.start
            self.n_running += 1
            self.width = max(self.width, member.length)

    def piece(self, follows: bool, checks_overflow: bool) -> Piece:
        prompts, sources, _, starts, _ = map(list, zip(*self.members, strict=True))
        return Piece(prompts, sources, starts, self.first_layer, follows, checks_overflow)


class Plan(NamedTuple):
    """A job's pieces, and what they save."""

    pieces: list[Piece]
    # In tokens times blocks.
    cost: int
    n_rows: int
    # Whether prompts with the same tokens have different edits.
    is_sweep: bool


def shared_plan(spec: JobSpec, support: DirectSupport, budget: Budget) -> Plan | None:
    """None where sharing would save little."""
    if not _has_common_beginnings(spec):
        return None
    planner = _Planner(spec, support, budget)
    plans = [planner.plan(by_edits=False)]
    if planner.has_common_edits():
        # Such as one vector on all completions of a prompt, and the next vector on them all again.
        plans.append(planner.plan(by_edits=True))
    best = min(filter(None, plans), key=attrgetter("cost"), default=None)
    whole = planner.cost(sum(spec.padding.lengths), 0)
    is_sweep = any(plan.is_sweep for plan in plans if plan)
    most = _MOST_COST_OF_A_SWEEP if is_sweep else _MOST_COST
    if best is None or best.cost * budget.handicap > most * whole:
        return None
    return best._replace(is_sweep=is_sweep)


def _has_common_beginnings(spec: JobSpec) -> bool:
    """A quick look, which spares most jobs the planning."""
    lengths = spec.padding.lengths
    n_tokens = sum(lengths)
    width = int((1 - _MOST_COST) * n_tokens / len(lengths)) + 1
    length_of = {tuple(prompt.tokens[:width]): len(prompt.tokens) for prompt in spec.prompts}
    return sum(length_of.values()) <= _MOST_COST * n_tokens


class _Planner:
    """Finds where one job's prompts leave each other, and cuts the job into pieces."""

    def __init__(self, spec: JobSpec, support: DirectSupport, budget: Budget) -> None:
        self._spec = spec
        self._budget = budget
        self._key_bytes = support.key_bytes
        self._lengths = spec.padding.lengths
        depth = depth_needed(spec, budget.n_layers)
        self._depth = budget.n_layers if depth is None else depth
        self._highest_start = min(self._depth, budget.n_layers - 1) if support.shares_layers else 0
        # An edit of a pattern addresses keys by their column in the padded batch.
        edits_patterns = any(map(has_key_axis, spec.writes))
        self._least_width = spec.n_keys if edits_patterns or support.forms_scores else 0
        self._most_following = _STEPS_AFTER_A_LEAD * budget.step_tokens
        self._most_keys = budget.step_tokens
        if support.shares_positions:
            self._most_keys = max(budget.kept_bytes // (2 * support.key_bytes), budget.step_tokens)
        # Prompts of different kinds share nothing.
        columns = spec.padding.columns
        self._kinds = [(spec.loras.get(prompt, ""), column * edits_patterns) for prompt, column in enumerate(columns)]
        for prompt, places in spec.tiles.items():
            # Their features are edits, but their shapes decide the positions of all later tokens.
            lora, column = self._kinds[prompt]
            self._kinds[prompt] = (f"{lora} {places}", column)
        self._edits = _own_edits(spec, budget.n_layers)
        self._n_causal = _n_causal(spec) if support.shares_positions else [0] * len(columns)

    def has_common_edits(self) -> bool:
        """Whether the same edits are on prompts with different tokens, and others have other edits."""
        counts = Counter(self._edits)
        if len(counts) in (1, len(self._edits)):
            return False
        prompts = self._spec.prompts
        tokens_of = {edits: prompt.tokens for edits, prompt in zip(self._edits, prompts, strict=True)}
        pairs = zip(self._edits, prompts, strict=True)
        return any(edits and tokens_of[edits] != prompt.tokens for edits, prompt in pairs)

    def cost(self, n_rows: int, first_layer: int) -> int:
        return max(n_rows, self._budget.pass_tokens) * max(self._depth - first_layer, 1)

    def plan(self, by_edits: bool) -> Plan | None:
        """With `by_edits`, only prompts with the same edits are of one family. None if too much would be kept."""
        families = self._families(by_edits)
        running = [each for family in families for each in family.others if each.start < each.length]
        room = self._room(running)
        if room is None:
            return None
        lead_rows, stride = room
        pieces = []
        cost = 0
        n_rows = 0
        for lead, others in self._leads(families, lead_rows):
            lowered = [each._replace(layer=each.layer - each.layer % stride) for each in others]
            takers = [each for each in (*lead.members, *others) if each.start]
            has_edited_source = any(self._edits[each.source] for each in takers)
            for draft in self._with_followers(lead, lowered):
                pieces.append(draft.piece(draft is not lead, checks_overflow=has_edited_source and draft is lead))
                cost += self.cost(draft.n_rows, draft.first_layer)
                n_rows += draft.n_rows
        return Plan(pieces, cost, n_rows, is_sweep=bool(running))

    def _families(self, by_edits: bool) -> list[_Family]:
        """In an order in which each has the most in common with the one before."""
        number_of = {edits: number for number, edits in enumerate(dict.fromkeys(self._edits))}
        alike: dict[tuple[tuple[str, int], int, tuple[int, ...]], list[int]] = {}
        for number, prompt in enumerate(self._spec.prompts):
            key = (self._kinds[number], number_of[self._edits[number]] * by_edits, tuple(prompt.tokens))
            alike.setdefault(key, []).append(number)
        families = []
        for _, prompts in sorted(alike.items()):
            family = self._family(prompts)
            n_parts = -(-family.n_rows() // self._most_following)
            if n_parts > 1:
                size = -(-len(prompts) // n_parts)
                families += [self._family(prompts[first : first + size]) for first in range(0, len(prompts), size)]
            else:
                families.append(family)
        return families

    def _family(self, prompts: list[int]) -> _Family:
        base = min(prompts, key=self._n_edited)
        return _Family(base, [self._repeat(each, base) for each in prompts if each != base])

    def _n_edited(self, prompt: int) -> int:
        """The tokens times blocks that its own edits reach."""
        edits = self._edits[prompt]
        if not edits:
            return 0
        layer, position = _first_effect(edits)
        return (self._budget.n_layers + 1 - layer) * (self._lengths[prompt] - position)

    def _repeat(self, prompt: int, base: int) -> _Member:
        length = self._lengths[prompt]
        different = self._edits[prompt] ^ self._edits[base]
        if not different:
            return _Member(prompt, base, 0, length, length)
        layer, position = _first_effect(different)
        return _Member(prompt, base, min(layer, self._highest_start), min(position, self._n_causal[prompt]), length)

    def _after(self, previous: int | None, prompt: int) -> _Member:
        length = self._lengths[prompt]
        if previous is None or self._kinds[previous] != self._kinds[prompt]:
            return _Member(prompt, prompt, 0, 0, length)
        prompts = self._spec.prompts
        unequal = compress(count(), map(ne, prompts[previous].tokens, prompts[prompt].tokens))
        start = next(unequal, min(self._lengths[previous], length))
        edited = [edit.position for edit in self._edits[prompt] ^ self._edits[previous]]
        return _Member(prompt, previous, 0, min(start, self._n_causal[prompt], *edited), length)

    def _room(self, followers: list[_Member]) -> tuple[int, int] | None:
        """The most rows that a lead may have, and how many blocks lie between those whose output it may keep."""
        budget = self._budget
        layers = {each.layer for each in followers}
        key_bytes = self._key_bytes * self._depth * any(each.start for each in followers)
        for stride in range(1, budget.n_layers + 1):
            n_streams = len({layer // stride for layer in layers} - {0})
            n_rows = budget.kept_bytes // max(key_bytes + n_streams * budget.stream_bytes, 1)
            if n_rows >= max(self._lengths):
                return min(n_rows, budget.step_tokens), stride
        return None

    def _leads(self, families: list[_Family], most_rows: int) -> list[tuple[_Draft, list[_Member]]]:
        """Pieces of bases, each with the other members of their families."""
        leads: list[tuple[_Draft, list[_Member]]] = []
        previous = None
        n_following = 0
        for family in families:
            member = self._after(previous, family.base)
            n_following += family.n_rows()
            if not leads or not leads[-1][0].has_room(member) or n_following > self._most_following:
                n_following = family.n_rows()
                leads.append((_Draft(0, most_rows, self._most_keys, self._least_width), []))
                member = self._after(None, family.base)
            lead, others = leads[-1]
            lead.add(member)
            others += family.others
            previous = family.base
        return leads

    def _with_followers(self, lead: _Draft, others: list[_Member]) -> list[_Draft]:
        running = []
        for member in sorted(others, key=attrgetter("layer")):
            if member.start < member.length:
                running.append(member)
            else:
                lead.add(member)
        rows_left = list(accumulate(each.length - each.start for each in reversed(running)))
        drafts = [lead]
        for member, n_left in zip(running, reversed(rows_left), strict=True):
            self._extend_reach(drafts[-1], member.layer)
            if not (drafts[-1].has_room(member) and self._is_worth_joining(drafts[-1], member, n_left)):
                drafts.append(_Draft(member.layer, self._budget.step_tokens, self._most_keys, self._least_width))
            drafts[-1].add(member)
        return drafts

    def _extend_reach(self, draft: _Draft, layer: int) -> None:
        n_more = layer - draft.first_layer
        if draft.n_rows < _BUSY_HOST * self._budget.pass_tokens and n_more <= _LITTLE_MORE * (self._depth - layer):
            draft.reach = n_more

    def _is_worth_joining(self, draft: _Draft, member: _Member, n_left: int) -> bool:
        """To run blocks that it could skip costs nothing in a small job's small pass, and may spare a last pass."""
        if member.layer <= draft.first_layer + draft.reach:
            return True
        pass_tokens = self._budget.pass_tokens
        if draft.n_rows + member.length - member.start <= pass_tokens and n_left <= _BUSY_HOST * pass_tokens:
            return True
        return n_left * (self._depth - draft.first_layer) <= self.cost(n_left, member.layer)


def _first_effect(edits: frozenset[_Edit]) -> tuple[int, int]:
    return min(edit.layer for edit in edits), min(edit.position for edit in edits)


def _n_causal(spec: JobSpec) -> list[int]:
    """For each prompt, how many positions are sure to depend on no later one. An edit of a pattern may open those."""
    counts = list(spec.padding.lengths)
    for site in filter(has_key_axis, spec.writes):
        for edit in spec.writes[site]:
            if isinstance(edit, EditOp) and not is_mask(edit):
                for prompt in edit.prompts or range(len(counts)):
                    counts[prompt] = min(counts[prompt], edit.positions.start)
    return counts


def _own_edits(spec: JobSpec, n_layers: int) -> list[frozenset[_Edit]]:
    """For each prompt, the edits that are not the same for all."""
    lengths = spec.padding.lengths
    own: list[list[_Edit]] = [[] for _ in lengths]
    layers = {site: layer_of(site, n_layers) for site in spec.writes}
    writes = [(layers[site], write) for site, at_site in spec.writes.items() for write in at_site]
    for number, (layer, edit) in enumerate(writes):
        assert isinstance(edit, EditOp)
        if edit.prompts is None and not edit.by_prompt:
            continue
        prompts = edit.prompts or range(len(lengths))
        position = edit.positions.start
        for prompt, value in zip(prompts, _values(spec, edit, len(prompts)), strict=True):
            if position < lengths[prompt]:
                own[prompt].append(_Edit(layer, position, number, value))
    return list(map(frozenset, own))


def _values(spec: JobSpec, edit: EditOp, n_prompts: int) -> list[int]:
    """A number for each of an edit's prompts, which is equal where they read the same vector."""
    table = spec.tensors[edit.value]
    if not edit.by_prompt or n_prompts == 1:
        return [0] * n_prompts
    if table.shape[1] > 1:
        # A value for each position is too large to compare.
        return list(range(n_prompts))
    rows = table.flatten(1).numpy()
    numbers: dict[bytes, int] = {}
    prompts = edit.prompts or range(n_prompts)
    return [numbers.setdefault(rows[edit.row + prompt].tobytes(), len(numbers)) for prompt in prompts]
