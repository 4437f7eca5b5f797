"""Edits on the bridge, against the same edits and their hand-written equivalents on TransformerLens."""

import asyncio

import pytest
import torch

from transformer_lens_vllm import VLLMBridge, edits, patching
from transformer_lens_vllm.lens.calls.passes import forward_call

from ..support import assert_close, random_tokens, random_vector
from ..support.encoding import llama_on_both_backends  # noqa: F401
from ..support.written_out_edits import written_out

PRE, POST = "blocks.1.hook_resid_pre", "blocks.3.hook_resid_post"
V = random_vector(128)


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
    assert_close(logits - llama(tokens), expected_logits - llama_oracle(tokens), 1e-3, "the edit's own effect")
    unedited = llama_oracle.run_with_cache(tokens, names_filter=site)[1][site]
    assert_close(cache[site], edit(unedited))
    by_hand(unedited, None)
    assert_close(cache[site], unedited)


def test_edits_at_every_hook_equal_the_same_edit_as_a_python_hook(llama):
    tokens = random_tokens(2, 6)
    llama.set_use_attn_result(True)
    llama.set_use_split_qkv_input(True)
    plain, cache = llama.run_with_cache(
        tokens, names_filter=lambda name: not name.startswith(("blocks.0", "blocks.2", "blocks.3"))
    )
    for name, x in cache.items():
        by_position = x[:, :, [1, -1]] if name.endswith(("pattern", "scores")) else x[:, [1, -1]]
        factors = 1 + 0.3 * random_vector(*by_position.shape).tanh()
        edit = edits.Scale(factors, positions=[1, -1])
        logits = llama(tokens, fwd_hooks=[(name, edit)])
        expected = llama(tokens, fwd_hooks=[(name, lambda x, hook, edit=edit: edit(x, hook))])
        assert_close(logits, expected, what=name)
        assert_close(logits - plain, expected - plain, 1e-3, f"the effect at {name}")
        assert not torch.allclose(logits, plain, atol=1e-4), name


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


def test_only_identical_edits_share_kv_blocks(llama, _llama, llama_oracle):
    # Both backends use one engine, and so one prefix cache.
    tokens, vector = random_tokens(1, 150, seed=12 if llama is _llama else 1212), V.clone()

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
@pytest.mark.local
def test_a_run_that_an_edit_made_nan_leaves_none_for_later_calls(family, dtype, tmp_path):
    # They import vLLM, which this module must do without.
    from transformer_lens_vllm.authoring.tiny import save_tiny

    from ..support.families import CONFIGS, boot

    few_blocks = {"block_size": 32, "num_gpu_blocks_override": 9, "max_model_len": 64}
    with boot(save_tiny(CONFIGS[family](), tmp_path), dtype=dtype, **few_blocks) as bridge:
        tokens, poison = random_tokens(4, 3), [("blocks.0.hook_resid_pre", edits.Scale(torch.nan))]
        expected = bridge(tokens)
        assert bridge(random_tokens(8, 64), fwd_hooks=poison).isnan().all()
        assert_close(bridge(tokens), expected, 1e-4 if dtype == "float32" else 0.03)


def test_an_edit_that_selects_nothing_is_warned_of(llama):
    with pytest.warns(UserWarning, match="selects no position"):
        llama("w5", fwd_hooks=[(PRE, edits.Add(V, positions="generated"))])


@pytest.mark.parametrize("per_prompt", [False, True])
@pytest.mark.parametrize("kind", written_out(128))
def test_gradients_pass_through_an_edit_on_transformer_lens(llama_oracle, kind, per_prompt):
    def gradient(function):
        start = torch.zeros(2, 6, 128, requires_grad=True)
        hooks = [("hook_embed", lambda x, hook: x + start), (PRE, function)]
        loss = llama_oracle.run_with_hooks(random_tokens(2, 6), fwd_hooks=hooks, return_type="loss")
        return torch.autograd.grad(loss, start)[0]

    edit, by_hand = written_out(128)[kind]
    assert_close(gradient(edits.PerPrompt([edit, edit]) if per_prompt else edit), gradient(by_hand))


def test_gradients_reach_an_edits_own_tensor(llama_oracle):
    v = V.clone().requires_grad_()
    pairs = [
        (edits.Add(v, 0.3, norm_match=True), lambda x, hook: x + 0.3 * x.norm(dim=-1, keepdim=True) * v / v.norm()),
        (edits.Scale(v), lambda x, hook: x * v),
        (edits.ProjectOut(v), lambda x, hook: x - (x @ v)[..., None] * v / (v @ v)),
    ]
    for pair in pairs:
        losses = (llama_oracle.run_with_hooks(random_tokens(2, 6), [(PRE, each)], return_type="loss") for each in pair)
        assert_close(*(torch.autograd.grad(loss, v)[0] for loss in losses))


class Squashed(edits.Add):
    def __call__(self, activation, hook=None):
        return super().__call__(activation, hook).tanh()


class NegatedInPlace(edits.Add):
    def __call__(self, activation, hook):
        activation.neg_()


class Halved(edits.PerPrompt):
    def __call__(self, activation, hook=None):
        return super().__call__(activation, hook) / 2


@pytest.mark.parametrize(
    "edit",
    [Squashed(V), Halved([edits.Add(V), None]), edits.PerPrompt([Squashed(V), NegatedInPlace(V)])],
    ids=["edit", "per prompt", "inside"],
)
def test_a_subclass_with_its_own_call_runs_as_a_python_hook(llama, llama_oracle, edit):
    tokens = random_tokens(2, 4)
    assert_close(llama(tokens, fwd_hooks=[(PRE, edit)]), llama_oracle.run_with_hooks(tokens, fwd_hooks=[(PRE, edit)]))


def test_edits_beside_a_subclass_keep_their_positions_and_samples(llama, llama_oracle):
    each, texts = [edits.Add(V, positions=-1), Squashed(V)], ["w5", "w6 w7 w8"]
    options = {"fwd_hooks": [(PRE, edits.PerPrompt(each))], "names_filter": PRE}
    tokens, cache = llama.generate(texts, 2, False, n=2, return_type="tokens", return_cache=True, **options)
    for row, real in enumerate(cache.attention_mask.bool()):
        plain = llama_oracle.run_with_cache(tokens[row, real][None].cpu(), names_filter=PRE)[1][PRE]
        assert_close(cache[PRE][row, real], (edits.Add(V, positions=1), each[1])[row // 2](plain)[0])


def test_a_harvest_does_not_record_a_subclass_as_its_base(llama, tmp_path):
    with llama.hooks([(PRE, Squashed(V))]), pytest.raises(ValueError, match="Python hook"):
        llama.harvest(["w5"], tmp_path / "out", POST)


def test_values_are_fixed_when_a_lazy_call_is_made(llama, llama_oracle):
    tokens, vector, last = random_tokens(6, 4), V.clone(), "unembed.hook_out"
    edit = edits.Add(vector, positions=[1])
    with llama_oracle.hooks([(PRE, edit), (last, edits.Scale(vector[0]))]):
        logits, expected = llama_oracle.run_with_cache(tokens, names_filter=POST)
    with llama.hooks([(PRE, edit)]):
        batches = llama.iter_activations(tokens.tolist(), POST, batch_tokens=4)
        awaited = llama.arun_with_cache(tokens, fwd_hooks=[(last, edits.Scale(vector[0]))])
    vector.neg_()
    edit.scale, edit.positions[0] = 3.0, 2
    assert_close(torch.cat([batch[POST] for batch in batches]), expected[POST].flatten(0, 1))
    assert_close(asyncio.run(awaited)[0], logits)


@pytest.mark.parametrize("shape", [(128,), (1, 1, 128)], ids=["batched", "cell by cell"])
def test_values_are_fixed_when_a_sweep_begins(llama, shape):
    vector, cache = random_vector(*shape), llama.run_with_cache(random_tokens(1, 2, seed=1))[1]

    def sweep(after_each_cell):
        metric = lambda logits: (after_each_cell(), logits[0, -1, 9])[1]  # noqa: E731
        return patching.get_act_patch_block_every(llama, random_tokens(1, 2), cache, metric, baseline=True)

    with llama.hooks([(PRE, edits.Add(vector))]):
        expected, result = sweep(lambda: None), sweep(lambda: vector.add_(1))
    assert_close(result.values, expected.values)
    assert_close(result.baseline, expected.baseline)


def test_a_tensor_that_many_prompts_share_is_copied_once(llama):
    each = edits.PerPrompt([edits.Add(V, scale) for scale in range(20_000)])
    call = forward_call(llama._context, [[5]] * 20_000, None, fwd_hooks=[(PRE, each)], return_type=None)
    (uploaded,) = call.spec.tensors
    assert torch.equal(uploaded.flatten(), V) and uploaded.data_ptr() != V.data_ptr()


@pytest.mark.parametrize("return_type", ["logits", "loss", None])
def test_a_recorder_sees_edited_logits(llama, llama_oracle, return_type):
    texts, last = ["w5 w6 w7", "w8"], "unembed.hook_out"
    with llama.record(last) as whole, llama.record(last, pos_slice=-1) as final:
        llama(texts, return_type, padding_side="left", fwd_hooks=[(last, lambda x, hook: -x)])
    for row, text in enumerate(texts):
        assert_close(whole.collect()[row].activations[last], -llama_oracle(text)[0])
        assert_close(final.collect()[row].activations[last], -llama_oracle(text)[0, -1:])


@pytest.mark.local
def test_autocast_changes_no_logit_loss_or_processed_weight(tiny):
    tokens = random_tokens(2, 5)

    def results(bridge):
        bridge.enable_compatibility_mode()
        logits, cache = bridge.run_with_cache(tokens)
        steps = bridge.generate(tokens, 2, False, do_sample=False, output_logits=True).logits
        weights = [bridge.b_Q, bridge.b_O, bridge.b_in, bridge.b_U, bridge.unembed(cache["unembed.hook_in"])]
        return [logits, bridge(tokens, "loss"), cache["v", 1], cache["unembed.hook_out"], *steps, *weights]

    with VLLMBridge.from_pretrained(tiny("gpt2")) as bridge:
        with torch.autocast(torch.device(bridge.cfg.device).type, torch.bfloat16):
            under_autocast = results(bridge)
        for ours, expected in zip(under_autocast, results(bridge), strict=True):
            assert ours.dtype == torch.float32
            assert_close(ours, expected, 1e-5)
