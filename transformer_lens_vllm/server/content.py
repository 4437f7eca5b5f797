"""Chat messages may hold text alone. For any other part, vLLM would fetch a URL or unpickle a tensor."""

from typing import Any

from fastapi import Request

from .errors import RequestError, refusing_bad_input

_TYPES = ("text", "input_text", "output_text", "refusal", "thinking")
# vLLM also tells a part's kind by its keys.
_KEYS = {"type", "text", "refusal", "thinking", "closed", "cache_control"}


async def require_text(request: Request) -> None:
    with refusing_bad_input():
        body = await request.json()
    for message in _listed(body, "messages"):
        for part in _listed(message, "content"):
            if isinstance(part, dict) and (part.get("type") not in _TYPES or part.keys() - _KEYS):
                raise RequestError("This server takes text and token ids, and no images, audio or embeddings.")


def _listed(value: Any, key: str) -> list[Any]:
    found = value.get(key) if isinstance(value, dict) else None
    return found if isinstance(found, list) else [found]
