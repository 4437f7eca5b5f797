"""vLLM's routes are given text alone. For any other part, vLLM would fetch a URL, unpickle a tensor or run a tool."""

from typing import Any

from fastapi import Request

from ...lens.images.parts import image_parts, with_images_as
from ...lens.text.prompts import TEXT_PARTS, check_template_kwargs, checked_message
from ..errors import RequestError, refusing_bad_input

_ONLY_TEXT = (
    "This route takes text and token ids, and no images, audio, files or embeddings. If the model takes images, "
    "/v1/chat/completions takes them as data URLs."
)
# vLLM also tells a part's kind by its keys.
_KEYS = {"type", "text", "refusal", "thinking", "closed", "cache_control", "annotations", "logprobs"}
# Of /v1/responses.
_ITEMS = (
    *(None, "message", "reasoning"),
    *("function_call", "function_call_output", "custom_tool_call", "custom_tool_call_output"),
)
_ITEM_PARTS = (*TEXT_PARTS, "reasoning_text", "summary_text")
_CLIENTS_TOOLS = ("function", "custom", "namespace")
# Of /v1/messages.
_BLOCKS = ("text", "thinking", "redacted_thinking", "tool_use", "tool_result", "tool_reference")


async def require_text(request: Request) -> None:
    """For OpenAI's chat messages."""
    messages = _listed(await _body(request), "messages")
    if request.app.state.context.info.vision and image_parts(messages):
        messages = without_images(messages)
    for message in messages:
        _require_text_parts(message, "content", TEXT_PARTS)
        # Any other is malformed, and gets its own status.
        if isinstance(message, dict) and "role" in message:
            with refusing_bad_input():
                checked_message(0, message)


def without_images(messages: list[Any]) -> list[Any]:
    return with_images_as(messages, {"type": "text", "text": ""})


async def require_text_items(request: Request) -> None:
    """For /v1/responses."""
    body = await _body(request)
    for item in _objects(body, "input"):
        if item.get("type") not in _ITEMS:
            raise RequestError(f"This server takes no input of the type {item['type']!r}. {_ONLY_TEXT}")
        for key in ("content", "output", "summary"):
            _require_text_parts(item, key, _ITEM_PARTS)
        if "role" in item:
            with refusing_bad_input():
                checked_message(0, item)
    for tool in _objects(body, "tools"):
        for each in (tool, *_objects(tool, "tools")):
            if each.get("type") not in _CLIENTS_TOOLS:
                raise RequestError(f"This server runs no tools, such as {each.get('type')!r}. Declare a function.")


async def require_text_blocks(request: Request) -> None:
    """For /v1/messages."""
    body = await _body(request)
    blocks = _objects(body, "system")
    for message in _objects(body, "messages"):
        for block in _objects(message, "content"):
            blocks += [block, *_objects(block, "content")]
    if any(block.get("type") not in _BLOCKS for block in blocks):
        raise RequestError(_ONLY_TEXT)
    for tool in _objects(body, "tools"):
        if tool.get("type") not in (None, "custom"):
            raise RequestError(f"This server runs no tools, such as {tool['type']!r}. Give a tool an `input_schema`.")


def refuse_unread_options(request: Any, state: Any) -> None:
    """vLLM would pass over an option that the chat template does not read."""
    options = dict(request.chat_template_kwargs or {})
    if getattr(request, "documents", None):
        options["documents"] = request.documents
    tokenizer = state.context.text.tokenizer
    own_template = getattr(request, "chat_template", None)
    has_other_readers = state.args.chat_template or state.args.reasoning_parser or own_template
    if options and not has_other_readers and isinstance(getattr(tokenizer, "chat_template", None), str):
        with refusing_bad_input():
            check_template_kwargs(tokenizer, options)


async def _body(request: Request) -> Any:
    with refusing_bad_input():
        return await request.json()


def _require_text_parts(holder: Any, key: str, kinds: tuple[str, ...]) -> None:
    for part in _objects(holder, key):
        if part.get("type") not in kinds or part.keys() - _KEYS:
            raise RequestError(_ONLY_TEXT)


def _objects(value: Any, key: str) -> list[dict[str, Any]]:
    return [each for each in _listed(value, key) if isinstance(each, dict)]


def _listed(value: Any, key: str) -> list[Any]:
    found = value.get(key) if isinstance(value, dict) else None
    return found if isinstance(found, list) else [found]
