"""A job as one rank holds it between steps."""

from bisect import bisect_right
from collections.abc import Container
from functools import cached_property

import torch

from ..plan.job import SAMPLER, Callback, Edit, JobPlan
from ..plan.report import AuditReport
from ..plan.sites import has_key_axis
from .rows import upload
from .sink import Sink


class OpenJob:
    def __init__(
        self,
        plan: JobPlan,
        tensors: list[torch.Tensor],
        sink: Sink | None,
        local_sites: Container[str],
        table_sites: frozenset[str],
        device: torch.device,
    ) -> None:
        self.plan = plan
        # Only the first tensor-parallel rank has one, so that replicated values travel once.
        self.sink = sink
        self.error: str | None = None
        self.audit = AuditReport() if plan.audit else None
        self.sites = frozenset(site for site in plan.sites() if site in local_sites)
        # Site -> the captures that hold it.
        self.captures_of: dict[str, list[int]] = {}
        for number, capture in enumerate(plan.captures):
            for site in filter(self.sites.__contains__, capture.sites):
                self.captures_of.setdefault(site, []).append(number)
        # Prompt -> layer -> its keys and values so far, for attention patterns.
        self.history: dict[int, dict[int, tuple[torch.Tensor, torch.Tensor]]] = {}

        # A step's lane decides its padding and its collectives, so every rank must choose the same. The choice
        # therefore looks at the whole plan, and not only at this rank's sites.
        self.table_writes: list[tuple[str, Edit | Callback]] = []
        self.eager_edits: list[Edit] = []
        self.always_eager = plan.eager or plan.audit or any(map(has_key_axis, plan.sites()))
        for site, write in ((site, write) for site, writes in plan.writes.items() for write in writes):
            if site in table_sites and (isinstance(write, Callback) or not write.part):
                self.table_writes.append((site, write))
            elif isinstance(write, Edit):
                self.eager_edits.append(write)
            elif site != SAMPLER:
                self.always_eager = True
        self.table_edits = [write for _, write in self.table_writes if isinstance(write, Edit)]
        self.n_table_hooks = len(self.table_writes) - len(self.table_edits)
        self.eager_captures = [
            number for number, capture in enumerate(plan.captures) if not table_sites.issuperset(capture.sites)
        ]

        self._tensors = tensors
        self._uploaded: dict[int, torch.Tensor] = {}
        self._device = device
        self._needed = plan.first_needed()
        self._reached = [0] * len(plan.prompt_lengths)

    def fail(self, error: str) -> None:
        """Remember the first error. The job goes on, because the other ranks expect this one in their collectives."""
        self.error = self.error or error

    def advance(self, prompt: int, start: int, length: int) -> int:
        """Note that these positions run now, and return how many of them ran before."""
        reached = self._reached[prompt]
        if start > max(reached, self._needed[prompt]):
            self.fail(f"vLLM skipped positions before {start} of prompt {prompt}, which this call captures.")
        self._reached[prompt] = max(reached, start + length)
        return min(max(reached - start, 0), length)

    def values(self, edit: Edit) -> torch.Tensor:
        """An edit's value on the device, as `[places, *features]`."""
        if edit.value not in self._uploaded:
            self._uploaded[edit.value] = upload(self._tensors[edit.value], self._device)
        return self._uploaded[edit.value][edit.row, edit.offset :]

    def varies_by_position(self, edit: Edit) -> bool:
        return self._tensors[edit.value].shape[1] > 1

    def phase(self, start: int, length: int) -> int:
        """A number that two spans of one prompt and one length share only if the same happens to their rows."""
        return start if length > 1 or self._boundaries is None else bisect_right(self._boundaries, start)

    @cached_property
    def _boundaries(self) -> list[int] | None:
        edits = self.table_edits
        if any(map(self.varies_by_position, edits)):
            return None
        captured = {positions for capture in self.plan.captures for positions in capture.positions}
        return sorted(
            {edge for positions in captured | {e.positions for e in edits} for edge in positions.boundaries()}
        )
