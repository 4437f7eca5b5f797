"""Every hook, edit and weight against TransformerLens, raw and processed."""

import itertools
import re
from types import SimpleNamespace

import pytest
import torch

from transformer_lens_vllm import VLLMBridge

from ..support import PYTHIA, SERVERS, SMOLLM, assert_close, boot_oracle, random_tokens, random_vector
from ..support.encoding import through_the_wire
from ..support.parity import assert_same_weights, perturb

# HookedTransformer's hooks in one block, in the order of its cache.
BLOCK_HOOKS = """
    hook_resid_pre hook_attn_in hook_q_input hook_k_input hook_v_input ln1.hook_scale ln1.hook_normalized
    attn.hook_q attn.hook_k attn.hook_v attn.hook_rot_q attn.hook_rot_k attn.hook_attn_scores attn.hook_pattern
    attn.hook_z attn.hook_result hook_attn_out hook_resid_mid hook_mlp_in ln2.hook_scale ln2.hook_normalized
    mlp.hook_pre mlp.hook_pre_linear mlp.hook_post hook_mlp_out hook_resid_post
""".split()
FIRST_HOOKS = ["hook_embed", "hook_pos_embed"]
LAST_HOOKS = ["ln_final.hook_scale", "ln_final.hook_normalized", "unembed.hook_in", "unembed.hook_out"]
FLAGS = {
    None: None,
    "use_attn_result": ["attn.hook_result"],
    "use_hook_mlp_in": ["hook_mlp_in"],
    "use_attn_in": ["hook_attn_in"],
    "use_split_qkv_input": ["hook_q_input", "hook_k_input", "hook_v_input"],
}

# Every exception to "the same hook does the same in TransformerLens 4.5".
EDITED_IN_PLACE_ON_THE_ORACLE = {
    "hook_resid_mid": "a tensor that is returned there misses TransformerLens 4.5's skip connection",
}

TINY_MODELS = [("llama", "auto"), ("llama_one_kv_head", "transformers"), ("gpt2", "auto"), ("gpt_neox", "auto")]
REAL_MODELS = [("openai-community/gpt2", "auto"), (PYTHIA, "auto"), (SMOLLM, "auto")]
# Processing is the same on either backend. The CPU build serves GPT-NeoX through Transformers alone.
SECOND_BACKEND = [("openai-community/gpt2", "transformers", "raw"), (SMOLLM, "transformers", "raw")]
ENCODED = [(*model, f"{mode}, encoded") for model in TINY_MODELS for mode in ("raw", "processed")]
CASES = [
    pytest.param(
        case, id="-".join(case).split("/")[-1], marks=[pytest.mark.slow, pytest.mark.download] * ("/" in case[0])
    )
    for case in [(*model, mode) for model in TINY_MODELS + REAL_MODELS for mode in ("raw", "processed")]
    + SECOND_BACKEND
    + ENCODED
]
CONNECTED = [pytest.param((name, "", mode), id=f"{name}-{mode}") for name in SERVERS for mode in ("raw", "processed")]


@pytest.fixture(scope="module", params=CONNECTED or CASES)
def pair(request, tiny):
    name, backend, mode = request.param
    source, texts = (
        name if "/" in name else tiny(name),
        ["When Mary and John went to the store", "A quick brown fox jumps over a dog"],
    )
    url = SERVERS.get(name)
    with VLLMBridge.connect(url) if url else VLLMBridge.from_pretrained(source, model_impl=backend) as booted:
        mode, _, encoded = mode.partition(", ")
        bridge, oracle = through_the_wire(booted) if encoded else booted, boot_oracle(source)
        for model in (bridge, oracle) if mode == "processed" else ():
            model.enable_compatibility_mode()
        tokens = oracle.to_tokens(texts)[:, :7] if "/" in name else random_tokens(2, 9)
        tolerance = 3e-3 if name == PYTHIA else 1e-4
        yield SimpleNamespace(
            bridge=bridge, oracle=oracle, tokens=tokens, tolerance=tolerance, is_encoded=bool(encoded)
        )


@pytest.fixture(params=FLAGS)
def flag(request, pair):
    setters = [getattr(model, f"set_{request.param}") for model in (pair.bridge, pair.oracle) if request.param]
    for setter in setters:
        setter(True)
    yield request.param
    for setter in setters:
        setter(False)


def role_of(name):
    return re.sub(r"^blocks\.\d+\.", "", name)


def legacy_names(oracle, cache):
    in_blocks = [f"blocks.{layer}.{role}" for layer in range(oracle.cfg.n_layers) for role in BLOCK_HOOKS]
    return [name for name in FIRST_HOOKS + in_blocks + LAST_HOOKS if name in cache.cache_dict]


def test_every_legacy_hook_reads_the_same(pair, flag):
    logits, cache = pair.bridge.run_with_cache(pair.tokens)
    expected_logits, expected = pair.oracle.run_with_cache(pair.tokens)
    assert list(cache) == legacy_names(pair.oracle, expected)
    assert all(any(role_of(name) == role for name in cache) for role in FLAGS[flag] or ())
    assert_close(logits, expected_logits, pair.tolerance, "logits")
    for name in cache:
        assert cache[name].dtype == expected[name].dtype
        assert_close(cache[name], expected[name], pair.tolerance, name)


def test_transformer_lens_4_names_read_the_same(pair):
    expected = pair.oracle.run_with_cache(pair.tokens)[1]
    legacy = legacy_names(pair.oracle, expected)
    names = [name for name in pair.bridge.hook_dict if name in expected.cache_dict and name not in legacy]
    assert {"blocks.0.hook_in", "blocks.1.hook_out", "blocks.1.ln1.hook_out", "ln_final.hook_out"} <= set(names)
    cache = pair.bridge.run_with_cache(pair.tokens, names_filter=names)[1]
    for name in names:
        # TransformerLens' positions have one row for the whole batch.
        reference = expected[name].expand_as(pair.tokens) if name == "pos_embed.hook_in" else expected[name]
        assert_close(cache[name], reference, pair.tolerance, name)


def perturb_in_place(x, hook):
    x.copy_(perturb(x, hook))


def test_every_legacy_hook_writes_the_same(pair, flag):
    bridge, oracle = pair.bridge, pair.oracle
    plain, cache = oracle.run_with_cache(pair.tokens)
    names = [name for name in legacy_names(oracle, cache) if flag is None or role_of(name) in FLAGS[flag]]
    our_plain = bridge(pair.tokens)
    last = f"blocks.{oracle.cfg.n_layers - 1}.hook_resid_post"
    for role in dict.fromkeys(map(role_of, names)):
        in_every_layer = [name for name in names if role_of(name) == role]
        for_oracle = perturb_in_place if role in EDITED_IN_PLACE_ON_THE_ORACLE else perturb
        with oracle.hooks(fwd_hooks=[(name, for_oracle) for name in in_every_layer]):
            expected, expected_cache = oracle.run_with_cache(pair.tokens, names_filter=last)
        with bridge.hooks(fwd_hooks=[(name, perturb) for name in in_every_layer]):
            logits, edited_cache = bridge.run_with_cache(pair.tokens, names_filter=last)
        assert_close(logits, expected, pair.tolerance, role)
        assert_close(edited_cache[last], expected_cache[last], pair.tolerance, f"stream under {role}")
        assert_close(logits - our_plain, expected - plain, 10 * pair.tolerance, f"the edit's own effect at {role}")


@pytest.mark.local
def test_every_legacy_hook_has_the_same_gradient(pair, flag):
    if pair.is_encoded:
        pytest.skip("a graph does not pass through bytes")
    expected = pair.oracle.run_with_cache(pair.tokens, return_type="loss", incl_bwd=True)[1]
    pair.oracle.zero_grad()
    names = [name for name in legacy_names(pair.oracle, expected) if flag is None or role_of(name) in FLAGS[flag]]
    cache = pair.bridge.run_with_cache(pair.tokens, names_filter=names, return_type="loss", incl_bwd=True)[1]
    for name in names:
        # TransformerLens 4.5 has this hook beside the skip connection. What is added there has the stream's gradient.
        theirs = expected[name.replace("hook_resid_mid", "hook_attn_out") + "_grad"]
        assert_close(cache[f"{name}_grad"], theirs, 10 * pair.tolerance, name)


def test_weights_are_the_same(pair):
    bridge, oracle = pair.bridge, pair.oracle
    assert_same_weights(bridge, oracle)
    assert_close(bridge.blocks[1].attn.W_O, oracle.blocks[1].attn.W_O)
    assert_close(bridge.blocks[1].mlp.W_out, oracle.blocks[1].mlp.W_out)
    assert_close(bridge.QK[1, 3].AB, oracle.QK[1, 3].AB)
    assert_close(bridge.OV[1, 3].AB, oracle.OV[1, 3].AB)
    assert_close(bridge.accumulated_bias(2, mlp_input=True), oracle.accumulated_bias(2, mlp_input=True))
    assert_close(bridge.tokens_to_residual_directions(pair.tokens), oracle.tokens_to_residual_directions(pair.tokens))
    x = random_vector(1, 3, bridge.cfg.d_model)
    assert_close(bridge.unembed(bridge.ln_final(x.to(bridge.cfg.device))), oracle.unembed(oracle.ln_final(x)))


@pytest.mark.local
def test_each_combination_of_processing_flags(gpt2, tiny):
    tokens = random_tokens(2, 7)
    names = ("fold_ln", "center_writing_weights", "center_unembed", "fold_value_biases")
    hooks = [(f"blocks.1.{role}", perturb) for role in ("ln1.hook_normalized", "attn.hook_pattern", "attn.hook_z")]
    for values in itertools.product([False, True], repeat=4):
        flags = dict(zip(names, values, strict=True))
        oracle = boot_oracle(tiny("gpt2"))
        oracle.enable_compatibility_mode(**flags)
        gpt2.enable_compatibility_mode(**flags)
        assert_same_weights(gpt2, oracle)
        with gpt2.hooks(fwd_hooks=hooks), oracle.hooks(fwd_hooks=hooks):
            (logits, cache), (expected_logits, expected) = (m.run_with_cache(tokens) for m in (gpt2, oracle))
        assert_close(logits, expected_logits, what=f"{flags} logits")
        for name in cache:
            assert_close(cache[name], expected[name], what=f"{flags} {name}")
    gpt2.enable_compatibility_mode(no_processing=True)
    assert torch.equal(gpt2.W_E.cpu(), boot_oracle(tiny("gpt2")).W_E)
