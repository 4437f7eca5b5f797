"""The server's routes, put together."""

from http import HTTPStatus
from typing import Any

from fastapi import FastAPI, Request, Response
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from .._utils.version import __version__
from ..lens.context import BridgeContext
from ..lens.jobs.readouts import BoundReadout
from ..protocol.backend import EngineDeadError
from ..protocol.sites import FLAGS
from ..protocol.spec import GenerationSpec, SamplerSpec
from ..vllm_compat.server.client import LensEngineClient
from ..vllm_compat.server.frontend import attach_frontend, frontend_config
from .connected import routes as bridge_routes
from .connected.requests import bridge_server
from .errors import RequestError, error_response
from .guard import Guard
from .jobs import Jobs
from .metrics import Metrics
from .openai import routes as openai_routes
from .openai.catalogue import Catalogue
from .openai.lens_plan import LensPlan
from .openai.schema import Lens
from .settings import ServerSettings


async def make_app(context: BridgeContext, settings: ServerSettings, catalogue: Catalogue) -> FastAPI:
    backend = context.backend
    # Requests name each hook that they want, so none needs turning on.
    vars(context.cfg).update(dict.fromkeys(FLAGS.values(), True))
    _check_fit(catalogue, context)
    # FastAPI's pages of documentation would load scripts from other hosts.
    app = FastAPI(title="tl-vllm", version=__version__, docs_url=None, redoc_url=None)
    app.state.context = context
    app.state.catalogue = catalogue
    app.state.jobs = Jobs(backend, settings.limits, settings.loras)
    app.state.metrics = Metrics(app.state.jobs, settings.model_name)
    app.state.bridge_server = bridge_server(app.state.jobs, settings)
    app.add_api_route("/health", _health)
    app.include_router(openai_routes.router)
    app.include_router(bridge_routes.router)
    config = frontend_config(backend.engine_config(), backend.info.limits.n_ctx, settings.generation_config)
    model_names = [settings.model_name, *catalogue.presets]
    await attach_frontend(app, LensEngineClient(backend, config), settings, model_names)
    for kind in (RequestError, HTTPException, EngineDeadError, ClientDisconnect):
        app.add_exception_handler(kind, _reply_with_error)
    app.add_middleware(Guard, api_keys=settings.api_keys, limits=settings.limits)
    return app


def _check_fit(catalogue: Catalogue, context: BridgeContext) -> None:
    """So that a file for another model stops the start, and not each request."""
    longest = [0] * (context.info.limits.n_ctx - 1)
    generation = GenerationSpec(max_new_tokens=1, sampler=SamplerSpec(), seeds=[0])
    for name in catalogue.presets:
        try:
            LensPlan(context, catalogue, name, Lens()).job(longest, generation)
        except (ValueError, IndexError, NotImplementedError) as error:
            raise ValueError(f"The preset {name!r} does not fit this model. {error}") from None
    for name, (_, hook) in catalogue.saes.items():
        if hook is not None:
            BoundReadout.of(context, name, catalogue.features(name, hook, top_k=1))


async def _health(request: Request) -> Response:
    """200 while the engine lives, and 503 once it has died or the server is shutting down. It needs no key."""
    jobs: Jobs = request.app.state.jobs
    is_down = jobs.is_draining or jobs.backend.is_closed()
    return Response(status_code=HTTPStatus.SERVICE_UNAVAILABLE if is_down else HTTPStatus.OK)


async def _reply_with_error(request: Request, error: Any) -> Response:
    if isinstance(error, HTTPException):
        error = RequestError(str(error.detail), error.status_code)
    elif isinstance(error, ClientDisconnect):
        error = RequestError("The body broke off.", HTTPStatus.BAD_REQUEST)
    elif isinstance(error, EngineDeadError):
        error = RequestError(str(error), HTTPStatus.SERVICE_UNAVAILABLE)
    return error_response(error)
