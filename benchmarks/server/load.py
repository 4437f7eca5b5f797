"""Many clients, each of which streams one chat after another."""

import asyncio
import itertools
import json
import statistics
import time
from dataclasses import dataclass

import aiohttp
import torch

from ..shapes import Shape
from ..work import Row
from .servers import KEYS, Stock


@dataclass
class Reply:
    first_token_seconds: float
    lines: list[bytes]


def measure_streams(server: Stock, row: Row, shape: Shape) -> dict[str, float]:
    """`row.n_prompts` clients send `row.repeats` requests each, after one that warms the server up."""
    vectors = row.vectors(shape)
    # Each client's probe reads 1 where its own vector was added.
    probes = vectors / vectors.square().sum(dim=1, keepdim=True)
    extras = list(map(server.extras, vectors, probes))

    def bodies() -> list[bytes]:
        shared = {"max_tokens": row.new_tokens, "temperature": 0, "ignore_eos": True, "stream": True}
        shared |= {"stream_options": {"include_usage": True}}
        texts = [" ".join(f"w{token}" for token in prompt) for prompt in row.fresh_prompts(shape).tolist()]
        return [
            json.dumps({"messages": [{"role": "user", "content": text}], **shared, **own}).encode()
            for text, own in zip(texts, extras, strict=True)
        ]

    asyncio.run(_run(server.url, [bodies()]))
    rounds = [bodies() for _ in range(row.repeats)]
    started = time.perf_counter()
    by_client = asyncio.run(_run(server.url, rounds))
    seconds = time.perf_counter() - started
    for replies, probe in zip(by_client, probes, strict=True):
        for reply in replies:
            check(server, row, reply, probe)
    return {
        "seconds": seconds,
        "tokens_per_second": row.n_prompts * row.repeats * row.new_tokens / seconds,
        "chunks": statistics.mean(
            sum(line.startswith(b"data: {") for line in each.lines) for own in by_client for each in own
        ),
        "first_token_seconds": statistics.median(each.first_token_seconds for own in by_client for each in own),
    }


def check(server: Stock, row: Row, reply: Reply, probe: torch.Tensor) -> None:
    chunks = [json.loads(line[6:]) for line in reply.lines if line.startswith(b"data: {")]
    usage = next((chunk["usage"] for chunk in chunks if chunk.get("usage")), chunks[-1])
    assert (usage.get("prompt_tokens"), usage.get("completion_tokens")) == (row.length, row.new_tokens), usage
    if (values := server.probed(chunks, probe)) is not None:
        expected = row.length + row.new_tokens * server.probes_reply
        assert expected <= len(values) <= row.length + row.new_tokens, f"{len(values)} positions came back"
        assert ((values - 1).abs() < 0.1).all(), "this client's vector was not added"


async def _run(url: str, rounds: list[list[bytes]]) -> list[list[Reply]]:
    async def client(key: str, bodies: tuple[bytes, ...]) -> list[Reply]:
        return [await _stream(session, key, body) for body in bodies]

    headers, connector = {"Content-Type": "application/json"}, aiohttp.TCPConnector(limit=0)
    async with aiohttp.ClientSession(url, headers=headers, connector=connector) as session:
        return await asyncio.gather(*map(client, itertools.cycle(KEYS), zip(*rounds, strict=True)))


async def _stream(session: aiohttp.ClientSession, key: str, body: bytes) -> Reply:
    """Nothing is parsed while the clock runs. The first event has only the role, and the second the first token."""
    started, first, data = time.perf_counter(), None, bytearray()
    async with session.post("/v1/chat/completions", data=body, headers={"Authorization": f"Bearer {key}"}) as response:
        assert response.status == 200, await response.text()
        async for piece in response.content.iter_any():
            data += piece
            if first is None and data.count(b"\n\n") > 1:
                first = time.perf_counter() - started
    return Reply(first, bytes(data).splitlines())
