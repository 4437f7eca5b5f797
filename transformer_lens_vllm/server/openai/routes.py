"""The routes that generate: vLLM's own, with presets and a `lens` field, and their jobs counted and freed."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import ExitStack, closing
from functools import partial
from http import HTTPStatus
from typing import Any

from fastapi import APIRouter, Depends, Request, Response
from starlette.responses import StreamingResponse

from ...lens.images.parts import image_parts
from ...lens.text.prompts import Chat
from ...vllm_compat.server import openai as vllm
from ..errors import RequestError, refusing_bad_input
from ..sizes import check_prompts
from ..streaming import ClosingStream
from .chats import chat_of
from .choices import CURRENT, Choices
from .content import refuse_unread_options, require_text, require_text_blocks, require_text_items, without_images
from .images import ImagePrompt, image_prompt
from .lens_plan import LensPlan
from .replies import ReplyEditor
from .schema import Lens, ReplyWithLens

router = APIRouter(dependencies=[Depends(vllm.validate_json_request)])
_WITH_LENS: dict[int | str, Any] = {200: {"model": ReplyWithLens}}
# For a smaller request, another thread costs more than the work.
_SMALL_BODY_BYTES = 2**16
_REFUSED_FIELDS = (
    *("use_beam_search", "priority", "prompt_embeds", "kv_transfer_params", "ec_transfer_params"),
    # This server keeps no responses.
    *("background", "previous_response_id", "previous_input_messages"),
)
# Clients send these as a matter of course. They change no token, and vLLM does not know them on every route.
_LABELS = ("metadata", "client_metadata", "service_tier", "prompt_cache_key", "safety_identifier")
_DEFAULTS = {"store": False, "best_of": 1}


class LensCompletionRequest(vllm.CompletionRequest):
    """vLLM's request, with `lens`."""

    lens: Lens | None = None


class LensChatRequest(vllm.ChatCompletionRequest):
    """vLLM's request, with `lens`."""

    lens: Lens | None = None


class LensResponsesRequest(vllm.ResponsesRequest):
    """vLLM's request, with a `lens` that has only edits."""

    lens: Lens | None = None


class LensMessagesRequest(vllm.AnthropicMessagesRequest, extra="allow"):  # type: ignore[call-arg]
    """vLLM's request, with a `lens` that has only edits."""

    lens: Lens | None = None


@router.post("/v1/completions", responses=_WITH_LENS)
async def completions(request: LensCompletionRequest, raw_request: Request) -> Response:
    prompt = request.prompt
    n_prompts = len(prompt) if isinstance(prompt, list) and prompt and not isinstance(prompt[0], int) else 1
    check_prompts(raw_request.app.state.limits, n_prompts * (request.n or 1))
    return await _answer(vllm.create_completion, request, raw_request)


@router.post("/v1/chat/completions", dependencies=[Depends(require_text)], responses=_WITH_LENS)
async def chat_completions(request: LensChatRequest, raw_request: Request) -> Response:
    state = raw_request.app.state
    refuse_unread_options(request, state)
    check_prompts(state.limits, request.n or 1)
    body = await raw_request.json()
    find_chat = partial(chat_of, request, body, state.served_template)
    messages = body["messages"]
    if not image_parts(messages):
        return await _answer(vllm.create_chat_completion, request, raw_request, find_chat)

    with refusing_bad_input():
        chat = find_chat()
        chat = chat._replace(options=state.openai_serving_chat.default_chat_template_kwargs | chat.options)
        images = await asyncio.to_thread(image_prompt, state.context.text, state.limits, request, chat)
    request.messages = without_images(messages)
    return await _answer(vllm.create_chat_completion, request, raw_request, images=images)


@router.post("/v1/responses", dependencies=[Depends(require_text_items)])
async def responses(request: LensResponsesRequest, raw_request: Request) -> Response:
    refuse_unread_options(request, raw_request.app.state)
    _require_only_edits(request.lens)
    if request.prompt is not None:
        raise RequestError("This server keeps no prompt templates. Put the text in `input`.")
    # vLLM's store would show one key's responses to another.
    request.store = False
    return await _answer(vllm.create_responses, request, raw_request)


@router.post("/v1/messages", dependencies=[Depends(require_text_blocks)])
async def messages(request: LensMessagesRequest, raw_request: Request) -> Response:
    refuse_unread_options(request, raw_request.app.state)
    _require_only_edits(request.lens)
    return await _answer(vllm.create_messages, request, raw_request)


router.add_api_route(
    "/v1/messages/count_tokens", vllm.count_tokens, methods=["POST"], dependencies=[Depends(require_text_blocks)]
)


async def _answer(
    route: Callable[..., Awaitable[Any]],
    request: Any,
    raw_request: Request,
    find_chat: Callable[[], Chat] | None = None,
    images: ImagePrompt | None = None,
) -> Response:
    state = raw_request.app.state
    _refuse_unserved_fields(request)
    preset = request.model if request.model in state.catalogue.presets else None
    make_plan = partial(
        LensPlan, state.context, state.catalogue, preset, request.lens or Lens(), find_chat, bool(request.stream)
    )
    is_small = len(await raw_request.body()) <= _SMALL_BODY_BYTES
    with refusing_bad_input():
        plan = make_plan() if is_small else await asyncio.to_thread(make_plan)
    editor = ReplyEditor(request) if plan.has_outputs else None
    with ExitStack() as cleanup:
        choices = cleanup.enter_context(closing(Choices(state, raw_request.user, plan, preset, images)))
        CURRENT.set(choices)
        response = await route(request, raw_request)
        if choices.error is not None:
            raise choices.error
        # There is none for a client that has gone.
        if response is None or response.status_code != HTTPStatus.OK:
            return response or Response()
        if isinstance(response, StreamingResponse):
            events = await _once_started(response.body_iterator, choices)
            if editor is not None:
                events = editor.chunks(events, await choices.started())
            return ClosingStream(events, "text/event-stream", cleanup.pop_all())
        if editor is None:
            return response
        body = await asyncio.to_thread(editor.whole, response.body, await choices.started())
        return Response(body, media_type="application/json")


async def _once_started(events: Any, choices: Choices) -> Any:
    """The same events. Any refusal is raised here, while the reply can still have its status."""
    if choices.has_prompts:
        await choices.started()
        return events
    # /v1/responses comes to its prompt only after its first events.
    early = []
    async for event in events:
        early.append(event)
        if choices.has_prompts:
            break
    if choices.error is not None:
        raise choices.error

    async def joined() -> AsyncIterator[Any]:
        for event in early:
            yield event
        async for event in events:
            yield event

    return joined()


def _refuse_unserved_fields(request: Any) -> None:
    """vLLM would pass over a field that it does not know."""
    asked = [name for name in _REFUSED_FIELDS if getattr(request, name, None)]
    for name, value in request.model_extra.items():
        if name not in _LABELS and value not in (None, _DEFAULTS.get(name)):
            asked.append(name)
    if asked:
        raise RequestError(f"This server does not support `{asked[0]}`. Leave it out.")


def _require_only_edits(lens: Lens | None) -> None:
    if lens is not None and (lens.capture or lens.readouts or lens.stop_when):
        raise RequestError("On this route `lens` takes only `edits`. For activations, use /v1/chat/completions.")
