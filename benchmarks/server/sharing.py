"""One key's short request, on an idle server and then while a second sleeps in a hook and a third floods the queue."""

import asyncio
import re
import statistics
import threading
import time

import aiohttp
import torch

from transformer_lens_vllm import VLLMBridge

from .servers import KEYS

_SHORT, _SLEEPER, _FLOOD = KEYS[:3]
_PROMPT_TOKENS = 16
_HOOK = "blocks.1.hook_resid_pre"


def measure_sharing(url: str, n_flooding: int = 256, repeats: int = 21) -> dict[str, float]:
    """Medians. The short request has 2 new tokens, and each of the flood 500."""
    with VLLMBridge.connect(url, _SLEEPER) as bridge:
        return asyncio.run(_measure(url, bridge, n_flooding, repeats))


async def _measure(url: str, bridge: VLLMBridge, n_flooding: int, repeats: int) -> dict[str, float]:
    asleep = threading.Event()
    woken = threading.Event()

    def sleep(x: torch.Tensor, hook: object) -> None:
        asleep.set()
        woken.wait(30)

    async with aiohttp.ClientSession(url, connector=aiohttp.TCPConnector(limit=0)) as session:
        idle = await _short_seconds(session, repeats)
        hooked = asyncio.create_task(bridge.arun_with_cache(_prompt(), names_filter=_HOOK, fwd_hooks=[(_HOOK, sleep)]))
        await asyncio.to_thread(asleep.wait, 30)
        flood = [asyncio.create_task(_complete(session, _FLOOD, 500)) for _ in range(n_flooding)]
        try:
            for _ in range(200):
                if await _metric(session, "tl_vllm:open_requests") > n_flooding:
                    break
                await asyncio.sleep(0.05)
            running = await _metric(session, "vllm:num_requests_running")
            busy = await _short_seconds(session, repeats)
            assert asleep.is_set() and not hooked.done(), "the hook was not waiting"
            assert not all(each.done() for each in flood), "the flood was over"
        finally:
            woken.set()
            for each in flood:
                each.cancel()
        await hooked
    return {"idle_seconds": idle, "busy_seconds": busy, "flood_running": running}


def _prompt() -> torch.Tensor:
    return torch.randint(1, 300, (1, _PROMPT_TOKENS))


async def _short_seconds(session: aiohttp.ClientSession, repeats: int) -> float:
    times = []
    for _ in range(repeats):
        started = time.perf_counter()
        await _complete(session, _SHORT, 2)
        times.append(time.perf_counter() - started)
    return statistics.median(times)


async def _complete(session: aiohttp.ClientSession, key: str, n_tokens: int) -> None:
    request = {"prompt": _prompt()[0].tolist(), "max_tokens": n_tokens, "temperature": 0, "ignore_eos": True}
    async with session.post("/v1/completions", json=request, headers={"x-api-key": key}) as response:
        assert (await response.json())["usage"]["completion_tokens"] == n_tokens


async def _metric(session: aiohttp.ClientSession, name: str) -> float:
    async with session.get("/metrics", headers={"x-api-key": _SHORT}) as response:
        return float(re.search(rf"^{name}{{.*}} (\S+)$", await response.text(), re.MULTILINE)[1])
