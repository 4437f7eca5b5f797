"""Whose calls a `with bridge.hooks(...)` block reaches."""

import asyncio
import contextvars
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from transformer_lens_vllm import edits, patching

from ..support import assert_close, random_tokens, random_vector

PRE, POST = "blocks.1.hook_resid_pre", "blocks.3.hook_resid_post"
TOKENS = random_tokens(1, 3)
A, B = ([(PRE, edits.Add(random_vector(128, seed=seed)))] for seed in (1, 2))


def sweep(model):
    cache = {f"blocks.{layer}.hook_mlp_out": random_vector(1, 3, 128) for layer in range(4)}
    return patching.get_act_patch_mlp_out(model, TOKENS, cache, lambda logits: logits[0, -1, 9])


CALLS = {
    "forward": lambda bridge: bridge(TOKENS),
    "run_with_hooks": lambda bridge: bridge.run_with_hooks(TOKENS, fwd_hooks=[(POST, edits.Scale(0.5))]),
    "iter_activations": lambda bridge: next(bridge.iter_activations(TOKENS.tolist(), POST))[POST],
    "sweep": sweep,
}


def alone(bridge, call, hooks):
    with bridge.hooks(hooks):
        return call(bridge)


@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
def test_a_block_belongs_to_its_task_and_to_those_made_inside_it(llama, call):
    async def run():
        return call(llama)

    async def in_block(hooks, meeting):
        with llama.hooks(hooks):
            await meeting.wait()
            results = call(llama), await asyncio.create_task(run()), await asyncio.to_thread(call, llama)
            await meeting.wait()
        return results

    async def outside(meeting):
        await meeting.wait()
        result = call(llama)
        llama.reset_hooks()
        await meeting.wait()
        return [result]

    async def main():
        meeting = asyncio.Barrier(3)
        return await asyncio.gather(outside(meeting), in_block(A, meeting), in_block(B, meeting))

    for hooks, results in zip([[], A, B], asyncio.run(main()), strict=True):
        for result in results:
            assert_close(result, alone(llama, call, hooks))


@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
def test_a_thread_gets_its_own_block_and_without_one_is_refused(llama, call):
    plain, with_a, with_b = (alone(llama, call, hooks) for hooks in ([], A, B))
    with ThreadPoolExecutor(1) as pool, llama.hooks(A):
        assert_close(pool.submit(alone, llama, call, B).result(), with_b)
        assert_close(pool.submit(alone, llama, call, []).result(), plain)
        for _ in range(2):
            with pytest.raises(RuntimeError, match=r"Another thread.*`with bridge.hooks\(\):`"):
                pool.submit(call, llama).result()
        assert_close(pool.submit(contextvars.copy_context().run, call, llama).result(), with_a)
        assert_close(call(llama), with_a)


def test_another_threads_block_refuses_only_the_calls_that_it_could_change(llama):
    x, seen = random_vector(1, 3, 128), []
    with ThreadPoolExecutor(1) as pool:
        with llama.hooks(bwd_hooks=[(PRE, lambda gradient, hook: None)]), pytest.raises(RuntimeError, match="Another"):
            pool.submit(llama, TOKENS).result()
        with llama.hooks([("ln_final.hook_scale", lambda scale, hook: seen.append(scale))]):
            for call in (llama.ln_final, llama.ln_final.hook_scale, lambda _: llama.generate(TOKENS, 1)):
                with pytest.raises(RuntimeError, match="Another thread"):
                    pool.submit(call, x).result()
            assert_close(pool.submit(llama.unembed, x).result(), llama.unembed(x))
        with llama.hooks():
            assert_close(pool.submit(llama, TOKENS).result(), llama(TOKENS))
    assert not seen


def test_threads_that_open_and_leave_blocks_at_once_keep_their_own(llama, llama_oracle):
    meeting = threading.Barrier(4, timeout=60)

    def work(hooks):
        meeting.wait()
        return [alone(llama, CALLS["forward"], hooks) for _ in range(10)]

    with ThreadPoolExecutor(4) as pool:
        for hooks, results in zip([A, B] * 2, pool.map(work, [A, B] * 2), strict=True):
            for result in results:
                assert_close(result, llama_oracle.run_with_hooks(TOKENS, fwd_hooks=hooks))
    assert not llama.list_hooks()


def test_hooks_that_outlast_their_block_and_recorders_are_the_whole_bridges(llama, llama_oracle):
    async def attach():
        with llama.hooks(A, reset_hooks_end=False):
            llama.add_hook(*B[0])

    asyncio.run(attach())
    with ThreadPoolExecutor(1) as pool, llama.record(POST) as recorder:
        logits = pool.submit(alone, llama, CALLS["forward"], []).result()
    assert_close(logits, llama_oracle.run_with_hooks(TOKENS, fwd_hooks=A + B))
    assert len(recorder) == 1


def test_a_block_around_an_older_event_loop_and_a_reset_inside_it(llama, llama_oracle):
    async def run():
        return llama(TOKENS)

    with asyncio.Runner() as runner, llama.hooks(A):
        assert_close(runner.run(run()), llama_oracle.run_with_hooks(TOKENS, fwd_hooks=A))
        assert len(llama.list_hooks()[PRE]) == len(llama.hook_dict[PRE].fwd_hooks) == 1
        llama.reset_hooks()
        assert_close(runner.run(run()), llama_oracle(TOKENS))
