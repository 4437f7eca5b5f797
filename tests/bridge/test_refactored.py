"""Refactored attention matrices, against TransformerLens."""

import pytest
import torch

from transformer_lens_vllm import VLLMBridge, edits

from ..support import assert_caches_close, assert_close, boot_oracle, random_tokens, random_vector
from ..support.parity import assert_same_weights, perturb

TOKENS = random_tokens(2, 7)
REFACTOR = {"refactor_factored_attn_matrices": True}


@pytest.fixture(scope="module")
def refactored(tiny):
    with VLLMBridge.from_pretrained(tiny("gpt2"), block_size=32, **REFACTOR) as bridge:
        oracle = boot_oracle(tiny("gpt2"))
        oracle.enable_compatibility_mode(**REFACTOR)
        for model in (bridge, oracle):
            model.set_use_attn_result(True)
        yield bridge, oracle


def test_refactored_weights_and_activations_are_transformer_lens(refactored):
    bridge, oracle = refactored
    assert bridge.compatibility_mode
    assert_same_weights(bridge, oracle)
    (logits, cache), (expected_logits, expected) = (model.run_with_cache(TOKENS) for model in refactored)
    assert_close(logits, expected_logits)
    assert_caches_close(cache, expected)
    for role in "qkvz":
        name = f"blocks.2.attn.hook_{role}"
        assert_close(bridge.run_with_cache(TOKENS, names_filter=name)[1][name], expected[name], what=name)


@pytest.mark.parametrize("role", ["q", "k", "v", "pattern", "z", "result"])
def test_an_edit_of_a_refactored_head_does_the_same(refactored, role):
    hooks = [(f"blocks.1.attn.hook_{role}", perturb)]
    ours, expected = (model.run_with_hooks(TOKENS, fwd_hooks=hooks) - model(TOKENS) for model in refactored)
    assert_close(ours, expected, 1e-3)


def test_refactored_keys_and_values_stay_out_of_a_plain_calls_prefix(refactored):
    prompt, hooks = random_tokens(1, 70), [("blocks.1.attn.hook_v", edits.Add(random_vector(4, 32)))]
    options = {"max_new_tokens": 4, "do_sample": False, "stop_at_eos": False, "output_logits": True, "verbose": False}
    for attached in ([], hooks, []):
        with refactored[0].hooks(fwd_hooks=attached), refactored[1].hooks(fwd_hooks=attached):
            ours, expected = (torch.stack(model.generate(prompt, **options).logits) for model in refactored)
        assert_close(ours, expected)


def test_refactored_weights_cannot_be_edited_and_the_mlps_can(refactored):
    bridge, oracle = refactored
    for weight in (bridge.blocks[1].attn.W_O, bridge.blocks[1].attn.b_O):
        with pytest.raises(NotImplementedError, match="refactored"):
            weight.data += 1
    names = ["blocks.1.mlp.out.hook_out", "blocks.2.attn.hook_z"]
    try:
        bridge.blocks[1].mlp.b_out.data += 1
        with oracle.hooks([(names[0], lambda x, hook: x + 1)]):
            assert_caches_close(*(model.run_with_cache(TOKENS, names_filter=names)[1] for model in refactored))
    finally:
        bridge.reset_weights()


def test_the_gradients_of_refactored_heads_are_transformer_lens(refactored):
    options = {
        "names_filter": [f"blocks.1.attn.hook_{role}" for role in "qkvz"],
        "incl_bwd": True,
        "return_type": "loss",
    }
    ours, expected = (model.run_with_cache(TOKENS, **options)[1] for model in refactored)
    assert len(ours) == 8
    assert_caches_close(ours, expected, 1e-3)


def test_refactoring_alone_also_folds_the_value_biases(refactored, tiny):
    flags = dict.fromkeys(["fold_ln", "center_writing_weights", "center_unembed", "fold_value_biases"], False)
    bridge, oracle = refactored[0], boot_oracle(tiny("gpt2"))
    oracle.process_weights(**flags, **REFACTOR)
    try:
        bridge.process_weights(**flags, **REFACTOR)
        assert_same_weights(bridge, oracle)
        names = ["blocks.1.attn.hook_z", "blocks.1.hook_attn_out"]
        assert_caches_close(*(model.run_with_cache(TOKENS, names_filter=names)[1] for model in (bridge, oracle)))
    finally:
        bridge.enable_compatibility_mode(**REFACTOR)


def test_a_rotary_model_cannot_be_refactored_and_stays_as_it_was(llama):
    with pytest.raises(NotImplementedError, match="rotary"):
        llama.enable_compatibility_mode(**REFACTOR)
    assert not llama.compatibility_mode
