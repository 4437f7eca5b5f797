"""Edits on the bridge, against the same edits and their hand-written equivalents on TransformerLens."""

import pytest
import torch

from transformer_lens_vllm import edits
from transformer_lens_vllm.authoring.tiny import save_tiny

from .families import CONFIGS, boot
from .support import assert_close, random_tokens, random_vector

PRE, POST = "blocks.1.hook_resid_pre", "blocks.3.hook_resid_post"
V = random_vector(128)


def written_out(d_model):
    """Each edit, and a hook that does the same without our code."""
    v = random_vector(d_model)
    unit = v / v.norm()

    def at(positions, change):
        def hook(x, hook):
            x[:, positions] = change(x[:, positions])

        return hook

    everywhere = slice(None)
    return {
        "add": (edits.Add(v, 0.5), at(everywhere, lambda x: x + 0.5 * v)),
        "norm match": (
            edits.Add(v, 0.3, norm_match=True),
            at(everywhere, lambda x: x + 0.3 * x.norm(dim=-1, keepdim=True) * unit),
        ),
        "set": (edits.Set(v, positions=[1, 3]), at([1, 3], lambda x: v.expand_as(x))),
        "scale": (edits.Scale(0.5, positions=slice(2, None)), at(slice(2, None), lambda x: 0.5 * x)),
        "project out": (edits.ProjectOut(v), at(everywhere, lambda x: x - (x @ unit)[..., None] * unit)),
    }


@pytest.mark.parametrize("kind", written_out(128))
@pytest.mark.parametrize(
    "role", ["hook_resid_pre", "hook_attn_out", "hook_resid_mid", "hook_mlp_out", "hook_resid_post"]
)
def test_each_edit_on_the_stream(llama, llama_oracle, kind, role):
    (edit, by_hand), site, tokens = written_out(128)[kind], f"blocks.1.{role}", random_tokens(2, 6)
    with llama_oracle.hooks(fwd_hooks=[(site, by_hand)]):
        expected_logits, expected = llama_oracle.run_with_cache(tokens, names_filter=POST)
    logits, cache = llama.run_with_cache(tokens, names_filter=[site, POST], fwd_hooks=[(site, edit)])
    assert_close(logits, expected_logits)
    assert_close(cache[POST], expected[POST])
    unedited = llama_oracle.run_with_cache(tokens, names_filter=site)[1][site]
    assert_close(cache[site], edit(unedited))
    by_hand(unedited, None)
    assert_close(cache[site], unedited)


def test_edits_at_every_hook_equal_the_same_edit_as_a_python_hook(llama):
    tokens, setters = random_tokens(2, 6), (llama.set_use_attn_result, llama.set_use_split_qkv_input)
    for setter in setters:
        setter(True)
    try:
        plain, cache = llama.run_with_cache(
            tokens, names_filter=lambda name: not name.startswith(("blocks.0", "blocks.2", "blocks.3"))
        )
        for name, x in cache.items():
            by_position = x[:, :, [1, -1]] if name.endswith(("pattern", "scores")) else x[:, [1, -1]]
            factors = 1 + 0.3 * random_vector(*by_position.shape).tanh()
            edit = edits.Scale(factors, positions=[1, -1])
            logits = llama(tokens, fwd_hooks=[(name, edit)])
            assert_close(logits, llama(tokens, fwd_hooks=[(name, lambda x, hook, edit=edit: edit(x, hook))]), what=name)
            assert not torch.allclose(logits, plain, atol=1e-4), name
    finally:
        for setter in setters:
            setter(False)


def test_edits_compose_in_order_with_each_other_and_with_python_hooks(llama, llama_oracle):
    tokens = random_tokens(3, 6)
    per_prompt = edits.PerPrompt([edits.Scale(2.0), None, edits.Set(V, positions=-1)])
    chain = [(PRE, edits.Add(V)), (PRE, per_prompt), (PRE, edits.ProjectOut(V + 1))]
    for hooks in (chain, chain[::-1], [chain[0], (PRE, lambda x, hook: x.tanh()), chain[1]]):
        assert_close(llama(tokens, fwd_hooks=hooks), llama_oracle.run_with_hooks(tokens, fwd_hooks=hooks))


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("positions", [-1, [0, -1], slice(-2, None), slice(1, -1), slice(None, None, 2), "prompt"])
def test_positions_are_resolved_for_each_prompt(llama, llama_oracle, positions, side):
    texts, hooks = ["w5 w6 w7 w8 w9", "w10 w11"], [(PRE, edits.Add(V, positions=positions))]
    logits, cache = llama.run_with_cache(texts, names_filter=POST, fwd_hooks=hooks, padding_side=side)
    for row, text in enumerate(texts):
        assert_close(logits[row, cache.attention_mask[row] == 1], llama_oracle.run_with_hooks(text, fwd_hooks=hooks)[0])


def test_a_value_may_come_from_another_cache(llama):
    clean, corrupted = ["w5 w6 w7", "w8"], ["w9 w10 w11", "w12"]
    logits, cache = llama.run_with_cache(clean, names_filter=PRE, padding_side="left")
    assert_close(llama(corrupted, fwd_hooks=[(PRE, edits.Set(cache[PRE]))], padding_side="left"), logits)
    last = edits.Set(cache[PRE][:, -1], positions=-1)
    patched = llama.run_with_cache(corrupted, fwd_hooks=[(PRE, last)], pos_slice=-1, names_filter=PRE)[1]
    assert_close(patched[PRE][:, 0], cache[PRE][:, -1])


def test_only_identical_edits_share_kv_blocks(llama, llama_oracle):
    tokens, vector = random_tokens(1, 150, seed=12), V.clone()

    def check(edit, n_expected):
        hooks, before = [(PRE, edit)] if edit else [], llama.step_counts.tokens
        expected = llama_oracle.run_with_hooks(tokens, fwd_hooks=hooks)[:, -1:]
        assert_close(llama(tokens, fwd_hooks=hooks, positions=[-1]), expected)
        assert llama.step_counts.tokens - before == n_expected
        return expected

    steered = check(edits.Add(vector), 150)
    plain = check(None, 150)
    check(edits.Add(vector.clone()), 150 % 32)
    check(edits.Add(vector, scale=2.0), 150)
    check(edits.Add(vector, positions=3), 150)
    vector[0] += 5
    check(edits.Add(vector), 150)
    fresh = torch.cat([tokens, tokens]).roll(1, dims=1)
    hooks = [(PRE, edits.PerPrompt([edits.Add(V), None]))]
    expected = llama_oracle.run_with_hooks(fresh, fwd_hooks=hooks)[:, -1:]
    assert_close(llama(fresh, fwd_hooks=hooks, positions=[-1, -1]), expected)
    assert not torch.allclose(steered, plain, atol=0.01)


BAD_EDITS = {
    "wrong width": (lambda: edits.Add(torch.ones(5)), ValueError, r"\(128,\)"),
    "wrong batch": (lambda: edits.Set(torch.ones(3, 1, 128)), ValueError, "3 prompts"),
    "wrong length": (lambda: edits.Set(torch.ones(4, 128), positions=[0, 1]), ValueError, "4 positions"),
    "outside": (lambda: edits.Scale(2.0, positions=3), IndexError, "Prompt 1.*position 3"),
    "entries": (lambda: edits.PerPrompt([None]), ValueError, "1 entries for 2 prompts"),
    "no direction": (lambda: edits.ProjectOut(torch.zeros(128)), ValueError, "zero"),
    "misspelt": (lambda: edits.Add(V, positions="generate"), TypeError, "'generated'"),
    "mask": (lambda: edits.Add(V, positions=list(torch.tensor([True, False]))), TypeError, "indices"),
    "many scales": (lambda: edits.Add(V, scale=[1, 2]), TypeError, "PerPrompt"),
}


@pytest.mark.parametrize(("make", "error", "message"), BAD_EDITS.values(), ids=BAD_EDITS)
def test_a_bad_edit_is_refused(llama, make, error, message):
    with pytest.raises(error, match=message):
        llama(["w5 w6 w7 w8", "w9"], fwd_hooks=[(PRE, make())])


@pytest.mark.parametrize(("family", "dtype"), [("llama", "float32"), ("mistral", "bfloat16"), ("gemma2", "float32")])
def test_a_run_that_an_edit_made_nan_leaves_none_for_later_calls(family, dtype, tmp_path):
    few_blocks = {"block_size": 32, "num_gpu_blocks_override": 9, "max_model_len": 64}
    with boot(save_tiny(CONFIGS[family](), tmp_path), dtype=dtype, **few_blocks) as bridge:
        tokens, poison = random_tokens(4, 3), [("blocks.0.hook_resid_pre", edits.Scale(torch.nan))]
        expected = bridge(tokens)
        assert bridge(random_tokens(8, 64), fwd_hooks=poison).isnan().all()
        assert_close(bridge(tokens), expected, 1e-4 if dtype == "float32" else 0.03)


def test_an_edit_that_selects_nothing_is_warned_of(llama):
    with pytest.warns(UserWarning, match="selects no position"):
        llama("w5", fwd_hooks=[(PRE, edits.Add(V, positions="generated"))])
