"""run_with_cache: inputs, slices, outputs, and rows that must land in the right place."""

import copy

import pytest
import torch
from transformer_lens import ActivationCache

from transformer_lens_vllm import VLLMBridge

from ..support import D_VOCAB, assert_caches_close, assert_close, boot_oracle, random_tokens
from ..support.steps import tokens_run

POST = "blocks.3.hook_resid_post"
PATTERN = "blocks.1.attn.hook_pattern"
TEXTS = ["w5 w6 w7 w8 w9 w10", "w11", "w12 w13 w14"]


@pytest.fixture(scope="module")
def cramped(tiny):
    with VLLMBridge.from_pretrained(tiny("llama"), max_num_batched_tokens=32, max_num_seqs=8, block_size=32) as bridge:
        yield bridge


def alone(oracle, ids, name=POST):
    return oracle.run_with_cache(torch.as_tensor(ids)[None], names_filter=name)[1][name][0]


def test_a_cached_prompt_is_captured_whole_and_its_last_token_reuses_the_cache(llama, llama_oracle):
    tokens = random_tokens(1, 300, seed=1)
    expected = alone(llama_oracle, tokens[0])
    for _ in range(2):
        assert_close(llama.run_with_cache(tokens, names_filter=POST, return_type=None)[1][POST][0], expected)
    (_, cache), n_run = tokens_run(
        llama, lambda: llama.run_with_cache(tokens, names_filter=POST, pos_slice=-1, return_type=None)
    )
    assert n_run == 300 % 32
    assert_close(cache[POST][0], expected[-1:])


def test_a_tuple_of_positions_is_no_range(llama, llama_oracle):
    tokens = random_tokens(2, 6)
    assert_close(llama(tokens, positions=[(1, 4)] * 2), llama_oracle(tokens)[:, [1, 4]])


def test_each_prompt_is_read_at_its_own_positions_and_reuses_only_the_prefix_before_them(llama, llama_oracle):
    tokens = random_tokens(2, 200, seed=2)
    llama(tokens)
    (logits, cache), n_run = tokens_run(
        llama,
        lambda: llama.run_with_cache(
            tokens, names_filter="ln_final.hook_out", positions=[[150, 70, -1], -1], logit_tokens=[9, 4]
        ),
    )
    assert n_run == (200 - 64) + (200 - 192)
    expected_logits, expected = llama_oracle.run_with_cache(tokens, names_filter="ln_final.hook_out")
    assert cache.attention_mask.tolist() == [[1, 1, 1], [1, 0, 0]]
    assert_close(cache["ln_final.hook_out"][0], expected["ln_final.hook_out"][0, [150, 70, -1]])
    assert_close(logits[0], expected_logits[0, [150, 70, -1]][:, [9, 4]])
    assert_close(logits[1, 0], expected_logits[1, -1, [9, 4]])


def test_the_last_token_of_a_chunked_prompt(cramped, llama_oracle):
    prompts = [random_tokens(length, seed=length).tolist() for length in (33, 100)]
    cache = cramped.run_with_cache(prompts, names_filter=[POST, PATTERN], pos_slice=-1, return_type=None)[1]
    assert cache[POST].shape == (2, 1, 128)
    for row, ids in enumerate(prompts):
        assert_close(cache[POST][row], alone(llama_oracle, ids)[-1:])
        assert_close(cache[PATTERN][row, :, :, : len(ids)], alone(llama_oracle, ids, PATTERN)[:, -1:])


def test_result_i_belongs_to_prompt_i(cramped, llama_oracle):
    prompts = [random_tokens(length, seed=length).tolist() for length in range(1, 41)]
    expected = [alone(llama_oracle, ids) for ids in prompts]
    for device in (None, "cpu"):
        cache = cramped.run_with_cache(prompts, names_filter=POST, return_type=None, device=device)[1]
        for row, ids in enumerate(prompts):
            assert_close(cache[POST][row, : len(ids)], expected[row])
            assert not cache[POST][row, len(ids) :].any()


@pytest.mark.parametrize("side", ["left", "right"])
def test_a_short_prompt_beside_a_long_one_is_as_it_is_alone(llama, llama_oracle, side):
    assert llama.tokenizer.pad_token_id == llama.tokenizer.bos_token_id
    logits, cache = llama.run_with_cache(TEXTS, padding_side=side)
    assert type(cache) is ActivationCache
    assert torch.equal(cache.input_ids.cpu(), llama_oracle.to_tokens(TEXTS, padding_side=side))
    for row, text in enumerate(TEXTS):
        expected_logits, expected = llama_oracle.run_with_cache(text)
        real = cache.attention_mask[row].bool()
        assert real.sum() == expected_logits.shape[1]
        assert_close(logits[row, real], expected_logits[0])
        assert not logits[row, ~real].any()
        for name, value in cache.items():
            value = value[row]
            if name.endswith(("pattern", "scores")):
                assert_close(value[:, real][..., real], expected[name][0], what=name)
                assert not value[:, ~real].any()
            else:
                assert_close(value[real], expected[name][0], what=name)
                assert (value[~real] == float(name.endswith("scale"))).all()


@pytest.mark.parametrize("pos_slice", [-1, 0, (1, None), slice(None, None, 2), [1, 0, 1], torch.tensor([-1, 0])])
def test_pos_slice_counts_from_each_prompts_own_ends(llama, llama_oracle, pos_slice):
    names = [POST, PATTERN, "unembed.hook_out"]
    logits, cache = llama.run_with_cache(TEXTS, names_filter=names, pos_slice=pos_slice)
    assert logits.shape == (3, 7, D_VOCAB)
    for row, text in enumerate(TEXTS):
        expected = llama_oracle.run_with_cache(text, names_filter=names, pos_slice=pos_slice)[1]
        count, n_keys = expected[PATTERN].shape[2:]
        assert cache.attention_mask[row].sum() == count
        assert_close(cache[PATTERN][row, :, :count, :n_keys], expected[PATTERN][0])
        for name in (POST, "unembed.hook_out"):
            assert_close(cache[name][row, :count], expected[name][0])


@pytest.mark.parametrize("side", ["left", "right"])
def test_masks_and_losses(llama, llama_oracle, side):
    expected = llama_oracle(TEXTS, return_type="loss", loss_per_token=True, padding_side=side)
    assert_close(llama(TEXTS, return_type="loss", loss_per_token=True, padding_side=side), expected)
    logits, loss = llama(TEXTS, return_type="both", padding_side=side)
    assert_close(loss, llama_oracle(TEXTS, return_type="loss", padding_side=side))
    tokens = llama.to_tokens(TEXTS, padding_side=side)
    mask = llama.run_with_cache(TEXTS, padding_side=side, names_filter=POST)[1].attention_mask
    assert_close(llama(tokens, attention_mask=mask), logits)
    assert_close(llama(tokens, padding_side=side), logits)
    assert_close(llama(tokens, return_type="loss", attention_mask=mask), loss)
    # With neither, a tensor runs exactly as it is.
    assert_close(llama(tokens), llama_oracle(tokens.cpu()))


def test_filters_and_shapes_of_the_result(llama):
    output, cache = llama.run_with_cache("w5 w6", names_filter=lambda name: "resid_p" in name, return_type=None)
    assert output is None
    assert list(cache) == [f"blocks.{layer}.hook_resid_{end}" for layer in range(4) for end in ("pre", "post")]
    assert cache["blocks.3.hook_out"] is cache["resid_post", -1]
    cache = llama.run_with_cache("w5 w6", remove_batch_dim=True, device="cpu")[1]
    assert (cache[POST].shape, cache[PATTERN].shape, cache[POST].device.type) == ((3, 128), (4, 3, 3), "cpu")
    plain = llama.run_with_cache([0, 5, 6], return_cache_object=False, names_filter=POST)[1]
    assert isinstance(plain, dict)
    assert_close(plain[POST][0], cache[POST])


@pytest.mark.parametrize("layer", [0, 2, 4, -1])
def test_stop_at_layer(llama, llama_oracle, layer):
    tokens = random_tokens(2, 5)
    stream, cache = llama.run_with_cache(tokens, stop_at_layer=layer)
    assert_close(stream, llama_oracle(tokens, stop_at_layer=layer))
    assert list(cache)[-1] == (f"blocks.{(layer - 1) % 4}.hook_resid_post" if layer else "hook_embed")
    assert_caches_close(cache, llama_oracle.run_with_cache(tokens)[1])


def test_early_exit_skips_upper_layers_and_its_blocks_serve_no_deeper_request(llama, llama_oracle):
    # More tokens than a CUDA graph holds, and a prefix that no other test has left in the cache.
    tokens, low = random_tokens(6, 200, seed=1200), "blocks.0.hook_resid_post"
    expected_logits, expected = llama_oracle.run_with_cache(tokens)
    before = llama.step_counts.early_exits
    assert_close(llama.run_with_cache(tokens, names_filter=low, return_type=None)[1][low], expected[low])
    assert llama.step_counts.early_exits > before
    for name, n_expected in [(low, 1200), (low, 6 * 8), ("blocks.2.hook_mlp_out", 1200), (POST, 1200)]:
        (_, cache), n_run = tokens_run(
            llama, lambda name=name: llama.run_with_cache(tokens, names_filter=name, pos_slice=-1, return_type=None)
        )
        assert n_run == n_expected
        assert_close(cache[name], expected[name][:, -1:])
    assert_close(llama(tokens, positions=[-1] * 6), expected_logits[:, -1:])


@pytest.mark.parametrize("family", ["llama", "gpt2", "gpt_neox"])
def test_nothing_is_overwritten_later_and_the_stream_adds_up(tiny, family):
    name = tiny(family)
    tokens = random_tokens(2, 12)
    with VLLMBridge.from_pretrained(name) as bridge:
        cache = bridge.run_with_cache(tokens, names_filter=lambda name: True)[1]
    expected = boot_oracle(name).run_with_cache(tokens)[1]
    assert_caches_close(cache, expected)
    for layer in range(bridge.cfg.n_layers):
        parts = cache["resid_pre", layer] + cache["attn_out", layer] + cache["mlp_out", layer]
        assert_close(parts, cache["resid_post", layer], 1e-6)
        if layer:
            assert torch.equal(cache["resid_pre", layer], cache["resid_post", layer - 1])
            assert cache["resid_pre", layer].data_ptr() != cache["resid_post", layer - 1].data_ptr()


def test_a_prompt_of_exactly_the_context_length(gpt2, tiny):
    tokens = random_tokens(1, 128)
    assert gpt2.cfg.n_ctx == 128
    logits, cache = gpt2.run_with_cache(tokens)
    grown, grown_cache = gpt2.generate(
        tokens[:, :125], max_new_tokens=3, stop_at_eos=False, return_cache=True, names_filter=POST
    )
    assert_close(grown_cache[POST], gpt2.run_with_cache(grown)[1][POST])
    assert gpt2.to_tokens("w5 " * 200).shape == (1, 128)
    expected_logits, expected = boot_oracle(tiny("gpt2")).run_with_cache(tokens)
    assert_close(logits, expected_logits)
    assert_caches_close(cache, expected)


BAD_CALLS = {
    "misspelt name": ({"names_filter": "blocks.1.hook_resid_pots"}, KeyError, "blocks.1.hook_resid_post"),
    "layer 99": ({"names_filter": ["blocks.99.hook_resid_pre"]}, KeyError, "0 to 3.*hook_resid_pre"),
    "empty filter": ({"names_filter": lambda name: False}, KeyError, "matches no hook.*hook_resid_post"),
    "absent hook": ({"names_filter": "hook_pos_embed"}, KeyError, "no learned position"),
    "hook that is off": ({"names_filter": "blocks.0.attn.hook_result"}, KeyError, "set_use_attn_result"),
    "no prompts": ({"input": []}, ValueError, "empty"),
    "empty prompt": ({"input": ["w5", ""], "prepend_bos": False}, ValueError, "Prompt 1 has no tokens"),
    "id too large": ({"input": [[1], [2, D_VOCAB]]}, ValueError, f"Prompt 1 holds id {D_VOCAB}"),
    "negative id": ({"input": torch.tensor([[1, -1]])}, ValueError, "Prompt 0 holds id -1"),
    "floats": ({"input": torch.ones(1, 3)}, TypeError, "integer"),
    "too long": ({"input": ["w5", "w5 " * 600]}, ValueError, "Prompt 1 has 601 tokens.*512.*truncate"),
    "too large": (
        {"input": torch.ones(4000, 512, dtype=torch.long), "return_type": None, "device": "cpu"},
        MemoryError,
        "GiB.*names_filter",
    ),
    "position outside": ({"input": TEXTS, "pos_slice": 3}, IndexError, "prompt 1 has 2 tokens"),
    "empty mask": ({"input": [[1, 2, 3]], "attention_mask": torch.tensor([[0, 0, 0]])}, ValueError, "no tokens"),
    "batch axis": ({"input": TEXTS, "remove_batch_dim": True}, ValueError, "one prompt"),
    "return type": ({"return_type": "logit"}, ValueError, "return_type"),
    "unknown keyword": ({"name_filter": POST}, TypeError, "name_filter"),
    "gradients": ({"incl_bwd": True}, ValueError, "return_type='loss'"),
    "start_at_layer": ({"start_at_layer": 1}, ValueError, "residual stream"),
    "beyond the stop": ({"names_filter": POST, "stop_at_layer": 2}, ValueError, "stop_at_layer"),
    "fractional stop": ({"stop_at_layer": 2.5}, TypeError, "whole number"),
    "no logit tokens": ({"logit_tokens": []}, ValueError, "at least one"),
    "bos for ids": ({"input": [5, 6], "prepend_bos": True}, ValueError, "as given"),
}


@pytest.mark.parametrize(("arguments", "error", "message"), BAD_CALLS.values(), ids=BAD_CALLS)
def test_bad_input_says_what_to_do_and_loses_nothing(llama, llama_oracle, arguments, error, message):
    with pytest.raises(error, match=message):
        llama.run_with_cache(**{"input": "w5 w6", **arguments})
    assert_close(llama("w5 w6"), llama_oracle("w5 w6"))


def test_a_caches_tensors_can_be_saved_and_loaded(llama, tmp_path):
    cache = llama.run_with_cache(TEXTS, names_filter=POST, device="cpu")[1]
    torch.save(cache.cache_dict, tmp_path / "cache.pt")
    assert torch.equal(torch.load(tmp_path / "cache.pt")[POST], cache[POST])
    with pytest.raises(TypeError, match="cache_dict"):
        torch.save(cache, tmp_path / "whole.pt")


def test_a_cache_can_be_copied_and_a_bridge_cannot(llama):
    cache = llama.run_with_cache(TEXTS, names_filter=POST)[1]
    twin = copy.deepcopy(cache)
    assert twin.model is llama and torch.equal(twin[POST], cache[POST])
    assert twin[POST].data_ptr() != cache[POST].data_ptr()
    with pytest.raises(TypeError, match="from_pretrained"):
        copy.deepcopy(llama)


def test_a_long_call_shows_a_progress_bar(llama, capsys, monkeypatch):
    monkeypatch.setattr("transformer_lens_vllm.lens.jobs.call._SECONDS_BEFORE_PROGRESS_BAR", 0.0)
    llama(TEXTS)
    assert "/3" in capsys.readouterr().err
