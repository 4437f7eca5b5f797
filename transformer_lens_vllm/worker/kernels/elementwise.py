"""Activations and rotations. vLLM's kernels give a token one block, and so leave most of a GPU idle in decoding."""

from typing import Literal, NamedTuple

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
    inside = columns < WIDTH
    given = x + row * (1 + GATED) * WIDTH + columns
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
    inside = columns < WIDTH
    places = row * 2 * WIDTH + columns
    gate = tl.load(x + places, inside).to(tl.float32)
    linear = tl.load(x + places + WIDTH, inside).to(tl.float32)
    gradient = tl.load(given + row * WIDTH + columns, inside).to(tl.float32)
    sigmoid = 1 / (1 + tl.exp(-gate))
    tl.store(out + places, gradient * linear * sigmoid * (1 + gate * (1 - sigmoid)), inside)
    tl.store(out + places + WIDTH, gradient * gate * sigmoid, inside)


def silu_and_mul_backward(x: torch.Tensor, gradient: torch.Tensor) -> torch.Tensor:
    """The gradient at `x`, in one pass over memory where torch takes four. Both are contiguous."""
    width = gradient.shape[-1]
    out = torch.empty_like(x)
    grid = gradient.numel() // width, triton.cdiv(width, _NEURONS_AT_ONCE)
    _silu_and_mul_backward[grid](x, gradient, out, width, _NEURONS_AT_ONCE)
    return out


class Pairs(NamedTuple):
    """How a rotation pairs a head's dimensions. Those after the pairs are left as they are.

    Pair `i` is dimensions `i * step` and `i * step + gap`. They take the angles of the columns `i * angle_step` and
    `i * angle_step + angle_gap`.
    """

    n_pairs: int
    step: int
    gap: int
    angle_step: int
    angle_gap: int


@triton.jit
def _rotate(  # type: ignore[no-untyped-def]
    query,
    key,
    query_out,
    key_out,
    cosines,
    sines,
    positions,
    query_stride,
    query_head_stride,
    key_stride,
    key_head_stride,
    angles_stride,
    N_QUERIES: tl.constexpr,
    N_KEYS: tl.constexpr,
    D_HEAD: tl.constexpr,
    N_PAIRS: tl.constexpr,
    STEP: tl.constexpr,
    GAP: tl.constexpr,
    ANGLE_STEP: tl.constexpr,
    ANGLE_GAP: tl.constexpr,
    BLOCK: tl.constexpr,
    HEADS: tl.constexpr,
    BACK: tl.constexpr,
    EARLY: tl.constexpr,
):
    row = tl.program_id(0).to(tl.int64)
    # Key heads are numbered after the query heads.
    heads = tl.program_id(1) * HEADS + tl.arange(0, HEADS)[:, None]
    is_query = heads < N_QUERIES
    is_head = heads < N_QUERIES + N_KEYS
    key_heads = heads - N_QUERIES
    given_queries = query + row * query_stride + heads * query_head_stride
    given_keys = key + row * key_stride + key_heads * key_head_stride
    given = tl.where(is_query, given_queries, given_keys)
    out_queries = query_out + (row * N_QUERIES + heads) * D_HEAD
    out_keys = key_out + (row * N_KEYS + key_heads) * D_HEAD
    out = tl.where(is_query, out_queries, out_keys)
    pairs = tl.arange(0, BLOCK)[None, :]
    is_pair = pairs < N_PAIRS
    if positions is None:
        # The model makes these angles as it runs.
        wait_for_inputs(EARLY)
        angles = row * angles_stride + pairs * ANGLE_STEP
    else:
        angles = tl.load(positions + row) * angles_stride + pairs * ANGLE_STEP
    cos_x = tl.load(cosines + angles, is_pair).to(tl.float32)
    sin_x = tl.load(sines + angles, is_pair).to(tl.float32)
    cos_y = tl.load(cosines + angles + ANGLE_GAP, is_pair).to(tl.float32)
    sin_y = tl.load(sines + angles + ANGLE_GAP, is_pair).to(tl.float32)
    if BACK:
        sin_x, sin_y = -sin_y, -sin_x
    if positions is not None:
        wait_for_inputs(EARLY)
    first = pairs * STEP
    inside = is_head & is_pair
    x = tl.load(given + first, inside).to(tl.float32)
    y = tl.load(given + first + GAP, inside).to(tl.float32)
    tl.store(out + first, x * cos_x - y * sin_x, inside)
    tl.store(out + first + GAP, y * cos_y + x * sin_y, inside)
    for start in tl.static_range(2 * N_PAIRS, D_HEAD, BLOCK):
        rest = start + pairs
        is_rest = is_head & (rest < D_HEAD)
        tl.store(out + rest, tl.load(given + rest, is_rest), is_rest)


def rotate(
    query: torch.Tensor,
    key: torch.Tensor,
    cos: torch.Tensor,
    sin: torch.Tensor,
    pairs: Pairs,
    positions: torch.Tensor | None = None,
    back: bool = False,
) -> tuple[torch.Tensor, torch.Tensor]:
    """Rotated copies of `[token, head, d_head]`. In every tensor the last axis is contiguous.

    `cos` and `sin` have the same strides, and a row for each token, or with `positions` for each position.
    With `back` it applies the transpose, as a gradient needs.
    """
    n_tokens, n_queries, d_head = query.shape
    n_keys = key.shape[1]
    rotated = query.new_empty(query.shape), key.new_empty(key.shape)
    _rotate[n_tokens, triton.cdiv(n_queries + n_keys, _HEADS_AT_ONCE)](
        query,
        key,
        *rotated,
        cos,
        sin,
        positions,
        *query.stride()[:2],
        *key.stride()[:2],
        cos.stride(0),
        n_queries,
        n_keys,
        d_head,
        *pairs,
        triton.next_power_of_2(pairs.n_pairs),
        _HEADS_AT_ONCE,
        back,
        num_warps=1,
        **early_launch(query),
    )
    return rotated
