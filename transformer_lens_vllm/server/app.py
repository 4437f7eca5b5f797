"""The server's routes, put together."""

from http import HTTPStatus
from typing import Any

from fastapi import FastAPI, Request, Response
from starlette.exceptions import HTTPException

from .._utils.version import __version__
from ..engine.backend import LocalBackend
from ..engine.ranks import EngineDeadError
from ..lens.context import BridgeContext
from . import openai_routes
from .errors import RequestError, error_response
from .guard import Guard
from .internals.client import LensEngineClient
from .internals.frontend import attach_frontend, frontend_config
from .jobs import Jobs
from .settings import ServerSettings


async def make_app(context: BridgeContext, settings: ServerSettings) -> FastAPI:
    backend = context.backend
    assert isinstance(backend, LocalBackend)
    # FastAPI's pages of documentation would load scripts from other hosts.
    app = FastAPI(title="tl-vllm", version=__version__, docs_url=None, redoc_url=None)
    app.state.jobs = Jobs(backend, settings.limits, settings.loras)
    app.add_api_route("/health", _health)
    app.include_router(openai_routes.router)
    engine_config = backend.engine.runtime.configuration.vllm
    config = frontend_config(engine_config, backend.info.limits.n_ctx, settings.generation_config)
    await attach_frontend(app, LensEngineClient(backend, config), settings, [settings.model_name])
    for kind in (RequestError, HTTPException, EngineDeadError):
        app.add_exception_handler(kind, _reply_with_error)
    app.add_middleware(Guard, api_keys=settings.api_keys, limits=settings.limits)
    return app


async def _health(request: Request) -> Response:
    """200 while the engine lives, and 503 after. It needs no key."""
    is_dead = request.app.state.jobs.backend.is_closed()
    return Response(status_code=HTTPStatus.SERVICE_UNAVAILABLE if is_dead else HTTPStatus.OK)


async def _reply_with_error(request: Request, error: Any) -> Response:
    if isinstance(error, HTTPException):
        return error_response(error.status_code, str(error.detail))
    return error_response(getattr(error, "status", HTTPStatus.SERVICE_UNAVAILABLE), str(error))
