"""`/v1/completions` and `/v1/chat/completions`: vLLM's own, with a `lens` field, and their jobs counted and freed."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import ExitStack
from functools import partial
from http import HTTPStatus
from typing import Any

from fastapi import APIRouter, Depends, Request, Response
from starlette.responses import StreamingResponse

from ...vllm_compat.server.openai import (
    ChatCompletionRequest,
    CompletionRequest,
    create_chat_completion,
    create_completion,
    validate_json_request,
)
from ..errors import RequestError, refusing_bad_input
from ..streaming import ClosingStream
from .choices import CURRENT, Choices
from .content import refuse_unread_options, require_text
from .lens_plan import LensPlan
from .replies import ReplyEditor
from .schema import Lens, ReplyWithLens

router = APIRouter(
    dependencies=[Depends(validate_json_request), Depends(require_text)], responses={200: {"model": ReplyWithLens}}
)
# For a smaller request, threads that take turns with the engine's cost more than its own work.
_SMALL_BODY_BYTES = 2**16
_REFUSED_FIELDS = ("use_beam_search", "priority", "prompt_embeds", "kv_transfer_params", "ec_transfer_params")


class LensCompletionRequest(CompletionRequest):
    """vLLM's request, with `lens`."""

    lens: Lens | None = None


class LensChatRequest(ChatCompletionRequest):
    """vLLM's request, with `lens`."""

    lens: Lens | None = None


@router.post("/v1/completions")
async def completions(request: LensCompletionRequest, raw_request: Request) -> Response:
    prompt = request.prompt
    n_prompts = len(prompt) if isinstance(prompt, list) and prompt and not isinstance(prompt[0], int) else 1
    return await _answer(create_completion, request, raw_request, n_prompts)


@router.post("/v1/chat/completions")
async def chat_completions(request: LensChatRequest, raw_request: Request) -> Response:
    refuse_unread_options(request, raw_request.app.state)
    return await _answer(create_chat_completion, request, raw_request, 1)


async def _answer(route: Callable[..., Awaitable[Any]], request: Any, raw_request: Request, n_prompts: int) -> Response:
    state = raw_request.app.state
    # vLLM would pass over a field that it does not know.
    asked = [name for name in _REFUSED_FIELDS if getattr(request, name, None)]
    asked += [name for name, value in request.model_extra.items() if value is not None]
    if asked:
        raise RequestError(f"This server does not support `{asked[0]}`. Leave it out.")
    state.jobs.check_prompts(n_prompts * (request.n or 1))
    preset = request.model if request.model in state.catalogue.presets else None
    with ExitStack() as cleanup:
        group = state.jobs.open(raw_request.user)
        cleanup.callback(group.close)
        make_plan = partial(LensPlan, state.context, state.catalogue, preset, request.lens or Lens())
        is_small = len(await raw_request.body()) <= _SMALL_BODY_BYTES
        with refusing_bad_input():
            plan = make_plan() if is_small else await asyncio.to_thread(make_plan)
        choices = Choices(group, plan, state.metrics)
        editor = ReplyEditor(request, preset, plan.has_outputs)
        CURRENT.set(choices)
        response = await route(request, raw_request)
        # There is none for a client that has gone.
        if response is None or response.status_code != HTTPStatus.OK:
            return response or Response()
        # Now, so that a refusal comes before a stream has begun.
        started = await choices.started()
        if isinstance(response, StreamingResponse):
            events: Any = response.body_iterator
            chunks = editor.chunks(events, started) if editor.is_needed else events
            return ClosingStream(chunks, "text/event-stream", cleanup.pop_all())
        if editor.is_needed:
            return Response(
                await asyncio.to_thread(editor.whole, response.body, started), media_type="application/json"
            )
        return response
