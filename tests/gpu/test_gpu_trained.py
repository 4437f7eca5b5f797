"""Trained weights on a GPU, with every default. They have large values, which random ones lack."""

import pytest
import torch

from transformer_lens_vllm import VLLMBridge, edits

from ..support import boot_oracle, relative_error

NAME = "EleutherAI/pythia-14m"
TEXTS = ["When Mary and John went to the store, John gave a drink to", "The capital of France is"]

pytestmark = [pytest.mark.gpu, pytest.mark.slow, pytest.mark.download(NAME)]


@pytest.fixture(scope="module", params=[1, 2], ids=["one-rank", "tp2"])
def bridge(request, ranks):
    with VLLMBridge.from_pretrained(NAME, tensor_parallel_size=request.param) as booted:
        yield booted


@pytest.fixture(scope="module")
def oracle():
    return boot_oracle(NAME)


def assert_cache_matches(cache, expected):
    """Its attention scores are in the thousands, so float32 leaves a pattern three digits."""
    errors = {name: relative_error(cache[name], expected[name]) for name in cache}
    worst = max(errors, key=errors.get)
    print(f"the worst of {len(errors)} hooks is {worst}: {errors[worst]:.2g}")
    assert errors[worst] < 2e-3, worst


@pytest.mark.parametrize("names_filter", [None, lambda name: "resid" in name], ids=["eager", "graph"])
def test_the_cache_is_transformer_lens(bridge, oracle, names_filter):
    for text in TEXTS:
        logits, cache = bridge.run_with_cache(text, names_filter=names_filter)
        expected_logits, expected = oracle.run_with_cache(text)
        assert_cache_matches({"logits": logits, **cache}, {"logits": expected_logits} | {n: expected[n] for n in cache})


def test_steered_generation_is_transformer_lens(bridge, oracle):
    site, tokens = "blocks.2.hook_resid_post", oracle.to_tokens(TEXTS[0])
    love, hate = (oracle.run_with_cache(text)[1][site][0, -1] for text in ("I love", "I hate"))
    hooks, options = [(site, edits.Add(love - hate))], {"do_sample": False, "stop_at_eos": False, "verbose": False}
    before = bridge.step_counts
    ours, cache = bridge.generate(
        tokens, 20, fwd_hooks=hooks, return_cache=True, names_filter=lambda name: "resid" in name, **options
    )
    assert bridge.step_counts.eager == before.eager
    with oracle.hooks(fwd_hooks=hooks):
        expected = oracle.generate(tokens, 20, **options)
        assert_cache_matches(cache, oracle.run_with_cache(expected)[1])
    assert torch.equal(ours.cpu(), expected)
    assert not torch.equal(expected, oracle.generate(tokens, 20, **options))
