"""What every request passes before any route sees it: its key, the size of its body, and its turn."""

import hashlib
from http import HTTPStatus

from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from ..transport.messages import Upload, WriteWeights, path_of
from .errors import RequestError, error_response, require_within
from .settings import ServerLimits
from .turns import Turns


class Guard:
    """ASGI middleware. It sets `scope["user"]` to a name for the request's key, which is "" on a server with none."""

    def __init__(self, app: ASGIApp, api_keys: list[str], limits: ServerLimits, weight_bytes: int) -> None:
        """An edit of the weights may have `weight_bytes` more than other requests."""
        self._weight_bytes = weight_bytes
        self._app = app
        self._limits = limits
        # So the first of many requests reach the engine while the others are still being read.
        self._turns = Turns(at_once=1)
        # Numbers, which are the same in every front end, and say nothing of their keys.
        self._users = {_digest(key.encode()): str(number) for number, key in enumerate(api_keys)}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan" or (scope.get("method"), scope["path"]) == ("GET", "/health"):
            await self._app(scope, receive, send)
            return
        headers = Headers(scope=scope)
        try:
            scope["user"] = self._user(headers)
            self._check_size(scope, int(headers.get("content-length", 0)))
        except RequestError as error:
            await error_response(error)(scope, receive, send)
            return
        await self._turns.wait()
        await self._app(scope, self._counting(scope, receive) if scope["type"] == "http" else receive, send)

    def _user(self, headers: Headers) -> str:
        if not self._users:
            # Any page that is open in a browser on this machine can reach loopback.
            if "origin" in headers:
                raise RequestError("A server with no --api-key takes no requests from web pages.", HTTPStatus.FORBIDDEN)
            return ""
        scheme, _, key = headers.get("authorization", "").partition(" ")
        if "x-api-key" in headers and not scheme:
            # As Anthropic's clients send it.
            scheme, key = "bearer", headers["x-api-key"]
        # By digest, so the time that this takes says nothing of any key.
        user = self._users.get(_digest(key.encode("latin-1")))
        if scheme.lower() != "bearer" or user is None:
            raise RequestError(
                "Send one of this server's keys as `Authorization: Bearer KEY`.", HTTPStatus.UNAUTHORIZED
            )
        return user

    def _check_size(self, scope: Scope, size: int) -> None:
        if scope["path"] == path_of(WriteWeights):
            size -= self._weight_bytes
        limit = "max_upload_bytes" if scope["path"] == path_of(Upload) else "max_body_bytes"
        what = "The request's body has at least {} bytes"
        status = HTTPStatus.REQUEST_ENTITY_TOO_LARGE
        require_within(self._limits, limit, size, what, status, "Send less in each request")

    def _counting(self, scope: Scope, receive: Receive) -> Receive:
        """A body that comes in chunks states no length."""
        size = 0

        async def counted() -> Message:
            nonlocal size
            message = await receive()
            size += len(message.get("body", b""))
            try:
                self._check_size(scope, size)
            except RequestError as error:
                # The only kind of error that FastAPI lets through while it reads a body.
                raise HTTPException(error.status, str(error)) from None
            return message

        return counted


def _digest(key: bytes) -> bytes:
    return hashlib.sha256(key).digest()
