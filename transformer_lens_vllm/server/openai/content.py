"""Chat messages may hold text alone. For any other part, vLLM would fetch a URL or unpickle a tensor."""

from typing import Any

from fastapi import Request

from ...lens.text.prompts import TEXT_PARTS, check_template_kwargs, checked_message
from ..errors import RequestError, refusing_bad_input

# vLLM also tells a part's kind by its keys.
_KEYS = {"type", "text", "refusal", "thinking", "closed", "cache_control"}


async def require_text(request: Request) -> None:
    with refusing_bad_input():
        body = await request.json()
    for message in _listed(body, "messages"):
        for part in _listed(message, "content"):
            if isinstance(part, dict) and (part.get("type") not in TEXT_PARTS or part.keys() - _KEYS):
                raise RequestError("This server takes text and token ids, and no images, audio or embeddings.")
        # Any other is malformed, and gets its own status.
        if isinstance(message, dict) and "role" in message:
            with refusing_bad_input():
                checked_message(0, message)


def refuse_unread_options(request: Any, state: Any) -> None:
    """vLLM would pass over an option that the chat template does not read."""
    options = dict(request.chat_template_kwargs or {})
    if request.documents:
        options["documents"] = request.documents
    tokenizer = state.context.text.tokenizer
    has_other_readers = state.args.chat_template or state.args.reasoning_parser or request.chat_template
    if options and not has_other_readers and isinstance(getattr(tokenizer, "chat_template", None), str):
        with refusing_bad_input():
            check_template_kwargs(tokenizer, options)


def _listed(value: Any, key: str) -> list[Any]:
    found = value.get(key) if isinstance(value, dict) else None
    return found if isinstance(found, list) else [found]
