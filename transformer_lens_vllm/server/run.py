"""Serving a bridge until a signal ends the server, or its engine dies."""

import asyncio
import gc
import signal
import socket
from typing import Any

import uvicorn
import uvloop

from ..engine.backend import LocalBackend
from ..lens.context import BridgeContext
from .app import make_app
from .settings import ServerSettings

_SECONDS_BETWEEN_CHECKS = 1.0


def serve(context: BridgeContext, settings: ServerSettings, listener: socket.socket, **uvicorn_options: Any) -> None:
    """`listener` is a bound socket. If the engine has died, this raises its error."""
    uvloop.run(_serve(context, settings, listener, uvicorn_options))


async def _serve(
    context: BridgeContext, settings: ServerSettings, listener: socket.socket, options: dict[str, Any]
) -> None:
    app = await make_app(context, settings)
    config = uvicorn.Config(app, **options)
    server, backend = uvicorn.Server(config), app.state.jobs.backend
    # uvicorn drains, and then raises the signal again, which would end the process with its engine still open.
    signal.signal(signal.SIGTERM, lambda *_: setattr(server, "should_exit", True))
    # What exists by now stays, and full collections would stall every stream to walk it.
    gc.freeze()
    watch = asyncio.create_task(_stop_with_engine(server, backend))
    host, port = listener.getsockname()[:2]
    url = f"{'https' if config.is_ssl else 'http'}://{f'[{host}]' if ':' in host else host}:{port}"
    listener.listen(config.backlog)
    print(f"Serving {settings.model_name} at {url}", flush=True)
    await server.serve([listener])
    watch.cancel()
    backend.engine.raise_if_stopped()


async def _stop_with_engine(server: uvicorn.Server, backend: LocalBackend) -> None:
    while not backend.is_closed():
        await asyncio.sleep(_SECONDS_BETWEEN_CHECKS)
        backend.engine.check_workers()
    # Time for whoever watches /health to see it fail.
    await asyncio.sleep(_SECONDS_BETWEEN_CHECKS)
    server.should_exit = True
