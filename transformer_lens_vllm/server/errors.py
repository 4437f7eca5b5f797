"""Refusals, and the replies that carry them."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from http import HTTPStatus

from starlette.responses import JSONResponse

from ..protocol.backend import EngineDeadError
from ..transport.messages import Failure
from .messages import Refusal
from .settings import ServerLimits, flag_of


class RequestError(ValueError):
    """A request that the server refuses, with the HTTP status that says so."""

    def __init__(self, message: str, status: int = HTTPStatus.UNPROCESSABLE_ENTITY, kind: str | None = None) -> None:
        """`kind` names the exception that a connected bridge raises. By default that is the cause's."""
        super().__init__(message)
        self.status = status
        self._kind = kind

    @classmethod
    def of(cls, refusal: Refusal) -> "RequestError":
        return cls(refusal.failure.message, refusal.status, refusal.failure.kind)

    def failure(self) -> Failure:
        if self._kind is not None:
            return Failure(self._kind, str(self))
        if self.__cause__ is not None:
            return Failure.of(self.__cause__)
        is_passing = self.status in (HTTPStatus.TOO_MANY_REQUESTS, HTTPStatus.SERVICE_UNAVAILABLE)
        return Failure.of(RuntimeError(str(self)) if is_passing else self)


def engine_gone() -> RequestError:
    return RequestError("The server's engine has ended.", HTTPStatus.SERVICE_UNAVAILABLE, RuntimeError.__name__)


def refusal_of(error: BaseException) -> Refusal:
    """An error of the engine's process, for a front end."""
    if isinstance(error, RequestError):
        return Refusal(error.status, error.failure())
    if isinstance(error, EngineDeadError):
        return Refusal(HTTPStatus.SERVICE_UNAVAILABLE, Failure.of(error))
    logging.getLogger(__name__).error("A request has failed.", exc_info=error)
    return Refusal(HTTPStatus.INTERNAL_SERVER_ERROR, Failure.of(error))


def require_within(limits: ServerLimits, name: str, amount: int, what: str, status: int, remedy: str) -> None:
    """`what` says what was asked for, with `{}` for the amount."""
    most = getattr(limits, name)
    if amount > most:
        asked = what.format(f"{amount:,}")
        raise RequestError(f"{asked}, and this server's {flag_of(name)} is {most:,}. {remedy}.", status)


@contextmanager
def refusing_bad_input() -> Iterator[None]:
    """Around the bridge's own checks, whose errors are the request's fault."""
    try:
        yield
    except RequestError:
        raise
    except (ValueError, TypeError, IndexError, OverflowError, NotImplementedError) as error:
        raise RequestError(str(error)) from error


def error_response(error: RequestError) -> JSONResponse:
    """In the form of OpenAI's errors."""
    failure = error.failure()
    status = error.status
    body = {"message": failure.message, "type": failure.kind, "param": None, "code": status}
    headers = {"WWW-Authenticate": "Bearer"} if status == HTTPStatus.UNAUTHORIZED else None
    return JSONResponse({"error": body}, status, headers)
