"""HTTP requests and WebSockets to one server, and its refusals as exceptions."""

import socket
import ssl
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from functools import partial
from http import HTTPStatus
from http.client import HTTPConnection, HTTPException, HTTPResponse, HTTPSConnection
from io import BytesIO
from typing import Any
from urllib.parse import urlsplit

import msgspec
from websockets import InvalidStatus, WebSocketException
from websockets.sync.client import ClientConnection, connect

from ..protocol import wire
from ..protocol.messages import PREFIX, Failure

_CONNECT_SECONDS = 10
# It is given the socket, which another thread may shut down to end the wait.
OnOpen = Callable[[socket.socket], None]


class Client:
    """Each request has a connection of its own, so any thread may make one, and to close it cancels the request."""

    def __init__(self, url: str, api_key: str | None) -> None:
        parts = urlsplit(url) if isinstance(url, str) else None
        if not (parts and parts.scheme in ("http", "https") and parts.hostname) or parts.username or parts.query:
            raise ValueError(f"`url` must be like 'http://127.0.0.1:8000', not {url!r}. Pass a key as `api_key`.")
        if api_key is not None and not (isinstance(api_key, str) and api_key.isascii() and api_key.isprintable()):
            raise ValueError("`api_key` must be printable ASCII, with no line end.")
        self._url, self._host = url, parts.netloc
        # Once, because to load the certificates takes longer than a small call.
        self._tls = ssl.create_default_context() if parts.scheme == "https" else None
        # OpenAI's clients are given the URL with /v1.
        self._prefix = parts.path.rstrip("/").removesuffix("/v1") + PREFIX
        self._headers = {"Authorization": f"Bearer {api_key}"} if api_key else {}

    def ask(self, method: str, path: str, kind: Any, message: object = None) -> Any:
        with self.request(method, path, message) as response:
            return self.receive(response.readinto, kind)

    @contextmanager
    def request(
        self, method: str, path: str, message: object = None, on_open: OnOpen = lambda _: None
    ) -> Iterator[HTTPResponse]:
        # The standard library's client is the one that reads straight into a tensor's memory.
        kind: Any = partial(HTTPSConnection, context=self._tls) if self._tls else HTTPConnection
        body = [] if message is None else list(wire.pieces(message))
        headers = self._headers | {"Content-Length": str(sum(map(len, body)))}
        with closing(kind(self._host, timeout=_CONNECT_SECONDS)) as connection:
            with self._reaching():
                connection.connect()
                connection.sock.settimeout(None)
                on_open(connection.sock)
                connection.request(method, self._prefix + path, body, headers)
                response = connection.getresponse()
                refusal = None if response.status == HTTPStatus.OK else response.read()
            if refusal is not None:
                raise self._refusal(response.status, refusal)
            with response:
                yield response

    @contextmanager
    def web_socket(self, path: str, on_open: OnOpen) -> Iterator["WebSocket"]:
        url = f"{'wss' if self._tls else 'ws'}://{self._host}{self._prefix}{path}"
        # No pings, since a hook may keep this process busy for longer than a pong may take.
        options: dict[str, Any] = {"compression": None, "max_size": None, "ping_interval": None, "proxy": None}
        options |= {"additional_headers": self._headers, "open_timeout": _CONNECT_SECONDS, "ssl": self._tls}
        try:
            with self._reaching():
                connection = connect(url, **options)
        except ConnectionError as error:
            if isinstance(refusal := error.__cause__, InvalidStatus):
                raise self._refusal(refusal.response.status_code, refusal.response.body) from None
            raise
        with connection:
            on_open(connection.socket)
            yield WebSocket(connection)

    def receive(self, read_into: Callable[[memoryview], int], kind: Any) -> Any:
        with self._reaching():
            return wire.read(read_into, kind)

    @contextmanager
    def _reaching(self) -> Iterator[None]:
        try:
            yield
        except (OSError, EOFError, HTTPException, WebSocketException) as error:
            raise ConnectionError(
                f"The server at {self._url} cannot be reached, or its reply broke off ({error}). "
                "Check that `tl-vllm serve` is running there."
            ) from error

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


class WebSocket:
    """We send each message whole. The server sends pieces, as it does over HTTP."""

    def __init__(self, connection: ClientConnection) -> None:
        self._connection = connection
        self._unread = BytesIO()

    def send(self, message: object, most_bytes: int) -> None:
        # Past the limit the server can only hang up, and cannot say why.
        if len(data := b"".join(wire.pieces(message))) > most_bytes:
            raise ValueError(
                f"A job or a hook's answer has {len(data):,} bytes, and this server's --max-body-bytes is "
                f"{most_bytes:,}. Pass fewer prompts."
            )
        # If the server has hung up, what it last said is still to be read.
        with suppress(WebSocketException):
            self._connection.send(data)

    def readinto(self, page: memoryview) -> int:
        while not (count := self._unread.readinto(page)):
            self._unread = BytesIO(self._connection.recv(decode=False))
        return count
