"""Steps with drafts. Their captured rows wait on the device until the sampler has said which of them count.

vLLM launches a step before it has the last one's tokens. So after a step with drafts, the host knows a request's
position only to within their number. Mostly the same edits and captures apply wherever in that range it lies, and the
step runs on nominal positions. Near the edge of an edit or a capture, the rank waits for the true ones.
"""

import threading
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np
import torch
from jaxtyping import Shaped
from torch import Tensor

from ..protocol.backend import StepCounts
from ..protocol.ops import UNBOUNDED
from ..protocol.tokens import TokenTable
from ..vllm_compat.worker.drafts import Verdict
from ..vllm_compat.worker.runner import Schedule
from .job import RankJob
from .job_slice import JobSlice, Span
from .rows import Rows
from .transfer.host_copier import BATCH_BYTES, BATCH_STEPS, HostCopier

# By capture and site.
Held = dict[tuple[int, str], Tensor]


class DraftSlice(JobSlice):
    """A job's share of steps with drafts, on nominal positions. It serves each step in which the same would happen."""

    def __init__(self, job: RankJob, tokens: TokenTable, request_ids: tuple[str, ...]) -> None:
        super().__init__(job, tokens, request_ids)
        self.held: Held = {}
        self._nominal = dict(zip(request_ids, self.spans(), strict=True))
        self._stops = {
            request_id: start if job.has_values_by_position else start + job.steps_alike(prompt, start)
            for request_id, (prompt, start, _) in self._nominal.items()
        }
        # By capture: the tokens that it keeps, and their nominal rows in its buffers.
        self.captured = [self.captured_tokens(number) for number in range(len(job.captured))]

    def serves(self, spans: list[Span], doubts: dict[str, int]) -> bool:
        """Whether it is right for these, each of which may truly start earlier by up to its doubt."""
        if self._nominal.keys() != {span.request_id for span in spans}:
            return False
        for _, latest, length, request_id in spans:
            _, start, own_length = self._nominal[request_id]
            earliest = max(latest - doubts.get(request_id, 0), 0)
            is_alike = start <= earliest and latest + length <= self._stops[request_id]
            if length != own_length or not (is_alike or earliest == latest == start):
                return False
        return True

    def is_followed_by(self, starts: dict[str, int]) -> bool:
        return False

    def steps_alike(self) -> int:
        return UNBOUNDED


class _Share(NamedTuple):
    """What one job had in one step."""

    job_slice: DraftSlice
    held: Held


class _JudgedStep(NamedTuple):
    """A step whose sampler has been launched."""

    shares: list[_Share]
    schedule: Schedule
    # Request id -> how far before the schedule's start it may have begun.
    doubts: dict[str, int]
    verdict: Verdict


class _Accepted(NamedTuple):
    """A site's held rows of one step, which of them count, and their true rows in the buffers."""

    rows: Shaped[Tensor, "token ..."]
    is_kept: np.ndarray
    targets: np.ndarray


class Drafts:
    """A rank's account of its steps with drafts. Any thread may ask it to deliver."""

    def __init__(self, counts: StepCounts, copier: HostCopier | None) -> None:
        self._counts = counts
        self._copier = copier
        self._schedule = Schedule(set(), {}, {}, {}, {})
        self._doubts: dict[str, int] = {}
        self._last_verdict: Verdict | None = None
        self._unread: deque[_JudgedStep] = deque()
        self._accepted: dict[RankJob, dict[tuple[int, str], list[_Accepted]]] = {}
        self._n_steps = 0
        self._n_bytes = 0
        self._stream = torch.cuda.Stream(copier.device) if copier else None
        self._model_stream: torch.cuda.Stream | None = None
        self._arrival: torch.cuda.Event | None = None
        self._lock = threading.RLock()

    def begin_step(self, schedule: Schedule) -> None:
        """Only the step before this one can still be in flight."""
        last = self._schedule.drafts
        self._doubts = {name: len(last[name]) for name in last if name in schedule.lengths and name not in schedule.new}
        self._schedule = schedule
        if self._n_bytes > BATCH_BYTES:
            self.deliver(waits=True)

    def slice_for(self, job: RankJob, spans: list[Span], before: JobSlice | None) -> DraftSlice | None:
        """None if drafts play no part in the job's share of this step."""
        doubts = self._doubts
        if not any(span.request_id in doubts or span.request_id in self._schedule.drafts for span in spans):
            # Its rows will be stored as they come, and a pool must get the earlier ones first.
            with self._lock:
                if job in self._accepted:
                    self.deliver(waits=True)
            return None
        if isinstance(before, DraftSlice) and before.serves(spans, doubts):
            return before
        earliest = [span._replace(start=max(span.start - doubts.get(span.request_id, 0), 0)) for span in spans]
        nominal = DraftSlice.of_spans(job, earliest)
        if nominal.serves(spans, doubts):
            return nominal
        assert self._last_verdict is not None
        judged = self._last_verdict.read()
        exact = [
            each._replace(start=judged[each.request_id].stop) if each.request_id in doubts else each for each in spans
        ]
        return DraftSlice.of_spans(job, exact)

    def end_step(self, slices: list[JobSlice], verdict: Verdict) -> None:
        self._last_verdict = verdict
        shares = [_Share(each, each.held) for each in slices if isinstance(each, DraftSlice)]
        if not shares:
            return
        with self._lock:
            self._model_stream = torch.cuda.current_stream() if self._copier else None
            for job_slice, held in shares:
                job_slice.held = {}
                self._accepted.setdefault(job_slice.job, {})
                self._n_bytes += sum(rows.nbytes for rows in held.values())
            self._unread.append(_JudgedStep(shares, self._schedule, self._doubts, verdict))
            self._n_steps += 1
            self._read_verdicts(waits=False)
            if self._n_steps >= BATCH_STEPS:
                self.deliver(waits=False)

    def deliver(self, waits: bool) -> None:
        """Send off the accepted rows of the steps that the device has finished, or with `waits` of all."""
        with self._lock:
            self._read_verdicts(waits)
            accepted = self._accepted
            self._accepted = {share.job_slice.job: {} for step in self._unread for share in step.shares}
            self._n_steps = len(self._unread)
            self._n_bytes = 0
            if not any(accepted.values()):
                return
            with torch.inference_mode(), self._beside_the_model():
                for job, sites in accepted.items():
                    for (capture, site), steps in sites.items():
                        _store(job, capture, site, steps)

    def flush(self) -> None:
        """Return once the accepted rows of every step that has come back have arrived."""
        self.deliver(waits=False)
        if self._arrival is not None:
            self._arrival.synchronize()

    @contextmanager
    def _beside_the_model(self) -> Iterator[None]:
        """On a stream of its own, so that to wait for rows is not to wait for the step in flight."""
        if self._copier is None or self._stream is None or self._model_stream is None:
            yield
            return
        with torch.cuda.stream(self._stream):
            yield
            self._arrival = self._copier.checkpoint()
        # Later steps may reuse the held rows' memory, and add to the same pools.
        self._model_stream.wait_stream(self._stream)

    def _read_verdicts(self, waits: bool) -> None:
        while self._unread and (waits or self._unread[0].verdict.is_ready()):
            step = self._unread.popleft()
            for share in step.shares:
                self._accept(share, step)

    def _accept(self, share: _Share, step: _JudgedStep) -> None:
        job_slice = share.job_slice
        job = job_slice.job
        names = job_slice.request_ids
        judged = step.verdict.read()
        nominal = job_slice.tokens.spans
        n_rejected = np.array([judged[name].n_rejected for name in names])
        n_kept = nominal.lengths - n_rejected
        starts = np.array([judged[name].stop for name in names]) - n_kept
        behind = np.array([step.schedule.starts[name] for name in names]) - starts
        if ((behind < 0) | (behind > [step.doubts.get(name, 0) for name in names])).any():
            job.fail("vLLM ran drafts at other positions than it had scheduled. Boot without `speculative_config`.")
            return
        n_drafted = sum(len(step.schedule.drafts.get(name, ())) for name in names)
        self._counts.drafted_tokens += n_drafted
        self._counts.accepted_tokens += n_drafted - int(n_rejected.sum())
        self._counts.recomputed_tokens += job.advance(nominal._replace(starts=starts, lengths=n_kept))

        is_kept = job_slice.tokens.positions < (nominal.starts + n_kept).repeat(nominal.lengths)
        shifts = (starts - nominal.starts).repeat(nominal.lengths)
        fates = [(is_kept[tokens], targets + shifts[tokens]) for tokens, targets in job_slice.captured]
        for (capture, site), rows in share.held.items():
            self._accepted[job].setdefault((capture, site), []).append(_Accepted(rows, *fates[capture]))


def _store(job: RankJob, capture: int, site: str, steps: list[_Accepted]) -> None:
    rows, kept, targets = zip(*steps, strict=True)
    sources = np.flatnonzero(np.concatenate(kept))
    if not len(sources) or job.error is not None:
        return
    # In the order of the buffer, so that a prompt's rows are one copy.
    places = np.concatenate(targets)[sources]
    places, firsts = np.unique(places, return_index=True)
    try:
        job.store(capture, site, torch.cat(rows), Rows(sources[firsts], job.device), Rows(places, job.device))
    except torch.OutOfMemoryError as error:
        job.fail(f"at {site}: OutOfMemoryError: {error}")
