"""The positions that users name, and which those are in one sequence."""

import operator
from collections.abc import Sequence
from typing import Any, Literal

from torch import Tensor

from .._utils.checks import check_int
from ..protocol.ops import UNBOUNDED, Positions

Where = int | Sequence[int] | Tensor | slice | Literal["prompt", "generated"] | None
CheckedWhere = int | list[int] | slice | str | None


def checked_positions(positions: Any) -> CheckedWhere:
    if hasattr(positions, "tolist"):
        positions = positions.tolist()
    if positions is None or positions in ("prompt", "generated"):
        return positions
    if isinstance(positions, slice):
        if positions.step is not None and positions.step < 1:
            raise ValueError(f"`positions` takes slices that run forwards, not {positions!r}.")
        return slice(
            *(end if end is None else operator.index(end) for end in (positions.start, positions.stop, positions.step))
        )
    try:
        if isinstance(positions, list | tuple | range):
            return [check_int("positions", index) for index in positions]
        return check_int("positions", positions)
    except TypeError:
        raise TypeError(f"`positions` takes indices, a slice, 'prompt' or 'generated', not {positions!r}.") from None


def resolve_positions(where: CheckedWhere, n_prompt: int, n_total: int, owner: object) -> Positions:
    """In a sequence of `n_prompt` prompt tokens that may grow to `n_total`. Errors name `owner`."""
    if where is None:
        return Positions()
    if isinstance(where, str):
        return Positions(0, n_prompt) if where == "prompt" else Positions(n_prompt, UNBOUNDED)
    if isinstance(where, slice):
        start, stop = (end if end is None or end >= 0 else max(n_prompt + end, 0) for end in (where.start, where.stop))
        if where.step in (None, 1):
            return Positions(start or 0, UNBOUNDED if stop is None else stop)
        return Positions.of(range(n_total)[start : stop : where.step])
    indices = [where] if isinstance(where, int) else where
    for index in indices:
        if not -n_prompt <= index < n_total:
            raise IndexError(f"{owner!r} names position {index}, and the sequence has {n_total} tokens.")
    picks = [index + n_prompt if index < 0 else index for index in indices]
    if len(set(picks)) < len(picks):
        raise ValueError(f"{owner!r} names a position twice in a prompt of {n_prompt} tokens.")
    return Positions.of(picks)
