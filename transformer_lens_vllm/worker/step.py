"""One engine step: which rows belong to whom, and the eager lane's visit to a site."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch

from ..plan.job import SAMPLER, Callback, Edit, Positions, apply_edit
from ..plan.sites import FINAL
from .jobs import OpenJob
from .rows import Rows, upload
from .shards import Shards

# (job, hook, [(prompt, first position, length)], rows) -> other rows, or None to keep them.
AskUser = Callable[[int, int, list[tuple[int, int, int]], torch.Tensor], torch.Tensor | None]


@dataclass(slots=True)
class Span:
    """Consecutive positions of one prompt."""

    request_id: str
    prompt: int
    start: int
    length: int
    # Of its first token, among its part's tokens.
    offset: int = 0


class Part:
    """One job's share of a step. Its tokens are numbered prompt by prompt; `rows` says where the runner put each."""

    rows: Rows

    def __init__(self, job: OpenJob, spans: list[Span], device: torch.device) -> None:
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
        self.writes: dict[str, list[Edit | Callback]] = {}
        self.table_writes: list[tuple[str, Edit | Callback]] = []
        self._eager_edits: list[Edit] = []
        for site, write in job.writes_for(self._spans_of):
            self.writes.setdefault(site, []).append(write)
            if job.fits_tables(site, write):
                self.table_writes.append((site, write))
            elif isinstance(write, Edit):
                self._eager_edits.append(write)
        self.table_edits = [write for _, write in self.table_writes if isinstance(write, Edit)]
        self._narrowed: dict[bytes, Part] = {}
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
        """For how many steps, this one included, the same would happen to each row if the part kept moving on."""
        if self.n_tokens > len(self.spans) or self.job.edits_vary_by_position:
            return 1
        return min(self.job.steps_alike(span.prompt, span.start) for span in self.spans)

    def edited_tokens(self, edit: Edit) -> tuple[np.ndarray, np.ndarray]:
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
            wishes = ((span, capture.positions[span.prompt], capture.first_rows[span.prompt]) for span in self.spans)
            self._picked[number] = _pick(wishes)
        return self._picked[number]

    def narrowed(self, sites: Iterable[str]) -> "Part":
        """Only the tokens that are captured or edited at these sites, whose values are large and made on demand."""
        wanted = np.full(self.n_tokens, self.job.audit is not None)
        for site in sites:
            for write in self.writes.get(site, ()):
                wanted[self.edited_tokens(write)[0] if isinstance(write, Edit) else slice(None)] = True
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
            self._narrowed[key] = Part(self.job, spans, self._device)
            self._narrowed[key].rows = Rows(self.rows.array[wanted], self._device)
        return self._narrowed[key]

    def needs_eager(self) -> bool:
        return (
            self.job.always_eager
            or any(len(self.edited_tokens(edit)[0]) for edit in self._eager_edits)
            or any(len(self.captured_tokens(number)[0]) for number in self.job.eager_captures)
        )

    def as_rows(self, key: object, indices: np.ndarray, in_step: bool) -> Rows:
        """Indices into this part's tokens or into the whole step's rows, kept so that each is uploaded once."""
        if (key, in_step) not in self._rows:
            self._rows[key, in_step] = Rows(self.rows.array[indices] if in_step else indices, self._device)
        return self._rows[key, in_step]


def _pick(wishes: Iterable[tuple[Span, Positions, int]]) -> tuple[np.ndarray, np.ndarray]:
    tokens: list[int] = []
    places: list[int] = []
    for span, positions, first_place in wishes:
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


class Step:
    # In the boot check, what was captured for the client to unembed.
    audited_final: torch.Tensor

    def __init__(self, parts: list[Part], lengths: dict[str, int], shards: Shards, ask_user: AskUser) -> None:
        self.parts = parts
        self.n_tokens = sum(lengths.values())
        self.request_ids: Sequence[str] = ()
        self.has_moved_on = False
        # Whether the model's tensors have more rows, to fill the shape of a CUDA graph.
        self.is_padded = False
        self.audit = next((part.job.audit for part in parts if part.job.audit), None)
        self.sites = parts[0].job.sites if len(parts) == 1 else frozenset().union(*(p.job.sites for p in parts))
        self.n_table_hooks = sum(part.job.n_table_hooks for part in parts)
        depths = [part.job.plan.depth for part in parts]
        all_ours = sum(part.n_tokens for part in parts) == self.n_tokens
        # The block at which this step may end, if every request agrees.
        self.depth = max(filter(None, depths), default=0) if parts and all_ours and None not in depths else None
        # What one tap leaves for a later one.
        self.scratch: dict[object, Any] = {}
        self.shards = shards
        self._lengths = lengths
        self._ask_user = ask_user

    def move_on(self, lengths: dict[str, int], starts: dict[str, int]) -> bool:
        """Become the next step, if that has the next token of each of the same requests. It is far cheaper so."""
        is_decoding = self.n_tokens == len(lengths) and lengths == self._lengths
        if not is_decoding or not all(part.is_followed_by(starts) for part in self.parts):
            return False
        for part in self.parts:
            part.move_on()
        self.has_moved_on = True
        return True

    def place(self, request_ids: Sequence[str]) -> None:
        """Take the runner's order of requests."""
        if request_ids == self.request_ids:
            return
        self.request_ids = list(request_ids)
        first_rows, row = {}, 0
        for request_id in request_ids:
            first_rows[request_id] = row
            row += self._lengths[request_id]
        for part in self.parts:
            part.place(first_rows)

    def unpadded(self, x: torch.Tensor) -> torch.Tensor:
        return x[: self.n_tokens] if self.is_padded else x

    def wants(self, sites: frozenset[str]) -> bool:
        return self.audit is not None or not self.sites.isdisjoint(sites)

    def parts_wanting(self, sites: frozenset[str]) -> list[Part]:
        return [part for part in self.parts if part.job.audit or not part.job.sites.isdisjoint(sites)]

    def visit(self, site: str, x: torch.Tensor, only: Part | None = None) -> torch.Tensor:
        """Run every job's writes at a site, then its captures. Never changes `x`, and returns it if nothing wrote.

        `x` has a row for each token of the step, or for each token of `only`.
        """
        if self.audit is not None:
            self.audit.fired.setdefault(site, []).append(tuple(x.shape[1:]))
        edited = x
        for part in self.parts if only is None else [only]:
            if site in part.job.sites:
                edited = self._write(part, site, edited, only is None, owned=edited is not x)
                self._capture(part, site, edited, only is None)
        if self.audit is not None and site == FINAL:
            self.audited_final = edited.clone()
        return edited

    def visit_shard(self, site: str, x: torch.Tensor, total: int, only: Part | None = None) -> torch.Tensor:
        """`visit`, for a tensor whose axis 1 may be this rank's share of `total` heads or neurons."""
        if self.audit is None and site not in (self.sites if only is None else only.job.sites):
            return x
        return self.shards.visit(x, total, partial(self.visit, site, only=only))

    def rewrite(self, site: str, x: torch.Tensor, total: int | None = None) -> None:
        """Visit a tensor that the model goes on to use, and leave any edit in it."""
        edited = self.visit(site, x) if total is None else self.visit_shard(site, x, total)
        if edited is not x:
            x.copy_(edited)

    def process_logits(self, logits: torch.Tensor) -> None:
        for part in self.parts:
            for write in part.writes.get(SAMPLER, ()):
                assert isinstance(write, Callback)
                places = {request_id: place for place, request_id in enumerate(self.request_ids)}
                rows = Rows(np.array([places[span.request_id] for span in part.spans]), logits.device)
                answer = self.call_back(part, write, rows.copy_from(logits))
                if answer is not None:
                    logits[rows.index] = answer

    def call_back(self, part: Part, callback: Callback, rows: torch.Tensor) -> torch.Tensor | None:
        spans = [(span.prompt, span.start, span.length) for span in part.spans]
        return self.shards.ask_once(rows, partial(self._ask_user, part.job.plan.id, callback.hook, spans, rows))

    def compare(self, site: str, claim: str, ours: torch.Tensor, models: torch.Tensor, slack: float = 1.0) -> None:
        """In the boot check, hold a value that we recomputed against the model's own."""
        assert self.audit is not None
        if ours.shape != models.shape:
            self.audit.mismatches.append((site, f"{claim}: shapes {tuple(ours.shape)} and {tuple(models.shape)}"))
            return
        # Wide enough for any kernel's rounding: a wrong path or convention is off by far more.
        tolerance = slack * (0.01 if models.dtype == torch.float32 else 0.04)
        error, size = (ours.double() - models.double()).norm(), models.double().norm()
        allowed = tolerance * size + torch.finfo(models.dtype).tiny * models.numel() ** 0.5
        if not (allowed.isfinite() and error <= allowed):
            self.audit.mismatches.append((site, f"{claim}: relative error {error / size:.2g}"))

    def _write(self, part: Part, site: str, x: torch.Tensor, in_step: bool, owned: bool) -> torch.Tensor:
        for write in part.writes.get(site, ()):
            if isinstance(write, Callback):
                rows = part.as_rows("all", np.arange(part.n_tokens), in_step)
                answer = self.call_back(part, write, x[rows.index])
                where: tuple[Any, ...] = (rows.index,)
            else:
                tokens, places = part.edited_tokens(write)
                if not len(tokens):
                    continue
                where = (part.as_rows((write.positions, write.prompts), tokens, in_step).index, *write.part)
                values = part.job.values(write)
                value = values[upload(places, x.device)] if part.job.varies_by_position(write) else values[:1]
                answer = apply_edit(write.kind, x[where], value, write.scale)
            if answer is not None:
                x, owned = x if owned else x.clone(), True
                x[where] = answer
        return x

    def _capture(self, part: Part, site: str, x: torch.Tensor, in_step: bool) -> None:
        sink = part.job.sink
        if sink is None:
            return
        for number in part.job.captures_of.get(site, ()):
            tokens, targets = part.captured_tokens(number)
            if len(tokens):
                source = part.as_rows(number, tokens, in_step)
                sink.store(number, site, x, source, part.as_rows((number, "targets"), targets, False))
