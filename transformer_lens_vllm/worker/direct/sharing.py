"""Passes whose prompts take from others what is the same in both: keys and values, the stream, and captured rows."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cached_property, partial
from itertools import takewhile
from operator import attrgetter
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ..._utils.wrapping import replaced
from ...protocol.model_info import DirectSupport
from ...protocol.sites import BEFORE_BLOCKS, has_key_axis, layer_of
from ...protocol.spec import Piece
from ...protocol.tokens import SpanTable, TokenTable, ragged_range
from ...vllm_compat.worker.attention import AttentionCore
from ...vllm_compat.worker.module_kinds import is_recurrent, other_stateful_layers
from ..attention import ByColumn, KeyLayout
from ..job import RankJob
from ..job_slice import JobSlice
from ..rows import Rows, token_rows
from ..taps.registry import TapRegistry, main_output
from .step import DirectStep

# Shared rows are copied out in parts of this many, or of as many as the pass has.
_ROWS_AT_ONCE = 2048


def describe_sharing(support: DirectSupport, taps: TapRegistry, cores: list[AttentionCore]) -> None:
    """What this rank's layers allow. The boot check then tries it."""
    others = other_stateful_layers(taps.config, [core.module for core in cores])
    # Only for attention do we keep what later positions read of earlier ones.
    support.shares_positions = not others
    support.shares_layers = all(map(is_recurrent, others))
    widths = [2 * core.n_kv_heads * core.d_head for core in cores]
    support.key_bytes = max(widths, default=1) * taps.dtype.itemsize
    support.forms_scores = any(core.needs_scores and not core.flash_version for core in cores)


class Lead:
    """A piece that runs from the first block: which of its rows stands for which token, and what it keeps."""

    def __init__(self, job: RankJob, number: int, tokens: TokenTable) -> None:
        self.piece = job.plan.pieces[number]
        self.followers = list(takewhile(attrgetter("follows"), job.plan.pieces[number + 1 :]))
        self.n_rows = len(tokens)
        self.keeps_keys = any(any(piece.starts) for piece in self.followers)
        # By layer.
        self.keys: dict[int, list[Tensor]] = {}
        self.outputs: dict[int, Any] = {}
        # The rows of each prompt that runs here, end to end, and where any prompt finds its own among them.
        self._rows = np.empty(job.lengths[tokens.spans.prompts].sum(), np.int64)
        self._offsets = np.zeros_like(job.lengths)
        self._fill_rows(job.spec.padding.lengths, tokens)
        for piece in self.followers:
            self._offsets[piece.prompts] = self._offsets[piece.sources]

    def rows_of(self, prompts: np.ndarray, positions: np.ndarray) -> np.ndarray:
        return self._rows[self._offsets[prompts] + positions]

    def whole_rows_of(self, prompts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
        return self._rows[ragged_range(self._offsets[prompts], lengths)]

    def _fill_rows(self, lengths: list[int], tokens: TokenTable) -> None:
        first_rows = dict(zip(tokens.spans.prompts.tolist(), tokens.spans.offsets.tolist(), strict=True))
        n_filled = 0
        for prompt, source, start in zip(self.piece.prompts, self.piece.sources, self.piece.starts, strict=True):
            of_source = self._offsets[source]
            if start == lengths[prompt]:
                self._offsets[prompt] = of_source
                continue
            own = self._rows[n_filled : n_filled + lengths[prompt]]
            own[:start] = self._rows[of_source : of_source + start]
            own[start:] = first_rows[prompt] + np.arange(len(own) - start)
            self._offsets[prompt] = n_filled
            n_filled += len(own)


class SharedKeys:
    """The keys and values of a pass's prompts from position 0 on: first those of their sources, and then their own."""

    def __init__(self, own: JobSlice, lead: Lead, follows: bool) -> None:
        prompts, starts, n_own, _ = own.tokens.spans
        self.job = own.job
        lengths = own.job.lengths[prompts]
        self.spans = SpanTable(prompts, np.zeros_like(starts), lengths, lengths.cumsum() - lengths)
        rows = lead.whole_rows_of(prompts, lengths)
        if follows:
            rows[ragged_range(self.spans.offsets + starts, n_own)] = lead.n_rows + np.arange(own.n_tokens)
        # Where each token of the whole prompts is in the `pool`.
        self.rows = Rows(rows, own.job.device)
        self._kept = lead.keys if follows else None

    def pool(self, layer: int, *own: Tensor) -> list[Tensor]:
        """A pass's keys and values, after any that its lead has kept."""
        if self._kept is None:
            return list(own)
        return [torch.cat(pair) for pair in zip(self._kept[layer], own, strict=True)]


class SharedKeyLayout(KeyLayout):
    """Those keys, for whatever forms scores."""

    def __init__(self, keys: SharedKeys) -> None:
        whole = JobSlice(keys.job, TokenTable.of_spans(*keys.spans[:3]))
        whole.rows = keys.rows
        super().__init__(whole)
        self._pool = keys.pool

    def by_column(self, layer: int, keys: Tensor, values: Tensor) -> list[ByColumn]:
        return super().by_column(layer, *self._pool(layer, keys, values))


class SharedStep(DirectStep):
    """A lead, or a piece that follows one. Its prompts have rows only from their starts on."""

    def __init__(self, lead: Lead, piece: Piece, n_layers: int, *args: Any) -> None:
        super().__init__(*args)
        self._lead = lead
        self._piece = piece
        self._n_layers = n_layers
        # Of each block's output.
        self._sums: list[Tensor] = []
        self.resumes_at = piece.first_layer
        if piece.depth is not None:
            self.depth = piece.depth
        # None if every prompt has all its rows here.
        self.keys: SharedKeys | None = None
        if self.spans.starts.any():
            self.keys = SharedKeys(self.slices[0], lead, piece.follows)
        if any(map(has_key_axis, self.sites)):
            self.lay_out_keys()

    def lay_out_keys(self) -> None:
        """Call it before any scores are formed."""
        if self.keys is not None and KeyLayout not in self.memo:
            self.memo[KeyLayout] = SharedKeyLayout(self.keys)

    @contextmanager
    def with_blocks(self, blocks: dict[int, nn.Module]) -> Iterator[None]:
        """A lead keeps what some blocks return, and a follower's return that in place of running.

        So the model's own code makes every other argument of a block, whatever those are.
        """
        lead = self._lead
        first_layer = self._piece.first_layer
        forwards: dict[int, Callable[..., Any]] = {}
        if not self._piece.follows:
            kept = {piece.first_layer - 1 for piece in lead.followers}
            for layer, block in blocks.items():
                if layer in kept or self._piece.checks_overflow:
                    forwards[layer] = partial(self._run_in_lead, layer, layer in kept, block.forward)
        elif first_layer - 1 in blocks:
            # The model may write to what a block returns, so the one that counts has a copy of its own.
            unused = self._kept_output()
            forwards = {layer: lambda *args, **kwargs: unused for layer in blocks if layer < first_layer}
            forwards[first_layer - 1] = lambda *args, **kwargs: self._kept_output()
        with ExitStack() as stack:
            for layer, forward in forwards.items():
                stack.enter_context(replaced(blocks[layer], "forward", forward))
            yield

    def keep_keys(self, layer: int, *own: Tensor) -> None:
        if self._lead.keeps_keys and not self._piece.follows:
            self._lead.keys[layer] = [x.clone(memory_format=torch.contiguous_format) for x in own]

    def check_overflow(self) -> None:
        if self._sums and not torch.stack(self._sums).isfinite().all():
            raise FloatingPointError("A prompt that others take from has overflowed.")

    def _run_in_lead(self, layer: int, is_kept: bool, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        output = forward(*args, **kwargs)
        if is_kept:
            self._lead.outputs[layer] = _for_each_tensor(Tensor.clone, output)
        if self._piece.checks_overflow:
            self._sums.append(main_output(output).sum(dtype=torch.float32))
        return output

    def _kept_output(self) -> Any:
        return _for_each_tensor(self._own_rows, self._lead.outputs[self._piece.first_layer - 1])

    def _own_rows(self, kept: Tensor) -> Tensor:
        rows = token_rows(kept)
        if rows.shape[:1] != (self._lead.n_rows,):
            raise NotImplementedError("A block returns a tensor that has no row for each token.")
        own = self._rows_in_lead.copy_from(rows)
        return own if rows is kept else own[None]

    @cached_property
    def _rows_in_lead(self) -> Rows:
        (job_slice,) = self.slices
        return Rows(self._lead.rows_of(job_slice.tokens.prompts, job_slice.tokens.positions), job_slice.job.device)

    def _capture(self, job_slice: JobSlice, site: str, x: Tensor, in_step: bool) -> None:
        """A lead also stores its rows for every token that they stand for."""
        if self._piece.first_layer and site in BEFORE_BLOCKS:
            return
        super()._capture(job_slice, site, x, in_step)
        job = job_slice.job
        if self._piece.follows or job.sink is None:
            return
        for number in job.captures_of.get(site, ()):
            if job_slice is not self.slices[0]:
                raise RuntimeError(f"{site} is computed for a few tokens only, so prompts cannot share it.")
            for sources, targets in self._shared_rows(number, layer_of(site, self._n_layers)):
                job.store(number, site, x, sources, targets)

    def _shared_rows(self, capture: int, layer: int) -> list[tuple[Rows, Rows]]:
        """Rows of this pass, and the rows of a capture's buffers that they are for."""
        pieces = [self._piece, *self._lead.followers]
        key = ("shared rows", capture, sum(piece.first_layer > layer for piece in pieces))
        if key in self.memo:
            return self.memo[key]
        job = self.slices[0].job
        n_shared = np.zeros_like(job.lengths)
        for piece in pieces:
            n_shared[piece.prompts] = job.lengths[piece.prompts] if piece.first_layer > layer else piece.starts
        prompts, starts, stops, places = job.captured[capture]
        counts = (np.minimum(stops, n_shared[prompts]) - starts).clip(min=0)
        sources = self._lead.rows_of(prompts.repeat(counts), ragged_range(starts, counts))
        targets = ragged_range(places, counts)
        size = max(self.n_tokens, _ROWS_AT_ONCE)
        parts = [slice(first, first + size) for first in range(0, len(sources), size)]
        self.memo[key] = [(Rows(sources[part], job.device), Rows(targets[part], job.device)) for part in parts]
        return self.memo[key]


def _for_each_tensor(convert: Callable[[Tensor], Tensor], output: Any) -> Any:
    if isinstance(output, tuple):
        return tuple(_for_each_tensor(convert, each) for each in output)
    if isinstance(output, Tensor):
        return convert(output)
    if output is not None:
        raise NotImplementedError(f"A block returns a {type(output).__name__}.")
    return None
