"""Checks of users' arguments.

Numbers come back as Python's own: a NumPy scalar or a 0-d tensor that reached vLLM's sampler would end the engine.
"""

import math
import operator
from collections.abc import Iterable
from typing import Any


def check_int(name: str, value: Any, least: int | None = None, most: int | None = None) -> int:
    try:
        # A mask must not pass for a list of indices.
        if isinstance(value, bool) or "bool" in str(getattr(value, "dtype", "")):
            raise TypeError
        number = operator.index(value)
    except TypeError:
        raise TypeError(f"`{name}` must be a whole number, not {value!r}.") from None
    if least is not None and number < least:
        raise ValueError(f"`{name}` must be at least {least}, not {number}.")
    if most is not None and number > most:
        raise ValueError(f"`{name}` must be at most {most}, not {number}.")
    return number


def finite(name: str, value: Any) -> float:
    try:
        if math.isfinite(value):
            return float(value)
    except (TypeError, ValueError):
        raise TypeError(f"`{name}` must be one number, not {value!r}.") from None
    raise ValueError(f"`{name}` must be finite, not {value!r}.")


def token_ids(name: str, values: Any, d_vocab: int) -> list[int]:
    """One id, or several."""
    values = values.tolist() if hasattr(values, "tolist") else values
    return [check_int(name, each, 0, d_vocab - 1) for each in (values if isinstance(values, Iterable) else [values])]


def surrogate_problem(text: str) -> str | None:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        return (
            f"holds the lone surrogate {text[error.start]!r}, which is not a character. Remove it, or replace it with "
            "text.encode(errors='replace').decode()."
        )
    return None
