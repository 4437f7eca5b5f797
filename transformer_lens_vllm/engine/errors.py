"""Errors of the engine's thread, made fit for the caller: short, and with no hold on the model.

A notebook keeps its last error, and a traceback's frames would keep the model in memory.
"""

import textwrap
import traceback

import torch
from pydantic import ValidationError

_LONGEST_MESSAGE = 400


class EngineTraceback(Exception):
    """Where an error came from, as text."""


def trace_of(error: BaseException) -> EngineTraceback:
    return EngineTraceback("\n" + "".join(traceback.format_exception(error)))


def summary(error: BaseException) -> str:
    return textwrap.shorten(f"{type(error).__name__}: {error}", _LONGEST_MESSAGE)


class OutOfMemoryError(torch.OutOfMemoryError, MemoryError):
    """A call did not fit, and the engine goes on. Handlers for torch's error and for Python's both catch it."""


def out_of_memory(rank: int, cause: str, remedy: str) -> OutOfMemoryError:
    # torch goes on to advise on its allocator.
    cause = cause.partition(" Including non-PyTorch")[0].rstrip(".")
    return OutOfMemoryError(f"Rank {rank} is out of memory: {textwrap.shorten(cause, _LONGEST_MESSAGE)}. {remedy}.")


def boot_error(error: BaseException) -> BaseException:
    if isinstance(error, ValidationError):
        # pydantic would print every option, and vLLM every architecture that it knows.
        first = error.errors()[0]
        cause = first["msg"].removeprefix("Value error, ").partition(" Supported architectures")[0]
        where = "".join(f"`{name}`: " for name in first["loc"][:1])
        return ValueError(textwrap.shorten(f"vLLM refuses this model or its options. {where}{cause}", _LONGEST_MESSAGE))
    trace = trace_of(error)
    if isinstance(error, AssertionError | AttributeError):
        # These say nothing by themselves, and the latter holds its object.
        place = traceback.extract_tb(error.__traceback__)[-1]
        error = RuntimeError(f"vLLM cannot boot this model. {summary(error)}, in {place.name}: {place.line}")
    error.__traceback__ = None
    error.__context__ = None
    error.__cause__ = trace
    return error
