"""What the tap kernels are to do in a step, worked out on the host."""

from typing import NamedTuple

import numpy as np
import torch

from ...protocol.ops import EditOp
from ..job import TABLE_KINDS, RankJob
from ..job_slice import JobSlice
from ..rows import Rows

# "when" is one condition.
EDIT_CODES = {kind: code for code, kind in enumerate((*TABLE_KINDS, "when"))}
# The fields of an entry. Numbers are stored as their bits in float32. A clamp reads along the vector OTHER, and holds
# that between NUMBER and HIGH. A condition goes on at the entry OTHER, unless the row along its vector is above NUMBER.
KIND, VECTOR, NUMBER, NEXT, OTHER, HIGH = range(6)
ENTRY_SIZE = 8


class Demand(NamedTuple):
    """How much of each table a step needs."""

    entries: int
    vectors: int
    slots: int


class CaptureSlots(NamedTuple):
    """One capture's arena slots, as `[site, token]`, and each token's row in its buffers."""

    job: RankJob
    capture: int
    sites: list[str]
    slots: np.ndarray
    targets: np.ndarray


def demand_of(job_slice: JobSlice) -> Demand:
    """Counted over the whole spec, so that every rank finds the same."""
    n_entries = 0
    n_vectors = 0
    n_slots = 0
    for _, edit in job_slice.table_edits:
        n_tokens = len(job_slice.edited_tokens(edit)[0])
        n_entries += n_tokens * (1 + len(edit.conditions))
        n_vectors += min(n_tokens, 1) * len(edit.directions())
        index = job_slice.value_indices(edit)
        n_vectors += min(n_tokens, 1) if isinstance(index, slice) else len(np.unique(index))
    for number, capture in enumerate(job_slice.job.spec.captures):
        n_slots += len(capture.sites) * len(job_slice.captured_tokens(number)[0])
    return Demand(n_entries, n_vectors, n_slots)


class TapProgram:
    """The edits and captures of one step, as the tables that the tap kernels read.

    `cells[row, site]` holds the first entry of a chain of edits and an arena slot. Zero means none of either.
    Rows are numbered slice by slice, because the runner has not yet chosen its order.
    """

    def __init__(self, parts: list["SliceProgram"], n_columns: int) -> None:
        counts = [(len(each.cells), len(each.entries), each.n_vectors, each.n_slots) for each in parts]
        sizes = np.array(counts, np.int32).reshape(-1, 4)
        n_rows, n_entries, _, n_slots = sizes.T
        _, first_entries, first_vectors, first_slots = (sizes.cumsum(axis=0, dtype=np.int32) - sizes).T
        self.cells = np.concatenate([np.zeros((0, n_columns, 2), np.int32), *(each.cells for each in parts)])
        self.entries = np.concatenate([np.zeros((1, ENTRY_SIZE), np.int32), *(each.entries for each in parts)])
        # A single part needs no renumbering, which would delay the launch of a short call.
        if len(parts) > 1:
            firsts = np.stack([first_entries, first_slots], axis=1).repeat(n_rows, axis=0)
            self.cells += (self.cells != 0) * firsts[:, None]
            _renumber(self.entries[1:], first_entries.repeat(n_entries), first_vectors.repeat(n_entries))
        self.vectors = [vectors for each in parts for vectors in each.vectors]
        self.n_slots = int(n_slots.sum())
        self.capture_slots = [
            CaptureSlots(job, capture, sites, slots + first, targets + each.age)
            for each, first in zip(parts, first_slots.tolist(), strict=True)
            for job, capture, sites, slots, targets in each.capture_slots
            if each.job_slice.held is None
        ]
        # Those of steps with drafts, whose rows go to their slices.
        self.held_slots = [
            (each.job_slice, capture, sites, Rows((slots + first).ravel(), job.device))
            for each, first in zip(parts, first_slots.tolist(), strict=True)
            if each.job_slice.held is not None
            for job, capture, sites, slots, _ in each.capture_slots
        ]
        # While a batch decodes, its steps are all alike, and this program serves `lifetime` of them.
        self.lifetime = min((each.lifetime - each.age for each in parts), default=1)
        self.age = 0


def _renumber(entries: np.ndarray, first_entries: np.ndarray, first_vectors: np.ndarray) -> None:
    other = entries[:, OTHER]
    is_condition = entries[:, KIND] == EDIT_CODES["when"]
    other += np.where(is_condition, (other != 0) * first_entries, first_vectors)
    entries[:, NEXT] += (entries[:, NEXT] != 0) * first_entries
    entries[:, VECTOR] += first_vectors


class SliceProgram:
    """One job's part of a `TapProgram`, numbered as if it were alone. It lasts while other jobs come and go."""

    def __init__(self, job_slice: JobSlice, columns: dict[str, int], width: int, demand: Demand) -> None:
        self.demand = demand
        self.cells = np.zeros((job_slice.n_tokens, len(columns), 2), dtype=np.int32)
        self.vectors: list[torch.Tensor] = []
        self.capture_slots: list[CaptureSlots] = []
        self.n_slots = 0
        self.n_vectors = 0
        self.lifetime = job_slice.steps_alike()
        self.job_slice = job_slice
        self._first_move = job_slice.n_moves
        self._columns = columns
        self._width = width
        self._entries = [np.zeros((0, ENTRY_SIZE), dtype=np.int32)]
        self._n_entries = 1
        # Last edit first, so that each can point to the one that follows it.
        for site, edit in reversed(job_slice.table_edits):
            if site not in columns:
                continue
            tokens, _ = job_slice.edited_tokens(edit)
            if len(tokens):
                self._prepend_edit(self.cells[:, columns[site], 0], tokens, job_slice, edit)
        self.entries = np.concatenate(self._entries)
        self._assign_slots(job_slice, self.cells[..., 1])

    @property
    def age(self) -> int:
        return self.job_slice.n_moves - self._first_move

    def _prepend_edit(self, heads: np.ndarray, tokens: np.ndarray, job_slice: JobSlice, edit: EditOp) -> None:
        following = heads[tokens]
        bounds = edit.bounds
        tensor = job_slice.job.tensor
        values = tensor(edit.value).flatten(0, 1)
        index = job_slice.value_indices(edit)
        if isinstance(index, slice):
            vectors = self._add_vectors(values[index])
        else:
            distinct, places = np.unique(index, return_inverse=True)
            vectors = self._add_vectors(Rows(distinct, values.device).of(values))[places]
        new = self._prepend(heads, tokens, edit.kind, vectors, bounds.low if bounds else edit.scale)
        if bounds:
            new[:, OTHER] = new[:, VECTOR] if bounds.read is None else self._add_vectors(tensor(bounds.read)[0])
            new[:, HIGH] = _bits(bounds.high)
        for direction, above in edit.conditions:
            condition = self._prepend(heads, tokens, "when", self._add_vectors(tensor(direction)[0]), above)
            condition[:, OTHER] = following

    def _prepend(
        self, heads: np.ndarray, tokens: np.ndarray, kind: str, vectors: np.ndarray, number: float
    ) -> np.ndarray:
        """Put a new entry at the head of each token's chain, and return those entries."""
        new = np.zeros((len(tokens), ENTRY_SIZE), dtype=np.int32)
        new[:, KIND] = EDIT_CODES[kind]
        new[:, VECTOR] = vectors
        new[:, NUMBER] = _bits(number)
        new[:, NEXT] = heads[tokens]
        heads[tokens] = self._n_entries + np.arange(len(tokens))
        self._entries.append(new)
        self._n_entries += len(new)
        return new

    def _add_vectors(self, values: torch.Tensor) -> np.ndarray:
        self.vectors.append(values.float().expand(-1, self._width))
        self.n_vectors += len(values)
        return np.arange(self.n_vectors - len(values), self.n_vectors)

    def _assign_slots(self, job_slice: JobSlice, slots: np.ndarray) -> None:
        if job_slice.job.sink is None:
            return
        for number, capture in enumerate(job_slice.job.spec.captures):
            sites = [site for site in capture.sites if site in job_slice.job.sites]
            tokens, targets = job_slice.captured_tokens(number)
            if not sites or not len(tokens):
                continue
            where = (tokens[None, :], np.array([self._columns[site] for site in sites])[:, None])
            # A row that two captures want has one slot, and two routes from it.
            current = slots[where]
            fresh = self.n_slots + 1 + np.arange(current.size).reshape(current.shape)
            slots[where] = np.where(current == 0, fresh, current)
            self.n_slots += current.size
            self.capture_slots.append(
                CaptureSlots(job_slice.job, number, sites, slots[where].astype(np.int64), targets)
            )


def _bits(number: float) -> np.int32:
    return np.float32(number).view(np.int32)
