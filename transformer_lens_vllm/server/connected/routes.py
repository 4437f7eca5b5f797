"""The routes of `VLLMBridge.connect`: a POST for each kind of request, and a WebSocket for a job with callbacks."""

import asyncio
from contextlib import ExitStack, closing, suppress
from http import HTTPStatus

from fastapi import APIRouter, Request, Response, WebSocket, WebSocketDisconnect

from ...transport import wire
from ...transport.messages import PREFIX, RunJob, path_of
from ..errors import RequestError
from ..messages import Relayed
from ..streaming import ClosingStream
from .relay import Relay
from .requests import COUNTED

router = APIRouter(include_in_schema=False)
_COUNTED_NAMES = {kind.__name__ for kind in COUNTED}
# Of a request that is not counted, since a key may have any number of those under way.
_SMALL_BODY_BYTES = 2**16


@router.post(PREFIX + "/{name}")
async def over_http(name: str, request: Request) -> Response:
    """The path names the kind, so that a request is counted and its size is limited before its body is read."""
    with ExitStack() as cleanup:
        relay = cleanup.enter_context(closing(await Relay.open(request.app.state.door)))
        await relay.announce(Relayed(request.user, name, answers=False))
        if name in _COUNTED_NAMES and "content-length" in request.headers:
            # It may hold all of the model's weights.
            await relay.forward([], int(request.headers["content-length"]))
            async for chunk in request.stream():
                await relay.write([chunk])
        else:
            await relay.forward(await _body(request, is_small=name not in _COUNTED_NAMES))
        await relay.consent()
        return ClosingStream(relay.replies(), "application/octet-stream", cleanup.pop_all())


@router.websocket(path_of(RunJob))
async def over_web_socket(socket: WebSocket) -> None:
    """The client sends its job, one answer to each `Question`, and then any gradients."""
    await socket.accept()
    # Starlette raises RuntimeError for a socket that is closed.
    with suppress(WebSocketDisconnect, RuntimeError):
        try:
            await _run_job(socket)
        except RequestError as error:
            await socket.send_bytes(b"".join(wire.pieces(error.failure())))
        await socket.close()


async def _run_job(socket: WebSocket) -> None:
    job = [await _receive(socket)]
    with ExitStack() as cleanup:
        relay = cleanup.enter_context(closing(await Relay.open(socket.app.state.door)))
        await relay.announce(Relayed(socket.user, RunJob.__name__, answers=True))
        await relay.forward(job)
        job.clear()
        await relay.consent()
        tasks = [asyncio.create_task(each(socket, relay)) for each in (_pass_replies, _pass_answers)]
        for task in tasks:
            cleanup.callback(task.cancel)
        await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)


async def _pass_replies(socket: WebSocket, relay: Relay) -> None:
    with suppress(WebSocketDisconnect, RuntimeError):
        async for piece in relay.replies():
            await socket.send_bytes(piece)


async def _pass_answers(socket: WebSocket, relay: Relay) -> None:
    with suppress(WebSocketDisconnect, RuntimeError):
        while True:
            await relay.forward([await _receive(socket)])


async def _body(request: Request, is_small: bool) -> list[bytes]:
    chunks = []
    size = 0
    async for chunk in request.stream():
        chunks.append(chunk)
        size += len(chunk)
        if is_small and size > _SMALL_BODY_BYTES:
            problem = f"This kind of request can have {_SMALL_BODY_BYTES:,} bytes. Use a shorter name."
            raise RequestError(problem, HTTPStatus.REQUEST_ENTITY_TOO_LARGE)
    return chunks


async def _receive(socket: WebSocket) -> bytes:
    message = await socket.receive()
    if message["type"] == "websocket.disconnect":
        raise WebSocketDisconnect
    return message.get("bytes") or b""
