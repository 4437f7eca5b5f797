"""The positions that users name, and which those are in one sequence."""

import operator
from collections.abc import Sequence
from typing import Any, Literal

import numpy as np
from torch import Tensor

from .._utils.checks import check_int
from ..protocol.ops import UNBOUNDED, Positions
from ..spans.kinds import Span, as_span, is_mask

Where = int | Sequence[int] | Tensor | slice | Literal["prompt", "generated"] | Span | None
CheckedWhere = int | list[int] | slice | str | Span | None


def checked_positions(positions: Any, name: str = "positions") -> CheckedWhere:
    if isinstance(positions, Span) or is_mask(positions):
        return as_span(positions)
    if hasattr(positions, "tolist"):
        positions = positions.tolist()
    if positions is None or positions in ("prompt", "generated"):
        return positions
    if isinstance(positions, slice):
        if positions.step is not None and positions.step < 1:
            raise ValueError(f"`{name}` takes slices that run forwards, not {positions!r}.")
        parts = (positions.start, positions.stop, positions.step)
        return slice(*(None if part is None else operator.index(part) for part in parts))
    try:
        if isinstance(positions, list | tuple | range):
            return [check_int(name, index) for index in positions]
        return check_int(name, positions)
    except TypeError:
        raise TypeError(
            f"`{name}` takes indices, a slice, a span, 'prompt' or 'generated', not {positions!r}."
        ) from None


def refuse_outside_bridge(where: CheckedWhere) -> None:
    """An edit that runs as an ordinary hook has only the activation to go by."""
    if isinstance(where, Span):
        raise ValueError(
            f"{where!r} needs the prompt, which an edit lacks where it runs as an ordinary hook: outside a "
            "VLLMBridge's own pass, on the logits, and in a subclass with its own behaviour. Give indices."
        )
    if where == "generated":
        raise ValueError("Only a VLLMBridge knows which positions were generated. Here, give an absolute slice.")


def pick(index: int | list[int] | slice | np.ndarray, n_prompt: int, n_total: int) -> Sequence[int]:
    """What an index selects, in a sequence of `n_prompt` prompt tokens that may grow to `n_total`.

    Negative numbers count from the prompt's end. An IndexError holds the position that the sequence lacks.
    """
    if isinstance(index, slice):
        return range(n_total)[_counted_from_start(index, n_prompt)]
    if type(index) is int:
        index = [index]
    if not isinstance(index, list):
        # A `pos_slice` may be any array that indexes, such as a mask.
        if not np.size(index):
            return []
        return np.atleast_1d(np.arange(n_total)[index]).tolist()
    for position in index:
        if not -n_prompt <= position < n_total:
            raise IndexError(position)
    return [position + n_prompt if position < 0 else position for position in index]


def resolve_positions(where: CheckedWhere, n_prompt: int, n_total: int, owner: object) -> Positions:
    """As `pick`, but a range with no end stays open, and no position may come twice. Errors name `owner`."""
    if where is None:
        return Positions()
    if isinstance(where, Span):
        raise ValueError(f"{owner!r} has a span, which cannot be found from lengths alone.")
    if isinstance(where, str):
        return Positions(0, n_prompt) if where == "prompt" else Positions(n_prompt, UNBOUNDED)
    if isinstance(where, slice) and where.step in (None, 1):
        span = _counted_from_start(where, n_prompt)
        return Positions(span.start or 0, UNBOUNDED if span.stop is None else span.stop)
    try:
        picks = pick(where, n_prompt, n_total)
    except IndexError as error:
        raise IndexError(f"{owner!r} names position {error}, and the sequence has {n_total} tokens.") from None
    if isinstance(picks, list) and len(set(picks)) < len(picks):
        raise ValueError(f"{owner!r} names a position twice in a prompt of {n_prompt} tokens.")
    return Positions.of(picks)


def _counted_from_start(span: slice, n_prompt: int) -> slice:
    if span.step is not None and span.step < 0:
        # Only a `pos_slice` runs backwards, and its sequence has ended.
        return span

    def counted(end: int | None) -> int | None:
        if end is None or end >= 0:
            return end
        return max(n_prompt + end, 0)

    return slice(counted(span.start), counted(span.stop), span.step)
