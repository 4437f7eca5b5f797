"""Serving a bridge until a signal ends the server, or its engine dies."""

import asyncio
import gc
import signal
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any

import uvicorn
import uvloop

from ..lens.context import BridgeContext
from ..protocol.backend import Backend, EngineDeadError
from .app import make_app
from .jobs import Jobs
from .openai.catalogue import Catalogue
from .settings import ServerSettings

_SECONDS_BETWEEN_CHECKS = 1.0
# So many that a small request finds one free beside the large ones.
_THREADS = 64


def serve(
    context: BridgeContext, settings: ServerSettings, catalogue: Catalogue, listener: socket.socket, **options: Any
) -> None:
    """`listener` is a bound socket, and `options` are uvicorn's. If the engine has died, this raises its error."""
    uvloop.run(_serve(context, settings, catalogue, listener, options))


class _DrainingServer(uvicorn.Server):
    """uvicorn's own shutdown would close the WebSockets of jobs that are still running."""

    def __init__(self, config: uvicorn.Config, jobs: Jobs, seconds: float) -> None:
        super().__init__(config)
        self._jobs = jobs
        self._seconds = seconds

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        self._jobs.is_draining = True
        deadline = time.monotonic() + self._seconds
        while self._jobs.n_open() and time.monotonic() < deadline and not self.force_exit:
            await asyncio.sleep(0.05)
        self.config.timeout_graceful_shutdown = max(round(deadline - time.monotonic()), 1)
        await super().shutdown(sockets)


async def _serve(
    context: BridgeContext,
    settings: ServerSettings,
    catalogue: Catalogue,
    listener: socket.socket,
    options: dict[str, Any],
) -> None:
    asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(_THREADS))
    app = await make_app(context, settings, catalogue)
    # Activations do not compress, and a client that is inside a hook may answer no ping.
    options = options | {"ws_per_message_deflate": False, "ws_ping_interval": None}
    config = uvicorn.Config(app, ws_max_size=settings.limits.max_body_bytes, **options)
    server = _DrainingServer(config, app.state.jobs, settings.drain_seconds)
    # uvicorn drains, and then raises the signal again, which would end the process with its engine still open.
    signal.signal(signal.SIGTERM, lambda *_: setattr(server, "should_exit", True))
    # What exists by now stays, and full collections would stall every stream to walk it.
    gc.freeze()
    watch = asyncio.create_task(_stop_with_engine(server, context.backend))
    listener.listen(config.backlog)
    print(f"Serving {settings.model_name} at {_url_of(listener, config.is_ssl)}", flush=True)
    await server.serve([listener])
    watch.cancel()
    if context.backend.is_closed():
        # For the cause.
        context.backend.check_health()


def _url_of(listener: socket.socket, is_ssl: bool) -> str:
    host, port = listener.getsockname()[:2]
    if ":" in host:
        host = f"[{host}]"
    scheme = "https" if is_ssl else "http"
    return f"{scheme}://{host}:{port}"


async def _stop_with_engine(server: uvicorn.Server, backend: Backend) -> None:
    with suppress(EngineDeadError):
        while True:
            await asyncio.sleep(_SECONDS_BETWEEN_CHECKS)
            backend.check_health()
    # Time for whoever watches /health to see it fail.
    await asyncio.sleep(_SECONDS_BETWEEN_CHECKS)
    server.should_exit = True
