"""The totals of a running pool, which a rank keeps on its device while the replies grow."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..protocol.pooling import COUNTS, RunningPool, totals_of
from .rows import Rows, upload


class _Round(NamedTuple):
    """Rows to add at once: which they are, and for each of their prompts its number and how many it has."""

    tokens: Rows
    prompts: Rows
    lengths: Tensor


class _Plan(NamedTuple):
    """How some tokens enter the totals. It serves every site of a capture."""

    rounds: list[_Round]
    # For the totals after each round, end to end: their rows in the buffers, and how many positions they stand for.
    targets: Rows
    counts: np.ndarray


class RunningTotals:
    """Of one capture. Each prompt's rows must come in order, and those that run again after a preemption count once."""

    def __init__(self, pool: RunningPool, first_rows: list[int], device: torch.device) -> None:
        self._pool = pool
        self._first_rows = np.array(first_rows)
        self._device = device
        self._n_added = np.zeros(len(first_rows), np.int64)
        # By site, or by the part of a readout.
        self._totals: dict[str, Tensor] = {}
        self._plan: _Plan | None = None

    # Any thread may deliver the rows of CUDA graphs.
    @torch.inference_mode()
    def add(self, name: str, x: Tensor, places: np.ndarray) -> tuple[dict[str, Tensor], Rows] | None:
        """What to write to which rows of the buffers. `places` number all of the capture's positions, end to end.

        Every site is given the same places, and always the same site first.
        """
        if name not in self._totals:
            self._totals[name] = self._empty_totals(x)
        is_first = name == next(iter(self._totals))
        if is_first:
            self._plan = self._planned(places)
        if self._plan is None:
            return None
        kind = self._pool.kind
        totals = self._totals[name]
        results = []
        for tokens, prompts, lengths in self._plan.rounds:
            own = totals_of(kind, tokens.of(x), lengths)
            if kind == "mean":
                own += prompts.of(totals)
            elif kind == "max":
                own = torch.maximum(own, prompts.of(totals))
            totals[prompts.index] = own
            results.append(own)
        written = {name: torch.cat(results)}
        if is_first:
            written[COUNTS] = upload(self._plan.counts, self._device)
        return written, self._plan.targets

    def _empty_totals(self, x: Tensor) -> Tensor:
        shape = (len(self._first_rows), *x.shape[1:])
        if self._pool.kind == "mean":
            return x.new_zeros(shape, dtype=torch.float32)
        return x.new_full(shape, -torch.inf if self._pool.kind == "max" else 0)

    def _planned(self, places: np.ndarray) -> _Plan | None:
        """A prompt's last few rows each get a round, since the reply may turn out to end at any of them."""
        depth = self._pool.depth
        tokens = places.argsort()
        prompts = self._first_rows.searchsorted(places[tokens], side="right") - 1
        counts = places[tokens] - self._first_rows[prompts] + 1
        is_new = counts > self._n_added[prompts]
        tokens, prompts, counts = (each[is_new] for each in (tokens, prompts, counts))
        if not len(tokens):
            return None
        np.maximum.at(self._n_added, prompts, counts)
        n_later = np.minimum(self._n_added[prompts] - counts, depth - 1)
        rounds = []
        lasts = []
        for number in np.unique(n_later)[::-1]:
            own = np.flatnonzero(n_later == number)
            members, lengths = np.unique(prompts[own], return_counts=True)
            rows = Rows(tokens[own], self._device)
            rounds.append(_Round(rows, Rows(members, self._device), upload(lengths, self._device)))
            lasts.append(own[lengths.cumsum() - 1])
        last = np.concatenate(lasts)
        return _Plan(rounds, Rows(prompts[last] * depth + counts[last] % depth, self._device), counts[last])
