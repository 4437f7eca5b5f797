"""Attention as kernels: with some keys knocked out, and in two halves around a hook on its scores or its pattern.

A program takes one head of one block of a prompt's queries. Keys are named by their columns in the padded batch.
"""

from typing import NamedTuple

import numpy as np
import torch
import triton
import triton.language as tl
from jaxtyping import Bool, Float
from torch import Tensor

from ...protocol.tokens import SpanTable, ragged_range
from ...vllm_compat.worker.attention import AttentionCore
from ..rows import upload

# The fewest and the most rows or columns of a product.
_SMALLEST = 16
_LARGEST = 64


class Queries(NamedTuple):
    """On the host, what the kernels must know of a slice's tokens."""

    spans: SpanTable
    # For each prompt: the row of the keys that holds its own, and the column of its first.
    slots: np.ndarray
    columns: np.ndarray
    # For each token, as columns: the first and the last key that it sees, and the end of its prompt's.
    firsts: np.ndarray
    lasts: np.ndarray
    ends: np.ndarray


@triton.jit
def _block(blocks, BLOCK_M: tl.constexpr):  # type: ignore[no-untyped-def]
    """This program's tokens, which of them exist, and their prompt's number, slot and first column."""
    # The last blocks of a prompt take longest, so they start first.
    own = blocks + (tl.num_programs(0) - 1 - tl.program_id(0)) * 5
    places = tl.arange(0, BLOCK_M)
    n_tokens = tl.load(own + 1)
    # Those past the end repeat the last, so that every load is of real memory.
    tokens = (tl.load(own) + tl.minimum(places, n_tokens - 1)).to(tl.int64)
    exists = places < n_tokens
    prompt = tl.load(own + 2).to(tl.int64)
    slot = tl.load(own + 3).to(tl.int64)
    first_column = tl.load(own + 4)
    return tokens, exists, prompt, slot, first_column


@triton.jit
def _vectors(starts, exists, WIDTH: tl.constexpr, BLOCK: tl.constexpr):  # type: ignore[no-untyped-def]
    dimensions = tl.arange(0, BLOCK)[None, :]
    return tl.load(starts[:, None] + dimensions, exists[:, None] & (dimensions < WIDTH), 0.0)


@triton.jit
def _products(q, k, positions, scale, slopes, CAP: tl.constexpr):  # type: ignore[no-untyped-def]
    scores = tl.dot(q, tl.trans(k), input_precision="ieee") * scale
    if CAP > 0:
        x = scores / CAP
        square = x * x
        # Near 0, the sigmoid's form of tanh cancels most of its digits.
        series = x * (1 + square * (-1 / 3 + square * (2 / 15 - square * 17 / 315)))
        scores = CAP * tl.where(square < 0.03, series, 2 * tl.sigmoid(2 * x) - 1)
    if slopes is not None:
        slope = tl.load(slopes + tl.program_id(1)).to(tl.float32)
        scores += slope * positions[None, :].to(tl.float32)
    return scores


@triton.jit
def _empty_softmax(sinks, BLOCK_M: tl.constexpr):  # type: ignore[no-untyped-def]
    """Each row's largest score, and its sum of weights, before any key."""
    top = tl.full([BLOCK_M], float("-inf"), tl.float32)
    total = tl.zeros([BLOCK_M], tl.float32)
    if sinks is not None:
        top = total + tl.load(sinks + tl.program_id(1)).to(tl.float32)
        total += 1
    return top, total


@triton.jit
def _extend_softmax(top, total, z, scores, v):  # type: ignore[no-untyped-def]
    new_top = tl.maximum(top, tl.max(scores, 1))
    shift = tl.where(new_top == float("-inf"), 0.0, new_top)
    weights = tl.exp(scores - shift[:, None])
    decay = tl.exp(top - shift)
    z = tl.dot(weights.to(v.dtype), v, z * decay[:, None], input_precision="ieee")
    return new_top, total * decay + tl.sum(weights, 1), z


@triton.jit
def _store_heads(z_ptr, changed_ptr, z, total, changed, tokens, exists, D_V: tl.constexpr, BLOCK_V: tl.constexpr):  # type: ignore[no-untyped-def]
    # A query that has no key left attends to nothing.
    z = z / tl.where(total == 0, 1.0, total)[:, None]
    rows = tokens * tl.num_programs(1) + tl.program_id(1)
    dimensions = tl.arange(0, BLOCK_V)[None, :]
    tl.store(z_ptr + rows[:, None] * D_V + dimensions, z, exists[:, None] & (dimensions < D_V))
    tl.store(changed_ptr + rows, changed > 0, exists)


@triton.jit(do_not_specialize=["n_tokens", "n_prompts", "n_columns"])
def _attend_masked(  # type: ignore[no-untyped-def]
    q_ptr,
    k_ptr,
    v_ptr,
    z_ptr,
    changed_ptr,
    blocks,
    reach,
    slopes,
    sinks,
    masked_queries,
    masked_keys,
    q_strides,
    k_strides,
    v_strides,
    scale,
    n_tokens,
    n_prompts,
    n_columns,
    N_MASKS: tl.constexpr,
    MASK_HEADS: tl.constexpr,
    CAP: tl.constexpr,
    GROUP: tl.constexpr,
    D_K: tl.constexpr,
    D_V: tl.constexpr,
    BLOCK_K: tl.constexpr,
    BLOCK_V: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
):
    tokens, exists, prompt, slot, first_column = _block(blocks, BLOCK_M)
    head = tl.program_id(1).to(tl.int64)
    firsts = tl.load(reach + tokens * 3)
    lasts = tl.load(reach + tokens * 3 + 1)
    q = _vectors(q_ptr + tokens * q_strides[0] + head * q_strides[1], exists, D_K, BLOCK_K)
    k_ptr += slot * k_strides[0] + head // GROUP * k_strides[2]
    v_ptr += slot * v_strides[0] + head // GROUP * v_strides[2]
    top, total = _empty_softmax(sinks, BLOCK_M)
    z = tl.zeros([BLOCK_M, BLOCK_V], tl.float32)
    # Reduced once, after the loop, which saves a third of the time.
    lost = tl.zeros([BLOCK_M, BLOCK_N], tl.int1)
    stop = tl.max(lasts) + 1
    for start in range(tl.min(firsts), stop, BLOCK_N):
        columns = start + tl.arange(0, BLOCK_N)
        inside = columns < stop
        k = _vectors(k_ptr + columns.to(tl.int64) * k_strides[1], inside, D_K, BLOCK_K)
        v = _vectors(v_ptr + columns.to(tl.int64) * v_strides[1], inside, D_V, BLOCK_V)
        scores = _products(q, k, columns - first_column, scale, slopes, CAP)
        seen = (columns[None, :] >= firsts[:, None]) & (columns[None, :] <= lasts[:, None])
        masked = tl.zeros([BLOCK_M, BLOCK_N], tl.int1)
        for mask in range(N_MASKS):
            is_query = tl.load(masked_queries + mask * n_tokens + tokens)
            row = (mask * n_prompts + prompt) * MASK_HEADS + head % MASK_HEADS
            is_key = tl.load(masked_keys + row * n_columns + columns, inside, 0)
            masked |= (is_query != 0)[:, None] & (is_key != 0)[None, :]
        lost |= masked & seen
        kept = tl.where(seen & ~masked, scores, float("-inf"))
        top, total, z = _extend_softmax(top, total, z, kept, v)
    changed = tl.max(lost.to(tl.int32), 1)
    _store_heads(z_ptr, changed_ptr, z, total, changed, tokens, exists, D_V, BLOCK_V)


@triton.jit
def _form_scores(  # type: ignore[no-untyped-def]
    q_ptr,
    k_ptr,
    out_ptr,
    blocks,
    reach,
    slopes,
    q_strides,
    k_strides,
    scale,
    unseen,
    n_columns,
    CAP: tl.constexpr,
    GROUP: tl.constexpr,
    D_K: tl.constexpr,
    BLOCK_K: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
):
    tokens, exists, _, slot, first_column = _block(blocks, BLOCK_M)
    head = tl.program_id(1).to(tl.int64)
    firsts = tl.load(reach + tokens * 3)
    lasts = tl.load(reach + tokens * 3 + 1)
    q = _vectors(q_ptr + tokens * q_strides[0] + head * q_strides[1], exists, D_K, BLOCK_K)
    k_ptr += slot * k_strides[0] + head // GROUP * k_strides[2]
    rows = out_ptr + (tokens[:, None] * tl.num_programs(1) + head) * n_columns
    stop = tl.cdiv(tl.max(lasts) + 1, BLOCK_N) * BLOCK_N
    for start in range(0, stop, BLOCK_N):
        columns = start + tl.arange(0, BLOCK_N)
        inside = columns < n_columns
        k = _vectors(k_ptr + columns.to(tl.int64) * k_strides[1], inside, D_K, BLOCK_K)
        scores = _products(q, k, columns - first_column, scale, slopes, CAP)
        seen = (columns[None, :] >= firsts[:, None]) & (columns[None, :] <= lasts[:, None])
        tl.store(rows + columns[None, :], tl.where(seen, scores, unseen), exists[:, None] & inside[None, :])
    for start in range(stop, n_columns, BLOCK_N):
        later = start + tl.arange(0, BLOCK_N)[None, :]
        tl.store(rows + later, unseen, exists[:, None] & (later < n_columns))


@triton.jit
def _mix_edited(  # type: ignore[no-untyped-def]
    edited_ptr,
    given_ptr,
    v_ptr,
    z_ptr,
    changed_ptr,
    blocks,
    reach,
    sinks,
    edited_strides,
    given_strides,
    v_strides,
    n_columns,
    SOFTMAX: tl.constexpr,
    GROUP: tl.constexpr,
    D_V: tl.constexpr,
    BLOCK_V: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
):
    tokens, exists, _, slot, first_column = _block(blocks, BLOCK_M)
    head = tl.program_id(1).to(tl.int64)
    ends = tl.load(reach + tokens * 3 + 2)
    edited_rows = edited_ptr + tokens[:, None] * edited_strides[0] + head * edited_strides[1]
    given_rows = given_ptr + tokens[:, None] * given_strides[0] + head * given_strides[1]
    v_ptr += slot * v_strides[0] + head // GROUP * v_strides[2]
    top, total = _empty_softmax(sinks, BLOCK_M)
    z = tl.zeros([BLOCK_M, BLOCK_V], tl.float32)
    changed = tl.zeros([BLOCK_M], tl.int32)
    stop = tl.max(ends)
    for start in range(0, stop, BLOCK_N):
        columns = start + tl.arange(0, BLOCK_N)
        inside = (columns < n_columns)[None, :]
        edited = tl.load(edited_rows + columns[None, :], inside, 0.0)
        given = tl.load(given_rows + columns[None, :], inside, 0.0)
        v = _vectors(v_ptr + columns.to(tl.int64) * v_strides[1], columns < stop, D_V, BLOCK_V)
        # An edit may open later tokens of the prompt, but no padding.
        is_real = (columns[None, :] >= first_column) & (columns[None, :] < ends[:, None])
        differs = (edited != given) & is_real
        changed |= tl.max(differs.to(tl.int32), 1)
        if SOFTMAX:
            scores = tl.where(is_real, edited, float("-inf"))
            top, total, z = _extend_softmax(top, total, z, scores, v)
        else:
            pattern = tl.where(is_real, edited, 0.0).to(v.dtype)
            z = tl.dot(pattern, v, z, input_precision="ieee")
    _store_heads(z_ptr, changed_ptr, z, total, changed, tokens, exists, D_V, BLOCK_V)


class AttentionKernels:
    """The kernels, for one slice's tokens in the layers that let them see the same keys."""

    def __init__(self, queries: Queries, device: torch.device) -> None:
        self._queries = queries
        self._device = device
        reach = np.stack([queries.firsts, queries.lasts, queries.ends], axis=1)
        self._reach = upload(reach.astype(np.int32), device)
        self._blocks: dict[int, Tensor] = {}

    def attend_masked(
        self,
        core: AttentionCore,
        heads: list[Tensor],
        masked_queries: Bool[Tensor, "mask token"],
        masked_keys: Bool[Tensor, "mask prompt head column"],
    ) -> tuple[Bool[Tensor, "token head 1"], Float[Tensor, "token head d_head"]]:
        """Which heads of which tokens lose a key, and what they all give. `heads` has the queries, keys and values."""
        q, k, v = map(_with_dense_rows, heads)
        n_masks, n_prompts, mask_heads, n_columns = masked_keys.shape
        changed, z = _outputs(q, v)
        # Float32 products use no tensor cores. With two in one kernel, the largest tile is ten times as slow.
        largest = _LARGEST // 2 if q.dtype == torch.float32 else _LARGEST
        blocks, tiles = self._tiles(k, v, largest=largest)
        _attend_masked[(len(blocks), q.shape[1])](
            q,
            k,
            v,
            z,
            changed,
            blocks,
            self._reach,
            core.alibi_slopes,
            core.sinks,
            masked_queries,
            masked_keys,
            q.stride()[:2],
            k.stride()[:3],
            v.stride()[:3],
            core.scale,
            len(q),
            n_prompts,
            n_columns,
            N_MASKS=n_masks,
            MASK_HEADS=mask_heads,
            CAP=float(core.soft_cap or 0),
            GROUP=q.shape[1] // k.shape[2],
            **_sizes("K", k),
            **_sizes("V", v),
            **tiles,
        )
        return changed, z

    def scores(self, core: AttentionCore, q: Tensor, k: Tensor, unseen: float) -> Float[Tensor, "token head column"]:
        q, k = map(_with_dense_rows, (q, k))
        n_columns = k.shape[1]
        scores = q.new_empty(*q.shape[:2], n_columns, dtype=torch.float32)
        blocks, tiles = self._tiles(k)
        _form_scores[(len(blocks), q.shape[1])](
            q,
            k,
            scores,
            blocks,
            self._reach,
            core.alibi_slopes,
            q.stride()[:2],
            k.stride()[:3],
            core.scale,
            unseen,
            n_columns,
            CAP=float(core.soft_cap or 0),
            GROUP=q.shape[1] // k.shape[2],
            **_sizes("K", k),
            **tiles,
        )
        return scores

    def mix_edited(
        self, core: AttentionCore, edited: Tensor, given: Tensor, v: Tensor, are_scores: bool
    ) -> tuple[Bool[Tensor, "token head 1"], Float[Tensor, "token head d_head"]]:
        """Which rows of the scores or of the pattern an edit has changed, and the mix of values that they give."""
        edited, given, v = map(_with_dense_rows, (edited, given, v))
        changed, z = _outputs(edited, v)
        blocks, tiles = self._tiles(v)
        _mix_edited[(len(blocks), edited.shape[1])](
            edited,
            given,
            v,
            z,
            changed,
            blocks,
            self._reach,
            core.sinks if are_scores else None,
            edited.stride()[:2],
            given.stride()[:2],
            v.stride()[:3],
            edited.shape[2],
            SOFTMAX=are_scores,
            GROUP=edited.shape[1] // v.shape[2],
            **_sizes("V", v),
            **tiles,
        )
        return changed, z

    def _tiles(self, *heads: Tensor, largest: int = _LARGEST) -> tuple[Tensor, dict[str, int]]:
        """The table of blocks, and launch options under which a tile fits any card's shared memory."""
        row_bytes = max(triton.next_power_of_2(x.shape[-1]) * x.element_size() for x in heads)
        n_keys = min(max(2**14 // row_bytes, _SMALLEST), largest)
        n_queries = n_keys if self._queries.spans.lengths.max() > _SMALLEST else _SMALLEST
        if n_queries not in self._blocks:
            self._blocks[n_queries] = upload(_blocks_of(self._queries, n_queries), self._device)
        n_stages = 2 if row_bytes <= 1024 else 1
        return self._blocks[n_queries], {"BLOCK_M": n_queries, "BLOCK_N": n_keys, "num_stages": n_stages}


def _blocks_of(queries: Queries, size: int) -> np.ndarray:
    """A row for each block: its first token, its number of tokens, and its prompt's number, slot and first column."""
    spans = queries.spans
    counts = -(-spans.lengths // size)
    prompts = np.arange(len(counts)).repeat(counts)
    skipped = ragged_range(np.zeros_like(counts), counts) * size
    lengths = np.minimum(spans.lengths[prompts] - skipped, size)
    fields = [spans.offsets[prompts] + skipped, lengths, prompts, queries.slots[prompts], queries.columns[prompts]]
    return np.stack(fields, axis=1).astype(np.int32)


def _outputs(by_head: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
    shape = by_head.shape[:2]
    return v.new_empty(*shape, 1, dtype=torch.bool), v.new_empty(*shape, v.shape[-1])


def _sizes(letter: str, x: Tensor) -> dict[str, int]:
    width = x.shape[-1]
    return {f"D_{letter}": width, f"BLOCK_{letter}": max(triton.next_power_of_2(width), _SMALLEST)}


def _with_dense_rows(x: Tensor) -> Tensor:
    return x if x.stride(-1) == 1 else x.contiguous()
