"""vLLM's replies, with each choice's `lens` and a preset's name put in."""

import asyncio
from collections.abc import AsyncIterator
from typing import Any

import msgspec

from ...vllm_compat.server.openai import StreamOptions
from .choices import Choice

_EVENT = "data: "


class ReplyEditor:
    """Make it before vLLM's route sees the request."""

    def __init__(self, request: Any, preset: str | None, has_outputs: bool) -> None:
        self._preset = preset
        self._has_outputs = has_outputs
        # For `echo` alone vLLM makes one token, and hides it.
        self._hides_tokens = request.max_tokens == 0
        asked = request.stream_options
        self._wants_usage = bool(asked and asked.include_usage)
        self._wants_counts = self._wants_usage and bool(asked.continuous_usage_stats)
        if has_outputs and request.stream:
            # A chunk's count says which tokens it holds. The engine may be further on, and a parser may hold some back.
            request.stream_options = StreamOptions(include_usage=True, continuous_usage_stats=True)

    @property
    def is_needed(self) -> bool:
        return self._has_outputs or self._preset is not None

    def whole(self, body: bytes, choices: list[Choice]) -> bytes:
        reply = self._named(msgspec.json.decode(body))
        for each in reply["choices"] if self._has_outputs else ():
            choice = choices[each["index"]]
            each["lens"] = choice.lens(0 if self._hides_tokens else choice.n_tokens, is_chunk=False)
        return msgspec.json.encode(reply)

    async def chunks(self, events: AsyncIterator[str], choices: list[Choice]) -> AsyncIterator[str | bytes]:
        async for event in events:
            chunk = msgspec.json.decode(event.removeprefix(_EVENT)) if event.startswith(_EVENT + "{") else {}
            if "choices" not in chunk:
                yield event
            elif chunk["choices"] or self._wants_usage:
                if self._has_outputs and chunk["choices"]:
                    await self._add_lens(chunk, choices)
                yield b"data: %b\n\n" % msgspec.json.encode(self._named(chunk))

    async def _add_lens(self, chunk: dict[str, Any], choices: list[Choice]) -> None:
        (own,), usage = chunk["choices"], chunk["usage"] if self._wants_counts else chunk.pop("usage")
        # A chat's first chunk has only the role, and may come before its prompt has run. An echo counts no token too.
        if not usage["completion_tokens"] and not own.get("finish_reason"):
            return
        choice = choices[own["index"]]
        n_tokens = 0 if self._hides_tokens else usage["completion_tokens"]
        if choice.n_positions_sent:
            own["lens"] = choice.lens(n_tokens, is_chunk=True)
        else:
            own["lens"] = await asyncio.to_thread(choice.lens, n_tokens, is_chunk=True)

    def _named(self, reply: dict[str, Any]) -> dict[str, Any]:
        return reply if self._preset is None else reply | {"model": self._preset}
