"""What the tap kernels are to do in a step, worked out on the host."""

from dataclasses import dataclass
from typing import NamedTuple, get_args

import numpy as np
import torch

from ...protocol.ops import CallbackOp, EditKind
from ..job_slice import JobSlice
from ..rows import upload

# "show" changes nothing, and writes the row to its vector for a Python hook to see.
EDIT_CODES = {kind: code for code, kind in enumerate((*get_args(EditKind), "show"))}


class Demand(NamedTuple):
    """How much of each table a step needs."""

    entries: int
    vectors: int
    slots: int


@dataclass
class CallbackSlot:
    """A Python hook's place in the chains: one entry and one vector for each token of its slice."""

    job_slice: JobSlice
    site: str
    callback: CallbackOp
    entries: slice
    vectors: slice


@dataclass
class CaptureSlots:
    """One capture's arena slots, as `[site, token]`."""

    job_slice: JobSlice
    capture: int
    sites: list[str]
    slots: np.ndarray


def demand_of(slices: list[JobSlice]) -> Demand:
    """Counted over the whole plan, so that every rank finds the same."""
    n_entries = n_vectors = sum(job_slice.job.n_table_hooks * job_slice.n_tokens for job_slice in slices)
    n_slots = 0
    for job_slice in slices:
        for edit in job_slice.table_edits:
            n_tokens = len(job_slice.edited_tokens(edit)[0])
            n_entries += n_tokens
            n_vectors += n_tokens if job_slice.job.varies_by_position(edit) else min(n_tokens, 1)
        for number, capture in enumerate(job_slice.job.plan.captures):
            n_slots += len(capture.sites) * len(job_slice.captured_tokens(number)[0])
    return Demand(n_entries, n_vectors, n_slots)


class TapProgram:
    """The edits and captures of one step, as the tables that the tap kernels read.

    `cells[row, site]` holds the first entry of a chain of edits and an arena slot. Zero means none of either.
    An entry is (kind, vector, scale's bits, next entry). Rows are numbered slice by slice, because the runner has not
    yet chosen its order.
    """

    def __init__(self, slices: list[JobSlice], columns: dict[str, int], width: int, device: torch.device) -> None:
        self.cells = np.zeros((sum(job_slice.n_tokens for job_slice in slices), len(columns), 2), dtype=np.int32)
        self.entries = [np.zeros((1, 4), dtype=np.int32)]
        self.vectors: list[torch.Tensor] = []
        self.callback_slots: list[CallbackSlot] = []
        self.capture_slots: list[CaptureSlots] = []
        self.n_slots = 0
        # While a batch decodes, its steps are all alike, and this program serves `lifetime` of them.
        self.lifetime = min((job_slice.steps_alike() for job_slice in slices), default=1)
        self.age = 0
        self._columns = columns
        self._width = width
        self._device = device
        self._n_entries, self._n_vectors = 1, 0
        first = 0
        for job_slice in slices:
            own_cells = self.cells[first : first + job_slice.n_tokens]
            self._chain_writes(job_slice, own_cells[..., 0])
            self._assign_slots(job_slice, own_cells[..., 1])
            first += job_slice.n_tokens
        self.callback_slots.sort(key=lambda slot: columns[slot.site])

    def _chain_writes(self, job_slice: JobSlice, heads: np.ndarray) -> None:
        # Last write first, so that each can point to the one that follows it.
        for site, write in reversed(job_slice.table_writes):
            if site not in self._columns:
                continue
            if isinstance(write, CallbackOp):
                own = (slice(first, first + job_slice.n_tokens) for first in (self._n_entries, self._n_vectors))
                self.callback_slots.insert(0, CallbackSlot(job_slice, site, write, *own))
                blank = torch.empty(job_slice.n_tokens, 1, device=self._device)
                self._prepend(heads[:, self._columns[site]], np.arange(job_slice.n_tokens), "show", blank, 1.0)
                continue
            tokens, places = job_slice.edited_tokens(write)
            if len(tokens):
                values = job_slice.job.values(write)
                values = values[upload(places, self._device)] if job_slice.job.varies_by_position(write) else values[:1]
                self._prepend(heads[:, self._columns[site]], tokens, write.kind, values, write.scale)

    def _prepend(self, heads: np.ndarray, tokens: np.ndarray, kind: str, values: torch.Tensor, scale: float) -> None:
        new = np.empty((len(tokens), 4), dtype=np.int32)
        new[:, 0] = EDIT_CODES[kind]
        new[:, 1] = self._n_vectors + np.arange(len(values))
        new[:, 2] = np.float32(scale).view(np.int32)
        new[:, 3] = heads[tokens]
        heads[tokens] = self._n_entries + np.arange(len(tokens))
        self.entries.append(new)
        self.vectors.append(values.float().expand(-1, self._width))
        self._n_entries += len(new)
        self._n_vectors += len(values)

    def _assign_slots(self, job_slice: JobSlice, slots: np.ndarray) -> None:
        if job_slice.job.sink is None:
            return
        for number, capture in enumerate(job_slice.job.plan.captures):
            sites = [site for site in capture.sites if site in job_slice.job.sites]
            tokens, _ = job_slice.captured_tokens(number)
            if not sites or not len(tokens):
                continue
            where = (tokens[None, :], np.array([self._columns[site] for site in sites])[:, None])
            # A row that two captures want has one slot, and two routes from it.
            current = slots[where]
            fresh = self.n_slots + 1 + np.arange(current.size).reshape(current.shape)
            slots[where] = np.where(current == 0, fresh, current)
            self.n_slots += current.size
            self.capture_slots.append(CaptureSlots(job_slice, number, sites, slots[where].astype(np.int64)))
