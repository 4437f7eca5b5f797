"""For methods that take the arguments of another method, as `agenerate` takes those of `generate`."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

_P = ParamSpec("_P")
_T = TypeVar("_T")

_signature = functools.cache(inspect.signature)


def takes_arguments_of(method: Callable[_P, Any]) -> Callable[[Callable[..., _T]], Callable[_P, _T]]:
    """Give an async method its blocking counterpart's parameters, in `help` and in an editor."""

    def decorate(counterpart: Any) -> Any:
        returns = inspect.signature(counterpart).return_annotation
        counterpart.__signature__ = inspect.signature(method).replace(return_annotation=returns)
        return counterpart

    return decorate


def name_arguments(method: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    """The value that each parameter of a class's `method` would have in this call, apart from `self`."""
    bound = _signature(method).bind(None, *args, **kwargs)
    bound.apply_defaults()
    del bound.arguments["self"]
    return bound.arguments
