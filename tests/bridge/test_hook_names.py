"""TransformerBridge's hook names that HookedTransformer lacks, read, edited and differentiated."""

import re

import pytest
import torch

from transformer_lens_vllm import VLLMBridge, edits
from transformer_lens_vllm.lens.interface.refusals import HOOKS
from transformer_lens_vllm.protocol.sites import MODULE_HOOKS, split_site

from ..support import assert_caches_close, assert_close, boot_oracle, random_tokens, random_vector
from ..support.parity import perturb

TOKENS = random_tokens(2, 6)
REFUSED = {name: reason for names, reason in HOOKS.items() for name in names.split()}
CASES = [("gpt2", "auto"), ("gpt_neox", "auto"), ("llama_one_kv_head", "auto"), ("llama", "transformers")]


@pytest.fixture(scope="module", params=CASES, ids="-".join)
def raw(request, tiny):
    with VLLMBridge.from_pretrained(tiny(request.param[0]), model_impl=request.param[1]) as bridge:
        yield bridge


@pytest.fixture(params=["raw", "processed"])
def models(request, raw, monkeypatch):
    oracle = boot_oracle(raw.cfg.model_name)
    if request.param == "processed":
        monkeypatch.setattr(raw, "_context", raw._context)
        for model in (raw, oracle):
            model.enable_compatibility_mode()
    return raw, oracle


def change(x, hook):
    return perturb(x, hook) if x.is_floating_point() else x // 2


def module_hooks(bridge, oracle):
    fired = oracle.run_with_cache(TOKENS)[1].cache_dict
    return [name for name in fired if name in bridge.coverage.sites and split_site(name)[1] in MODULE_HOOKS]


def test_every_name_reads_the_same_or_is_refused_with_its_reason(models):
    bridge, oracle = models
    for name in oracle.hook_dict.keys() - bridge.hook_dict.keys():
        with pytest.raises(KeyError, match=re.escape(REFUSED[split_site(name)[1]])):
            bridge.run_with_cache(TOKENS, names_filter=name)
    expected = oracle.run_with_cache(TOKENS)[1].cache_dict
    cache = bridge.run_with_cache(TOKENS, names_filter=[name for name in expected if name in bridge.hook_dict])[1]
    assert {"embed.hook_in", "blocks.1.attn.k.hook_in", "blocks.1.mlp.hook_in", "ln_final.hook_in"} < set(cache)
    for name, value in cache.items():
        # TransformerLens' positions have one row for the whole batch.
        assert_close(value, expected[name].expand_as(value), what=name)
        assert value.dtype == expected[name].dtype


def test_an_edit_does_the_same_downstream_and_nothing_upstream(models):
    bridge, oracle = models
    names = module_hooks(*models)
    watched = [name for name in names if name != "pos_embed.hook_in"] + [
        "blocks.1.ln1.hook_normalized",
        "blocks.3.hook_out",
    ]
    plain = [model(TOKENS) for model in models]
    for name in (name for name in names if split_site(name)[0] in (None, 1)):
        with bridge.hooks([(name, change)]), oracle.hooks([(name, change)]):
            (logits, cache), (expected_logits, expected) = (
                m.run_with_cache(TOKENS, names_filter=watched) for m in models
            )
        assert_close(logits - plain[0], expected_logits - plain[1], 1e-3, name)
        for other in watched:
            assert_close(cache[other], expected[other], what=f"{other} under {name}")


def test_idle_hooks_change_no_bit_and_the_gradients_are_the_same(models):
    bridge, _ = models
    names = [name for name in module_hooks(*models) if "embed" not in name]
    idle = [(name, lambda x, hook: x.clone()) for name in names]
    assert torch.equal(bridge.run_with_hooks(TOKENS, idle), bridge.run_with_hooks(TOKENS, idle[:1]))
    gradients = [{}, {}]
    for model, kept in zip(models, gradients, strict=True):
        with model.hooks(bwd_hooks=[(name, lambda x, hook, kept=kept: kept.update({hook.name: x})) for name in names]):
            model(TOKENS, return_type="loss").backward()
    assert gradients[0].keys() == set(names)
    assert_caches_close(*gradients, 1e-3)


def test_they_serve_a_ragged_generation(llama):
    texts, names = ["w5 w6 w7", "w8"], ["embed.hook_in", "blocks.1.attn.v.hook_in"]
    hooks = [("blocks.1.mlp.gate.hook_in", edits.Add(random_vector(128))), ("embed.hook_in", lambda x, hook: x // 2)]
    options = {"names_filter": names, "fwd_hooks": hooks}
    tokens, cache = llama.generate(texts, 4, stop_at_eos=False, return_type="tokens", return_cache=True, **options)
    assert torch.equal(cache["embed.hook_in"], tokens // 2)
    assert_caches_close(cache, llama.run_with_cache(tokens, attention_mask=cache.attention_mask, **options)[1])


@pytest.mark.parametrize(("bias", "name"), [("b_O", "attn.hook_hidden_states"), ("b_out", "mlp.out.hook_out")])
def test_they_show_a_bias_that_was_given_to_a_model_without_one(llama, bias, name):
    name = f"blocks.1.{name}"
    plain = llama.run_with_cache(TOKENS, names_filter=name)[1][name]
    getattr(llama, bias).data[1] += 1
    assert_close(llama.run_with_cache(TOKENS, names_filter=name)[1][name], plain + 1)


def test_vectors_as_input_have_no_ids(llama):
    with pytest.raises(ValueError, match="needs token ids"):
        llama.run_with_cache(random_vector(1, 3, 128), names_filter="embed.hook_in")


def test_an_id_outside_the_vocabulary_fails_its_call_alone(llama, llama_oracle):
    with pytest.raises(RuntimeError, match="outside 0 to 319"):
        llama.run_with_hooks(TOKENS, [("embed.hook_in", edits.Set(320))])
    assert_close(llama(TOKENS), llama_oracle(TOKENS))


@pytest.mark.parametrize(
    ("names_filter", "expected"),
    [
        (lambda name: name.startswith("blocks.1.mlp"), "mlp.hook_pre mlp.hook_pre_linear mlp.hook_post mlp.hook_out"),
        (lambda name: ".1.ln1" in name, "ln1.hook_scale ln1.hook_normalized ln1.hook_out"),
        (lambda name: ".1." in name and name.endswith("hook_in"), "hook_in attn.o.hook_in ln2.hook_in mlp.out.hook_in"),
        (lambda name: name in ("blocks.1.hook_in", "blocks.1.mlp.hook_in"), "hook_in mlp.hook_in"),
        (lambda name: name.endswith(("1.attn.hook_in", "1.attn.hook_z")), "attn.hook_in attn.hook_z"),
        (lambda name: name.startswith("blocks.1.") and "hidden" in name, "attn.hook_hidden_states"),
    ],
)
def test_a_function_gets_them_if_it_spells_them_out_or_matches_nothing_else(llama, names_filter, expected):
    assert list(llama.run_with_cache(TOKENS, names_filter=names_filter)[1]) == [
        f"blocks.1.{x}" for x in expected.split()
    ]
