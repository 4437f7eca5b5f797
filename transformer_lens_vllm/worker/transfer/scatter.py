"""A Triton kernel that copies many rows at once, each to its own address."""

import torch
import triton
import triton.language as tl

# The link to the host is full with this many programs, and more would only take cores from the model.
_SCATTER_PROGRAMS = 16
_WORDS = (torch.int64, torch.int32, torch.int16, torch.int8)


@triton.jit(do_not_specialize=["n_routes", "row_words"])
def _scatter(source, routes, n_routes, row_words, BLOCK: tl.constexpr):  # type: ignore[no-untyped-def]
    for route in range(tl.program_id(0), n_routes, tl.num_programs(0)):
        row = source + tl.load(routes + route * 2) * row_words
        address = tl.load(routes + route * 2 + 1)
        target = address.to(tl.pointer_type(source.dtype.element_ty))
        for start in range(0, row_words, BLOCK):
            words = start + tl.arange(0, BLOCK)
            inside = words < row_words
            values = tl.load(row + words, inside)
            tl.store(target + words, values, inside)


def scatter_rows(source: torch.Tensor, routes: torch.Tensor) -> None:
    """Copy rows of a contiguous tensor to raw addresses. `routes` holds (row, address) pairs."""
    data = source.view(len(source), -1).view(torch.uint8)
    word = next(each for each in _WORDS if data.shape[1] % each.itemsize == 0)
    words = data.view(word)
    n_programs = min(len(routes), _SCATTER_PROGRAMS)
    _scatter[(n_programs,)](words, routes, len(routes), words.shape[1], BLOCK=1024, num_warps=8)
