"""Edits of weights, against Hugging Face and TransformerLens."""

import asyncio
import threading

import pytest
import torch
from transformers import AutoModelForCausalLM

from transformer_lens_vllm import VLLMBridge

from ..support import (
    SMOLLM,
    assert_caches_close,
    assert_close,
    boot_oracle,
    random_tokens,
    random_vector,
    relative_error,
)
from ..support.encoding import llama_on_both_backends, through_the_wire  # noqa: F401
from ..support.weight_edits import (
    GREEDY,
    TOKENS,
    assert_direction_is_removed,
    assert_gradients_follow_an_edit,
    edit_writers,
)

POST = "blocks.3.hook_resid_post"


def assert_same_run(bridge, oracle):
    for model in (bridge, oracle):
        model.set_use_attn_result(True)
    try:
        logits, expected = oracle.run_with_cache(TOKENS)
        assert_close(bridge(TOKENS), logits)
        # Which built-in edits a call gets depends on what it looks at.
        for names in (None, lambda name: "resid" in name, lambda name: name.endswith(("hook_z", "hook_attn_out"))):
            cache = bridge.run_with_cache(TOKENS, names_filter=names)[1]
            assert_caches_close(cache, expected)
        generated = bridge.generate(TOKENS, 4, **GREEDY).cpu()
        assert torch.equal(generated[:, -4:], oracle(generated[:, :-1])[:, -4:].argmax(dim=-1))
    finally:
        bridge.set_use_attn_result(False)


def test_removing_a_direction_leaves_no_stale_prefix(llama, tiny):
    assert assert_direction_is_removed(llama, tiny("llama"), random_tokens(1, 100))


@pytest.mark.slow
@pytest.mark.download
@pytest.mark.local
def test_removing_a_direction_from_smollm():
    with VLLMBridge.from_pretrained(SMOLLM) as bridge:
        tokens = bridge.to_tokens("The keeper climbed the stairs, lit the lamp and watched the ships go by. " * 9).cpu()
        assert assert_direction_is_removed(bridge, SMOLLM, tokens)


@pytest.mark.gpu
@pytest.mark.local
@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_cuda_graphs_run_the_edited_weights(tiny, family):
    with VLLMBridge.from_pretrained(tiny(family)) as bridge:
        assert_direction_is_removed(bridge, tiny(family), random_tokens(1, 100))
        # Here GPT-2's embeddings come untied.
        oracle = boot_oracle(tiny(family))
        for model in (bridge, oracle):
            model.enable_compatibility_mode()
            model.W_E.data.mul_(1.5)
            model.blocks[1].mlp.W_out.data.neg_()
        before = bridge.step_counts
        generated = bridge.generate(TOKENS, 8, **GREEDY).cpu()
        assert bridge.step_counts.graph_replays >= before.graph_replays + 7
        assert torch.equal(generated[:, -8:], oracle(generated[:, :-1])[:, -8:].argmax(dim=-1))


def test_every_raw_weight_can_be_edited(gpt2, tiny):
    oracle = boot_oracle(tiny("gpt2"))
    names = [name for name, _ in gpt2.named_parameters()]
    assert len(names) == 4 * 16 + 4
    for seed, name in enumerate(names):
        path, _, leaf = name.rpartition(".")
        ours = getattr(gpt2.mod_dict[path], leaf)
        theirs = getattr(oracle.get_submodule(path), {"w": "weight", "b": "bias"}.get(leaf, leaf))
        change = 0.03 * random_vector(*ours.shape, seed=seed)
        ours += change.to(ours.device)
        theirs.data.add_(change)
    assert_close(gpt2.W_U, oracle.W_U)
    assert_same_run(gpt2, oracle)
    for model in (gpt2, oracle):
        model.enable_compatibility_mode()
    assert_close(gpt2.W_in, oracle.W_in)
    assert_same_run(gpt2, oracle)
    held = gpt2.W_in
    gpt2.reset_weights()
    oracle = boot_oracle(tiny("gpt2"))
    oracle.enable_compatibility_mode()
    assert_close(held, oracle.W_in)
    assert_same_run(gpt2, oracle)


def test_tied_embeddings_are_one_matrix_until_they_are_processed(gpt2, tiny):
    oracle, embedding, unembedding = boot_oracle(tiny("gpt2")), gpt2.W_E, gpt2.W_U
    for model in (gpt2, oracle):
        model.W_U.data[:, :100] *= 2
        model.W_E.data[50:150] *= -1
    assert_close(embedding, oracle.W_E)
    assert_close(unembedding, oracle.W_U)
    assert_same_run(gpt2, oracle)
    for model in (gpt2, oracle):
        model.enable_compatibility_mode()
        model.W_E.data.mul_(2)
    assert_close(gpt2.W_U, oracle.W_U)
    assert_same_run(gpt2, oracle)
    gpt2.reset_weights()
    gpt2.enable_compatibility_mode(no_processing=True)
    assert_direction_is_removed(gpt2, tiny("gpt2"), TOKENS[:1])


@pytest.mark.parametrize("off", [None, "fold_ln", "center_writing_weights", "fold_value_biases"])
def test_processed_weights_are_edited_as_they_are_seen(gpt2, tiny, off):
    oracle = boot_oracle(tiny("gpt2"))
    for model in (gpt2, oracle):
        model.enable_compatibility_mode(**{off: False} if off else {})
    # Matrices alone, then biases alone, and then both again.
    for which in (slice(0, 10, 2), slice(11, None, 2), slice(1, 8)):
        for model in (gpt2, oracle):
            edit_writers(model, which)
        assert_same_run(gpt2, oracle)


@pytest.mark.parametrize("processed", [False, True])
def test_output_biases_that_the_model_lacks_can_be_set(llama, tiny, processed):
    llama = through_the_wire(llama)
    reference = AutoModelForCausalLM.from_pretrained(tiny("llama"), dtype=torch.float32)
    layer, vectors = reference.model.layers[1], random_vector(2, 128)
    layer.self_attn.o_proj.bias, layer.mlp.down_proj.bias = map(torch.nn.Parameter, vectors)
    try:
        llama.enable_compatibility_mode(no_processing=not processed, center_unembed=False)
        llama.blocks[1].attn.b_O.data = vectors[0]
        llama.b_out[1] += vectors[1].to(llama.cfg.device)
        for names in (POST, "blocks.1.attn.o.hook_out"):
            assert_close(llama.run_with_cache(TOKENS, names_filter=names)[0], reference(TOKENS).logits)
    finally:
        llama.reset_weights()
    assert not llama.b_out.any()


def test_running_calls_keep_their_weights(llama):
    started, edited = threading.Event(), threading.Event()

    def pause(x, hook):
        started.set()
        assert edited.wait(30)

    async def main():
        options = {"return_cache": True, "names_filter": "unembed.hook_out", **GREEDY}
        expected = await llama.agenerate(TOKENS, 12, **options)
        running = asyncio.ensure_future(llama.agenerate(TOKENS, 12, fwd_hooks=[(POST, pause)], **options))
        await asyncio.to_thread(started.wait, 30)
        weights[0].neg_()
        weights[1].zero_()
        edited.set()
        # The event loop is blocked, so the first call's logits are made only after the edit.
        logits = llama(TOKENS)
        return expected, await running, logits

    weights = llama.W_U, llama.blocks[0].mlp.W_out
    expected, running, logits = asyncio.run(main())
    assert torch.equal(running[0], expected[0])
    assert_caches_close(running[1], expected[1])
    assert torch.equal(logits, llama(TOKENS))
    llama.reset_weights()
    assert relative_error(logits, llama(TOKENS)) > 1


def test_gradients_follow_an_edit_and_an_earlier_graph_raises(gpt2, tiny):
    assert_gradients_follow_an_edit(gpt2, boot_oracle(tiny("gpt2")))


def test_a_call_that_was_made_for_other_weights_is_refused(gpt2):
    gpt2.enable_compatibility_mode()
    made_before = gpt2.arun_with_cache(TOKENS)
    gpt2.blocks[0].attn.W_O.neg_()
    gpt2(TOKENS)
    with pytest.raises(RuntimeError, match="edited after this call was made"):
        asyncio.run(made_before)


def test_compatibility_mode_refuses_what_it_cannot_honour(gpt2):
    raw = gpt2.blocks[0].mlp.W_out
    gpt2.enable_compatibility_mode()
    expected = gpt2(TOKENS)
    with pytest.raises(RuntimeError, match="Read it again"):
        raw.zero_()
    for weight in (gpt2.W_U, gpt2.W_Q, gpt2.blocks[1].mlp.b_in, gpt2.b_V, gpt2.ln_final.w):
        before = weight.clone()
        with pytest.raises(NotImplementedError, match="before `enable_compatibility_mode`"):
            weight += 1
        assert torch.equal(weight, before)
    assert torch.equal(gpt2(TOKENS), expected)
    gpt2.blocks[0].mlp.W_out.zero_()
    for _ in range(2):
        with pytest.raises(RuntimeError, match="reset_weights"):
            gpt2.enable_compatibility_mode(no_processing=True)
        gpt2.enable_compatibility_mode()
        assert relative_error(gpt2(TOKENS), expected) > 0.01


def test_a_harvest_records_edits_and_never_mixes_two_models(llama, tmp_path):
    def harvest(folder):
        return llama.harvest(TOKENS.tolist(), tmp_path / folder, POST, verbose=False)

    plain = harvest("plain")[:][POST]
    llama.blocks[1].mlp.W_out.mul_(2)
    assert relative_error(harvest("edited")[:][POST], plain) > 0.01
    assert "blocks.1.mlp.W_out: edited" in (tmp_path / "edited/manifest.json").read_text()
    harvest("edited")
    llama.blocks[1].mlp.W_out.mul_(2)
    for folder in ("plain", "edited"):
        with pytest.raises(ValueError, match=r"other settings.*W_out"):
            harvest(folder)
    llama.reset_weights()
    harvest("plain")

    batches = llama.iter_activations([TOKENS[0].tolist()] * 12, POST, batch_tokens=7)
    first = next(batches)[POST]
    llama.blocks[1].mlp.W_out.mul_(2)
    for _ in range(5):
        assert_close(next(batches)[POST], first)
    llama(TOKENS)
    with pytest.raises(RuntimeError, match="mix two models"):
        next(batches)
