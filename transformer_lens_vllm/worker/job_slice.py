"""Which of a step's rows belong to one job, and which of those it edits and captures."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
import torch

from ..protocol.ops import CallbackOp, EditOp, Positions
from .job import RankJob
from .rows import Rows


@dataclass(slots=True)
class Span:
    """Consecutive positions of one prompt."""

    request_id: str
    prompt: int
    start: int
    length: int
    # Of its first token, among its slice's tokens.
    offset: int = 0


class JobSlice:
    """One job's share of a step. Its tokens are numbered prompt by prompt; `rows` says where the runner put each."""

    rows: Rows

    def __init__(self, job: RankJob, spans: list[Span], device: torch.device) -> None:
        self.job = job
        self.spans = sorted(spans, key=lambda span: span.prompt)
        self.n_tokens = 0
        for span in self.spans:
            span.offset = self.n_tokens
            self.n_tokens += span.length
        self._device = device
        self._spans_of: dict[int, list[Span]] = {}
        for span in self.spans:
            self._spans_of.setdefault(span.prompt, []).append(span)
        self.writes: dict[str, list[EditOp | CallbackOp]] = {}
        self.table_writes: list[tuple[str, EditOp | CallbackOp]] = []
        self._eager_edits: list[EditOp] = []
        for site, write in job.writes_for(self._spans_of):
            self.writes.setdefault(site, []).append(write)
            if job.fits_tables(site, write):
                self.table_writes.append((site, write))
            elif isinstance(write, EditOp):
                self._eager_edits.append(write)
        self.table_edits = [write for _, write in self.table_writes if isinstance(write, EditOp)]
        self._narrowed: dict[bytes, JobSlice] = {}
        self._picked: dict[object, tuple[np.ndarray, np.ndarray]] = {}
        self._rows: dict[object, Rows] = {}

    def place(self, first_rows: dict[str, int]) -> None:
        shifts = np.array([first_rows[span.request_id] - span.offset for span in self.spans])
        lengths = [span.length for span in self.spans]
        self.rows = Rows(np.arange(self.n_tokens) + shifts.repeat(lengths), self._device)

    def is_followed_by(self, starts: dict[str, int]) -> bool:
        """Whether each of these one-token spans goes on at its next position, which has never run."""
        reached = self.job.reached
        return all(starts[span.request_id] == reached[span.prompt] == span.start + 1 for span in self.spans)

    def move_on(self) -> None:
        reached = self.job.reached
        for span in self.spans:
            span.start += 1
            reached[span.prompt] += 1
        self._picked.clear()
        self._rows.clear()
        self._narrowed.clear()

    def steps_alike(self) -> int:
        """For how many steps, this one included, the same would happen to each row if the slice kept moving on."""
        if self.n_tokens > len(self.spans) or self.job.edits_vary_by_position:
            return 1
        return min(self.job.steps_alike(span.prompt, span.start) for span in self.spans)

    def edited_tokens(self, edit: EditOp) -> tuple[np.ndarray, np.ndarray]:
        """The tokens that an edit touches, and the place of each among the edit's positions."""
        key = (edit.positions, edit.prompts)
        if key not in self._picked:
            prompts = self._spans_of if edit.prompts is None else edit.prompts
            self._picked[key] = _pick((span, edit.positions, 0) for each in prompts for span in self._spans_of[each])
        return self._picked[key]

    def captured_tokens(self, number: int) -> tuple[np.ndarray, np.ndarray]:
        """The tokens that a capture keeps, and the buffer row of each."""
        if number not in self._picked:
            capture = self.job.plan.captures[number]
            selections = (
                (span, capture.positions[span.prompt], capture.first_rows[span.prompt]) for span in self.spans
            )
            self._picked[number] = _pick(selections)
        return self._picked[number]

    def narrowed(self, sites: Iterable[str]) -> "JobSlice":
        """Only the tokens that are captured or edited at these sites, whose values are large and made on demand."""
        wanted = np.zeros(self.n_tokens, dtype=bool)
        for site in sites:
            for write in self.writes.get(site, ()):
                wanted[self.edited_tokens(write)[0] if isinstance(write, EditOp) else slice(None)] = True
            for number in self.job.captures_of.get(site, ()):
                wanted[self.captured_tokens(number)[0]] = True
        # Scattered tokens cost the host more, so they must save a good deal.
        if wanted.mean() > 0.25:
            return self
        if (key := wanted.tobytes()) not in self._narrowed:
            spans = [
                Span(span.request_id, span.prompt, span.start + first, length)
                for span in self.spans
                for _, first, length in Rows(np.flatnonzero(wanted[span.offset :][: span.length]), self._device).runs
            ]
            self._narrowed[key] = JobSlice(self.job, spans, self._device)
            self._narrowed[key].rows = Rows(self.rows.array[wanted], self._device)
        return self._narrowed[key]

    def needs_eager(self) -> bool:
        return (
            self.job.always_eager
            or any(len(self.edited_tokens(edit)[0]) for edit in self._eager_edits)
            or any(len(self.captured_tokens(number)[0]) for number in self.job.eager_captures)
        )

    def as_rows(self, key: object, indices: np.ndarray, in_step: bool) -> Rows:
        """Indices into this slice's tokens or into the whole step's rows, kept so that each is uploaded once."""
        if (key, in_step) not in self._rows:
            self._rows[key, in_step] = Rows(self.rows.array[indices] if in_step else indices, self._device)
        return self._rows[key, in_step]


def _pick(selections: Iterable[tuple[Span, Positions, int]]) -> tuple[np.ndarray, np.ndarray]:
    tokens: list[int] = []
    places: list[int] = []
    for span, positions, first_place in selections:
        if span.length == 1 and positions.picks is None:
            # Decoding, where this runs for every request at every step.
            if positions.start <= span.start < positions.stop:
                tokens.append(span.offset)
                places.append(first_place + span.start - positions.start)
            continue
        inside, own_places = positions.within(span.start, span.start + span.length)
        tokens += _shifted(inside, span.offset - span.start)
        places += _shifted(own_places, first_place)
    return np.array(tokens, dtype=np.int64), np.array(places, dtype=np.int64)


def _shifted(numbers: Sequence[int], by: int) -> Sequence[int]:
    if isinstance(numbers, range):
        return range(numbers.start + by, numbers.stop + by)
    return [number + by for number in numbers]
