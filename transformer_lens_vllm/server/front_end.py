"""A front end: a process that speaks HTTP, tokenizes and writes replies, and leaves the model to the engine's."""

import asyncio
import gc
import os
import shutil
import signal
import socket
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection
from typing import Any

import torch
import uvicorn
import uvloop
from msgspec.structs import replace

from ..lens.context import HasContext
from ..protocol.backend import Backend
from ..remote.backend import RemoteBackend
from ..transport.sockets import SocketChannel
from ..transport.web import keep_alive
from .connected.relay import Door
from .metrics import Metrics, count_in_folder
from .openai.catalogue import Catalogue
from .openai.link import EngineLink
from .settings import ServerSettings

# So many that a small request finds one free beside the large ones.
_THREADS = 64
# For replies that the engine has finished, and that are still on their way out.
_SECONDS_TO_FLUSH = 5
_BACKLOG = 2048
# By Python's own, the collector would walk the requests under way again and again.
_COLLECTION_THRESHOLDS = (10_000, 2, 2)


@dataclass(frozen=True)
class FrontEndPlan:
    """What every front end is started with."""

    settings: ServerSettings
    catalogue: Catalogue
    # It is bound, and all front ends accept from it.
    listener: socket.socket
    url: str
    # uvicorn's.
    options: dict[str, Any]
    make_bridge: Callable[[Backend], HasContext]


class _Server(uvicorn.Server):
    """The engine's process takes the signals, and decides when all end."""

    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield


def run_front_end(plan: FrontEndPlan, metrics_folder: str, door: Connection, stream: socket.socket) -> None:
    """In a process that was just forked. It returns once the engine's process hangs up or dies."""
    parent = os.getppid()

    def pass_on(*_: object) -> None:
        if os.getppid() == parent:
            os.kill(parent, signal.SIGTERM)

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, pass_on)
    # OpenMP's threads do not survive a fork.
    torch.set_num_threads(1)
    # Or all front ends would draw the same samples.
    torch.default_generator.seed()
    count_in_folder(metrics_folder)
    try:
        with suppress(ConnectionError):
            uvloop.run(_serve(plan, Door(door), stream))
    finally:
        # The engine's process cannot, if it was killed.
        shutil.rmtree(metrics_folder, ignore_errors=True)


async def _serve(plan: FrontEndPlan, door: Door, stream: socket.socket) -> None:
    # Here, so that vLLM's routes are imported while the model loads, and never in the engine's process.
    from .app import make_app

    asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(_THREADS))
    channel = SocketChannel(stream)
    vllm_config = channel.receive(bytes)
    with closing(RemoteBackend(door, "cpu")) as backend:
        # It makes no job of the weights, so it need not follow their edits.
        backend.info = replace(backend.info, shares_edits=False)
        link = EngineLink(Metrics(plan.settings.model_name))
        try:
            context = plan.make_bridge(backend)._context
            app = await make_app(context, vllm_config, plan.settings, plan.catalogue, door, link)
            config = uvicorn.Config(
                app,
                backlog=_BACKLOG,
                timeout_graceful_shutdown=_SECONDS_TO_FLUSH,
                ws_max_size=plan.settings.limits.max_body_bytes,
                # Activations do not compress, and a client that is inside a hook may answer no ping.
                ws_per_message_deflate=False,
                ws_ping_interval=None,
                **plan.options,
            )
            config.load()
        except (ValueError, TypeError, OSError) as error:
            channel.send(str(error))
            # Until the engine's process hangs up.
            channel.receive(None)
            return
        keep_alive(plan.listener)
        plan.listener.listen(_BACKLOG)
        channel.send(None)
        await link.connect(stream)
        gc.freeze()
        gc.set_threshold(*_COLLECTION_THRESHOLDS)
        server = _Server(config)
        listening = asyncio.create_task(link.listen())
        listening.add_done_callback(lambda _: setattr(server, "should_exit", True))
        await server.serve([plan.listener])
        await listening
