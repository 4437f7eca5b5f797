"""RMS norms as one kernel. vLLM has none for a gain of `1 + weight`, and leaves that to `torch.compile`."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from .launches import early_launch, wait_for_inputs


class Gain(NamedTuple):
    """A norm's parameters. With `is_offset`, it multiplies by `1 + weight`."""

    weight: torch.Tensor
    eps: float
    is_offset: bool


@triton.jit
def normalized(x, weight, eps, WIDTH: tl.constexpr, OFFSET: tl.constexpr):  # type: ignore[no-untyped-def]
    """Of a float32 row, rounded where vLLM's own arithmetic rounds."""
    x = x * tl.rsqrt(tl.sum(x * x) / WIDTH + eps)
    if OFFSET:
        gain = weight.to(tl.float32) + 1
    else:
        x = x.to(weight.dtype).to(tl.float32)
        gain = weight.to(tl.float32)
    return x * gain


@triton.jit
def _rms_norm(  # type: ignore[no-untyped-def]
    x_ptr,
    residual_ptr,
    out_ptr,
    sum_ptr,
    weight_ptr,
    eps,
    token_stride,
    head_stride,
    residual_stride,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    FUSED: tl.constexpr,
    OFFSET: tl.constexpr,
    EARLY: tl.constexpr,
):
    token = tl.program_id(0).to(tl.int64)
    head = tl.program_id(1)
    columns = tl.arange(0, BLOCK)
    inside = columns < WIDTH
    places = (token * tl.num_programs(1) + head) * WIDTH + columns
    weight = tl.load(weight_ptr + columns, inside, other=0.0)
    wait_for_inputs(EARLY)
    row = x_ptr + token * token_stride + head * head_stride
    x = tl.load(row + columns, inside, other=0.0).to(tl.float32)
    if FUSED:
        x += tl.load(residual_ptr + token * residual_stride + columns, inside, other=0.0).to(tl.float32)
        tl.store(sum_ptr + places, x, inside)
    tl.store(out_ptr + places, normalized(x, weight, eps, WIDTH, OFFSET), inside)


def row_options(x: torch.Tensor) -> dict[str, int]:
    """The launch options of a kernel that gives each row of `x` one program."""
    block = triton.next_power_of_2(x.shape[-1])
    n_warps = min(max(block // 512, 1), 16)
    return {"WIDTH": x.shape[-1], "BLOCK": block, "num_warps": n_warps, **early_launch(x)}


def rms_norm(gain: Gain, x: torch.Tensor, residual: torch.Tensor | None = None) -> tuple[torch.Tensor, torch.Tensor]:
    """The norm's output and its input. `x` is `[token, head, width]`, or `[token, width]` plus any `residual`."""
    out = x.new_empty(x.shape)
    other = x if residual is None else residual
    total = x if residual is None else torch.empty_like(out)
    has_heads = x.dim() == 3
    n_heads = x.shape[1] if has_heads else 1
    head_stride = x.stride(1) if has_heads else 0
    _rms_norm[len(x), n_heads](
        x,
        other,
        out,
        total,
        gain.weight,
        gain.eps,
        x.stride(0),
        head_stride,
        other.stride(0),
        FUSED=residual is not None,
        OFFSET=gain.is_offset,
        **row_options(x),
    )
    return out, total
