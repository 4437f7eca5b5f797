"""A cache with no filter answers to the names that TransformerLens' does."""

import pytest

from ..support import assert_close, random_tokens

TOKENS = random_tokens(2, 5)
NAMES = ["blocks.3.hook_out", "blocks.0.ln1.hook_out", "blocks.1.attn.o.hook_out", "ln_final.hook_out"]
AROUND_MODULES = ["blocks.1.mlp.hook_in", "blocks.2.attn.q.hook_in", "blocks.0.ln1.hook_in", "ln_final.hook_in"]


def with_incl_bwd(model):
    return model.run_with_cache(TOKENS, return_type="loss", incl_bwd=True)[1].cache_dict


def with_caching_hooks(model, own=None):
    cache, forward, backward = model.get_caching_hooks(incl_bwd=True, cache=own)
    with model.hooks(forward, backward):
        model(TOKENS, return_type="loss").backward()
    return cache


@pytest.mark.parametrize(
    "fill",
    [with_incl_bwd, with_caching_hooks, lambda model: with_caching_hooks(model, {})],
    ids=["run", "hooks", "own"],
)
def test_values_and_gradients_are_found(llama, llama_oracle, fill):
    cache, expected = fill(llama), with_caching_hooks(llama_oracle)
    llama_oracle.zero_grad()
    for name in NAMES + AROUND_MODULES:
        for key in (name, f"{name}_grad"):
            assert key in cache
            assert_close(cache.get(key), expected[key], what=key)
    lacking = {name for name in expected if name in llama.hook_dict and name not in cache}
    assert lacking <= {"embed.hook_in"}


def test_a_plain_cache_says_how_to_get_what_it_lacks(llama):
    cache = llama.run_with_cache(TOKENS)[1].cache_dict
    assert cache.get("blocks.3.hook_out") is cache["blocks.3.hook_resid_post"] and "blocks.9.hook_out" not in cache
    with pytest.raises(KeyError, match="name it in the filter"):
        cache[AROUND_MODULES[0]]
