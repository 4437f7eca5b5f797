"""Activations and rotations. vLLM's kernels give a token one block, and so leave most of a GPU idle in decoding."""

from typing import Literal

import torch
import triton
import triton.language as tl

from .launches import early_launch, wait_for_inputs

Activation = Literal["silu", "gelu", "gelu_tanh"]
_NEURONS_AT_ONCE = 1024
_HEADS_AT_ONCE = 4


@triton.jit
def _activate(  # type: ignore[no-untyped-def]
    x, out, WIDTH: tl.constexpr, BLOCK: tl.constexpr, KIND: tl.constexpr, GATED: tl.constexpr, EARLY: tl.constexpr
):
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside, given = columns < WIDTH, x + row * (1 + GATED) * WIDTH + columns
    wait_for_inputs(EARLY)
    y = tl.load(given, inside).to(tl.float32)
    if KIND == "silu":
        y = y / (1 + tl.exp(-y))
    elif KIND == "gelu":
        y = y * (1 + tl.erf(y * 0.7071067811865476)) / 2
    else:
        # GELU's approximation, with (1 + tanh(u)) / 2 written as sigmoid(2u).
        y = y / (1 + tl.exp(-1.5957691216057308 * (y + 0.044715 * y * y * y)))
    # Rounded where vLLM's kernels round.
    result = y.to(x.dtype.element_ty)
    if GATED:
        result = result * tl.load(given + WIDTH, inside)
    tl.store(out + row * WIDTH + columns, result, inside)


def activate(x: torch.Tensor, kind: Activation, gated: bool) -> torch.Tensor:
    """`x` is contiguous. If it is `gated`, the activation of its last axis' first half multiplies the second."""
    width = x.shape[-1] // (1 + gated)
    out = x.new_empty(*x.shape[:-1], width)
    grid = out.numel() // width, triton.cdiv(width, _NEURONS_AT_ONCE)
    _activate[grid](x, out, width, _NEURONS_AT_ONCE, kind, int(gated), **early_launch(x))
    return out


@triton.jit
def _silu_and_mul_backward(x, given, out, WIDTH: tl.constexpr, BLOCK: tl.constexpr):  # type: ignore[no-untyped-def]
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside, places = columns < WIDTH, row * 2 * WIDTH + columns
    gate, linear = tl.load(x + places, inside).to(tl.float32), tl.load(x + places + WIDTH, inside).to(tl.float32)
    gradient = tl.load(given + row * WIDTH + columns, inside).to(tl.float32)
    sigmoid = 1 / (1 + tl.exp(-gate))
    tl.store(out + places, gradient * linear * sigmoid * (1 + gate * (1 - sigmoid)), inside)
    tl.store(out + places + WIDTH, gradient * gate * sigmoid, inside)


def silu_and_mul_backward(x: torch.Tensor, gradient: torch.Tensor) -> torch.Tensor:
    """The gradient at `x`, in one pass over memory where torch takes four. Both are contiguous."""
    width, out = gradient.shape[-1], torch.empty_like(x)
    grid = gradient.numel() // width, triton.cdiv(width, _NEURONS_AT_ONCE)
    _silu_and_mul_backward[grid](x, gradient, out, width, _NEURONS_AT_ONCE)
    return out


@triton.jit
def _rotate(  # type: ignore[no-untyped-def]
    positions,
    table,
    query,
    key,
    query_stride,
    key_stride,
    N_QUERIES: tl.constexpr,
    N_KEYS: tl.constexpr,
    D_HEAD: tl.constexpr,
    HALF: tl.constexpr,
    BLOCK: tl.constexpr,
    HEADS: tl.constexpr,
    EARLY: tl.constexpr,
):
    row = tl.program_id(0).to(tl.int64)
    # Key heads are numbered after the query heads.
    heads = tl.program_id(1) * HEADS + tl.arange(0, HEADS)[:, None]
    columns = tl.arange(0, BLOCK)[None, :]
    angles = table + tl.load(positions + row) * 2 * HALF + columns
    cos = tl.load(angles, columns < HALF).to(tl.float32)
    sin = tl.load(angles + HALF, columns < HALF).to(tl.float32)
    starts = tl.where(heads < N_QUERIES, query + row * query_stride, key + row * key_stride - N_QUERIES * D_HEAD)
    first = starts + heads * D_HEAD + columns
    inside = (heads < N_QUERIES + N_KEYS) & (columns < HALF)
    wait_for_inputs(EARLY)
    x, y = tl.load(first, inside).to(tl.float32), tl.load(first + HALF, inside).to(tl.float32)
    tl.store(first, x * cos - y * sin, inside)
    tl.store(first + HALF, y * cos + x * sin, inside)


def rotate(positions: torch.Tensor, query: torch.Tensor, key: torch.Tensor, d_head: int, table: torch.Tensor) -> None:
    """Rotate `[token, heads * d_head]` in place, pairing each head's halves. `table` has cosines, then sines."""
    n_queries, n_keys, half = query.shape[1] // d_head, key.shape[1] // d_head, table.shape[1] // 2
    _rotate[len(query), triton.cdiv(n_queries + n_keys, _HEADS_AT_ONCE)](
        positions,
        table,
        query,
        key,
        query.stride(0),
        key.stride(0),
        n_queries,
        n_keys,
        d_head,
        half,
        triton.next_power_of_2(half),
        _HEADS_AT_ONCE,
        num_warps=1,
        **early_launch(query),
    )
