"""Readouts and `stop_when` beside CUDA graphs and async scheduling."""

import asyncio

import pytest
import torch

from transformer_lens_vllm import VLLMBridge, edits

from ..support import assert_close, random_tokens, random_vector
from ..support.generation import GREEDY
from ..support.gpu_engines import Steps
from ..support.readouts import POST, PRE, assert_cache_matches, assert_replies_stop_where_they_fire, every_kind, named

pytestmark = pytest.mark.gpu
KINDS = every_kind()


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_readouts_of_the_stream_leave_no_graph(bridge, llama_oracle, device):
    prompts = [random_tokens(length, seed=length).tolist() for length in (3, 11, 6)]
    hooks = [(PRE, edits.When(random_vector(128), 0.0, edits.Add(random_vector(128, seed=1), 0.3, slice(9, 50))))]
    options = {"readouts": named(KINDS), "fwd_hooks": hooks, "device": device}
    with Steps(bridge) as steps:
        prefilled = bridge.run_with_cache(prompts, **options)[1]
        generated = bridge.generate(prompts, 70, return_cache=True, **options, **GREEDY)[1]
    assert (steps.replays, steps.eager) == (72, 0)
    large = bridge.run_with_cache(random_tokens(6, 200), **options)[1]
    for cache in (prefilled, generated, large):
        assert {x.device.type for x in cache.values()} == {device}
        assert_cache_matches(KINDS, cache, llama_oracle, hooks)

    async def streamed():
        return [each async for each in bridge.astream(prompts[1], max_new_tokens=9, **options, **GREEDY)]

    rows = torch.stack([each.activations["probe"] for each in asyncio.run(streamed())])
    assert_close(rows, generated["probe"][1, 11:20])


def test_a_vector_for_each_request_leaves_no_graph(bridge, llama_oracle):
    own = edits.PerPrompt(
        [edits.When(random_vector(128), 0.0, edits.Add(x, 0.3)) for x in random_vector(16, 128, seed=1)]
    )
    hooks = [(f"blocks.{layer}.hook_resid_pre", own) for layer in range(4)]
    with Steps(bridge) as steps:
        options = {"return_cache": True, "names_filter": POST, **GREEDY}
        tokens, cache = bridge.generate(random_tokens(16, 20), 5, fwd_hooks=hooks, **options)
    assert steps.eager == 0
    with llama_oracle.hooks(fwd_hooks=hooks):
        assert_close(cache[POST], llama_oracle.run_with_cache(tokens.cpu(), names_filter=POST)[1][POST])


def test_a_reply_ends_where_it_fired_whatever_was_scheduled_ahead(bridge):
    with Steps(bridge) as steps:
        assert_replies_stop_where_they_fire(bridge, random_tokens(5, 4, seed=3), 20)
    assert steps.eager == 0


def test_probes_that_run_out_of_memory_fail_their_call_alone(tiny, llama_oracle, monkeypatch):
    def too_large(weights, rows):
        return rows.new_empty(2**50)

    tokens, options = random_tokens(2, 5), {"readouts": named(KINDS), "return_cache": True, **GREEDY}
    with VLLMBridge.from_pretrained(tiny("llama")) as own:
        with monkeypatch.context() as patch, pytest.raises(RuntimeError, match="ran out of memory"):
            patch.setattr("transformer_lens_vllm.worker.cuda_graphs.routes.affine", too_large)
            own.generate(tokens, 40, **options)
        assert_cache_matches(KINDS, own.generate(tokens, 40, **options)[1], llama_oracle, [])
