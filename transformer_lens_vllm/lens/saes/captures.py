"""What a call keeps of the hooks inside its SAEs."""

from functools import cached_property

import torch
from torch import Tensor

from ...protocol.backend import JobResult
from ..calls.captures import Selection
from ..calls.own_captures import SelectedRows
from ..hooks.padded_rows import PaddedRows
from ..text.batch import Batch


class SAECapture:
    """Some sites of a forward pass, at a selection's positions."""

    def __init__(self, sites: list[str], batch: Batch, selection: Selection, device: torch.device) -> None:
        self.sites = sites
        # Whether the gradient passes through what is kept.
        self.is_attached = False
        self._batch = batch
        self._selection = selection
        self._device = device
        self._kept: dict[str, list[Tensor]] = {}

    @cached_property
    def _rows(self) -> SelectedRows:
        return SelectedRows(self._batch, self._selection, self._device)

    def take(self, site: str, layout: PaddedRows, rows: Tensor) -> Tensor:
        """The rows to go on with."""
        taken = self._rows.take(site, rows if self.is_attached else rows.detach())
        self._kept[site] = [taken]
        return self._rows.put_back(site, taken, rows) if self.is_attached else rows

    def at(self, prompt: int, position: int) -> dict[str, Tensor]:
        """Of one generated token."""
        step = position - self._batch.padding.lengths[prompt] + 1
        return {site: self._kept[site][step][prompt, 0].clone() for site in self.sites}

    def result(self, result: JobResult) -> dict[str, Tensor]:
        # The graph may refer to the callbacks, which must then not refer to the graph.
        kept, self._kept = self._kept, {}
        return {site: self._joined(kept.pop(site), result) for site in self.sites}

    def _joined(self, steps: list[Tensor], result: JobResult) -> Tensor:
        return steps[0]


class GenerationSAECapture(SAECapture):
    """Every position of a generation: the prompts, and then one column for each step."""

    def take(self, site: str, layout: PaddedRows, rows: Tensor) -> Tensor:
        self._kept.setdefault(site, []).append(layout.pad(site, rows).to(self._device))
        return rows

    def _joined(self, steps: list[Tensor], result: JobResult) -> Tensor:
        reached = self._batch.padding.grown(list(map(len, result.generated)))
        joined = torch.cat(steps, dim=1)[:, : reached.width]
        # A row may have run on for a step after its end.
        joined[~reached.mask().to(joined.device)] = 0.0
        return joined
