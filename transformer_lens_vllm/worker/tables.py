"""The graph lane: device tables that tell the recorded tap kernels what to do with each row."""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
import torch

from ..plan.job import Callback
from . import kernels
from .rows import Rows, upload
from .sink import Courier
from .step import Part, Step
from .taps.rig import guarded

_MAX_ENTRIES = 2**17
_MAX_VECTORS = 1024
_MAX_ARENA_BYTES = 256 * 2**20
# Each Python hook may cost one more replay. Beyond these, one eager step is faster.
_MAX_HOOKS = 3
_MAX_HOOKED_TOKENS = 256


@dataclass
class _Delivery:
    """One capture's arena slots, as `[site, token]`, and where each site's buffer begins."""

    part: int
    capture: int
    sites: list[str]
    slots: np.ndarray
    bases: np.ndarray | None


@dataclass
class _Question:
    """A Python hook's place in the chains: one entry and one vector for each token of its part."""

    part: int
    site: str
    callback: Callback
    entries: slice
    vectors: slice


@dataclass
class _Orders:
    """A step's tables, with rows numbered part by part: they are built before the runner has chosen its order."""

    cells: np.ndarray
    entries: np.ndarray
    vectors: list[torch.Tensor] = field(default_factory=list)
    n_slots: int = 0
    deliveries: list[_Delivery] = field(default_factory=list)
    questions: list[_Question] = field(default_factory=list)


class TapTables:
    """`cells[row, site]` holds the first entry of a chain of edits and an arena slot. Zero means none of either.

    An entry is (kind, vector, scale's bits, next entry).
    """

    def __init__(
        self, sites: list[str], n_model_sites: int, width: int, dtype: torch.dtype, max_rows: int, device: torch.device
    ) -> None:
        """`sites` are this rank's. The arena is sized by the whole model's, so that it is the same on every rank."""
        self.columns = {site: column for column, site in enumerate(sites)}
        n_slots = min(max_rows * n_model_sites, _MAX_ARENA_BYTES // (width * dtype.itemsize))
        self._cells = torch.zeros(max_rows, len(sites), 2, dtype=torch.int32, device=device)
        self._entries = torch.zeros(_MAX_ENTRIES, 4, dtype=torch.int32, device=device)
        self._vectors = torch.zeros(_MAX_VECTORS, width, dtype=torch.float32, device=device)
        self._arena = torch.zeros(n_slots + 1, width, dtype=dtype, device=device)
        self._device = device
        # While a batch decodes, its steps are all alike, and nothing is built or uploaded again.
        self._signature: object = None
        self._orders: _Orders | None = None
        self._armed_order: object = None
        self._armed_rows = 0

    def launch(
        self, sites: list[str], hidden: torch.Tensor, residual: torch.Tensor | None, branch: bool, scale: float
    ) -> None:
        # A larger batch is a profiling run, and a wrong width is reported by the boot check.
        if len(hidden) <= len(self._cells) and hidden.shape[1:] == self._arena.shape[1:]:
            tables = (self._cells, self._entries, self._vectors, self._arena)
            kernels.tap(hidden, residual, self.columns[sites[0]], len(sites), branch, scale, tables)

    def accept(self, step: Step, repeatable: bool) -> bool:
        """Prepare this step's orders, or say that it must take the eager lane."""
        if step.n_tokens > len(self._cells) or any(part.needs_eager() for part in step.parts):
            return False
        if step.n_table_hooks > (_MAX_HOOKS if repeatable and step.n_tokens <= _MAX_HOOKED_TOKENS else 0):
            return False
        signature = [
            (part.job.plan.id, [(s.prompt, s.length, part.job.phase(s.start, s.length)) for s in part.spans])
            for part in step.parts
        ]
        if signature != self._signature:
            self._signature, self._armed_order = signature, None
            self._orders = self._build(step.parts) if self._fit(step.parts) else None
        return self._orders is not None

    def arm(self, step: Step) -> None:
        """Upload the accepted orders, in the runner's order of rows."""
        orders = self._orders
        assert orders is not None
        if self._armed_order == step.request_ids:
            return
        if self._armed_order is None and orders.vectors:
            self._entries[: len(orders.entries)] = upload(orders.entries, self._device)
            vectors = torch.cat(orders.vectors)
            self._vectors[: len(vectors)] = vectors
        self._armed_order = step.request_ids
        busy_rows = step.n_tokens if orders.cells.any() else 0
        if n_rows := max(busy_rows, self._armed_rows):
            cells = np.zeros((n_rows, *orders.cells.shape[1:]), dtype=np.int32)
            if busy_rows:
                cells[np.concatenate([part.rows.array for part in step.parts])] = orders.cells
            self._cells[:n_rows] = upload(cells, self._device)
        self._armed_rows = busy_rows

    def replay_around_hooks(self, step: Step, replay: Callable[[], None]) -> None:
        """A graph cannot wait for Python. So it shows a hook its rows, and runs again with any answer set there."""
        assert self._orders is not None
        is_stale = True
        for question in self._orders.questions:
            if is_stale:
                replay()
            is_stale = guarded(step, frozenset([question.site]), self._ask, question)
        if is_stale:
            replay()
        for question in self._orders.questions:
            self._entries[question.entries, 0] = kernels.EDIT_CODES["show"]

    def drain(self, step: Step, courier: Courier) -> None:
        """Send what the taps left in the arena to the jobs' buffers."""
        assert self._orders is not None
        slots, addresses = [], []
        for delivery in self._orders.deliveries:
            part = step.parts[delivery.part]
            _, targets = part.captured_tokens(delivery.capture)
            if delivery.bases is not None:
                slots.append(delivery.slots.ravel())
                addresses.append((delivery.bases[:, None] + targets * self._arena[0].nbytes).ravel())
                continue
            assert part.job.sink is not None
            for site, site_slots in zip(delivery.sites, delivery.slots, strict=True):
                sources = Rows(site_slots, self._device)
                part.job.sink.store(delivery.capture, site, self._arena, sources, Rows(targets, self._device))
        if slots:
            # The next step may overwrite the arena while these rows are still on their way.
            staged = self._arena[: self._orders.n_slots + 1].clone()
            courier.scatter(staged, np.concatenate(slots), np.concatenate(addresses))

    def _ask(self, step: Step, question: _Question) -> bool:
        """Whether the hook changed its rows."""
        rows = self._vectors[question.vectors].to(self._arena.dtype, copy=True)
        answer = step.call_back(step.parts[question.part], question.callback, rows)
        if answer is not None:
            self._vectors[question.vectors] = answer
            self._entries[question.entries, 0] = kernels.EDIT_CODES["set"]
        return answer is not None

    def _fit(self, parts: list[Part]) -> bool:
        """Counted over the whole plan, so that every rank finds the same."""
        n_entries = n_vectors = n_slots = 0
        for part in parts:
            n_entries += part.job.n_table_hooks * part.n_tokens
            n_vectors += part.job.n_table_hooks * part.n_tokens
            for edit in part.job.table_edits:
                n_tokens = len(part.edited_tokens(edit)[0])
                n_entries += n_tokens
                n_vectors += n_tokens if part.job.varies_by_position(edit) else min(n_tokens, 1)
            for number, capture in enumerate(part.job.plan.captures):
                n_slots += len(capture.sites) * len(part.captured_tokens(number)[0])
        return n_entries < _MAX_ENTRIES and n_vectors <= _MAX_VECTORS and n_slots < len(self._arena)

    def _build(self, parts: list[Part]) -> _Orders:
        cells = np.zeros((sum(part.n_tokens for part in parts), len(self.columns), 2), dtype=np.int32)
        orders = _Orders(cells, np.zeros((1, 4), dtype=np.int32))
        first = 0
        for number, part in enumerate(parts):
            own_cells = cells[first : first + part.n_tokens]
            self._chain_writes(orders, number, part, own_cells[..., 0])
            self._assign_slots(orders, number, part, own_cells[..., 1])
            first += part.n_tokens
        orders.questions.sort(key=lambda question: self.columns[question.site])
        return orders

    def _chain_writes(self, orders: _Orders, number: int, part: Part, heads: np.ndarray) -> None:
        entries, n_entries, n_vectors = [orders.entries], len(orders.entries), sum(map(len, orders.vectors))
        # Last write first, so that each can point to the one that follows it.
        for site, write in reversed(part.job.table_writes):
            if site not in self.columns:
                continue
            if isinstance(write, Callback):
                tokens, values, kind, scale = np.arange(part.n_tokens), self._vectors[: part.n_tokens], "show", 1.0
                own = (slice(first, first + part.n_tokens) for first in (n_entries, n_vectors))
                orders.questions.insert(0, _Question(number, site, write, *own))
            else:
                (tokens, places), kind, scale = part.edited_tokens(write), write.kind, write.scale
                if not len(tokens):
                    continue
                values = part.job.values(write)
                values = values[upload(places, self._device)] if part.job.varies_by_position(write) else values[:1]
            new = np.empty((len(tokens), 4), dtype=np.int32)
            new[:, 0] = kernels.EDIT_CODES[kind]
            new[:, 1] = n_vectors + np.arange(len(values))
            new[:, 2] = np.float32(scale).view(np.int32)
            new[:, 3] = heads[tokens, self.columns[site]]
            heads[tokens, self.columns[site]] = n_entries + np.arange(len(tokens))
            entries.append(new)
            orders.vectors.append(values.float().expand(-1, self._vectors.shape[1]))
            n_entries += len(new)
            n_vectors += len(values)
        orders.entries = np.concatenate(entries)

    def _assign_slots(self, orders: _Orders, number: int, part: Part, slots: np.ndarray) -> None:
        sink = part.job.sink
        if sink is None:
            return
        for index, capture in enumerate(part.job.plan.captures):
            sites = [site for site in capture.sites if site in part.job.sites]
            tokens, _ = part.captured_tokens(index)
            if not sites or not len(tokens):
                continue
            where = (tokens[None, :], np.array([self.columns[site] for site in sites])[:, None])
            # A row that two captures want has one slot, and two routes from it.
            current = slots[where]
            fresh = orders.n_slots + 1 + np.arange(current.size).reshape(current.shape)
            slots[where] = np.where(current == 0, fresh, current)
            orders.n_slots += current.size
            buffers = sink.buffers
            bases = None if buffers is None else np.array([buffers[index][site].data_ptr() for site in sites])
            orders.deliveries.append(_Delivery(number, index, sites, slots[where].astype(np.int64), bases))
