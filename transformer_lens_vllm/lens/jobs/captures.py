"""Which positions of which hooks a call keeps, who takes them, and the names under which the user gets them."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self, cast

import numpy as np
import torch
from torch import Tensor
from transformer_lens.utilities import Slice, SliceInput

from ...edits.positions import pick
from ...protocol.backend import JobResult, Spans, TokenEvent
from ...protocol.logits import Unembedding, capture_result
from ...protocol.ops import Positions, lengths_of
from ...protocol.pooling import PoolKind, pool_rows
from ...protocol.sites import FINAL, LOGITS
from ...protocol.spec import SLOPES, Capture
from ...protocol.tokens import Padding, Ranges, TokenTable
from ...spans.kinds import Span
from ...transport.hook_autograd import with_slopes
from ..hooks.padded_rows import PaddedRows, key_columns
from ..text.codec import Batch
from ..text.locating import Locator
from .readouts import BoundReadout


@dataclass(frozen=True)
class Selection:
    """Each prompt's chosen positions, and where they lie in the result."""

    positions: list[Positions]
    padding: Padding

    @classmethod
    def whole(cls, padding: Padding) -> Self:
        of_length = {length: Positions(0, length) for length in set(padding.lengths)}
        return cls(list(map(of_length.__getitem__, padding.lengths)), padding)

    @classmethod
    def sliced(cls, batch: Batch, pos_slice: SliceInput) -> Self:
        """`pos_slice` counts from each prompt's own ends."""
        if pos_slice is None:
            return cls.whole(batch.padding)
        return cls._picked(batch, [Slice.unwrap(pos_slice).slice] * len(batch), "pos_slice")

    @classmethod
    def per_prompt(cls, batch: Batch, positions: Sequence[int | Sequence[int]]) -> Self:
        if not hasattr(positions, "__len__") or len(positions) != len(batch):
            raise ValueError(f"`positions` needs an entry for each of {len(batch)} prompts, as in [-1] * {len(batch)}.")
        # `Slice` would read a tuple as the start and the stop of a range.
        entries = [list(each) if isinstance(each, tuple | range) else each for each in positions]
        return cls._picked(batch, [Slice.unwrap(each).slice for each in entries], "positions")

    @classmethod
    def spanned(cls, batch: Batch, locator: Locator, span: Span) -> Self:
        positions = [locator.positions(span, row) for row in range(len(batch))]
        return cls.on_side(positions, batch.side)

    @classmethod
    def on_side(cls, positions: list[Positions], side: str) -> Self:
        return cls(positions, Padding.on_side(lengths_of(positions), side))

    @classmethod
    def of(cls, capture: Capture) -> Self:
        """A packed capture's positions are laid out with padding on the right."""
        if capture.padding is None:
            return cls.on_side(capture.positions, "right")
        return cls(capture.positions, capture.padding)

    @classmethod
    def _picked(cls, batch: Batch, indices: list[Any], argument: str) -> Self:
        # Most prompts share an index and a length, so each pair is resolved once.
        keys = list(zip(map(id, indices), batch.padding.lengths, strict=True))
        index_of = dict(zip(keys, indices, strict=True))
        known: dict[tuple[int, int], Positions] = {}
        for key, index in index_of.items():
            _, length = key
            try:
                known[key] = Positions.of(pick(index, length, length))
            except IndexError:
                prompt = keys.index(key)
                raise IndexError(f"`{argument}` names {index}, and prompt {prompt} has {length} tokens.") from None
        positions = list(map(known.__getitem__, keys))
        if not any(positions):
            raise IndexError(f"`{argument}` selects no position of any prompt.")
        return cls.on_side(positions, batch.side)

    def capture(self, device: torch.device, streamed: bool = False) -> Capture:
        """Of these positions, with no sites yet."""
        return Capture([], self.positions, self.padding, str(device), streamed=streamed)

    def pooled(self, kind: PoolKind, device: torch.device) -> Capture:
        """As `capture`, with one row for each prompt."""
        positions = [each.in_order() for each in self.positions]
        if not all(positions):
            raise ValueError(f"Prompt {list(map(bool, positions)).index(False)} has no chosen position to pool.")
        if kind == "last":
            return Capture([], [Positions(each.stop - 1, each.stop) for each in positions], None, str(device))
        return Capture([], positions, None, str(device), kind)

    def take(self, whole: Tensor, padding: Padding) -> Tensor:
        """These positions of a tensor that holds all of them."""
        tokens, places = self.tokens_of(padding)
        sources = np.flatnonzero(padding.mask())[tokens]
        taken = whole.new_zeros(len(whole), self.padding.width, *whole.shape[2:])
        taken.flatten(0, 1)[places] = whole.flatten(0, 1)[sources]
        return taken

    def tokens_of(self, padding: Padding) -> tuple[np.ndarray, np.ndarray]:
        """Which of a batch's packed tokens these are, and the place of each in the flattened result."""
        ranges = Ranges.per_prompt(self.positions, self.padding.first_rows())
        return TokenTable.of_prompts(padding.lengths).select(ranges)


class OwnCapture:
    """A forward pass's capture that callbacks take in the user's process, from the rows of the whole batch.

    That serves what a backend cannot: tensors with an autograd graph, gradients, a mask's gaps, and sites in an SAE.
    """

    def __init__(
        self, capture: Capture, batch: Batch, is_attached: bool = False, starts_autograd: bool = False
    ) -> None:
        """With `is_attached`, the gradient passes through what is kept. With `starts_autograd`, that always has one."""
        self.sites = capture.model_sites()
        self._capture = capture
        self._selection = Selection.of(capture)
        self._device = torch.device(capture.device)
        self._batch = batch
        self._is_attached = is_attached
        self._starts_autograd = starts_autograd
        self._kept: dict[str, Tensor] = {}

    def watch(self, site: str, spans: Spans, rows: Tensor) -> None:
        """The callback at a site that cannot be written."""
        self._keep(site, rows.detach())

    def take(self, site: str, spans: Spans, rows: Tensor) -> Tensor | None:
        """The callback at any other site."""
        if not (self._is_attached and rows.is_floating_point()):
            self._keep(site, rows.detach())
            return None
        if self._starts_autograd and not rows.requires_grad:
            rows = rows.clone().requires_grad_()
        self._keep(site, rows)
        if site not in self._capture.sites:
            # Only the logits follow, and they are made from what was kept.
            return None
        return self._put_back(site, rows)

    @torch.no_grad()
    def take_gradient(self, site: str, gradient: Tensor) -> None:
        """The callback in a backward pass."""
        rows = gradient[self._batch.mask()] if site == LOGITS else gradient
        self._keep(site, rows, filler=0.0)

    def hand_over(self) -> dict[str, Tensor]:
        """By site, what was kept. An autograd graph may refer to the callbacks, which must then not refer to it."""
        kept = self._kept
        self._kept = {}
        return kept

    def result(self, unembedding: Unembedding, of_backend: dict[str, Tensor]) -> dict[str, Tensor]:
        """As a backend would give it, but under autograd."""
        tensors = self.hand_over()
        padding = self._selection.padding
        real = self._batch.mask_of(padding)
        if self._capture.padding is None:
            tensors = {site: x[real] for site, x in tensors.items()}
        if SLOPES in of_backend:
            return {LOGITS: with_slopes(of_backend[LOGITS], tensors[FINAL], of_backend[SLOPES])}
        has_padding = self._capture.padding is not None and not padding.is_full
        return capture_result(self._capture, tensors, unembedding, real if has_padding else None, self._batch.tokens)

    def _keep(self, site: str, rows: Tensor, filler: float | None = None) -> None:
        tokens, layout = self._layout
        if tokens is not None:
            rows = rows[tokens]
        self._kept[site] = layout.pad(site, rows.to(self._device), filler)

    def _put_back(self, site: str, rows: Tensor) -> Tensor:
        """The same values, read from what was kept, so that the gradient passes through that."""
        tokens, layout = self._layout
        own = layout.unpad(site, self._kept[site]).to(rows.device)
        if tokens is None:
            return own
        # A position that is named twice must not count twice.
        distinct, firsts = np.unique(tokens, return_index=True)
        return rows.index_put((torch.from_numpy(distinct),), own[firsts])

    @cached_property
    def _layout(self) -> tuple[np.ndarray | None, PaddedRows]:
        """Which of the batch's tokens are kept, or None for all, and where they lie in the result."""
        batch = self._batch
        padding = self._selection.padding
        if padding is batch.padding:
            return None, PaddedRows.of(batch, self._device)
        tokens, places = self._selection.tokens_of(batch.padding)
        keys = key_columns(batch)
        if keys is not None:
            keys = keys[tokens]
        return tokens, PaddedRows((len(batch), padding.width), places, self._device, keys)


class StepCapture:
    """A generation's capture of sites in an SAE: the prompts, and then one column for each step."""

    def __init__(self, capture: Capture, batch: Batch) -> None:
        self.sites = capture.sites
        self._device = torch.device(capture.device)
        self._batch = batch
        self._steps: dict[str, list[Tensor]] = {}

    def add_step(self, site: str, padded: Tensor) -> None:
        self._steps.setdefault(site, []).append(padded.to(self._device))

    def at(self, prompt: int, position: int) -> dict[str, Tensor]:
        """Of one generated token."""
        step = position - self._batch.padding.lengths[prompt] + 1
        return {site: self._steps[site][step][prompt, 0].clone() for site in self.sites}

    def joined(self, generated: list[list[int]]) -> dict[str, Tensor]:
        reached = self._batch.padding.grown(list(map(len, generated)))
        tensors = {}
        for site in self.sites:
            x = torch.cat(self._steps.pop(site), dim=1)[:, : reached.width]
            # A row may have run on for a step after its end.
            x[~reached.mask().to(x.device)] = 0.0
            tensors[site] = x
        return tensors


@dataclass(frozen=True)
class NamedCapture:
    """The hooks and readouts of one cache, recorder or harvest, under the names that the user gave."""

    # The job's capture of the hooks, and its number. The readouts have its positions, padding, device and reduction.
    capture: Capture
    number: int
    # Name -> site.
    sites: dict[str, str]
    # By the numbers of their captures.
    readouts: dict[int, BoundReadout]
    # It takes the sites that lie inside SAEs.
    of_saes: OwnCapture | StepCapture | None

    @property
    def device(self) -> torch.device:
        return torch.device(self.capture.device)

    def hook_tensors(self, result: JobResult, logits: Tensor | None = None) -> dict[str, Tensor]:
        """`logits` stands for `unembed.hook_out`, where that was left out of the capture."""
        by_site = dict(result.captures[self.number])
        if isinstance(self.of_saes, OwnCapture):
            by_site |= {site: self._packed(x) for site, x in self.of_saes.hand_over().items()}
        elif isinstance(self.of_saes, StepCapture):
            by_site |= self.of_saes.joined(result.generated)
        if logits is not None and LOGITS in self.sites.values():
            by_site[LOGITS] = logits.to(self.device)
        return {name: by_site[site] for name, site in self.sites.items()}

    def readout_tensors(self, result: JobResult, filled: Padding | None = None) -> dict[str, Tensor]:
        """`filled` is as much of the padding as a generation reached."""
        tensors: dict[str, Tensor] = {}
        for number, readout in self.readouts.items():
            tensors |= readout.tensors(result.captures[number], self.capture, filled)
        return tensors

    def _packed(self, x: Tensor) -> Tensor:
        """What was kept inside an SAE, in the form of the other hooks."""
        if self.capture.padding is not None:
            return x
        padding = Selection.of(self.capture).padding
        # With no reduction, each prompt has one position.
        return pool_rows(cast(PoolKind, self.capture.reduction or "last"), x[padding.mask()], padding.lengths)

    def at(self, event: TokenEvent) -> dict[str, Tensor]:
        """The hooks' and the readouts' values at one streamed token."""
        by_site = dict(event.activations)
        if isinstance(self.of_saes, StepCapture):
            by_site |= self.of_saes.at(event.prompt, event.position)
        tensors = {name: by_site[site] for name, site in self.sites.items()}
        for number, readout in self.readouts.items():
            tensors |= readout.at(event, number, self.capture.device)
        return tensors
