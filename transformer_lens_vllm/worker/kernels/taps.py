"""Triton kernels. They read their program from device tables, so one CUDA graph serves any capture and any edit."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from ..cuda_graphs.program import EDIT_CODES, ENTRY_SIZE, HIGH, KIND, NEXT, NUMBER, OTHER, VECTOR
from .launches import wait_for_inputs
from .norms import Gain, normalized, row_options

_ADD = tl.constexpr(EDIT_CODES["add"])
_ADD_MATCHED = tl.constexpr(EDIT_CODES["add_matched"])
_SET = tl.constexpr(EDIT_CODES["set"])
_SCALE = tl.constexpr(EDIT_CODES["scale"])
_PROJECT_OUT = tl.constexpr(EDIT_CODES["project_out"])
_CLAMP = tl.constexpr(EDIT_CODES["clamp"])
_WHEN = tl.constexpr(EDIT_CODES["when"])
_ENTRY_SIZE = tl.constexpr(ENTRY_SIZE)
_KIND = tl.constexpr(KIND)
_VECTOR = tl.constexpr(VECTOR)
_NUMBER = tl.constexpr(NUMBER)
_NEXT = tl.constexpr(NEXT)
_OTHER = tl.constexpr(OTHER)
_HIGH = tl.constexpr(HIGH)
_LONGEST_RUN = 4
# One compiled kernel serves every place in the model, which also makes its rounding the same at each.
_SITE_ARGUMENTS = ["first_site", "n_sites", "branch"]


class Tables(NamedTuple):
    """A `TapProgram` on the device, and the arena in which the taps leave captured rows."""

    cells: torch.Tensor
    entries: torch.Tensor
    vectors: torch.Tensor
    arena: torch.Tensor


class SiteRun(NamedTuple):
    """Up to four consecutive columns of the cells. If `branch` is 1, the first one's value is `hidden` alone."""

    first: int = 0
    length: int = 0
    branch: int = 0

    def leads_to(self, other: "SiteRun") -> bool:
        return self.first + self.length == other.first and self.length + other.length <= _LONGEST_RUN

    def joined(self, other: "SiteRun") -> "SiteRun":
        return self._replace(length=self.length + other.length)


@triton.jit
def _vector(vectors, field, columns, inside, WIDTH: tl.constexpr):  # type: ignore[no-untyped-def]
    """The one whose number is in this field of an entry."""
    return tl.load(vectors + tl.load(field) * WIDTH + columns, inside, other=0.0)


@triton.jit
def _visit(x, cell, entries, vectors, arena, columns, WIDTH: tl.constexpr):  # type: ignore[no-untyped-def]
    """Run one row's chain of edits at one site, then copy it to its arena slot. `apply_edit` is the reference."""
    inside = columns < WIDTH
    entry = tl.load(cell)
    while entry != 0:
        fields = entries + entry * _ENTRY_SIZE
        kind = tl.load(fields + _KIND)
        vector = _vector(vectors, fields + _VECTOR, columns, inside, WIDTH)
        number = tl.load(fields + _NUMBER).to(tl.float32, bitcast=True)
        entry = tl.load(fields + _NEXT)
        wide = x.to(tl.float32)
        if kind == _ADD:
            wide = wide + number * vector
        elif kind == _ADD_MATCHED:
            wide = wide + number * tl.sqrt(tl.sum(wide * wide)) * vector
        elif kind == _SET:
            wide = vector
        elif kind == _SCALE:
            wide = wide * vector
        elif kind == _CLAMP:
            level = tl.sum(wide * _vector(vectors, fields + _OTHER, columns, inside, WIDTH))
            high = tl.load(fields + _HIGH).to(tl.float32, bitcast=True)
            clamped = tl.minimum(tl.maximum(level, number), high)
            wide = wide + (clamped - level) * vector
        elif kind == _WHEN:
            holds = tl.sum(wide * vector) > number
            entry = tl.where(holds, entry, tl.load(fields + _OTHER))
        elif kind == _PROJECT_OUT:
            wide = wide - tl.sum(wide * vector) * vector
        x = wide.to(x.dtype)
    slot = tl.load(cell + 1)
    if slot != 0:
        tl.store(arena + slot.to(tl.int64) * WIDTH + columns, x, inside)
    return x


@triton.jit
def _differs(a, b):  # type: ignore[no-untyped-def]
    return tl.sum((a.to(tl.float32) != b.to(tl.float32)).to(tl.int32)) != 0


@triton.jit
def _is_busy(cell, n_sites):  # type: ignore[no-untyped-def]
    fields = tl.arange(0, 8)
    return tl.sum(tl.load(cell + fields, fields < n_sites * 2, other=0)) != 0


@triton.jit
def _visit_halves(  # type: ignore[no-untyped-def]
    hidden, residual, cell, n_sites, branch, entries, vectors, arena, columns, WIDTH: tl.constexpr
):
    """A row that an edit changed becomes `(0, new)`."""
    if branch != 0:
        hidden = _visit(hidden, cell, entries, vectors, arena, columns, WIDTH)
    value = (hidden.to(tl.float32) + residual.to(tl.float32)).to(hidden.dtype)
    edited = value
    for site in range(branch, n_sites):
        edited = _visit(edited, cell + site * 2, entries, vectors, arena, columns, WIDTH)
    differs = _differs(edited, value)
    new_hidden = tl.where(differs, tl.zeros_like(hidden), hidden)
    new_residual = tl.where(differs, edited.to(residual.dtype), residual)
    return new_hidden, new_residual


@triton.jit(do_not_specialize=_SITE_ARGUMENTS)
def _tap(  # type: ignore[no-untyped-def]
    hidden_ptr,
    residual_ptr,
    hidden_stride,
    residual_stride,
    first_site,
    n_sites,
    branch,
    cells,
    entries,
    vectors,
    arena,
    cells_stride,
    scale,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    FUSED: tl.constexpr,
    EARLY: tl.constexpr,
):
    row = tl.program_id(0)
    cell = cells + row * cells_stride + first_site * 2
    is_busy = _is_busy(cell, n_sites)
    wait_for_inputs(EARLY)
    if is_busy:
        columns = tl.arange(0, BLOCK)
        inside = columns < WIDTH
        hidden_row = hidden_ptr + row * hidden_stride + columns
        hidden = tl.load(hidden_row, inside, other=0.0)
        if FUSED:
            residual_row = residual_ptr + row * residual_stride + columns
            residual = tl.load(residual_row, inside, other=0.0)
            hidden, residual = _visit_halves(
                hidden, residual, cell, n_sites, branch, entries, vectors, arena, columns, WIDTH
            )
            tl.store(hidden_row, hidden, inside)
            tl.store(residual_row, residual, inside)
        else:
            value = (hidden.to(tl.float32) * scale).to(hidden.dtype)
            edited = value
            for site in range(n_sites):
                edited = _visit(edited, cell + site * 2, entries, vectors, arena, columns, WIDTH)
            if _differs(edited, value):
                tl.store(hidden_row, (edited.to(tl.float32) / scale).to(hidden.dtype), inside)


def tap(hidden: torch.Tensor, residual: torch.Tensor | None, sites: SiteRun, scale: float, tables: Tables) -> None:
    """Visit the sites in one launch. Their value is `hidden + residual`, or else `hidden * scale`."""
    other = hidden if residual is None else residual
    strides = hidden.stride(0), other.stride(0)
    _tap[(len(hidden),)](
        hidden,
        other,
        *strides,
        *sites,
        *tables,
        tables.cells.stride(0),
        scale,
        FUSED=residual is not None,
        **row_options(hidden),
    )


@triton.jit(do_not_specialize=[*_SITE_ARGUMENTS, "has_hidden"])
def _tap_add_norm(  # type: ignore[no-untyped-def]
    hidden_ptr,
    residual_ptr,
    sum_ptr,
    out_ptr,
    weight_ptr,
    eps,
    has_hidden,
    first_site,
    n_sites,
    branch,
    cells,
    entries,
    vectors,
    arena,
    cells_stride,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    NORM: tl.constexpr,
    OFFSET: tl.constexpr,
    ROUNDS_SUM: tl.constexpr,
    EARLY: tl.constexpr,
):
    row = tl.program_id(0)
    columns = tl.arange(0, BLOCK)
    cell = cells + row * cells_stride + first_site * 2
    inside = columns < WIDTH
    places = row * WIDTH + columns
    is_busy = _is_busy(cell, n_sites)
    if NORM:
        weight = tl.load(weight_ptr + columns, inside, other=0.0)
    wait_for_inputs(EARLY)
    hidden = tl.load(hidden_ptr + places, inside & (has_hidden != 0), other=0.0)
    residual = tl.load(residual_ptr + places, inside, other=0.0)
    if is_busy:
        hidden, residual = _visit_halves(
            hidden, residual, cell, n_sites, branch, entries, vectors, arena, columns, WIDTH
        )
    total = hidden.to(tl.float32) + residual.to(tl.float32)
    tl.store(sum_ptr + places, total, inside & (has_hidden != 0))
    if ROUNDS_SUM:
        total = total.to(hidden.dtype).to(tl.float32)
    if NORM:
        tl.store(out_ptr + places, normalized(total, weight, eps, WIDTH, OFFSET), inside)


def tap_and_add(
    hidden: torch.Tensor, residual: torch.Tensor, total: torch.Tensor, sites: SiteRun, tables: Tables
) -> None:
    """`tap` two contiguous halves, and write their sum to `total`."""
    _tap_add_norm[(len(hidden),)](
        hidden,
        residual,
        total,
        None,
        None,
        0.0,
        1,
        *sites,
        *tables,
        tables.cells.stride(0),
        NORM=False,
        OFFSET=False,
        ROUNDS_SUM=False,
        **row_options(hidden),
    )


def tap_and_norm(
    gain: Gain,
    hidden: torch.Tensor | None,
    residual: torch.Tensor,
    total: torch.Tensor | None,
    sites: SiteRun,
    tables: Tables,
) -> tuple[torch.Tensor, torch.Tensor]:
    """`tap` two contiguous halves, and return the `rms_norm` of their sum, and the sum. So a tap costs no launch.

    A model that adds the halves itself expects the sum in `total`, and its norm reads that sum rounded. Where it has
    added them already, `hidden` is None and `total` is `residual`: one kernel serves both, so that they round alike.
    """
    out = torch.empty_like(residual)
    stream = torch.empty_like(residual) if total is None else total
    _tap_add_norm[(len(residual),)](
        residual if hidden is None else hidden,
        residual,
        stream,
        out,
        gain.weight,
        gain.eps,
        int(hidden is not None),
        *sites,
        *tables,
        tables.cells.stride(0),
        NORM=True,
        OFFSET=gain.is_offset,
        ROUNDS_SUM=total is not None,
        **row_options(residual),
    )
    return out, stream
