"""What one call captures and edits, as plain data."""

from collections.abc import Sequence
from typing import Literal

import torch
from msgspec import Struct

from .overlay import Overlay
from .sites import has_key_axis

# The key in `additional_config` and in each request's `extra_args`.
KEY = "transformer_lens_vllm"
UNBOUNDED = 2**31
# Where logits processors run. It has one row per request, where every other site has one per token.
SAMPLER = "sampler"

EditKind = Literal["add", "add_matched", "set", "scale", "project_out"]


class Positions(Struct, frozen=True, array_like=True):
    """Absolute positions in one request: the range `start:stop`, or `picks` in their own order."""

    start: int = 0
    stop: int = UNBOUNDED
    picks: tuple[int, ...] | None = None

    @classmethod
    def of(cls, positions: Sequence[int]) -> "Positions":
        if not positions:
            return cls(0, 0)
        if isinstance(positions, range) and positions.step == 1:
            return cls(positions.start, positions.stop)
        start, stop = min(positions), max(positions) + 1
        picks = tuple(positions)
        return cls(start, stop, None if picks == tuple(range(start, stop)) else picks)

    def __len__(self) -> int:
        return max(self.stop - self.start, 0) if self.picks is None else len(self.picks)

    def within(self, start: int, stop: int) -> tuple[Sequence[int], Sequence[int]]:
        """The positions that lie in `start:stop`, and the place of each among all the positions."""
        if self.picks is None:
            first, last = max(start, self.start), min(stop, self.stop)
            return range(first, last), range(first - self.start, last - self.start)
        places = [place for place, position in enumerate(self.picks) if start <= position < stop]
        return [self.picks[place] for place in places], places

    def boundaries(self) -> list[int]:
        """Where membership can change from one position to the next."""
        if self.picks is None:
            return [self.start, self.stop]
        return [edge for position in self.picks for edge in (position, position + 1)]


class Edit(Struct, frozen=True, tag=True):
    """One declarative change to a site.

    `value` indexes the job's tensors, each `[rows, places, *features]`. The edit reads row `row`; with more than one
    place, its n-th position reads place `offset + n`. `part` indexes the feature axes, for instance to one head.
    """

    kind: EditKind
    value: int
    positions: Positions = Positions()
    prompts: tuple[int, ...] | None = None
    scale: float = 1.0
    row: int = 0
    offset: int = 0
    part: tuple[int, ...] = ()


class Callback(Struct, frozen=True, tag=True):
    """Hand the site's rows to the user's process, and go on with its answer."""

    hook: int


class Capture(Struct):
    """Copy each prompt's `positions` at `sites` into consecutive rows of a buffer, from that prompt's `first_rows`."""

    sites: list[str]
    positions: list[Positions]
    first_rows: list[int]


class JobPlan(Struct, kw_only=True):
    """Everything that the workers do for one call. Its requests carry only the job's id and their prompt's index."""

    id: int = 0
    prompt_lengths: list[int]
    writes: dict[str, list[Edit | Callback]] = {}
    captures: list[Capture] = []
    # Attention scores and patterns lay each prompt's keys out from its column, in rows of this width.
    columns: list[int] = []
    width: int = 0
    finite_mask: bool = True
    # Blocks from this one on need not run.
    depth: int | None = None
    # The boot check: visit every site, and compare what we recompute with what the model computed.
    audit: bool = False
    # The boot check's reference: take no CUDA graph.
    eager: bool = False

    def sites(self) -> set[str]:
        return {*self.writes, *(site for capture in self.captures for site in capture.sites)} - {SAMPLER}

    def has_python_hooks(self) -> bool:
        writes = (write for site, at_site in self.writes.items() if site != SAMPLER for write in at_site)
        return any(isinstance(write, Callback) for write in writes)

    def first_needed(self) -> list[int]:
        """For each prompt, the first position that must run even if the prefix cache holds it."""
        if self.has_python_hooks() or any(map(has_key_axis, self.sites())):
            return [0] * len(self.prompt_lengths)
        return [
            min((each.positions[prompt].start for each in self.captures if each.positions[prompt]), default=UNBOUNDED)
            for prompt in range(len(self.prompt_lengths))
        ]


def apply_edit(kind: EditKind, x: torch.Tensor, value: torch.Tensor, scale: float) -> torch.Tensor:
    """The arithmetic of every edit. For `add_matched` and `project_out`, `value` has unit length."""
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    value = value.to(wide)
    if kind == "add":
        edited = wide + scale * value
    elif kind == "add_matched":
        edited = wide + scale * wide.norm(dim=-1, keepdim=True) * value
    elif kind == "set":
        edited = value.expand_as(wide)
    elif kind == "scale":
        edited = wide * value
    else:
        edited = wide - (wide * value).sum(-1, keepdim=True) * value
    return edited.to(x.dtype)


class BootSettings(Struct):
    """What travels in `additional_config`."""

    overlays: list[Overlay]
    in_process: bool
    size_kv_cache: bool
