"""The graph lane: device tables that tell the recorded tap kernels what to do with each row."""

from collections.abc import Callable

import numpy as np
import torch

from . import kernels
from .courier import Consignment, Courier
from .orders import EDIT_CODES, Orders, Question, demand_of
from .rows import Rows, upload
from .step import Step
from .taps.rig import guarded

_MAX_ENTRIES = 2**17
_MAX_VECTORS = 1024
_MAX_ARENA_BYTES = 256 * 2**20
# Each Python hook may cost one more replay. Beyond these, one eager step is faster.
_MAX_HOOKS = 3
_MAX_HOOKED_TOKENS = 256


class TapTables:
    """The device's copy of a step's `Orders`, and the arena in which the taps leave captured rows."""

    def __init__(
        self, sites: list[str], n_model_sites: int, width: int, dtype: torch.dtype, max_rows: int, courier: Courier
    ) -> None:
        """`sites` are this rank's. The arena is sized by the whole model's, so that it is the same on every rank."""
        self._columns = {site: column for column, site in enumerate(sites)}
        self._courier = courier
        self._device = device = courier.device
        n_slots = min(max_rows * n_model_sites, _MAX_ARENA_BYTES // (width * dtype.itemsize))
        self._cells = torch.zeros(max_rows, len(sites), 2, dtype=torch.int32, device=device)
        self._entries = torch.zeros(_MAX_ENTRIES, 4, dtype=torch.int32, device=device)
        self._vectors = torch.zeros(_MAX_VECTORS, width, dtype=torch.float32, device=device)
        self._arena = torch.zeros(n_slots + 1, width, dtype=dtype, device=device)
        self._orders: Orders | None = None
        self._consignment: Consignment | None = None
        self._armed_order: object = None
        self._armed_rows = 0

    def launch(
        self, sites: list[str], hidden: torch.Tensor, residual: torch.Tensor | None, branch: bool, scale: float
    ) -> None:
        # A larger batch is a profiling run, and a wrong width is reported by the boot check.
        if len(hidden) <= len(self._cells) and hidden.shape[1:] == self._arena.shape[1:]:
            tables = (self._cells, self._entries, self._vectors, self._arena)
            kernels.tap(hidden, residual, self._columns[sites[0]], len(sites), branch, scale, tables)

    def accept(self, step: Step, repeatable: bool) -> bool:
        """Prepare this step's orders, or say that it must take the eager lane."""
        orders = self._orders
        if step.has_moved_on and orders is not None and orders.age + 1 < orders.lifetime:
            orders.age += 1
            return True
        if self._consignment is not None:
            self._consignment.send()
        self._orders = self._consignment = self._armed_order = None
        if step.n_tokens > len(self._cells) or any(part.needs_eager() for part in step.parts):
            return False
        if step.n_table_hooks > (_MAX_HOOKS if repeatable and step.n_tokens <= _MAX_HOOKED_TOKENS else 0):
            return False
        demand = demand_of(step.parts)
        if demand.entries >= _MAX_ENTRIES or demand.vectors > _MAX_VECTORS or demand.slots >= len(self._arena):
            return False
        self._orders = Orders(step.parts, self._columns, self._arena.shape[1], self._device)
        return True

    def arm(self, step: Step) -> None:
        """Upload the accepted orders, in the runner's order of rows."""
        orders = self._orders
        assert orders is not None
        if self._armed_order == step.request_ids:
            return
        if self._armed_order is None and orders.vectors:
            entries, vectors = np.concatenate(orders.entries), torch.cat(orders.vectors)
            self._entries[: len(entries)] = upload(entries, self._device)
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
            self._entries[question.entries, 0] = EDIT_CODES["show"]

    def drain(self) -> Consignment | None:
        """Take what the taps left in the arena. The result carries the rows that go straight to the jobs' buffers."""
        orders = self._orders
        assert orders is not None
        for delivery in orders.deliveries:
            if (sink := delivery.part.job.sink) and sink.buffers is None:
                targets = Rows(delivery.part.captured_tokens(delivery.capture)[1], self._device)
                for site, slots in zip(delivery.sites, delivery.slots, strict=True):
                    sink.store(delivery.capture, site, self._arena, Rows(slots, self._device), targets)
        if self._consignment is None or not self._consignment.load():
            self._consignment = self._consign(orders)
        return self._consignment

    def _consign(self, orders: Orders) -> Consignment | None:
        slots, addresses = [], []
        for delivery in orders.deliveries:
            if (sink := delivery.part.job.sink) and sink.buffers is not None:
                bases = np.array([sink.buffers[delivery.capture][site].data_ptr() for site in delivery.sites])
                _, targets = delivery.part.captured_tokens(delivery.capture)
                slots.append(delivery.slots.ravel())
                addresses.append((bases[:, None] + targets * self._arena[0].nbytes).ravel())
        if not slots:
            return None
        source, n_steps = self._arena[: orders.n_slots + 1], orders.lifetime - orders.age
        return Consignment(self._courier, source, np.concatenate(slots), np.concatenate(addresses), n_steps)

    def _ask(self, step: Step, question: Question) -> bool:
        """Whether the hook changed its rows."""
        rows = self._vectors[question.vectors].to(self._arena.dtype, copy=True)
        answer = step.call_back(question.part, question.callback, rows)
        if answer is not None:
            self._vectors[question.vectors] = answer
            self._entries[question.entries, 0] = EDIT_CODES["set"]
        return answer is not None
