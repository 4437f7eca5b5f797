"""`/v1/completions` and `/v1/chat/completions`: vLLM's own, with their jobs counted and freed."""

from collections.abc import Awaitable, Callable
from contextlib import ExitStack
from typing import Any

from fastapi import APIRouter, Depends, Request, Response
from starlette.responses import StreamingResponse
from starlette.types import Receive, Scope, Send
from vllm.entrypoints.openai.chat_completion.api_router import create_chat_completion
from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
from vllm.entrypoints.openai.completion.api_router import create_completion
from vllm.entrypoints.openai.completion.protocol import CompletionRequest
from vllm.entrypoints.serve.utils.api_utils import validate_json_request

from .choices import CURRENT, Choices
from .errors import RequestError
from .jobs import Jobs

router = APIRouter(dependencies=[Depends(validate_json_request)])
_REFUSED_FIELDS = ("use_beam_search", "priority", "prompt_embeds", "kv_transfer_params", "ec_transfer_params")


@router.post("/v1/completions")
async def completions(request: CompletionRequest, raw_request: Request) -> Response:
    prompt = request.prompt
    n_prompts = len(prompt) if isinstance(prompt, list) and prompt and not isinstance(prompt[0], int) else 1
    return await _answer(create_completion, request, raw_request, n_prompts)


@router.post("/v1/chat/completions")
async def chat_completions(request: ChatCompletionRequest, raw_request: Request) -> Response:
    return await _answer(create_chat_completion, request, raw_request, 1)


async def _answer(route: Callable[..., Awaitable[Any]], request: Any, raw_request: Request, n_prompts: int) -> Response:
    jobs: Jobs = raw_request.app.state.jobs
    # vLLM would pass over a field that it does not know.
    asked = [name for name in _REFUSED_FIELDS if getattr(request, name, None)]
    asked += [name for name, value in request.model_extra.items() if value is not None]
    if asked:
        raise RequestError(f"This server does not support `{asked[0]}`. Leave it out.")
    jobs.check_prompts(n_prompts * (request.n or 1))
    with ExitStack() as cleanup:
        group = jobs.open(raw_request.user)
        cleanup.callback(group.close)
        CURRENT.set(Choices(group))
        response = await route(request, raw_request)
        if isinstance(response, StreamingResponse):
            return _Stream(response.body_iterator, cleanup.pop_all())
    # There is none for a client that has gone.
    return response or Response()


class _Stream(StreamingResponse):
    """It cleans up even if the client leaves before the first chunk."""

    def __init__(self, chunks: Any, cleanup: ExitStack) -> None:
        super().__init__(chunks, media_type="text/event-stream")
        self._cleanup = cleanup

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with self._cleanup:
            await super().__call__(scope, receive, send)
