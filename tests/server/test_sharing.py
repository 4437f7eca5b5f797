"""No user of a server stalls another. These judge the order of events, and the benchmark judges the times."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

import httpx
import pytest
import torch

from transformer_lens_vllm import VLLMBridge

from ..support import assert_close, random_tokens
from ..support.generation import GREEDY
from ..support.serving import running_server, wait_until

pytestmark = pytest.mark.slow
PRE, Z, POST = "blocks.1.hook_resid_pre", "blocks.2.attn.hook_z", "blocks.3.hook_resid_post"
TOKENS = random_tokens(2, 6)
# A capture of 777 rows is allocated only once the server has been asked for a capture of 778.
SLOW_ALLOCATION = """
import threading
from transformer_lens_vllm.engine.job import Allocator
allocate, released = Allocator.allocate, threading.Event()
def allocate_slowly(self, job):
    rows = [each.n_rows for each in job.outputs]
    if 777 in rows:
        print("allocating", flush=True)
        assert released.wait(60)
    if 778 in rows:
        released.set()
    allocate(self, job)
Allocator.allocate = allocate_slowly
"""


@pytest.fixture(scope="module")
def server(tiny):
    keys = [flag for key in ("one", "two", "three") for flag in ("--api-key", key)]
    with running_server(tiny("llama"), *keys, "--vllm", "max_num_seqs=16", before=SLOW_ALLOCATION) as server:
        yield server


@pytest.fixture(scope="module")
def bridges(server):
    with ExitStack() as cleanup:
        yield [cleanup.enter_context(VLLMBridge.connect(server.url, key)) for key in ("one", "two", "three")]


def post(server, key, n_tokens, **options):
    request = {"prompt": [5, 6], "max_tokens": n_tokens, "ignore_eos": True, **options}
    return httpx.stream("POST", f"{server.url}/v1/completions", json=request, headers={"x-api-key": key}, timeout=60)


@contextmanager
def flood(server, n_requests=40):
    """The second key sends more long requests than the engine has room for."""
    with ExitStack() as streams:
        for _ in range(n_requests):
            streams.enter_context(post(server, "two", 500, stream=True))
        yield
    server.wait_until_idle()


def from_another_thread(work):
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(work).result(20)


def test_a_short_request_ends_while_one_key_is_in_a_hook_and_another_floods(server, bridges, llama_oracle):
    def sleep(x, hook):
        n_finished = server.metric("vllm:request_success_total")
        with post(server, "three", 2) as reply:
            assert reply.status_code == 200
        # In the order of arrival, 24 of the flood would have ended first.
        assert server.metric("vllm:request_success_total") - n_finished <= 13
        assert server.metric("vllm:num_requests_running") <= 12
        return x * 2

    with flood(server):
        logits = bridges[0](TOKENS, fwd_hooks=[(PRE, sleep)])
    assert_close(logits, llama_oracle.run_with_hooks(TOKENS, [(PRE, lambda x, hook: x * 2)]))


def test_passes_that_wait_for_hooks_interleave_and_each_hook_runs_once(bridges, llama_oracle):
    """The first began on an idle server, so it held the engine until the second came."""
    calls, inner = [], []

    def hooks_of(level, nests):
        def scale(x, hook):
            calls.append((level, hook.name))
            if nests and hook.name == Z and level < 2:
                inner.append(from_another_thread(lambda: run(level + 1)))
            return x * (level + 1.5)

        return [(name, scale) for name in (PRE, Z, POST)]

    def run(level):
        return bridges[level](random_tokens(2, 6 + level), fwd_hooks=hooks_of(level, True))

    outer = run(0)
    assert [level for level, _ in calls] == [0, 0, 1, 1, 2, 2, 2, 1, 0]
    for level, logits in enumerate([outer, *reversed(inner)]):
        assert_close(logits, llama_oracle.run_with_hooks(random_tokens(2, 6 + level), hooks_of(level, False)))


def test_on_an_idle_server_a_hook_that_changes_nothing_changes_no_bit(bridges):
    assert torch.equal(bridges[0](TOKENS, fwd_hooks=[(Z, lambda x, hook: x.clone())]), bridges[0](TOKENS))


def test_a_pass_that_fails_while_it_is_set_aside_leaves_nothing(server, bridges, llama_oracle):
    def fail(x, hook):
        raise KeyError("mine")

    with flood(server, 1), pytest.raises(KeyError, match="mine"):
        bridges[0](TOKENS, fwd_hooks=[(Z, fail)])
    assert_close(bridges[0](TOKENS), llama_oracle(TOKENS))


def test_a_generations_hook_is_charged_only_while_others_wait(bridges, llama_oracle):
    results = []

    def slow(x, hook):
        if x.shape[1] > 1:
            threading.Event().wait(1.5)

    def waits_for_another(x, hook):
        results.append(from_another_thread(lambda: bridges[1](TOKENS)))

    expected = bridges[0].generate(TOKENS, 3, **GREEDY)
    assert torch.equal(bridges[0].generate(TOKENS, 3, fwd_hooks=[(PRE, slow)], **GREEDY), expected)
    with pytest.raises(TimeoutError, match="--hook-budget"):
        bridges[0].generate(TOKENS, 3, fwd_hooks=[(PRE, waits_for_another)], **GREEDY)
    assert_close(results[0], llama_oracle(TOKENS))
    assert torch.equal(bridges[0].generate(TOKENS, 3, **GREEDY), expected)


def test_a_slow_submission_holds_up_no_other(server, bridges):
    def capture(bridge, n_rows):
        return bridge.arun_with_cache(random_tokens(n_rows, 1), names_filter=PRE, return_type=None)

    async def both():
        slow = asyncio.ensure_future(capture(bridges[0], 777))
        await asyncio.to_thread(wait_until, lambda: "allocating" in server.log)
        return await asyncio.wait_for(capture(bridges[1], 778), 30), await slow

    assert [len(cache[PRE]) for _, cache in asyncio.run(both())] == [778, 777]
