"""One step of the model on a rank: each job's slice of its rows, and what happens to them at a site."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from enum import Enum, auto
from functools import cached_property, partial, reduce
from itertools import accumulate
from typing import Any, Literal, NamedTuple, Self

import numpy as np
import torch
from msgspec.structs import replace

from ..protocol.backend import Spans
from ..protocol.images import TilePlace
from ..protocol.ops import CallbackOp, EditOp, group_writes
from ..protocol.sites import SAMPLER
from ..protocol.tokens import TokenTable
from .job import RankJob
from .rows import Rows, upload
from .tensor_parallel import CollectiveError, PeerError, TensorParallel

# In `Step.scratch`: what the last block that ran returned.
LAST_OUTPUT = "last output"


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


# (job, hook, [(prompt, first position, length)], rows) -> other rows, or None to keep them.
# A direct job that has failed is answered False.
AskUser = Callable[[int, int, Spans, torch.Tensor], torch.Tensor | Literal[False] | None]


class Lane(Enum):
    """How the forward pass that is under way serves its hooks."""

    # No step of ours: vLLM is warming up, or recording a CUDA graph.
    IDLE = auto()
    # By the tap kernels, which read device tables.
    GRAPH = auto()
    # By the taps' Python.
    EAGER = auto()


class Step:
    """One forward pass of the engine, over the slices of any number of jobs."""

    # Only a direct pass builds an autograd graph, or skips the blocks below one.
    gradients = False
    first_layer = 0
    # By request. Each draft has a row of logits too.
    drafts: Mapping[str, list[int]] = {}

    def __init__(self, slices: list[JobSlice], lengths: dict[str, int], tp: TensorParallel, ask_user: AskUser) -> None:
        self.slices = slices
        self.n_tokens = sum(lengths.values())
        self.request_ids: Sequence[str] = ()
        self.has_moved_on = False
        # Whether the model's tensors have more rows, to fill the shape of a CUDA graph.
        self.is_padded = False
        self.sites = slices[0].job.sites if len(slices) == 1 else frozenset().union(*(p.job.sites for p in slices))
        depths = [job_slice.job.plan.depth for job_slice in slices]
        all_ours = sum(job_slice.n_tokens for job_slice in slices) == self.n_tokens
        # The block at which this step may end, if every request agrees.
        self.depth = max(filter(None, depths), default=0) if slices and all_ours and None not in depths else None
        # What one tap leaves for a later one.
        self.scratch: dict[object, Any] = {}
        self.tp = tp
        self._lengths = lengths
        self._ask_user = ask_user

    def move_on(self, lengths: dict[str, int], starts: dict[str, int]) -> bool:
        """Become the next step, if that has the next token of each of the same requests. It is far cheaper so."""
        is_decoding = 0 < self.n_tokens == len(lengths) and lengths == self._lengths
        if not is_decoding or not all(job_slice.is_followed_by(starts) for job_slice in self.slices):
            return False
        for job_slice in self.slices:
            job_slice.move_on()
        self.has_moved_on = True
        return True

    def place(self, request_ids: Sequence[str]) -> None:
        """Take the runner's order of requests."""
        if request_ids == self.request_ids:
            return
        self.request_ids = list(request_ids)
        first_rows = {}
        row = 0
        for request_id in request_ids:
            first_rows[request_id] = row
            row += self._lengths[request_id]
        for job_slice in self.slices:
            job_slice.place(first_rows)

    def unpadded(self, x: torch.Tensor) -> torch.Tensor:
        return x[: self.n_tokens] if self.is_padded else x

    def wants(self, sites: frozenset[str]) -> bool:
        return not self.sites.isdisjoint(sites)

    def slices_wanting(self, sites: frozenset[str]) -> list[JobSlice]:
        return [job_slice for job_slice in self.slices if not job_slice.job.sites.isdisjoint(sites)]

    def visit(self, site: str, x: torch.Tensor, only: JobSlice | None = None) -> torch.Tensor:
        """Run every job's writes at a site, then its captures. Never changes `x`, and returns it if nothing wrote.

        `x` has a row for each token of the step, or for each token of `only`.
        """
        edited = x
        for job_slice in self.slices if only is None else [only]:
            if site in job_slice.job.sites:
                edited = self._write(job_slice, site, edited, only is None, owned=edited is not x)
                self._capture(job_slice, site, edited, only is None)
        return edited

    def visit_shard(self, site: str, x: torch.Tensor, total: int, only: JobSlice | None = None) -> torch.Tensor:
        """`visit`, for a tensor whose axis 1 may be this rank's share of `total` heads or neurons."""
        if site not in (self.sites if only is None else only.job.sites):
            return x
        return self.tp.visit(x, total, partial(self.visit, site, only=only))

    def rewrite(self, site: str, x: torch.Tensor, total: int | None = None) -> None:
        """Visit a tensor that the model goes on to use, and leave any edit in it."""
        edited = self.visit(site, x) if total is None else self.visit_shard(site, x, total)
        if edited is not x:
            x.copy_(edited)

    def changed_rows(self, *pairs: tuple[torch.Tensor, torch.Tensor]) -> torch.Tensor:
        """Which vectors along the last axis differ in any (edited, original). The others keep their bits."""
        if self.gradients:
            # The gradient must pass through a hook, even where its answer is what it was given.
            return pairs[0][0].new_ones((), dtype=torch.bool)
        changes = [(own != given).any(dim=-1, keepdim=True) for own, given in pairs if own is not given]
        return reduce(torch.logical_or, changes)

    def trusted(self) -> AbstractContextManager[None]:
        """Around code of ours that has its own backward."""
        return nullcontext()

    def run_block(self, layer: int, block: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        return block(*args, **kwargs)

    def exit_early(self) -> Any:
        """What a block returns in place of running, once no job needs it. The first must run."""
        return self.scratch.get(LAST_OUTPUT)

    def fail(self, sites: frozenset[str], problem: str) -> None:
        """Fail the jobs that wanted one of these sites."""
        for job_slice in self.slices_wanting(sites):
            job_slice.job.fail(f"at {min(job_slice.job.sites & sites)}: {problem}")

    def guarded(self, sites: frozenset[str], work: Callable[..., Any], *args: Any) -> Any:
        """An error in `work(step, *args)`, such as running out of memory, fails its jobs and spares the engine."""
        try:
            return self.tp.together(work, self, *args)
        except CollectiveError:
            raise
        except PeerError:
            return None
        except Exception as error:
            self.fail(sites, f"{type(error).__name__}: {error}")
            return None

    def logits_made(self, hidden: torch.Tensor, logits: torch.Tensor) -> None:
        if SAMPLER in self.sites:
            self.guarded(frozenset([SAMPLER]), Step._process_logits, logits)

    def _process_logits(self, logits: torch.Tensor) -> None:
        for job_slice in self.slices:
            for write in job_slice.writes.get(SAMPLER, ()):
                assert isinstance(write, CallbackOp)
                counts = (1 + len(self.drafts.get(each, ())) for each in self.request_ids)
                places = dict(zip(self.request_ids, accumulate(counts, initial=0), strict=False))
                rows = Rows(np.array([places[each] for each in job_slice.request_ids]), logits.device)
                answer = self.call_back(job_slice, write, rows.copy_from(logits))
                if answer is not None:
                    logits[rows.index] = answer

    def call_back(self, job_slice: JobSlice, callback: CallbackOp, rows: torch.Tensor) -> torch.Tensor | None:
        return self.tp.ask_once(rows, partial(self._ask, job_slice, callback.callback, rows))

    def _ask(self, job_slice: JobSlice, callback: int, rows: torch.Tensor) -> torch.Tensor | None:
        answer = self._ask_user(job_slice.job.plan.id, callback, job_slice.spans(), rows)
        if answer is False:
            raise RuntimeError("The call was cancelled.")
        return answer

    def _write(self, job_slice: JobSlice, site: str, x: torch.Tensor, in_step: bool, owned: bool) -> torch.Tensor:
        for write in job_slice.grouped_writes.get(site, ()):
            if isinstance(write, CallbackOp):
                rows = job_slice.rows if in_step else job_slice.as_rows("all", np.arange(job_slice.n_tokens), False)
                answer = self.call_back(job_slice, write, rows.of(x))
                features: tuple[int, ...] = ()
            else:
                edited = job_slice.rows_and_values(write, in_step)
                if edited is None:
                    continue
                rows, values = edited
                features = write[0].feature_index
                # Autograd may keep what an edit reads, and taps write in place.
                given = x[rows.index, *features].clone() if self.gradients else x[rows.index, *features]
                answer = write[0].apply(given, values, job_slice.job.tensor)
            if answer is None:
                continue
            if rows.covers(x) and not features:
                x = answer
                owned = False
            else:
                if not owned:
                    x = x.clone()
                    owned = True
                x[rows.index, *features] = answer
        return x

    def _capture(self, job_slice: JobSlice, site: str, x: torch.Tensor, in_step: bool) -> None:
        if job_slice.job.sink is None:
            return
        for number in job_slice.job.captures_of.get(site, ()):
            tokens, targets = job_slice.captured_tokens(number)
            if len(tokens) and job_slice.held is not None:
                job_slice.held[number, site] = job_slice.as_rows(number, tokens, in_step).copy_from(x)
            elif len(tokens):
                source = job_slice.as_rows(number, tokens, in_step)
                job_slice.job.store(
                    number,
                    site,
                    x.detach() if self.gradients else x,
                    source,
                    job_slice.as_rows((number, "targets"), targets, False),
                )
