"""One key's short request, on an idle server and then while a second sleeps in a hook and a third floods the queue."""

import asyncio
import re
import statistics
import threading
import time
from dataclasses import dataclass
from typing import Any

import aiohttp
import torch

from . import Check, Work

_HOOK = "blocks.1.hook_resid_pre"


@dataclass(frozen=True)
class Crowd:
    """The short request has 2 new tokens, and each of the flood 500. Its figures are medians of `repeats` requests."""

    title: str
    n_flooding: int
    repeats: int

    def prepare(self, server: Any, brief: bool) -> Work:
        row = Crowd(self.title, 4, 2) if brief else self

        def work() -> Check:
            figures = asyncio.run(row._measure(server))
            return lambda: figures

        return work

    async def _measure(self, server: Any) -> dict[str, float]:
        # The server's bridge has the first key.
        short_key, flood_key = server.keys[1:3]
        asleep = threading.Event()
        woken = threading.Event()

        def sleep(x: torch.Tensor, hook: object) -> None:
            asleep.set()
            woken.wait(30)

        headers = {"x-api-key": short_key}
        async with aiohttp.ClientSession(
            server.url, headers=headers, connector=aiohttp.TCPConnector(limit=0)
        ) as session:
            idle = await self._short_seconds(session, short_key)
            call = server.bridge.arun_with_cache(_prompt(), names_filter=_HOOK, fwd_hooks=[(_HOOK, sleep)])
            hooked = asyncio.create_task(call)
            await asyncio.to_thread(asleep.wait, 30)
            flood = [asyncio.create_task(_complete(session, flood_key, 500)) for _ in range(self.n_flooding)]
            try:
                await _until_open(session, self.n_flooding + 1)
                busy = await self._short_seconds(session, short_key)
                assert asleep.is_set() and not hooked.done(), "the hook was not waiting"
                assert not all(each.done() for each in flood), "the flood was over"
            finally:
                woken.set()
                for each in flood:
                    each.cancel()
            await hooked
            await _until_open(session, 0)
        return {"idle_seconds": idle, "busy_seconds": busy}

    async def _short_seconds(self, session: aiohttp.ClientSession, key: str) -> float:
        times = []
        for _ in range(self.repeats):
            started = time.perf_counter()
            await _complete(session, key, 2)
            times.append(time.perf_counter() - started)
        return statistics.median(times)


def _prompt() -> torch.Tensor:
    return torch.randint(1, 300, (1, 16))


async def _complete(session: aiohttp.ClientSession, key: str, n_tokens: int) -> None:
    request = {"prompt": _prompt()[0].tolist(), "max_tokens": n_tokens, "temperature": 0, "ignore_eos": True}
    async with session.post("/v1/completions", json=request, headers={"x-api-key": key}) as response:
        assert (await response.json())["usage"]["completion_tokens"] == n_tokens


async def _until_open(session: aiohttp.ClientSession, n_requests: int) -> None:
    for _ in range(200):
        async with session.get("/metrics") as response:
            n_open = float(re.search(r"^tl_vllm:open_requests{.*} (\S+)$", await response.text(), re.MULTILINE)[1])
        if n_open == n_requests:
            return
        await asyncio.sleep(0.05)
    raise TimeoutError(f"{n_open:.0f} requests are open, and not {n_requests}.")


ROWS = {"crowd": Crowd("A short request beside a sleeping hook and a flood", 256, 21)}
