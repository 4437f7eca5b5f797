"""The way to a `tl-vllm serve`: a POST for each request, or a WebSocket for a job that has callbacks."""

import socket
import ssl
from collections.abc import Iterator
from contextlib import AbstractContextManager, closing, contextmanager, suppress
from http import HTTPStatus
from http.client import HTTPConnection, HTTPException, HTTPResponse, HTTPSConnection
from io import BytesIO
from math import inf
from typing import Any
from urllib.parse import SplitResult, urlsplit

import msgspec
from websockets import InvalidStatus, WebSocketException
from websockets.sync.client import ClientConnection, connect

from . import wire
from .client import Channel, OnOpen
from .messages import Failure, Request, RunJob, path_of

_CONNECT_SECONDS = 10
# A peer that answers no probe is given up after 40 s. Systems have only some of these names.
_PROBES = {"TCP_KEEPIDLE": 20, "TCP_KEEPALIVE": 20, "TCP_KEEPINTVL": 5, "TCP_KEEPCNT": 4}
# Nothing is probed while data waits to be acknowledged.
_UNACKNOWLEDGED = {"TCP_USER_TIMEOUT": 45_000}


def keep_alive(stream: socket.socket, options: dict[str, int] = _PROBES) -> None:
    """A host that vanishes closes no connection, and a call may rightly be silent for any time."""
    stream.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for name in options.keys() & vars(socket).keys():
        stream.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), options[name])


class WebCarrier:
    """Each request has a connection of its own, so any thread may make one, and to close it cancels the request."""

    def __init__(self, url: str, api_key: str | None) -> None:
        parts = _checked_url(url)
        if api_key is not None and not (isinstance(api_key, str) and api_key.isascii() and api_key.isprintable()):
            raise ValueError("`api_key` must be printable ASCII, with no line end.")
        # The server's limit, once it is known.
        self.max_body_bytes: float = inf
        self._url = url
        self._host = parts.netloc
        # Once, because to load the certificates takes longer than a small call.
        self._tls = ssl.create_default_context() if parts.scheme == "https" else None
        # OpenAI's clients are given the URL with /v1.
        self._root = parts.path.rstrip("/").removesuffix("/v1")
        self._headers = {"Authorization": f"Bearer {api_key}"} if api_key else {}

    def exchange(self, request: Request[Any], on_open: OnOpen | None) -> AbstractContextManager[Channel]:
        path = self._root + path_of(type(request))
        if isinstance(request, RunJob) and request.n_callbacks:
            return self._web_socket(path, request, on_open)
        return self._post(path, request, on_open)

    @contextmanager
    def _post(self, path: str, request: Request[Any], on_open: OnOpen | None) -> Iterator[Channel]:
        body = list(wire.pieces(request))
        headers = self._headers | {"Content-Length": str(sum(map(len, body)))}
        with closing(self._http_connection()) as connection:
            with _reaching(self._url):
                connection.connect()
                connection.sock.settimeout(None)
                keep_alive(connection.sock, _PROBES | _UNACKNOWLEDGED)
                if on_open is not None:
                    on_open(connection.sock)
                connection.request("POST", path, body, headers)
                response = connection.getresponse()
                refusal = None if response.status == HTTPStatus.OK else response.read()
            if refusal is not None:
                raise self._refusal(response.status, refusal)
            with response:
                yield _HttpChannel(self._url, response)

    def _http_connection(self) -> HTTPConnection:
        # The standard library's client is the one that reads straight into a tensor's memory.
        if self._tls:
            return HTTPSConnection(self._host, timeout=_CONNECT_SECONDS, context=self._tls)
        return HTTPConnection(self._host, timeout=_CONNECT_SECONDS)

    @contextmanager
    def _web_socket(self, path: str, request: Request[Any], on_open: OnOpen | None) -> Iterator[Channel]:
        scheme = "wss" if self._tls else "ws"
        try:
            with _reaching(self._url):
                connection = connect(
                    f"{scheme}://{self._host}{path}",
                    ssl=self._tls,
                    additional_headers=self._headers,
                    open_timeout=_CONNECT_SECONDS,
                    compression=None,
                    max_size=None,
                    proxy=None,
                    # A hook may keep this process busy for longer than a pong may take.
                    ping_interval=None,
                )
        except ConnectionError as error:
            if isinstance(error.__cause__, InvalidStatus):
                response = error.__cause__.response
                raise self._refusal(response.status_code, response.body) from None
            raise
        with connection:
            keep_alive(connection.socket, _PROBES | _UNACKNOWLEDGED)
            if on_open is not None:
                on_open(connection.socket)
            channel = _WebSocketChannel(self._url, connection, self.max_body_bytes)
            channel.send(request)
            yield channel

    def _refusal(self, status: int, body: bytes | bytearray) -> Exception:
        if status == HTTPStatus.UNAUTHORIZED:
            return PermissionError(f"The server at {self._url} needs one of its keys. Pass it as `api_key`.")
        if status == HTTPStatus.NOT_FOUND:
            return ConnectionError(f"{self._url} is no `tl-vllm serve`, or its release and this one do not match.")
        try:
            error = msgspec.json.decode(body)["error"]
            return Failure(error["type"], error["message"]).exception()
        except (msgspec.DecodeError, KeyError, TypeError):
            return ConnectionError(f"{self._url} answered with the status {status}: {bytes(body[:200])!r}")


class _HttpChannel:
    """The replies in the body of one response."""

    def __init__(self, url: str, response: HTTPResponse) -> None:
        self._url = url
        self._response = response

    def send(self, message: object) -> None:
        raise ConnectionError(f"{self._url} asked a question over HTTP, where it cannot be answered.")

    def receive(self, kind: Any) -> Any:
        with _reaching(self._url):
            return wire.read(self._response.readinto, kind)


class _WebSocketChannel:
    """We send each message whole. The server sends pieces, as it does over HTTP."""

    def __init__(self, url: str, connection: ClientConnection, most_bytes: float) -> None:
        self._url = url
        self._connection = connection
        self._most_bytes = most_bytes
        self._unread = BytesIO()

    def send(self, message: object) -> None:
        data = b"".join(wire.pieces(message))
        # Past the limit the server can only hang up, and cannot say why.
        if len(data) > self._most_bytes:
            raise ValueError(
                f"A job or a hook's answer has {len(data):,} bytes, and this server's --max-body-bytes is "
                f"{self._most_bytes:,}. Pass fewer prompts."
            )
        # If the server has hung up, what it last said is still to be read.
        with suppress(WebSocketException):
            self._connection.send(data)

    def receive(self, kind: Any) -> Any:
        with _reaching(self._url):
            return wire.read(self._read_into, kind)

    def _read_into(self, page: memoryview) -> int:
        count = self._unread.readinto(page)
        while not count:
            self._unread = BytesIO(self._connection.recv(decode=False))
            count = self._unread.readinto(page)
        return count


def _checked_url(url: str) -> SplitResult:
    if isinstance(url, str):
        parts = urlsplit(url)
        if parts.scheme in ("http", "https") and parts.hostname and not parts.username and not parts.query:
            return parts
    raise ValueError(f"`url` must be like 'http://127.0.0.1:8000', not {url!r}. Pass a key as `api_key`.")


@contextmanager
def _reaching(url: str) -> Iterator[None]:
    try:
        yield
    except (OSError, EOFError, HTTPException, WebSocketException) as error:
        raise ConnectionError(
            f"The server at {url} cannot be reached, or its reply broke off ({error}). "
            "Check that `tl-vllm serve` is running there."
        ) from error
