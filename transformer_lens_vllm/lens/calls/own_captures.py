"""Captures that are taken in the user's process, by callbacks: those that keep a graph, or that have gaps."""

from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import msgspec
import numpy as np
import torch
from torch import Tensor

from ...protocol.backend import JobResult, Spans
from ...protocol.logits import Unembedding
from ...protocol.ops import CallbackOp, lengths_of
from ...protocol.padding import Padding
from ...protocol.sites import FINAL, LOGITS
from ...protocol.spec import Capture
from ..hooks.padded_rows import PaddedRows, key_columns
from ..text.batch import Batch
from .call import Call
from .captures import Selection


class SelectedRows:
    """Takes a selection's rows out of a whole batch's, padded as users see them, and puts them back."""

    def __init__(self, batch: Batch, selection: Selection, device: torch.device) -> None:
        self._device = device
        self._tokens: np.ndarray | None = None
        if selection.padding is batch.padding:
            self._layout = PaddedRows.of(batch, device)
            return
        self._tokens, places = selection.tokens_of(batch.padding)
        keys = None if (columns := key_columns(batch)) is None else columns[self._tokens]
        self._layout = PaddedRows((len(batch), selection.padding.width), places, device, keys)

    def take(self, site: str, rows: Tensor, filler: float | None = None) -> Tensor:
        return self._layout.pad(site, (rows if self._tokens is None else rows[self._tokens]).to(self._device), filler)

    def put_back(self, site: str, taken: Tensor, rows: Tensor) -> Tensor:
        """So that the gradient passes through what was taken."""
        own = self._layout.unpad(site, taken).to(rows.device)
        if self._tokens is None:
            return own
        # A position that is named twice must not count twice.
        tokens, firsts = np.unique(self._tokens, return_index=True)
        return rows.index_put((torch.from_numpy(tokens),), own[firsts])


class _OwnCapture:
    """One capture's callbacks, and its result."""

    def __init__(self, capture: Capture, batch: Batch, is_attached: bool, starts_graph: bool) -> None:
        self.sites = capture.model_sites()
        self._capture = capture
        padding = capture.padding or Padding.on_side(lengths_of(capture.positions), "right")
        self._selection = Selection(capture.positions, padding)
        self._batch = batch
        self._is_attached = is_attached
        self._starts_graph = starts_graph
        self._taken: dict[str, Tensor] = {}

    @cached_property
    def _rows(self) -> SelectedRows:
        return SelectedRows(self._batch, self._selection, torch.device(self._capture.device))

    def take(self, site: str, is_writable: bool, spans: Spans, rows: Tensor) -> Tensor | None:
        if not (self._is_attached and is_writable and rows.is_floating_point()):
            self._taken[site] = self._rows.take(site, rows.detach())
            return None
        if self._starts_graph and not rows.requires_grad:
            rows = rows.clone().requires_grad_()
        self._taken[site] = self._rows.take(site, rows)
        # Only the logits follow, and they are made from what was taken.
        return None if site not in self._capture.sites else self._rows.put_back(site, self._taken[site], rows)

    def result(self, unembedding: Unembedding) -> dict[str, Tensor]:
        # The graph may refer to the callbacks, which must then not refer to the graph.
        capture, tensors, self._taken = self._capture, self._taken, {}
        if capture.reduction == "loss":
            return {LOGITS: unembedding.token_losses(tensors[FINAL], self._batch.tokens, self._batch.mask())}
        if capture.targets is not None:
            return {LOGITS: unembedding.log_probs(tensors[FINAL][self._selection.padding.mask()], capture.targets)}
        if LOGITS in capture.sites:
            padding = self._selection.padding
            logits = unembedding.uncapped(tensors[FINAL], capture.logit_tokens).to(capture.device)
            real = self._batch.mask() if padding is self._batch.padding else padding.mask()
            tensors[LOGITS] = (
                logits if padding.is_full else logits.masked_fill_(~real[..., None].to(logits.device), 0.0)
            )
        return {site: tensors[site] for site in capture.sites}


def with_own_captures(
    call: Call[Any], attached: dict[int, bool], batch: Batch, unembedding: Unembedding, starts_graph: bool = False
) -> Call[Any]:
    """`attached` says of each capture to take over whether it keeps its graph. At one site they run in that order."""
    spec, callbacks, sites = call.spec, list(call.callbacks), call.backend.info.sites
    writes, captures = {site: list(each) for site, each in spec.writes.items()}, list(spec.captures)
    own = {number: _OwnCapture(captures[number], batch, each, starts_graph) for number, each in attached.items()}
    for number, capture in own.items():
        captures[number] = msgspec.structs.replace(
            captures[number], sites=[], reduction=None, logit_tokens=None, targets=None
        )
        for site in capture.sites:
            writes.setdefault(site, []).append(CallbackOp(len(callbacks), keeps_values=True))
            callbacks.append(partial(capture.take, site, sites[site].writable))
            vars(callbacks[-1])["runs_anywhere"] = True

    def finish(result: JobResult) -> Any:
        for number, capture in own.items():
            result.captures[number] = capture.result(unembedding)
        return call.finish(result)

    spec = msgspec.structs.replace(spec, writes=writes, captures=captures)
    return replace(call, spec=spec, callbacks=callbacks, finish=finish)
