"""A job's share of a step: which of its tokens run, and which of those each edit and capture takes."""

from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from msgspec.structs import replace

from ..protocol.backend import Spans
from ..protocol.images import TilePlace
from ..protocol.ops import CallbackOp, EditOp, group_writes
from ..protocol.tokens import TokenTable
from .job import RankJob
from .rows import Rows, upload


class Span(NamedTuple):
    """Consecutive positions of one prompt, which one of vLLM's requests runs."""

    prompt: int
    start: int
    length: int
    request_id: str


class JobSlice:
    """One job's share of a step. Its tokens are numbered prompt by prompt; `rows` says where the runner put each."""

    rows: Rows
    # In a step with drafts, captured rows wait here, by capture and site.
    held: dict[tuple[int, str], torch.Tensor] | None = None

    def __init__(self, job: RankJob, tokens: TokenTable, request_ids: Sequence[str] = ()) -> None:
        self.job = job
        self._first_tokens = tokens
        self.n_tokens = len(tokens)
        self.request_ids = request_ids
        self.n_moves = 0
        self.writes: dict[str, list[EditOp | CallbackOp]] = {}
        self.table_edits: list[tuple[str, EditOp]] = []
        self._eager_edits: list[EditOp] = []
        for site, write in job.writes_for(tokens.spans.prompts):
            self.writes.setdefault(site, []).append(write)
            if isinstance(write, EditOp) and job.fits_tables(site, write):
                self.table_edits.append((site, write))
            elif isinstance(write, EditOp):
                self._eager_edits.append(write)
        # What has been worked out for these tokens, so that the layers of a step share it.
        self.memo: dict[object, Any] = {}

    @classmethod
    def of_spans(cls, job: RankJob, spans: list[Span]) -> Self:
        prompts, starts, lengths, request_ids = zip(*sorted(spans), strict=True)
        return cls(job, TokenTable.of_spans(*map(np.array, (prompts, starts, lengths))), request_ids)

    @cached_property
    def tokens(self) -> TokenTable:
        """Made on demand, because most decode steps replay a CUDA graph and never look at them."""
        first = self._first_tokens
        return TokenTable(first.prompts, first.positions + self.n_moves) if self.n_moves else first

    @cached_property
    def _next_starts(self) -> list[int]:
        return (self.tokens.positions + 1).tolist()

    def place(self, first_rows: dict[str, int]) -> None:
        spans = self.tokens.spans
        shifts = np.array([first_rows[request_id] for request_id in self.request_ids]) - spans.offsets
        self.rows = Rows(np.arange(self.n_tokens) + shifts.repeat(spans.lengths), self.job.device)

    def spans(self) -> Spans:
        if "spans" not in self.memo:
            self.memo["spans"] = list(zip(*(column.tolist() for column in self.tokens.spans[:3]), strict=True))
        return self.memo["spans"]

    def is_followed_by(self, starts: dict[str, int]) -> bool:
        """Whether each of these one-token spans goes on at its next position, which has never run."""
        return self.job.is_caught_up and list(map(starts.__getitem__, self.request_ids)) == self._next_starts

    def goes_on_as(self, spans: list[Span], starts: dict[str, int]) -> bool:
        """Whether these are the next token of each of its requests, of which it has one token each."""
        is_decoding = self.n_tokens == len(self.request_ids) == len(spans) == sum(span.length for span in spans)
        return is_decoding and starts.keys() >= set(self.request_ids) and self.is_followed_by(starts)

    def move_on(self) -> None:
        self._next_starts = [start + 1 for start in self._next_starts]
        self.n_moves += 1
        self.job.move_on()
        vars(self).pop("tokens", None)
        self.memo.clear()

    def steps_alike(self) -> int:
        """For how many steps, this one included, the same would happen to each row if the slice kept moving on."""
        if self.n_tokens > len(self.request_ids) or self.job.edits_vary_from(self.tokens):
            return 1
        return min(map(self.job.steps_alike, self.tokens.prompts.tolist(), self.tokens.positions.tolist()))

    def edited_tokens(self, edit: EditOp) -> tuple[np.ndarray, np.ndarray]:
        """The tokens that an edit touches, and the place of each among the edit's positions."""
        key = (edit.positions, edit.prompts)
        if key not in self.memo:
            self.memo[key] = self.tokens.edited_by(edit)
        return self.memo[key]

    def value_indices(self, edit: EditOp) -> np.ndarray | slice:
        return self.tokens.value_indices(edit, *self.edited_tokens(edit), self.job.n_places(edit))

    @cached_property
    def grouped_writes(self) -> dict[str, list[list[EditOp] | CallbackOp]]:
        return {site: group_writes(writes, _same_arithmetic) for site, writes in self.writes.items()}

    def rows_and_values(self, group: list[EditOp], in_step: bool) -> tuple[Rows, torch.Tensor] | None:
        """The rows that a group of edits touches, if any, with one value for each or one for all."""
        edit = group[0]
        key = tuple((each.positions, each.prompts) for each in group)
        index: np.ndarray | slice
        if len(group) == 1:
            tokens = self.edited_tokens(edit)[0]
            index = self.value_indices(edit)
        else:
            n_places = self.job.n_places(edit)
            own = (key, n_places, edit.by_prompt, *((each.row, each.offset) for each in group))
            if own not in self.memo:
                self.memo[own] = self.tokens.edited_by_group(group, n_places)
            tokens, index = self.memo[own]
        if not len(tokens):
            return None
        values = self.job.tensor(edit.value).flatten(0, 1)
        chosen = values[index if isinstance(index, slice) else upload(index, values.device)]
        return self.as_rows(key, tokens, in_step), chosen

    def captured_tokens(self, number: int) -> tuple[np.ndarray, np.ndarray]:
        """The tokens that a capture keeps, and the buffer row of each."""
        if number not in self.memo:
            prompts = self.tokens.prompts
            self.memo[number] = self.tokens.select(self.job.captured[number].between(prompts[0], prompts[-1]))
        return self.memo[number]

    def narrowed(self, sites: Iterable[str]) -> "JobSlice | None":
        """Only the tokens that are captured or edited at these sites, whose values are large and made on demand."""
        wanted = np.zeros(self.n_tokens, dtype=bool)
        for site in sites:
            for write in self.writes.get(site, ()):
                wanted[self.edited_tokens(write)[0] if isinstance(write, EditOp) else slice(None)] = True
            for number in self.job.captures_of.get(site, ()):
                wanted[self.captured_tokens(number)[0]] = True
        n_wanted = np.count_nonzero(wanted)
        # Scattered tokens cost the host more, so they must save a good deal.
        if not 0 < n_wanted <= self.n_tokens / 4:
            return self if n_wanted else None
        key = wanted.tobytes()
        if key not in self.memo:
            self.memo[key] = JobSlice(self.job, TokenTable(self.tokens.prompts[wanted], self.tokens.positions[wanted]))
            self.memo[key].rows = Rows(self.rows.array[wanted], self.job.device)
            self.memo[key].held = self.held
        return self.memo[key]

    def two_way_tiles(self) -> list[tuple[int, TilePlace]]:
        """Those that have a token here and attend both ways, each after the number of its span."""
        tiles = self.job.spec.two_way_tiles
        if not tiles:
            return []
        if TilePlace not in self.memo:
            self.memo[TilePlace] = [
                (span, place)
                for span, (prompt, start, length) in enumerate(self.spans())
                for place in tiles.get(prompt, ())
                if start < place.stop and place.start < start + length
            ]
        return self.memo[TilePlace]

    def needs_eager(self) -> bool:
        return (
            self.job.always_eager
            or bool(self.two_way_tiles())
            or any(len(self.edited_tokens(edit)[0]) for edit in self._eager_edits)
            or any(len(self.captured_tokens(number)[0]) for number in self.job.eager_captures)
        )

    def as_rows(self, key: object, indices: np.ndarray, in_step: bool) -> Rows:
        """Indices into this slice's tokens or into the whole step's rows, kept so that each is uploaded once."""
        key = ("rows", key, in_step)
        if key not in self.memo:
            self.memo[key] = Rows(self.rows.array[indices] if in_step else indices, self.job.device)
        return self.memo[key]


def _same_arithmetic(first: EditOp, edit: EditOp) -> bool:
    """Whether they can run as one, as a patching grid's do."""
    moved = replace(edit, positions=first.positions, prompts=first.prompts, row=first.row, offset=first.offset)
    # A group has a value for each token, and a matrix is too large for that.
    return moved == first and edit.kind != "matmul"
