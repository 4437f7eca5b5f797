"""Attention's arithmetic in float32, for all of a slice's prompts at once: scores, patterns and their mix of values."""

from collections.abc import Callable
from functools import cached_property, partial
from typing import TYPE_CHECKING

import numpy as np
import torch
from einops import rearrange
from jaxtyping import Bool, Float, Int
from torch import Tensor

from ..protocol.spec import JobSpec
from ..protocol.tokens import TokenTable
from ..vllm_compat.worker.attention import AttentionCore
from .job_slice import JobSlice
from .rows import Grids, Rows, upload

if TYPE_CHECKING:
    from .kernels.attention import AttentionKernels

# Fewer scores than this, such as the boot check's, are not worth compiling a kernel for.
_FEWEST_FUSED = 2**16

ByColumn = Float[Tensor, "slot column kv_head d_head"]
Scores = Float[Tensor, "token head column"]


class KeyLayout:
    """Puts a slice's keys and values at the columns that its prompts have in the padded batch."""

    def __init__(self, whole: JobSlice) -> None:
        job = whole.job
        tokens = whole.tokens
        spans = tokens.spans
        self.spans = spans
        self.job = job
        self._rows = whole.rows
        self._has_history = job.generates or bool((spans.lengths < job.lengths[spans.prompts]).any())
        if self._has_history:
            self.slots = job.history.slots_of(spans.prompts.tolist())
        else:
            self.slots = np.arange(len(spans.prompts))
        firsts = self.slots * job.n_keys + job.columns[spans.prompts]
        self._places = Rows(firsts.repeat(spans.lengths) + tokens.positions, job.device)

    @staticmethod
    def of(whole: JobSlice) -> "KeyLayout":
        if KeyLayout not in whole.memo:
            whole.memo[KeyLayout] = KeyLayout(whole)
        return whole.memo[KeyLayout]

    def by_column(self, layer: int, keys: Tensor, values: Tensor) -> list[ByColumn]:
        """From the step's rows, with those of earlier steps."""
        new = [self._rows.of(keys), self._rows.of(values)]
        width = self.job.n_keys
        if self._has_history:
            return self.job.history.extend(layer, self._places.index, new)
        n_places = len(self.slots) * width
        if len(self._places) < n_places:
            padded = [x.new_zeros(n_places, *x.shape[1:]) for x in new]
            for x, rows in zip(padded, new, strict=True):
                x[self._places.index] = rows
            new = padded
        return [x.unflatten(0, (-1, width)) for x in new]


class QueryLayout:
    """Which keys each of a slice's tokens meets."""

    def __init__(self, tokens: TokenTable, keys: KeyLayout, n_columns: int) -> None:
        self._job = keys.job
        self._tokens = tokens
        self._keys = keys
        self._n_columns = n_columns
        self._slots = keys.slots[keys.spans.prompts.searchsorted(tokens.spans.prompts)]
        # Both by a layer's window and chunk size.
        self._unseen: dict[tuple[int | None, int | None], Tensor] = {}
        self._kernels: dict[tuple[int | None, int | None], AttentionKernels] = {}

    @staticmethod
    def of(job_slice: JobSlice, keys: KeyLayout) -> "QueryLayout":
        if QueryLayout not in job_slice.memo:
            job_slice.memo[QueryLayout] = QueryLayout(job_slice.tokens, keys, keys.job.n_keys)
        return job_slice.memo[QueryLayout]

    def kernels(self, core: AttentionCore) -> "AttentionKernels":
        # Only a GPU build is sure to have Triton.
        from .kernels.attention import AttentionKernels, Queries

        reach = (core.window, core.chunk_size)
        if reach not in self._kernels:
            tokens = self._tokens
            columns = self._job.columns
            starts = columns[tokens.prompts]
            firsts = starts + core.first_keys(tokens.positions)
            lasts = starts + tokens.positions
            ends = starts + self._ends
            queries = Queries(tokens.spans, self._slots, columns[tokens.spans.prompts], firsts, lasts, ends)
            self._kernels[reach] = AttentionKernels(queries, self._job.device)
        return self._kernels[reach]

    def is_fused(self, core: AttentionCore) -> bool:
        """Whether the kernels should form these scores and mix by them. They have no backward."""
        is_large = len(self._tokens) * core.n_heads * self._n_columns >= _FEWEST_FUSED
        spec = self._job.spec
        return is_large and self._job.device.type == "cuda" and not (spec.gradients or spec.two_way_tiles)

    def scores(self, core: AttentionCore, queries: Float[Tensor, "token head d_head"], keys: ByColumn) -> Scores:
        masked = torch.finfo(torch.float32).min if self._job.spec.finite_mask else -torch.inf
        if self.is_fused(core):
            return self.kernels(core).scores(core, queries, keys, masked)
        scores = self._by_grid(partial(_scaled_scores, core.scale), queries, keys)
        if core.soft_cap:
            scores = core.soft_cap * torch.tanh(scores / core.soft_cap)
        if core.alibi_slopes is not None:
            scores = scores + core.alibi_slopes.to(scores)[:, None] * self._positions
        fill = scores.masked_fill if scores.requires_grad else scores.masked_fill_
        return fill(self.unseen_by(core), masked)

    def softmax(self, core: AttentionCore, scores: Scores, is_edited: bool = False) -> Scores:
        if is_edited:
            # An edit may open later tokens of the prompt, but no padding.
            scores = scores.masked_fill(self._padding, -torch.inf)
            # A row that it masked whole attends to nothing.
            is_empty = scores.isneginf().all(dim=-1, keepdim=True)
            return self.softmax(core, scores.masked_fill(is_empty, 0)).masked_fill(is_empty, 0)
        if core.sinks is None:
            return scores.softmax(dim=-1)
        sinks = core.sinks.to(scores)[:, None].expand(len(scores), -1, 1)
        return torch.cat([scores, sinks], dim=-1).softmax(dim=-1)[..., :-1]

    def mix(self, pattern: Scores, values: ByColumn) -> Float[Tensor, "token head d_head"]:
        return self._by_grid(_mixed_values, pattern, values)

    def without_padding(self, pattern: Scores) -> Scores:
        return pattern.masked_fill(self._padding, 0)

    @cached_property
    def has_whole_prompts(self) -> bool:
        """Whether every token of these prompts has run by this step."""
        return bool((self._n_run >= self._job.lengths[self._tokens.prompts]).all())

    def reads_later_steps(self, pattern: Scores) -> bool:
        """Whether a pattern attends to tokens of the prompt that have not run yet."""
        if self.has_whole_prompts:
            return False
        return bool(pattern.masked_fill(self._positions < self._per_token(self._n_run), 0).any())

    def _by_grid(self, product: Callable[[Tensor, Tensor], Tensor], rows: Tensor, by_column: ByColumn) -> Tensor:
        """`product` gets the query heads in groups, each of which shares a key."""
        rows = rows.unflatten(1, (by_column.shape[2], -1))
        pairs = zip(self._grids, self._grid_slots, strict=True)
        products = [product(grid.pad(rows), slots.of(by_column)) for grid, slots in pairs]
        return self._grids.join(products).flatten(1, 2)

    def unseen_by(self, core: AttentionCore) -> Bool[Tensor, "token 1 column"]:
        reach = (core.window, core.chunk_size)
        if reach not in self._unseen:
            first = self._per_token(core.first_keys(self._tokens.positions))
            last = self._per_token(last_keys_of(self._job.spec, self._tokens))
            self._unseen[reach] = (self._positions < first) | (self._positions > last)
        return self._unseen[reach]

    @cached_property
    def _padding(self) -> Bool[Tensor, "token 1 column"]:
        return (self._positions < 0) | (self._positions >= self._per_token(self._ends))

    @cached_property
    def _ends(self) -> np.ndarray:
        return np.maximum(self._tokens.positions + 1, self._job.lengths[self._tokens.prompts])

    @cached_property
    def _n_run(self) -> np.ndarray:
        spans = self._keys.spans
        return (spans.starts + spans.lengths)[spans.prompts.searchsorted(self._tokens.prompts)]

    @cached_property
    def _positions(self) -> Int[Tensor, "token 1 column"]:
        """The position that each column has in each token's prompt."""
        columns = torch.arange(self._n_columns, device=self._job.device)
        return columns - self._per_token(self._job.columns[self._tokens.prompts])

    @cached_property
    def _grids(self) -> Grids:
        return Grids(self._tokens.spans.lengths, self._job.device)

    @cached_property
    def _grid_slots(self) -> list[Rows]:
        return [Rows(self._slots[grid.members], self._job.device) for grid in self._grids]

    def _per_token(self, numbers: np.ndarray) -> Tensor:
        return upload(numbers, self._job.device)[:, None, None]


def last_keys_of(spec: JobSpec, tokens: TokenTable) -> np.ndarray:
    """The latest position that each token attends to: its own, or the last of its tile."""
    last_keys = tokens.positions.copy()
    for prompt in tokens.spans.prompts.tolist() if spec.two_way_tiles else ():
        own = last_keys[slice(*tokens.prompts.searchsorted([prompt, prompt + 1]))]
        for place in spec.two_way_tiles.get(prompt, ()):
            own[(own >= place.start) & (own < place.stop)] = place.stop - 1
    return last_keys


def _scaled_scores(
    scale: float, queries: Float[Tensor, "p q g n d"], keys: Float[Tensor, "p k g d"]
) -> Float[Tensor, "p q g n k"]:
    is_half = queries.dtype == keys.dtype != torch.float32
    if not (is_half and queries.is_cuda) or queries.requires_grad or keys.requires_grad:
        return torch.einsum("pqgnd,pkgd->pqgnk", queries.float() * scale, keys.float())
    # Tensor cores multiply halves exactly and add in float32, several times as fast. That has no backward.
    rows = rearrange(queries, "p q g n d -> (p g) (q n) d")
    columns = rearrange(keys, "p k g d -> (p g) d k")
    products = torch.bmm(rows, columns, out_dtype=torch.float32)
    products = rearrange(products, "(p g) (q n) k -> p q g n k", p=len(queries), q=queries.shape[1])
    return torch.mul(products, scale, out=products.new_empty(products.shape))


def _mixed_values(pattern: Float[Tensor, "p q g n k"], values: Float[Tensor, "p k g d"]) -> Float[Tensor, "p q g n d"]:
    return torch.einsum("pqgnk,pkgd->pqgnd", pattern.float(), values.float())
