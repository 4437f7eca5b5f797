"""Altering other libraries' objects and settings, for good or for a while."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any


def wrap(owner: object, method: str, wrapper: Callable[..., Any]) -> None:
    """Route one object's method through `wrapper(original, *args, **kwargs)`. Its class is untouched."""
    setattr(owner, method, partial(wrapper, getattr(owner, method)))


@contextmanager
def replaced(owner: object, name: str, value: object) -> Iterator[None]:
    """Give an attribute another value for a while. It must exist, so that a rename in vLLM is noticed."""
    original = vars(owner).get(name, getattr(owner, name))
    was_own = name in vars(owner)
    setattr(owner, name, value)
    try:
        yield
    finally:
        if was_own:
            setattr(owner, name, original)
        else:
            delattr(owner, name)


@contextmanager
def ieee_float32() -> Iterator[None]:
    """Triton multiplies float32 as TF32 unless told otherwise, which would cost float32 attention three digits."""
    name = "TRITON_F32_DEFAULT"
    if name in os.environ:
        yield
        return
    os.environ[name] = "ieee"
    try:
        yield
    finally:
        os.environ.pop(name, None)
