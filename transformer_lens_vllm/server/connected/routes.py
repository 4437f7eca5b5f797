"""The routes of `VLLMBridge.connect`: a POST for each kind of request, and a WebSocket for a job with callbacks."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import ExitStack, closing, suppress
from http import HTTPStatus
from typing import Any

from fastapi import APIRouter, Request, Response, WebSocket, WebSocketDisconnect
from torch import Tensor

from ...protocol.backend import EngineDeadError
from ...transport import wire
from ...transport.messages import PREFIX, Done, Failure, Question, RunJob, path_of
from ...transport.server import Server
from ..errors import RequestError, refusing_bad_input
from ..streaming import ClosingStream
from .callbacks import ClientCallbacks
from .jobs import BridgeJob
from .requests import COUNTED, Caller

router = APIRouter(include_in_schema=False)
_BYTES = "application/octet-stream"
# Of a request that is not counted, since a key may have any number of those under way.
_SMALL_BODY_BYTES = 2**16


@router.post(PREFIX + "/{name}")
async def over_http(name: str, request: Request) -> Response:
    """The path names the kind, so that a request is counted and its size is limited before its body is read."""
    state = request.app.state
    server: Server = state.bridge_server
    kind = server.kinds.get(name)
    if kind is None:
        raise RequestError(f"This server takes no request {name!r}.", HTTPStatus.NOT_FOUND)
    with ExitStack() as cleanup:
        if kind in COUNTED:
            group = cleanup.enter_context(closing(state.jobs.open(request.user)))
            data = await request.body()
        else:
            group = None
            data = await _small_body(request)
        value = await asyncio.to_thread(_handle, server, kind, data, Caller(request.user, group))
        if isinstance(value, BridgeJob):
            return ClosingStream(_pieces(value), _BYTES, cleanup.pop_all())
        pieces = wire.pieces(Done(value))
        if isinstance(value, Tensor):
            return ClosingStream(list(pieces), _BYTES, cleanup.pop_all())
        return Response(b"".join(pieces), media_type=_BYTES)


@router.websocket(path_of(RunJob))
async def over_web_socket(socket: WebSocket) -> None:
    """The client sends its job, and then one answer to each `Question`."""
    state = socket.app.state
    loop = asyncio.get_running_loop()
    sending = asyncio.Lock()

    async def send(message: object) -> None:
        async with sending:
            # Once the client has gone, `_listen` ends the job.
            with suppress(WebSocketDisconnect, RuntimeError):
                for piece in wire.pieces(message):
                    await socket.send_bytes(bytes(piece))

    def ask(question: Question) -> None:
        asyncio.run_coroutine_threadsafe(send(question), loop)

    async def report(job: BridgeJob) -> None:
        async for reply in job.replies():
            await send(reply)

    callbacks = ClientCallbacks(ask, state.jobs.limits.hook_timeout)
    await socket.accept()
    try:
        data = await _receive(socket)
        with closing(state.jobs.open(socket.user)) as group, ExitStack() as cleanup:
            cleanup.callback(callbacks.leave)
            caller = Caller(socket.user, group, callbacks)
            job = await asyncio.to_thread(_handle, state.bridge_server, RunJob, data, caller)
            tasks = [asyncio.create_task(report(job)), asyncio.create_task(_listen(socket, callbacks))]
            for task in tasks:
                cleanup.callback(task.cancel)
            await next(asyncio.as_completed(tasks))
    except WebSocketDisconnect:
        return
    except RequestError as error:
        await send(error.failure())
    except (ValueError, EngineDeadError) as error:
        await send(Failure.of(error))
    with suppress(WebSocketDisconnect, RuntimeError):
        await socket.close()


def _handle(server: Server, kind: type, data: bytes, caller: Caller) -> Any:
    with refusing_bad_input():
        return server.handle(wire.parse(data, kind), caller)


async def _small_body(request: Request) -> bytes:
    body = b""
    async for chunk in request.stream():
        body += chunk
        if len(body) > _SMALL_BODY_BYTES:
            problem = f"This kind of request can have {_SMALL_BODY_BYTES:,} bytes. Use a shorter name."
            raise RequestError(problem, HTTPStatus.REQUEST_ENTITY_TOO_LARGE)
    return body


async def _listen(socket: WebSocket, callbacks: ClientCallbacks) -> None:
    while True:
        data = await _receive(socket)
        callbacks.take(wire.parse(data, Done).value)


async def _receive(socket: WebSocket) -> bytes:
    message = await socket.receive()
    if message["type"] == "websocket.disconnect":
        raise WebSocketDisconnect
    return message.get("bytes") or b""


async def _pieces(job: BridgeJob) -> AsyncIterator[bytes | memoryview]:
    async for reply in job.replies():
        for piece in wire.pieces(reply):
            yield piece
