"""Triton kernels. They read their program from device tables, so one CUDA graph serves any capture and any edit."""

import torch
import triton
import triton.language as tl

from .program import EDIT_CODES, ENTRY_SIZE, HIGH, KIND, NEXT, NUMBER, OTHER, VECTOR

_ADD, _ADD_MATCHED, _SET, _SCALE, _CLAMP, _SHOW, _WHEN = (
    tl.constexpr(EDIT_CODES[kind]) for kind in ("add", "add_matched", "set", "scale", "clamp", "show", "when")
)
_ENTRY_SIZE, _KIND, _VECTOR, _NUMBER, _NEXT, _OTHER, _HIGH = map(
    tl.constexpr, (ENTRY_SIZE, KIND, VECTOR, NUMBER, NEXT, OTHER, HIGH)
)
# The link to the host is full with this many programs, and more would only take cores from the model.
_SCATTER_PROGRAMS = 16


@triton.jit
def _visit(x, cell, entries, vectors, arena, columns, WIDTH: tl.constexpr):  # type: ignore[no-untyped-def]
    """Run one row's chain of edits at one site, then copy it to its arena slot. `apply_edit` is the reference."""
    inside = columns < WIDTH
    entry = tl.load(cell)
    while entry != 0:
        fields = entries + entry * _ENTRY_SIZE
        kind = tl.load(fields + _KIND)
        vector_row = vectors + tl.load(fields + _VECTOR) * WIDTH + columns
        vector = tl.load(vector_row, inside, other=0.0)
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
            level = tl.sum(wide * tl.load(vectors + tl.load(fields + _OTHER) * WIDTH + columns, inside, other=0.0))
            high = tl.load(fields + _HIGH).to(tl.float32, bitcast=True)
            wide = wide + (tl.minimum(tl.maximum(level, number), high) - level) * vector
        elif kind == _WHEN:
            entry = tl.where(tl.sum(wide * vector) > number, entry, tl.load(fields + _OTHER))
        elif kind == _SHOW:
            tl.store(vector_row, wide, inside)
        else:
            wide = wide - tl.sum(wide * vector) * vector
        x = wide.to(x.dtype)
    slot = tl.load(cell + 1)
    if slot != 0:
        tl.store(arena + slot.to(tl.int64) * WIDTH + columns, x, inside)
    return x


@triton.jit
def _differs(a, b):  # type: ignore[no-untyped-def]
    return tl.sum((a.to(tl.float32) != b.to(tl.float32)).to(tl.int32)) != 0


@triton.jit(do_not_specialize=["first_site"])
def _tap(  # type: ignore[no-untyped-def]
    hidden_ptr,
    residual_ptr,
    hidden_stride,
    residual_stride,
    cells,
    cells_stride,
    first_site,
    entries,
    vectors,
    arena,
    scale,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    N_SITES: tl.constexpr,
    FUSED: tl.constexpr,
    BRANCH: tl.constexpr,
):
    row = tl.program_id(0)
    cell = cells + row * cells_stride + first_site * 2
    fields = tl.arange(0, 8)
    if tl.sum(tl.load(cell + fields, fields < N_SITES * 2, other=0)) != 0:
        columns = tl.arange(0, BLOCK)
        inside = columns < WIDTH
        hidden_row = hidden_ptr + row * hidden_stride + columns
        residual_row = residual_ptr + row * residual_stride + columns
        hidden = tl.load(hidden_row, inside, other=0.0)
        if BRANCH:
            hidden = _visit(hidden, cell, entries, vectors, arena, columns, WIDTH)
        if FUSED:
            value = (hidden.to(tl.float32) + tl.load(residual_row, inside, other=0.0).to(tl.float32)).to(hidden.dtype)
        else:
            value = (hidden.to(tl.float32) * scale).to(hidden.dtype)
        edited = value
        for site in tl.static_range(BRANCH, N_SITES):
            edited = _visit(edited, cell + site * 2, entries, vectors, arena, columns, WIDTH)
        if _differs(edited, value):
            if FUSED:
                tl.store(residual_row, edited, inside)
                tl.store(hidden_row, tl.zeros_like(edited), inside)
            else:
                tl.store(hidden_row, (edited.to(tl.float32) / scale).to(hidden.dtype), inside)
        elif BRANCH:
            tl.store(hidden_row, hidden, inside)


def tap(
    hidden: torch.Tensor,
    residual: torch.Tensor | None,
    first_site: int,
    n_sites: int,
    branch: bool,
    scale: float,
    tables: tuple[torch.Tensor, torch.Tensor, torch.Tensor, torch.Tensor],
) -> None:
    """Visit up to four consecutive sites in one launch.

    With `residual` their value is `hidden + residual`, except that with `branch` the first one's is `hidden` alone.
    Without `residual` it is `hidden * scale`.
    """
    cells, entries, vectors, arena = tables
    other = hidden if residual is None else residual
    block = triton.next_power_of_2(hidden.shape[1])
    _tap[(len(hidden),)](
        hidden,
        other,
        hidden.stride(0),
        other.stride(0),
        cells,
        cells.stride(0),
        first_site,
        entries,
        vectors,
        arena,
        scale,
        WIDTH=hidden.shape[1],
        BLOCK=block,
        N_SITES=n_sites,
        FUSED=residual is not None,
        BRANCH=int(branch),
        num_warps=min(max(block // 512, 1), 16),
    )


@triton.jit(do_not_specialize=["n_routes", "row_words"])
def _scatter(source, routes, n_routes, row_words, BLOCK: tl.constexpr):  # type: ignore[no-untyped-def]
    for route in range(tl.program_id(0), n_routes, tl.num_programs(0)):
        row = source + tl.load(routes + route * 2) * row_words
        target = tl.load(routes + route * 2 + 1).to(tl.pointer_type(source.dtype.element_ty))
        for start in range(0, row_words, BLOCK):
            words = start + tl.arange(0, BLOCK)
            tl.store(target + words, tl.load(row + words, words < row_words), words < row_words)


def scatter_rows(source: torch.Tensor, routes: torch.Tensor) -> None:
    """Copy rows of a contiguous tensor to raw addresses. `routes` holds (row, address) pairs."""
    data = source.view(len(source), -1).view(torch.uint8)
    word = next(
        each for each in (torch.int64, torch.int32, torch.int16, torch.int8) if data.shape[1] % each.itemsize == 0
    )
    words = data.view(word)
    _scatter[(min(len(routes), _SCATTER_PROGRAMS),)](
        words, routes, len(routes), words.shape[1], BLOCK=1024, num_warps=8
    )
