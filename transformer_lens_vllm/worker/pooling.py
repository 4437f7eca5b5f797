"""The totals of a running pool, which a rank keeps on its device in place of the tokens' rows."""

from collections import defaultdict
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from ..protocol.pooling import COUNTS, RunningPool, totals_of
from ..protocol.spec import Capture
from .rows import Rows, upload

# What to write to a capture's buffers, by name, and to which of their rows.
Written = tuple[dict[str, Tensor], Rows]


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


class Totals:
    """Of one capture. Rows that run again after a preemption count once."""

    def __init__(self, pool: RunningPool, first_rows: list[int], device: torch.device) -> None:
        self._pool = pool
        self._first_rows = np.array(first_rows)
        self._device = device
        # By site, or by the part of a readout.
        self._totals: dict[str, Tensor] = {}

    def add(self, name: str, x: Tensor, places: np.ndarray) -> Written | None:
        """`places` number all of the capture's positions, end to end."""
        raise NotImplementedError

    def _prompts_of(self, places: np.ndarray) -> np.ndarray:
        return self._first_rows.searchsorted(places, side="right") - 1

    def _round(self, tokens: np.ndarray, prompts: np.ndarray) -> _Round:
        """The tokens are in the order of their prompts."""
        members, lengths = np.unique(prompts, return_counts=True)
        return _Round(Rows(tokens, self._device), Rows(members, self._device), upload(lengths, self._device))

    def _totals_of(self, name: str, x: Tensor) -> Tensor:
        kind = self._pool.kind
        if name not in self._totals:
            shape = (len(self._first_rows), *x.shape[1:])
            dtype = torch.float32 if kind == "mean" else x.dtype
            self._totals[name] = x.new_full(shape, -torch.inf if kind == "max" else 0, dtype=dtype)
        return self._totals[name]

    # Any thread may deliver the rows of CUDA graphs.
    @torch.inference_mode()
    def _added(self, totals: Tensor, x: Tensor, rows: _Round) -> Tensor:
        """The new totals of these rows' prompts."""
        kind = self._pool.kind
        own = totals_of(kind, rows.tokens.of(x), rows.lengths)
        if kind == "mean":
            own += rows.prompts.of(totals)
        elif kind == "max":
            own = torch.maximum(own, rows.prompts.of(totals))
        totals[rows.prompts.index] = own
        return own


class PassTotals(Totals):
    """Of a forward pass. Where prompts share work, rows come in any order, and in another for each site."""

    def __init__(self, pool: RunningPool, first_rows: list[int], n_places: int, device: torch.device) -> None:
        super().__init__(pool, first_rows, device)
        self._is_added: dict[str, np.ndarray] = defaultdict(partial(np.zeros, n_places, bool))

    def add(self, name: str, x: Tensor, places: np.ndarray) -> Written | None:
        is_added = self._is_added[name]
        tokens = places.argsort()
        tokens = tokens[~is_added[places[tokens]]]
        if not len(tokens):
            return None
        is_added[places] = True
        rows = self._round(tokens, self._prompts_of(places[tokens]))
        return {name: self._added(self._totals_of(name, x), x, rows)}, rows.prompts


class ReplyTotals(Totals):
    """Of a generation. Each prompt's rows come in order, and each step gives all sites the same places, in turn."""

    def __init__(self, pool: RunningPool, first_rows: list[int], device: torch.device) -> None:
        super().__init__(pool, first_rows, device)
        self._n_added = np.zeros(len(first_rows), np.int64)
        self._plan: _Plan | None = None
        # The sites that have had that plan's places. One that comes again brings new ones.
        self._served: set[str] = set()
        # Once some sites have come side by side, their totals are views of this.
        self._stacked: Tensor | None = None

    def add(self, name: str, x: Tensor, places: np.ndarray) -> Written | None:
        is_first = not self._served or name in self._served
        if is_first:
            self._plan = self._planned(places)
            self._served = set()
        self._served.add(name)
        if self._plan is None:
            return None
        totals = self._totals_of(name, x)
        written = {name: torch.cat([self._added(totals, x, rows) for rows in self._plan.rounds])}
        if is_first:
            written[COUNTS] = upload(self._plan.counts, self._device)
        return written, self._plan.targets

    def add_all(self, sites: list[str], x: Float[Tensor, "token site d_model"], places: np.ndarray) -> Written | None:
        """All of this rank's sites at once, at the cost to the host of one."""
        self._served = set()
        plan = self._planned(places)
        if plan is None:
            return None
        if self._stacked is None:
            self._stacked = torch.stack([self._totals_of(site, x[:, 0]) for site in sites], dim=1)
            self._totals = dict(zip(sites, self._stacked.unbind(dim=1), strict=True))
        totals = torch.cat([self._added(self._stacked, x, rows) for rows in plan.rounds])
        written = dict(zip(sites, totals.unbind(dim=1), strict=True))
        return written | {COUNTS: upload(plan.counts, self._device)}, plan.targets

    def _planned(self, places: np.ndarray) -> _Plan | None:
        """A prompt's last few rows each get a round, since the reply may turn out to end at any of them."""
        depth = self._pool.depth
        tokens = places.argsort()
        prompts = self._prompts_of(places[tokens])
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
            rounds.append(self._round(tokens[own], prompts[own]))
            lasts.append(own[np.diff(prompts[own], append=-1) != 0])
        last = np.concatenate(lasts)
        return _Plan(rounds, Rows(prompts[last] * depth + counts[last] % depth, self._device), counts[last])


def totals_for(capture: Capture, first_rows: list[int], device: torch.device) -> Totals:
    pool = capture.running
    assert pool is not None
    if pool.depth > 1:
        return ReplyTotals(pool, first_rows, device)
    return PassTotals(pool, first_rows, first_rows[-1] + len(capture.positions[-1]), device)
