"""Readouts against the same arithmetic on TransformerLens' cache."""

import asyncio
import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from transformer_lens_vllm import VLLMBridge, edits, readouts
from transformer_lens_vllm.protocol.readouts import ReadoutOp, pooled

from ..support import assert_close, boot_oracle, engine_of, random_tokens, random_vector
from ..support.generation import GREEDY, TIGHT, streamed
from ..support.readouts import (
    BIAS,
    POST,
    PRE,
    WEIGHT,
    TanhEncoder,
    Z,
    assert_cache_matches,
    assert_replies_stop_where_they_fire,
    assert_row_matches,
    assert_top,
    every_kind,
    named,
)
from ..support.saes import random_sae

TEXTS = ["w5 w6 w7 w8 w9", "w10", "w11 w12 w13"]
STEERED = [("blocks.0.hook_resid_post", edits.Add(random_vector(128), 0.3))]
KINDS = every_kind(random_sae(PRE))


@pytest.mark.parametrize("side", ["left", "right"])
def test_a_cache_holds_the_readouts_alone(llama, llama_oracle, side):
    _, cache = llama.run_with_cache(TEXTS, readouts=named(KINDS), padding_side=side, fwd_hooks=STEERED)
    assert set(cache) == {
        "probe",
        *(f"{name}.{part}" for name in KINDS.keys() - {"probe"} for part in ("values", "indices")),
    }
    assert_cache_matches(KINDS, cache, llama_oracle, STEERED)


def test_beside_hooks_slices_gaps_gradients_and_in_async_calls(llama, llama_oracle):
    tokens = random_tokens(2, 7)
    whole = llama.run_with_cache(tokens, readouts=named(KINDS), names_filter=PRE)[1]
    assert_close(whole["probe"], whole[PRE].cpu() @ WEIGHT + BIAS)
    for options in ({"stop_at_layer": 3}, {"names_filter": Z, "incl_bwd": True, "return_type": "loss"}):
        sliced = asyncio.run(llama.arun_with_cache(tokens, readouts=named(KINDS), pos_slice=[4, -1], **options))[1]
        assert_row_matches(KINDS, {name: x[1] for name, x in sliced.items()}, llama_oracle, tokens[1], [4, -1])
    mask = torch.tensor([[1, 1, 0, 1, 0, 1, 1], [0, 1, 1, 1, 1, 0, 1]])
    assert_cache_matches(
        KINDS, llama.run_with_cache(tokens, readouts=named(KINDS), attention_mask=mask)[1], llama_oracle
    )


def test_a_probe_reads_all_heads_together_or_each_alone(llama, llama_oracle):
    tokens, sae = random_tokens(2, 5), random_sae(Z, reshape_activations="hook_z")
    probes = {"all": readouts.Linear(Z, WEIGHT[:, 0], 2.0), "each": readouts.Linear(Z, WEIGHT[:32])}
    cache = llama.run_with_cache(tokens, readouts=probes | {"sae": readouts.Features(Z, sae, 5)}, return_type=None)[1]
    z = llama_oracle.run_with_cache(tokens, names_filter=Z)[1][Z]
    assert_close(cache["all"], z.flatten(2) @ WEIGHT[:, :1] + 2.0)
    assert_close(cache["each"], z @ WEIGHT[:32])
    assert_top(cache["sae.values"], cache["sae.indices"], sae.encode(z))


def sparsify_sae(**options):
    sparsify = pytest.importorskip("sparsify")
    sae = sparsify.SparseCoder(128, sparsify.SparseCoderConfig(num_latents=48, k=4, **options))
    sae.b_dec.data, sae.encoder.bias.data = random_vector(128) / 9, random_vector(48) / 9
    return sae


@pytest.mark.parametrize(
    ("make", "in_engine"),
    [
        (lambda: random_sae(PRE, apply_b_dec_to_input=False), True),
        (lambda: random_sae(PRE, "JumpReLUSAE"), True),
        (lambda: random_sae(PRE, "TopKSAE", k=4), True),
        (lambda: random_sae(PRE, "TopKSAE", k=9, rescale_acts_by_decoder_norm=True), True),
        (lambda: random_sae(PRE, "JumpReLUTranscoder", output=POST), True),
        (lambda: random_sae(PRE, "GatedSAE"), False),
        (lambda: random_sae(PRE, normalize_activations="layer_norm"), False),
        (sparsify_sae, True),
        (lambda: sparsify_sae(activation="groupmax"), False),
    ],
)
def test_features_are_what_each_kind_of_sae_encodes(llama, llama_oracle, make, in_engine):
    sae, tokens = make(), random_tokens(2, 6)
    features = readouts.Features(PRE, sae, top_k=6)
    assert isinstance(features._lowered(llama._context.info), ReadoutOp) == in_engine
    cache = llama.run_with_cache(tokens, readouts={"sae": features}, return_type=None)[1]
    dense = sae.encode(llama_oracle.run_with_cache(tokens, names_filter=PRE)[1][PRE].flatten(0, 1))
    if isinstance(dense, tuple):
        dense = torch.zeros(12, 48).scatter(-1, dense.top_indices, dense.top_acts)
    assert_top(cache["sae.values"], cache["sae.indices"], dense.view(2, 6, -1))


def test_compatibility_mode_and_edited_weights(gpt2, tiny):
    oracle, tokens = boot_oracle(tiny("gpt2")), random_tokens(2, 6)
    last = {"lens": readouts.TopTokens("blocks.3.hook_resid_post", 3)}
    for change in (lambda: None, lambda: gpt2.ln_final.w.data.mul_(-2), gpt2.reset_weights):
        change()
        logits, cache = gpt2.run_with_cache(tokens, readouts=last)
        assert_top(cache["lens.values"], cache["lens.indices"], logits.cpu())
    for model in (gpt2, oracle):
        model.enable_compatibility_mode()
    logits, cache = gpt2.run_with_cache(tokens, readouts=last | {"probe": KINDS["probe"][0]})
    expected_logits, expected = oracle.run_with_cache(tokens, names_filter=PRE)
    assert_top(cache["lens.values"], cache["lens.indices"], expected_logits)
    assert_close(cache["probe"], expected[PRE] @ WEIGHT + BIAS)


def test_generation_streams_and_recorders(llama, llama_oracle):
    with llama.record(readouts=named(KINDS), pos_slice=slice(-2, None)) as recorder:
        _, cache = llama.generate(TEXTS, 5, readouts=named(KINDS), return_cache=True, fwd_hooks=STEERED, **GREEDY)
    assert_cache_matches(KINDS, cache, llama_oracle, STEERED)
    assert len(recorder) == 3
    for each in recorder.collect().values():
        assert_row_matches(KINDS, each.activations, llama_oracle, each.tokens, slice(-2, None), STEERED)
    steps = streamed(llama, [[5, 6]], readouts=named(KINDS), max_new_tokens=4, **GREEDY)
    found = {name: torch.stack([each.activations[name] for each in steps]) for name in steps[0].activations}
    assert_row_matches(KINDS, found, llama_oracle, [5, 6, *(each.token for each in steps)], slice(2, None))
    assert [each.stop_reason for each in steps] == [None, None, None, "length"]


@pytest.fixture(scope="module")
def cramped(tiny):
    """It has room for the weights of two probes."""
    with VLLMBridge.from_pretrained(tiny("llama"), max_readout_bytes=30_000, **TIGHT) as bridge:
        yield bridge


def test_chunked_prefill_preemption_and_prefix_hits(cramped, llama_oracle):
    before = cramped.step_counts
    _, cache = cramped.generate(random_tokens(4, 30), 60, readouts=named(KINDS), return_cache=True, **GREEDY)
    assert cramped.step_counts.recomputed_tokens > before.recomputed_tokens
    assert_cache_matches(KINDS, cache, llama_oracle)
    tokens, counts = random_tokens(1, 70, seed=9), []
    for _ in range(2):
        before = cramped.step_counts
        cache = cramped.run_with_cache(tokens, readouts=named(KINDS), positions=[[-3, -2, -1]])[1]
        assert_row_matches(KINDS, {name: x[0] for name, x in cache.items()}, llama_oracle, tokens[0], slice(-3, None))
        counts.append(cramped.step_counts.tokens - before.tokens)
    assert counts == [70, 6]
    assert_replies_stop_where_they_fire(cramped, random_tokens(4, 30, seed=2), 60)


def test_weights_stay_by_content_within_their_bound(cramped):
    def resident_after(seed):
        weight = random_vector(128, 25, seed=seed)
        cache = cramped.run_with_cache([[5, 6]], readouts={"x": readouts.Linear(PRE, weight)}, names_filter=PRE)[1]
        assert_close(cache["x"], cache[PRE].cpu() @ weight)
        return [id(each["matrix"]) for each in store._weights.values()][-2:], list(store._weights)[-2:]

    store = engine_of(cramped).runtime.loop.ranks[0]._rank.readouts
    resident_after(1)
    tensors, (first, second) = resident_after(2)
    assert resident_after(1) == (tensors[::-1], [second, first])
    assert resident_after(3)[1][0] == first
    assert second not in store._weights
    with pytest.raises(ValueError, match=r"Readout 'x'.*max_readout_bytes"):
        cramped.run_with_cache([[5]], readouts={"x": readouts.Linear(PRE, random_vector(128, 64))})


def test_stop_when_ends_each_reply_alone(llama):
    prompts = random_tokens(5, 4, seed=3)
    threshold, expected = assert_replies_stop_where_they_fire(llama, prompts, 20)
    assert_replies_stop_where_they_fire(llama, prompts, 20, stopping_criteria=lambda tokens, scores: False)
    assert_replies_stop_where_they_fire(llama, prompts, 20, fwd_hooks=[(POST, lambda x, hook: x)])
    steps = streamed(llama, prompts, max_new_tokens=20, stop_when=threshold, **GREEDY)
    for row, (n_kept, fired) in enumerate(expected):
        reasons = [each.stop_reason for each in steps if each.row == row]
        assert reasons == [None] * (n_kept - 1) + ["stop_when" if fired else "length"]


def test_stop_when_on_a_feature_on_the_last_token_and_other_reasons(llama):
    prompt, features = random_tokens(1, 4), KINDS["sae"][0]
    free, cache = llama.generate(prompt, 12, readouts={"sae": features}, return_cache=True, **GREEDY)
    indices = cache["sae.indices"][0, 4:]
    step, index = next((step, each) for step in range(3, 12) for each in indices[step] if each not in indices[:step])
    options = {"return_stop_reasons": True, "do_sample": False}
    for n_new in (12, step + 1):
        tokens, reasons = llama.generate(prompt, n_new, False, stop_when=features.above(0.0, index), **options)
        assert (tokens.tolist(), reasons) == (free[:, : 5 + step].tolist(), ["stop_when"])
    second = free[0, 5].item()
    for reason, given_ in {
        "stop_token": {"eos_token_id": second},
        "stop_string": {"stop_strings": f"w{second}"},
        "stopping_criteria": {"stopping_criteria": lambda tokens, scores: tokens[:, -1] == second},
    }.items():
        assert llama.generate(prompt, 12, stop_when=features.above(1e6), **given_, **options)[1] == [reason]


@given(st.lists(st.integers(1, 5), min_size=1, max_size=4), st.integers(1, 6), st.sampled_from([(), (2,)]))
def test_pooled_features_are_the_largest_means_of_those_kept(lengths, k, heads):
    dense = random_vector(sum(lengths), *heads, 6, seed=k).relu()
    values, indices = dense.topk(k)
    found = pooled({"values": values, "indices": indices}, torch.tensor(lengths), 6)
    kept = torch.zeros_like(dense).scatter(-1, indices, values)
    assert_top(found["values"], found["indices"], torch.stack([x.mean(dim=0) for x in kept.split(lengths)]))


def cached(readout, name="x", **options):
    return lambda bridge: bridge.run_with_cache([[5, 6]], readouts={name: readout()}, **options)


PROBE = KINDS["probe"][0]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (cached(lambda: readouts.Linear(PRE, WEIGHT.T)), r"Readout 'x'.*width 3.*\(128,\)"),
        (cached(lambda: readouts.Linear(PRE, WEIGHT.T, BIAS)), r"needs `.T`"),
        (cached(lambda: readouts.Linear(PRE, WEIGHT * math.inf)), "not finite"),
        (cached(lambda: readouts.Linear("blocks.9.hook_resid_pre", WEIGHT)), "layers are 0 to 3"),
        (cached(lambda: readouts.Linear("blocks.1.attn.hook_pattern", WEIGHT)), "no readout can read it"),
        (cached(lambda: readouts.Linear("unembed.hook_out", WEIGHT)), "TopTokens"),
        (cached(lambda: readouts.Features(PRE, random_sae(PRE, d_in=64), 4)), r"Readout 'x'.*width 64"),
        (cached(lambda: readouts.Features(PRE, random_sae(PRE))), "has 48 features"),
        (cached(lambda: readouts.Features("blocks.1.mlp.hook_post", TanhEncoder(), 4)), "TanhEncoder.*width of 192"),
        (cached(lambda: readouts.Features(PRE, WEIGHT)), "a module with `encode`"),
        (cached(lambda: readouts.TopTokens("ln_final.hook_out")), "has been through it"),
        (cached(lambda: readouts.TopTokens(PRE, 321)), "at most 320"),
        (cached(lambda: PROBE, name=PRE), "taken for a hook's"),
        (cached(lambda: PROBE, stop_at_layer=1), "Readout 'x'.*stop_at_layer=1"),
        (cached(lambda: PROBE, incl_bwd=True, return_type="loss"), "no gradient"),
        (lambda bridge: bridge.run_with_cache([[5]], readouts=[PROBE]), "maps names"),
        (lambda bridge: bridge([[5]], readouts={"x": PROBE}), "run_with_cache"),
        (lambda bridge: bridge.generate([[5]], readouts={"x": PROBE}), "return_cache=True"),
        (lambda bridge: bridge.generate([[5]], stop_when=PROBE), r"probe.above"),
        (lambda bridge: bridge.generate([[5]], stop_when=PROBE.above(math.nan)), "`threshold` must be finite"),
        (lambda bridge: bridge.generate([[5]], stop_when=PROBE.above(0, 3)), "index from 0 to 2"),
        (lambda bridge: bridge.generate([[5]], stop_when=KINDS["module"][0].above(0)), "TanhEncoder.encode"),
    ],
)
def test_a_bad_readout_is_named_and_the_next_call_works(llama, call, message):
    with pytest.raises((ValueError, TypeError, NotImplementedError), match=message):
        call(llama)
    assert cached(lambda: PROBE)(llama)[1]["x"].shape == (1, 2, 3)
