"""Tokens: TransformerLens' rules, and the ids that really run."""

import asyncio

import pytest
import torch

from transformer_lens_vllm import VLLMBridge

from .support import assert_close, boot_oracle

CHAT = [{"role": "user", "content": "w7 w8"}]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["gpt2-small", "pythia-70m"])
def test_short_names_tokens_and_config_are_transformer_lens(name):
    oracle, texts = boot_oracle(name), ["Hello there, world", " hi"]
    with VLLMBridge.from_pretrained(name) as bridge:
        for options in ({}, {"prepend_bos": True}, {"prepend_bos": False}, {"padding_side": "left"}):
            assert torch.equal(bridge.to_tokens(texts, **options).cpu(), oracle.to_tokens(texts, **options))
            assert bridge.to_str_tokens(texts, **options) == oracle.to_str_tokens(texts, **options)
        tokens = oracle.to_tokens(texts)
        assert bridge.to_string(tokens) == oracle.to_string(tokens)
        assert bridge.to_string(tokens[0, 1]) == oracle.to_string(tokens[0, 1])
        assert bridge.to_str_tokens(tokens[0]) == oracle.to_str_tokens(tokens[0])
        assert bridge.to_single_token(" the") == oracle.to_single_token(" the")
        assert bridge.get_token_position(" there", texts[0]) == oracle.get_token_position(" there", texts[0])
        assert vars(bridge.cfg).keys() >= {"n_layers", "d_head"}
        for key in "n_layers n_heads d_model d_head d_mlp d_vocab n_ctx dtype default_prepend_bos model_name".split():
            assert getattr(bridge.cfg, key) == getattr(oracle.cfg, key), key


@pytest.mark.parametrize(
    ("prompt", "prepend_bos", "ids"),
    [
        ("w7 w8", None, [0, 7, 8]),
        ("w7 w8", False, [7, 8]),
        ("<s> w7", True, [0, 7]),
        (CHAT, None, [0, 2, 7, 8, 3]),
        (CHAT, True, [0, 2, 7, 8, 3]),
    ],
)
def test_every_entry_point_runs_the_ids_that_to_tokens_shows(llama, llama_oracle, prompt, prepend_bos, ids):
    options = {"prepend_bos": prepend_bos}
    generation = {"max_new_tokens": 1, "return_type": "tokens", **options}
    assert llama.to_tokens(prompt, **options).tolist() == [ids]
    assert len(llama.to_str_tokens(prompt, **options)) == len(ids)

    async def awaited():
        await llama.arun_with_cache(prompt, **options)
        await llama.agenerate(prompt, **generation)
        assert len([step async for step in llama.astream(prompt, max_new_tokens=1, **options)]) == 1

    with llama.record("hook_embed") as recorder:
        llama(prompt, **options)
        llama.run_with_cache(prompt, **options)
        llama.run_with_hooks(prompt, **options)
        llama.generate(prompt, **generation)
        asyncio.run(awaited())
    assert len(recorder) == 7
    for recording in recorder.collect().values():
        assert_close(recording.activations["hook_embed"][: len(ids)], llama_oracle.W_E[ids])


def test_token_helpers_refuse_what_is_not_there(llama):
    with pytest.raises(AssertionError, match="2 tokens"):
        llama.to_single_token("w5 w6")
    with pytest.raises(AssertionError, match="does not occur"):
        llama.get_token_position("w9", "w5 w6")
    assert llama.get_token_position("w5", "w5 w6 w5", mode="last") == 3
