"""One vector for each prompt, from its rows at the chosen positions."""

from typing import Literal, get_args

import torch
from jaxtyping import Int, Shaped
from msgspec import Struct
from torch import Tensor

PoolKind = Literal["mean", "max", "last"]
# The buffer of a generation's running pool that says how many positions each of its rows stands for.
COUNTS = "counts"


class RunningPool(Struct, frozen=True):
    """A capture that keeps totals, and no row of any one token. The total for a mean is the sum.

    In a forward pass each prompt has one row. But a request may run past the end of its reply. So in a generation each
    has `depth` rows, and its total over `n` positions is in row `n % depth` until a later one takes that place.
    """

    kind: PoolKind
    depth: int = 1


def check_pool(pool: object) -> None:
    if pool is not None and pool not in get_args(PoolKind):
        raise ValueError(f"`pool` must be 'last', 'mean', 'max' or None, not {pool!r}.")


def pooled_dtype(kind: PoolKind | None, dtype: str) -> str:
    return "float32" if kind == "mean" else dtype


def totals_of(kind: PoolKind, x: Shaped[Tensor, "token ..."], lengths: Int[Tensor, " prompt"]) -> Tensor:
    """Each prompt's sum, maximum or last row. `x` has their rows end to end, and each has some."""
    if kind == "last":
        return x[lengths.cumsum(dim=0) - 1]
    # Checking the lengths would wait for the device.
    totals = torch.segment_reduce(x.float(), "sum" if kind == "mean" else "max", lengths=lengths, unsafe=True)
    return totals if kind == "mean" else totals.to(x.dtype)


def pool_rows(kind: PoolKind, x: Shaped[Tensor, "token ..."], lengths: list[int]) -> Shaped[Tensor, "prompt ..."]:
    counts = torch.tensor(lengths, device=x.device)
    return finished(kind, totals_of(kind, x, counts), counts)


def finished(kind: PoolKind, totals: Shaped[Tensor, "prompt ..."], counts: Int[Tensor, " prompt"]) -> Tensor:
    if kind != "mean":
        return totals
    return totals / counts.view(-1, *[1] * (totals.dim() - 1))
