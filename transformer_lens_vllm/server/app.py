"""A front end's routes, put together."""

import asyncio
from http import HTTPStatus
from math import prod
from typing import Any

import torch
from fastapi import FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from .._utils.version import __version__
from ..lens.context import BridgeContext
from ..lens.jobs.readouts import BoundReadout
from ..protocol.sites import FLAGS
from ..protocol.spec import GenerationSpec, SamplerSpec
from ..transport.client import Client
from ..vllm_compat.server.client import LensEngineClient
from ..vllm_compat.server.config import unpack_config
from ..vllm_compat.server.frontend import attach_frontend
from .connected import routes as bridge_routes
from .connected.relay import Door
from .errors import RequestError, engine_gone, error_response
from .guard import Guard
from .messages import ReadStatus, ServerStatus
from .openai import routes as openai_routes
from .openai.catalogue import Catalogue
from .openai.lens_plan import LensPlan
from .openai.link import EngineLink
from .openai.schema import Lens
from .settings import ServerSettings


async def make_app(
    context: BridgeContext, config: bytes, settings: ServerSettings, catalogue: Catalogue, door: Door, link: EngineLink
) -> FastAPI:
    """`config` is vLLM's, packed. Connected bridges reach the engine by `door`, and OpenAI's clients by `link`."""
    # Requests name each hook that they want, so none needs turning on.
    vars(context.cfg).update(dict.fromkeys(FLAGS.values(), True))
    _check_fit(catalogue, context)
    # FastAPI's pages of documentation would load scripts from other hosts.
    app = FastAPI(title="tl-vllm", version=__version__, docs_url=None, redoc_url=None)
    app.state.context = context
    app.state.catalogue = catalogue
    app.state.limits = settings.limits
    app.state.door = door
    app.state.link = link
    app.add_api_route("/health", _health)
    app.add_api_route("/metrics", _metrics)
    app.include_router(openai_routes.router)
    app.include_router(bridge_routes.router)
    client = LensEngineClient(context.info, unpack_config(config))
    await attach_frontend(app, client, settings, [settings.model_name, *catalogue.presets])
    for kind in (RequestError, HTTPException, ClientDisconnect):
        app.add_exception_handler(kind, _reply_with_error)
    weight_bytes = sum(prod(each.shape) * torch.float32.itemsize for each in context.info.weights.values())
    app.add_middleware(Guard, api_keys=settings.api_keys, limits=settings.limits, weight_bytes=weight_bytes)
    return app


def _check_fit(catalogue: Catalogue, context: BridgeContext) -> None:
    """So that a file for another model stops the start, and not each request."""
    longest = [0] * (context.info.limits.n_ctx - 1)
    generation = GenerationSpec(max_new_tokens=1, sampler=SamplerSpec(), seeds=[0])
    for name in catalogue.presets:
        try:
            LensPlan(context, catalogue, name, Lens()).check_fit(longest, generation)
        except (ValueError, IndexError, NotImplementedError) as error:
            raise ValueError(f"The preset {name!r} does not fit this model. {error}") from None
    for name, (_, hook) in catalogue.saes.items():
        if hook is not None:
            BoundReadout.of(context, name, catalogue.features(name, hook, top_k=1))


async def _health(request: Request) -> Response:
    """200 while the engine lives, and 503 once it has died or the server is shutting down. It needs no key."""
    status = await _status(request)
    return Response(status_code=HTTPStatus.OK if status.is_up else HTTPStatus.SERVICE_UNAVAILABLE)


async def _metrics(request: Request) -> Response:
    """For Prometheus."""
    return Response(request.app.state.link.metrics.report(await _status(request)), media_type=CONTENT_TYPE_LATEST)


async def _status(request: Request) -> ServerStatus:
    try:
        return await asyncio.to_thread(Client(request.app.state.door).ask, ReadStatus())
    except ConnectionError:
        raise engine_gone() from None


async def _reply_with_error(request: Request, error: Any) -> Response:
    if isinstance(error, HTTPException):
        error = RequestError(str(error.detail), error.status_code)
    elif isinstance(error, ClientDisconnect):
        error = RequestError("The body broke off.", HTTPStatus.BAD_REQUEST)
    return error_response(error)
