"""Many clients of a server, each of which streams chats with its own steering vector and its own probe."""

import asyncio
import itertools
import json
import statistics
import time
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import aiohttp
import torch

from . import Check, Work
from .passes import Pass


class Reply(NamedTuple):
    """A stream, as it came."""

    first_token_seconds: float
    data: bytes


@dataclass(frozen=True)
class Streams:
    """All clients start together. Each sends its next chat when its last has ended."""

    title: str
    n_clients: int
    n_chats: int

    def prepare(self, server: Any, brief: bool) -> Work:
        sizes = Pass(self.title, self.n_clients, length=16, new_tokens=128)
        sizes = sizes.shortened() if brief else sizes
        vectors = sizes.vectors(server.shape)
        # Each client's probe reads 1 where its own vector was added.
        probes = vectors / vectors.square().sum(dim=1, keepdim=True)
        fields = list(map(server.fields, vectors, probes))
        rounds = [
            list(map(partial(_body, sizes), sizes.fresh_prompts(server.shape), fields)) for _ in range(self.n_chats)
        ]

        def check(replies: list[Reply], seconds: float) -> dict[str, float]:
            for reply in replies:
                _check(server, sizes, reply)
            return {
                "tokens_per_second": len(replies) * sizes.new_tokens / seconds,
                "first_token_seconds": statistics.median(reply.first_token_seconds for reply in replies),
            }

        def work() -> Check:
            started = time.perf_counter()
            replies = asyncio.run(_run(server, rounds))
            return partial(check, replies, time.perf_counter() - started)

        return work


def _body(sizes: Pass, prompt: torch.Tensor, fields: dict[str, Any]) -> bytes:
    text = " ".join(f"w{token}" for token in prompt.tolist())
    sampling = {"max_tokens": sizes.new_tokens, "temperature": 0, "ignore_eos": True}
    streaming = {"stream": True, "stream_options": {"include_usage": True}}
    return json.dumps({"messages": [{"role": "user", "content": text}], **sampling, **streaming, **fields}).encode()


def _check(server: Any, sizes: Pass, reply: Reply) -> None:
    chunks = [json.loads(line.removeprefix(b"data: ")) for line in reply.data.splitlines() if line.endswith(b"}")]
    usage = next(chunk["usage"] for chunk in chunks if chunk.get("usage"))
    assert (usage["prompt_tokens"], usage["completion_tokens"]) == (sizes.length, sizes.new_tokens), usage
    values = server.probed(chunks)
    if values is not None:
        assert len(values) == sizes.length + sizes.new_tokens, f"{len(values)} positions came back"
        assert ((values - 1).abs() < 0.1).all(), "this client's vector was not added"


async def _run(server: Any, rounds: list[list[bytes]]) -> list[Reply]:
    async def client(key: str, bodies: tuple[bytes, ...]) -> list[Reply]:
        return [await _stream(session, key, body) for body in bodies]

    headers = {"Content-Type": "application/json"}
    async with aiohttp.ClientSession(server.url, headers=headers, connector=aiohttp.TCPConnector(limit=0)) as session:
        by_client = await asyncio.gather(*map(client, itertools.cycle(server.keys), zip(*rounds, strict=True)))
    return list(itertools.chain(*by_client))


async def _stream(session: aiohttp.ClientSession, key: str, body: bytes) -> Reply:
    """Nothing is parsed while the clock runs. The first event has only the role, and the second the first token."""
    started = time.perf_counter()
    first = 0.0
    data = bytearray()
    async with session.post("/v1/chat/completions", data=body, headers={"Authorization": f"Bearer {key}"}) as response:
        assert response.status == 200, await response.text()
        async for piece in response.content.iter_any():
            data += piece
            if not first and data.count(b"\n\n") > 1:
                first = time.perf_counter() - started
    return Reply(first, bytes(data))


ROWS = {"streams": Streams("64 streams", 64, 2), "streams-256": Streams("256 streams", 256, 1)}
