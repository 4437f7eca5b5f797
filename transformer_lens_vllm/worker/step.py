"""One step of the model on a rank, and what happens to its rows at a site: the jobs' writes, then their captures."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from enum import Enum, auto
from functools import partial, reduce
from itertools import accumulate
from typing import Any, Literal

import numpy as np
import torch

from ..protocol.backend import Spans
from ..protocol.ops import CallbackOp
from ..protocol.sites import SAMPLER
from .job_slice import JobSlice
from .rows import Rows
from .tensor_parallel import CollectiveError, PeerError, TensorParallel

# In `Step.scratch`: what the last block that ran returned.
LAST_OUTPUT = "last output"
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
        sites = [job_slice.job.sites for job_slice in slices]
        self.sites = sites[0] if len(sites) == 1 else frozenset().union(*sites)
        depths = [job_slice.job.plan.depth for job_slice in slices]
        all_ours = sum(job_slice.n_tokens for job_slice in slices) == self.n_tokens
        # The block at which this step may end, if every request agrees.
        self.depth: int | None = None
        if slices and all_ours and None not in depths:
            self.depth = max(filter(None, depths), default=0)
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
        starts = accumulate(map(self._lengths.__getitem__, request_ids), initial=0)
        first_rows = dict(zip(request_ids, starts, strict=False))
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
        counts = (1 + len(self.drafts.get(each, ())) for each in self.request_ids)
        places = dict(zip(self.request_ids, accumulate(counts, initial=0), strict=False))
        for job_slice in self.slices:
            for write in job_slice.writes.get(SAMPLER, ()):
                assert isinstance(write, CallbackOp)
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
            if not len(tokens):
                continue
            sources = job_slice.as_rows(number, tokens, in_step)
            if job_slice.held is not None:
                job_slice.held[number, site] = sources.copy_from(x)
                continue
            buffer_rows = job_slice.as_rows((number, "targets"), targets, in_step=False)
            job_slice.job.store(number, site, x.detach() if self.gradients else x, sources, buffer_rows)
