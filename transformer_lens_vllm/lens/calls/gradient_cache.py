"""The gradients that `run_with_cache(incl_bwd=True)` adds to its cache."""

from collections.abc import Iterable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ...protocol.sites import LOGITS
from ..hooks.backward import GradientCallback
from ..hooks.names import GRADIENT
from ..text.batch import Batch
from .captures import CaptureRequest
from .own_captures import SelectedRows


class GradientCache:
    """Keeps the gradient at some of a capture's hooks, at the same positions."""

    def __init__(self, batch: Batch, request: CaptureRequest, names: Iterable[str]) -> None:
        self._batch = batch
        self._sites = {name: request.sites[name] for name in names}
        self._rows = SelectedRows(batch, request.selection, request.device)
        self._kept: dict[str, Tensor] = {}

    def listen(self, callbacks: dict[str, list[GradientCallback]]) -> None:
        for site in dict.fromkeys(self._sites.values()):
            callbacks.setdefault(site, []).append(partial(self._keep, site))

    def of(self, loss: Any) -> dict[str, Tensor]:
        """Run the backward pass. A hook that it does not reach, because a later one detached, has no entry."""
        loss.backward()
        kept, self._kept = self._kept, {}
        return {name + GRADIENT: kept[site] for name, site in self._sites.items() if site in kept}

    @torch.no_grad()
    def _keep(self, site: str, gradient: Tensor) -> None:
        rows = gradient[self._batch.mask()] if site == LOGITS else gradient
        self._kept[site] = self._rows.take(site, rows, filler=0.0)
