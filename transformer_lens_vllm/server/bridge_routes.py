"""The routes of `VLLMBridge.connect`. Their bodies are messages in the form of `wire.pieces`."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import ExitStack, closing, suppress
from typing import Any

from fastapi import APIRouter, Request, Response, WebSocket, WebSocketDisconnect
from torch import Tensor

from .._utils.hints import nearest
from ..protocol import wire
from ..protocol.backend import EngineDeadError
from ..protocol.messages import PREFIX, Failure, Question
from ..protocol.readouts import ReadoutWeights
from .bridge_jobs import BridgeJob
from .callbacks import ClientCallbacks
from .errors import RequestError, refusing_bad_input
from .jobs import JobGroup
from .streaming import ClosingStream

router = APIRouter(prefix=PREFIX, include_in_schema=False)
_BYTES = "application/octet-stream"


@router.get("/model")
async def model(request: Request) -> Response:
    return _reply(request.app.state.served_model)


@router.get("/step-counts")
async def step_counts(request: Request) -> Response:
    return _reply(await asyncio.to_thread(request.app.state.jobs.backend.step_counts))


@router.get("/usage")
async def usage(request: Request) -> Response:
    return _reply(request.app.state.jobs.backend.usage())


@router.get("/weights/{name}")
async def weight(name: str, request: Request) -> Response:
    jobs = request.app.state.jobs
    if name not in (known := jobs.backend.info.ranks_of_weight):
        raise RequestError(f"This model has no weight {name!r}. {nearest(name, known)}")
    with ExitStack() as cleanup:
        cleanup.enter_context(closing(jobs.open(request.user)))
        with refusing_bad_input():
            pieces = await asyncio.to_thread(lambda: list(wire.pieces(jobs.backend.weight(name))))
        return ClosingStream(pieces, _BYTES, cleanup.pop_all())


@router.get("/adapters")
async def adapter_digest(name: str, request: Request) -> Response:
    jobs = request.app.state.jobs
    if name not in jobs.loras:
        raise RequestError(f"This server has no LoRA adapter {name!r}. {nearest(name, jobs.loras)}")
    with refusing_bad_input():
        return _reply(await asyncio.to_thread(jobs.backend.adapter_digest, jobs.loras[name]))


@router.get("/uploads/{key}")
async def has_upload(key: str, request: Request) -> Response:
    return _reply(request.app.state.uploads.get(request.user, key) is not None)


@router.post("/uploads")
async def upload(request: Request) -> Response:
    with closing(request.app.state.jobs.open(request.user)):
        data = await request.body()
        with refusing_bad_input():
            weights = await asyncio.to_thread(lambda: ReadoutWeights.of(wire.parse(data, dict[str, Tensor])))
            if not weights.nbytes:
                raise ValueError("An upload needs a tensor.")
        request.app.state.uploads.add(request.user, weights)
    return _reply(weights.key)


@router.post("/jobs")
async def job(request: Request) -> Response:
    with ExitStack() as cleanup:
        group = cleanup.enter_context(closing(request.app.state.jobs.open(request.user)))
        started = await _start(request.app.state, await request.body(), group, None)
        return ClosingStream(_pieces(started), _BYTES, cleanup.pop_all())


@router.websocket("/jobs")
async def job_with_hooks(socket: WebSocket) -> None:
    """The client sends its job, and then one answer to each `Question`."""
    state, loop, sending = socket.app.state, asyncio.get_running_loop(), asyncio.Lock()

    async def send(message: object) -> None:
        async with sending:
            # Once the client has gone, `listen` ends the job.
            with suppress(WebSocketDisconnect, RuntimeError):
                for piece in wire.pieces(message):
                    await socket.send_bytes(bytes(piece))

    def ask(question: Question) -> None:
        asyncio.run_coroutine_threadsafe(send(question), loop)

    async def report(started: BridgeJob) -> None:
        async for reply in started.replies():
            await send(reply)

    client = ClientCallbacks(ask, state.jobs.limits.hook_timeout)
    await socket.accept()
    try:
        data = await _receive(socket)
        with closing(state.jobs.open(socket.user)) as group, ExitStack() as cleanup:
            cleanup.callback(client.leave)
            started = await _start(state, data, group, client)
            tasks = [asyncio.create_task(report(started)), asyncio.create_task(_listen(socket, client))]
            for task in tasks:
                cleanup.callback(task.cancel)
            await next(asyncio.as_completed(tasks))
    except WebSocketDisconnect:
        return
    except (ValueError, EngineDeadError) as error:
        await send(error.failure() if isinstance(error, RequestError) else Failure.of(error))
    with suppress(WebSocketDisconnect, RuntimeError):
        await socket.close()


async def _listen(socket: WebSocket, client: ClientCallbacks) -> None:
    while True:
        data = await _receive(socket)
        client.take(wire.parse(data, Any))


async def _receive(socket: WebSocket) -> bytes:
    message = await socket.receive()
    if message["type"] == "websocket.disconnect":
        raise WebSocketDisconnect
    return message.get("bytes") or b""


async def _start(state: Any, data: bytes, group: JobGroup, client: ClientCallbacks | None) -> BridgeJob:
    return await asyncio.to_thread(BridgeJob, data, group, state.jobs.backend.info, state.uploads, client)


async def _pieces(started: BridgeJob) -> AsyncIterator[bytes | memoryview]:
    async for reply in started.replies():
        for piece in wire.pieces(reply):
            yield piece


def _reply(message: object) -> Response:
    return Response(b"".join(wire.pieces(message)), media_type=_BYTES)
