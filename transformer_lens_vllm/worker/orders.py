"""What the tap kernels are to do in a step, worked out on the host."""

from dataclasses import dataclass
from typing import NamedTuple, get_args

import numpy as np
import torch

from ..plan.job import Callback, EditKind
from .rows import upload
from .step import Part

# "show" changes nothing, and writes the row to its vector for a Python hook to see.
EDIT_CODES = {kind: code for code, kind in enumerate((*get_args(EditKind), "show"))}


class Demand(NamedTuple):
    entries: int
    vectors: int
    slots: int


@dataclass
class Question:
    """A Python hook's place in the chains: one entry and one vector for each token of its part."""

    part: Part
    site: str
    callback: Callback
    entries: slice
    vectors: slice


@dataclass
class Delivery:
    """One capture's arena slots, as `[site, token]`."""

    part: Part
    capture: int
    sites: list[str]
    slots: np.ndarray


def demand_of(parts: list[Part]) -> Demand:
    """Counted over the whole plan, so that every rank finds the same."""
    n_entries = n_vectors = sum(part.job.n_table_hooks * part.n_tokens for part in parts)
    n_slots = 0
    for part in parts:
        for edit in part.table_edits:
            n_tokens = len(part.edited_tokens(edit)[0])
            n_entries += n_tokens
            n_vectors += n_tokens if part.job.varies_by_position(edit) else min(n_tokens, 1)
        for number, capture in enumerate(part.job.plan.captures):
            n_slots += len(capture.sites) * len(part.captured_tokens(number)[0])
    return Demand(n_entries, n_vectors, n_slots)


class Orders:
    """`cells[row, site]` holds the first entry of a chain of edits and an arena slot. Zero means none of either.

    An entry is (kind, vector, scale's bits, next entry). Rows are numbered part by part, because the runner has not yet
    chosen its order.
    """

    def __init__(self, parts: list[Part], columns: dict[str, int], width: int, device: torch.device) -> None:
        self.cells = np.zeros((sum(part.n_tokens for part in parts), len(columns), 2), dtype=np.int32)
        self.entries = [np.zeros((1, 4), dtype=np.int32)]
        self.vectors: list[torch.Tensor] = []
        self.questions: list[Question] = []
        self.deliveries: list[Delivery] = []
        self.n_slots = 0
        # While a batch decodes, its steps are all alike, and these orders serve `lifetime` of them.
        self.lifetime = min((part.steps_alike() for part in parts), default=1)
        self.age = 0
        self._columns = columns
        self._width = width
        self._device = device
        self._n_entries, self._n_vectors = 1, 0
        first = 0
        for part in parts:
            own_cells = self.cells[first : first + part.n_tokens]
            self._chain_writes(part, own_cells[..., 0])
            self._assign_slots(part, own_cells[..., 1])
            first += part.n_tokens
        self.questions.sort(key=lambda question: columns[question.site])

    def _chain_writes(self, part: Part, heads: np.ndarray) -> None:
        # Last write first, so that each can point to the one that follows it.
        for site, write in reversed(part.table_writes):
            if site not in self._columns:
                continue
            if isinstance(write, Callback):
                own = (slice(first, first + part.n_tokens) for first in (self._n_entries, self._n_vectors))
                self.questions.insert(0, Question(part, site, write, *own))
                blank = torch.empty(part.n_tokens, 1, device=self._device)
                self._prepend(heads[:, self._columns[site]], np.arange(part.n_tokens), "show", blank, 1.0)
                continue
            tokens, places = part.edited_tokens(write)
            if len(tokens):
                values = part.job.values(write)
                values = values[upload(places, self._device)] if part.job.varies_by_position(write) else values[:1]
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

    def _assign_slots(self, part: Part, slots: np.ndarray) -> None:
        if part.job.sink is None:
            return
        for number, capture in enumerate(part.job.plan.captures):
            sites = [site for site in capture.sites if site in part.job.sites]
            tokens, _ = part.captured_tokens(number)
            if not sites or not len(tokens):
                continue
            where = (tokens[None, :], np.array([self._columns[site] for site in sites])[:, None])
            # A row that two captures want has one slot, and two routes from it.
            current = slots[where]
            fresh = self.n_slots + 1 + np.arange(current.size).reshape(current.shape)
            slots[where] = np.where(current == 0, fresh, current)
            self.n_slots += current.size
            self.deliveries.append(Delivery(part, number, sites, slots[where].astype(np.int64)))
