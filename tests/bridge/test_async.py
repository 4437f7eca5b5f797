"""Concurrent calls, streaming, cancelling and recording."""

import asyncio
import random

import pytest
import torch

from transformer_lens_vllm import VLLMBridge, edits

from ..support import assert_close, random_tokens, random_vector
from ..support.generation import GREEDY, PATTERN, POST, PRE, assert_rows_equal_one_pass, streamed

V = random_vector(128)


def n_steps(bridge):
    return bridge.step_counts.eager + bridge.step_counts.graph_replays


def test_concurrent_calls_are_batched_and_keep_their_own_hooks(llama):
    hooks = [[(PRE, edits.Add(V, scale))] for scale in (0.0, 0.5, 1.0, 2.0)] + [[(PRE, lambda x, hook: -x)]] * 2
    prompts = random_tokens(6, 1, 5)

    async def main():
        calls = (llama.agenerate(ids, 30, fwd_hooks=own, **GREEDY) for ids, own in zip(prompts, hooks, strict=True))
        return await asyncio.gather(*calls)

    before = n_steps(llama)
    results = asyncio.run(main())
    assert n_steps(llama) - before < 3 * 30
    for ids, own, tokens in zip(prompts, hooks, results, strict=True):
        assert torch.equal(tokens, llama.generate(ids, 30, fwd_hooks=own, **GREEDY))


def test_a_failing_hook_spares_its_neighbours_and_blocking_calls_work_in_a_running_loop(llama):
    prompt = random_tokens(1, 5)

    def fail_later(x, hook):
        if x.shape[1] == 1:
            raise ZeroDivisionError

    async def main():
        calls = [
            llama.agenerate(prompt, 20, **GREEDY),
            llama.agenerate(prompt, 20, fwd_hooks=[(PRE, fail_later)], **GREEDY),
            llama.arun_with_cache(prompt, names_filter="blocks.9.hook_z"),
            llama.arun_with_cache(prompt, fwd_hooks=[(PRE, lambda x, hook: llama(prompt))]),
        ]
        together = asyncio.gather(*calls, return_exceptions=True)
        await asyncio.sleep(0)
        return llama.generate(prompt, 20, **GREEDY), await together

    blocking, (tokens, *errors) = asyncio.run(main())
    assert torch.equal(tokens, blocking)
    for error, kind in zip(errors, (ZeroDivisionError, KeyError, RuntimeError), strict=True):
        assert isinstance(error, kind)


def test_a_call_keeps_the_hooks_of_the_block_that_made_it(llama):
    with llama.hooks(fwd_hooks=[(PRE, edits.Add(V))]):
        later, expected = llama.arun_with_cache("w5", names_filter=POST), llama("w5")
    assert_close(asyncio.run(later)[0], expected)


def test_tokens_stream_with_their_activations(llama):
    texts, names = ["w5 w6 w7", "w8"], [POST, PATTERN]
    steps = streamed(llama, texts, names, max_new_tokens=4, **GREEDY)
    tokens, cache = llama.generate(texts, 4, return_cache=True, names_filter=names, return_type="tokens", **GREEDY)
    assert sorted((step.row, step.position) for step in steps) == [(0, p) for p in range(4, 8)] + [
        (1, p) for p in range(2, 6)
    ]
    for step in steps:
        first = 2 * step.row
        column = first + step.position
        assert (step.token, step.text) == (tokens[step.row, column], " " + llama.to_string([step.token]))
        assert_close(step.activations[POST], cache[POST][step.row, column])
        assert_close(step.activations[PATTERN], cache[PATTERN][step.row, :, column, first : column + 1])


def test_cancelling_frees_the_request(llama):
    async def main():
        started = asyncio.Event()
        loop = asyncio.get_running_loop()
        announce = lambda ids, logits: (loop.call_soon_threadsafe(started.set), logits)[1]  # noqa: E731
        task = asyncio.create_task(llama.agenerate("w5", 500, logits_processors=[announce], **GREEDY))
        await started.wait()
        task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await task
        stream = llama.astream("w6", max_new_tokens=500, **GREEDY)
        await anext(stream)
        await stream.aclose()

    before = llama.step_counts.tokens
    asyncio.run(main())
    llama("w5")
    settled = llama.step_counts.tokens
    llama.generate("w5", 10, **GREEDY)
    assert llama.step_counts.tokens - settled == 2 + 9
    assert settled - before < 400


def test_a_recorder_keeps_every_request_until_it_is_cleared(llama, llama_oracle):
    with llama.record([POST, PATTERN]) as whole, llama.record(POST, pos_slice=-1) as last:
        llama(["w5 w6 w7", "w8"], padding_side="left")
        asyncio.run(llama.agenerate(["w9", "w10 w11"], 3, **GREEDY))
    llama("w5")
    assert [len(each.tokens) for each in whole.collect().values()] == [4, 2, 5, 6]
    for number, recording in whole.collect().items():
        expected = llama_oracle.run_with_cache(torch.tensor([recording.tokens]))[1]
        assert_close(recording.activations[POST], expected[POST][0])
        assert_close(recording.activations[PATTERN], expected[PATTERN][0])
        assert_close(last.collect()[number].activations[POST], expected[POST][0, -1:])
    whole.clear()
    assert whole.collect() == {} and len(last) == 4


def test_a_recorder_says_what_is_wrong_with_its_pos_slice(llama):
    with pytest.raises(ValueError, match="slice"):
        llama.record(POST, pos_slice="generated")
    with llama.record(POST, pos_slice=7), pytest.raises(IndexError, match="reply ended at 3 tokens"):
        llama.generate("w5", 1, **GREEDY)


def test_random_mixtures_under_pressure_equal_each_request_alone(tiny, llama_oracle):
    chance = random.Random(0)
    stems = random_tokens(3, 70, seed=6)
    sites = [PRE, POST, PATTERN, "blocks.0.hook_mlp_out", "blocks.2.attn.hook_z", "blocks.1.ln2.hook_normalized"]

    def random_request():
        hooked = chance.random() < 0.2
        prompt = stems[chance.randrange(3), None, : chance.randint(2, 12 if hooked else 70)]
        hooks = [(PRE, lambda x, hook: 0.9 * x)] if hooked else []
        for _ in range(chance.randrange(3)):
            positions = chance.choice([None, 1, slice(1, 40), slice(1, None, 3)])
            site, edit = chance.choice(
                [
                    (PRE, edits.Add(V, chance.choice([0.2, 0.4]), positions)),
                    ("blocks.0.hook_attn_out", edits.ProjectOut(V, positions)),
                    ("blocks.2.attn.hook_v", edits.Scale(0.5, positions)),
                ]
            )
            hooks.append((site, edit))
        absolute = not hooked and chance.random() < 0.7
        return {
            "prompt": prompt,
            "hooks": hooks,
            "names": chance.sample(sites, chance.randint(1, 2)),
            "n_new": chance.choice([0, chance.randint(1, 40)]),
            "pos_slice": chance.choice([-1, (1, None)]) if absolute else None,
            "cancel_after": chance.random() * 0.5 if chance.random() < 0.25 else None,
        }

    async def run(bridge, request):
        shared = {"names_filter": request["names"], "fwd_hooks": request["hooks"]}
        if request["n_new"]:
            call = bridge.agenerate(request["prompt"], request["n_new"], return_cache=True, **shared, **GREEDY)
        else:
            call = bridge.arun_with_cache(request["prompt"], pos_slice=request["pos_slice"], return_type=None, **shared)
        return await asyncio.wait_for(call, request["cancel_after"])

    async def main(bridge, requests):
        return await asyncio.gather(*(run(bridge, request) for request in requests), return_exceptions=True)

    requests = [random_request() for _ in range(70)]
    options = {"max_num_batched_tokens": 24, "max_num_seqs": 6, "block_size": 32, "num_gpu_blocks_override": 9}
    with VLLMBridge.from_pretrained(tiny("llama"), max_model_len=128, **options) as bridge:
        results = asyncio.run(main(bridge, requests))
        assert bridge.step_counts.recomputed_tokens > 0
    assert any(isinstance(result, TimeoutError) for result in results)
    for request, result in zip(requests, results, strict=True):
        if isinstance(result, TimeoutError) and request["cancel_after"] is not None:
            continue
        tokens, cache = result
        if request["n_new"]:
            assert_rows_equal_one_pass(llama_oracle, tokens, cache, lambda row, request=request: request["hooks"])
            logits = llama_oracle.run_with_hooks(tokens.cpu(), fwd_hooks=request["hooks"])
            assert torch.equal(
                logits[0, -request["n_new"] - 1 : -1].argmax(dim=-1), tokens.cpu()[0, -request["n_new"] :]
            )
        else:
            with llama_oracle.hooks(fwd_hooks=request["hooks"]):
                expected = llama_oracle.run_with_cache(
                    request["prompt"], pos_slice=request["pos_slice"], names_filter=request["names"]
                )[1]
            for name in cache:
                assert_close(cache[name], expected[name], what=name)
