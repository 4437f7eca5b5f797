"""A generation's cache at chosen positions, or pooled over them."""

import warnings
from collections.abc import Sequence

import torch
from torch import Tensor
from transformer_lens import ActivationCache

from ...edits.positions import CheckedWhere
from ...protocol.backend import JobResult
from ...protocol.ops import Positions
from ...protocol.pooling import PoolKind, RunningPool, pool_rows
from ...protocol.sites import has_key_axis, pad_value
from ...protocol.spec import Capture
from ...protocol.tokens import Padding
from ...readouts.encoders import ModuleEncoder
from ...spans.kinds import MAYBE, Span
from ..context import BridgeContext
from ..jobs.builder import JobBuilder
from ..jobs.captures import Selection
from ..jobs.pooling import from_totals, ranks_can_pool
from ..jobs.readouts import BoundReadout
from ..text.codec import Batch
from ..text.locating import positions_of, replies_of

# Beside one for each pipeline stage, a prompt keeps its latest total, and those before an extra step and a stop token.
_KEPT_TOTALS = 3
_MOST_NAMED = 20


class ChosenCache:
    """The ranks pool as they go if the positions are known beforehand. Else every row is kept until the replies end."""

    def __init__(
        self,
        context: BridgeContext,
        builder: JobBuilder,
        batch: Batch,
        whole: Selection,
        where: CheckedWhere,
        pool: PoolKind | None,
        device: torch.device,
    ) -> None:
        self._context = context
        self._builder = builder
        self._batch = batch
        self._whole = whole
        self._where = where
        self._pool = pool
        self._device = device
        self._planned = self._plan()

    def add(self, sites: dict[str, str], readouts: Sequence[BoundReadout], may_end_earlier: bool) -> None:
        """With `may_end_earlier`, a reply may be cut back by any number of tokens."""
        pool = self._pool
        if pool in ("mean", "max"):
            readouts = [readout.off_the_engine() for readout in readouts]
        if pool and self._planned and ranks_can_pool(sites, readouts, pool) and not may_end_earlier:
            n_stages = 1 + max(rank.pp_rank for rank in self._context.info.ranks)
            # The last two steps may each have accepted all their drafts.
            depth = _KEPT_TOTALS + n_stages + 2 * self._context.info.limits.drafts
            like = Capture([], self._planned, None, "cpu", running=RunningPool(pool, depth))
        else:
            like = self._whole.capture(self._device)
        self._named = self._builder.add_named(sites, readouts, like, is_cache=True)

    def cache(self, result: JobResult, reached: Padding, tokens: Tensor) -> ActivationCache:
        """`reached` lays out the prompts and their replies, whose ids are `tokens`."""
        replies = replies_of(result.generated, result.stop_reasons)
        positions = self._builder.writes.locator.in_replies(self._where, replies)
        if self._pool:
            positions = [each.in_order() for each in positions]
        chosen = Selection.on_side(positions, self._batch.side)
        empty = [row for row, each in enumerate(positions) if not each]
        if empty:
            fate = "They hold NaN" if self._pool else "They are all padding"
            rows = f"{empty[:_MOST_NAMED]} and more" if len(empty) > _MOST_NAMED else empty
            warnings.warn(f"Rows {rows} ended with no token in {self._where!r}. {fate}.", stacklevel=1)
        if self._named.capture.running:
            pooled = from_totals(self._named, result, chosen.padding.lengths)
            tensors = {name: x.to(self._device) for name, x in pooled.items()}
        elif self._pool:
            tensors = self._pooled(result, reached, chosen)
        else:
            every = self._named.hook_tensors(result) | self._named.readout_tensors(result, reached)
            tensors = {name: _taken(name, x, chosen, reached) for name, x in every.items()}
        if self._pool and empty:
            for x in tensors.values():
                x[empty] = torch.nan if x.is_floating_point() else -1
        return self._builder.cache(tensors, chosen.padding, tokens, self._device)

    def _plan(self) -> list[Positions] | None:
        """Each row's positions if its reply has its full length; None if they depend on the reply."""
        locator = self._builder.writes.locator
        batch = self._batch
        planned = []
        for row in range(0, len(batch), batch.n_samples):
            if isinstance(self._where, Span):
                flags = locator.planned(self._where, row, minds_stop_token=True)
                own = None if MAYBE in flags else positions_of(flags)
            else:
                own = locator.indexed(self._where, row).in_order()
            planned += [own] * batch.n_samples
        return None if None in planned else planned  # type: ignore[return-value]

    def _pooled(self, result: JobResult, reached: Padding, chosen: Selection) -> dict[str, Tensor]:
        named = self._named
        kind = self._pool
        assert kind is not None
        # A row with no token gets one of padding, and its result is overwritten.
        lengths = [max(length, 1) for length in chosen.padding.lengths]
        real = Padding.on_side(lengths, self._batch.side).mask()

        def packed(x: Tensor) -> Tensor:
            taken = chosen.take(x, reached)
            return taken[real] if taken.shape[1] else x[:, 0]

        tensors = {name: pool_rows(kind, packed(x), lengths) for name, x in named.hook_tensors(result).items()}
        for number, readout in named.readouts.items():
            captured = result.captures[number]
            if isinstance(readout.op, ModuleEncoder) and kind != "last":
                readout.check_context(chosen.positions)
                parts = readout.op.pooled(kind, packed(captured[readout.site]), lengths)
                tensors |= readout.named(parts, str(self._device))
            else:
                own = readout.tensors(captured, named.capture, reached)
                tensors |= {name: pool_rows(kind, packed(x), lengths) for name, x in own.items()}
        return tensors


def _taken(name: str, x: Tensor, chosen: Selection, reached: Padding) -> Tensor:
    if has_key_axis(name):
        return chosen.take(x.transpose(1, 2), reached).transpose(1, 2)
    taken = chosen.take(x, reached)
    taken[~chosen.padding.mask()] = pad_value(name)
    return taken
