"""vLLM's replies, with each choice's `lens` put in."""

import asyncio
from collections.abc import AsyncIterator
from typing import Any

import msgspec

from ...vllm_compat.server.openai import CompletionRequest, StreamOptions
from .choices import Choice

_EVENT = "data: "


class ReplyEditor:
    """Make it before vLLM's route sees the request."""

    def __init__(self, request: Any) -> None:
        # For `echo` alone vLLM makes one token, and hides it.
        self._hides_tokens = isinstance(request, CompletionRequest) and request.max_tokens == 0
        asked = request.stream_options
        self._wants_usage = bool(asked and asked.include_usage)
        self._wants_counts = self._wants_usage and bool(asked.continuous_usage_stats)
        if request.stream:
            # A chunk's count says which tokens it holds. The engine may be further on, and a parser may hold some back.
            request.stream_options = StreamOptions(include_usage=True, continuous_usage_stats=True)

    def whole(self, body: bytes, choices: list[Choice]) -> bytes:
        reply = msgspec.json.decode(body)
        for each in reply["choices"]:
            choice = choices[each["index"]]
            each["lens"] = choice.lens(0 if self._hides_tokens else choice.n_tokens, is_chunk=False)
        return msgspec.json.encode(reply)

    async def chunks(self, events: AsyncIterator[str], choices: list[Choice]) -> AsyncIterator[str | bytes]:
        async for event in events:
            chunk = msgspec.json.decode(event.removeprefix(_EVENT)) if event.startswith(_EVENT + "{") else {}
            if "choices" not in chunk:
                yield event
            elif chunk["choices"] or self._wants_usage:
                if chunk["choices"]:
                    await self._add_lens(chunk, choices)
                yield b"data: %b\n\n" % msgspec.json.encode(chunk)

    async def _add_lens(self, chunk: dict[str, Any], choices: list[Choice]) -> None:
        (own,), usage = chunk["choices"], chunk["usage"] if self._wants_counts else chunk.pop("usage")
        # A chat's first chunk has only the role, and may come before its prompt has run. An echo counts no token too.
        if not usage["completion_tokens"] and not own.get("finish_reason"):
            return
        choice = choices[own["index"]]
        n_tokens = 0 if self._hides_tokens else usage["completion_tokens"]
        if choice.has_few_new_rows():
            own["lens"] = choice.lens(n_tokens, is_chunk=True)
        else:
            own["lens"] = await asyncio.to_thread(choice.lens, n_tokens, is_chunk=True)
