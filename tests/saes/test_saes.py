"""SAELens' model methods, against its `SAETransformerBridge` on the same checkpoint."""

import inspect

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from transformer_lens_vllm import VLLMBridge, edits

from ..support import assert_close, assert_same_tensors, random_tokens, random_vector, relative_error
from ..support.saes import D_SAE, SAETransformerBridge, boot_sae_oracle, random_sae

PRE, MLP, Z = "blocks.1.hook_resid_pre", "blocks.2.hook_mlp_out", "blocks.1.attn.hook_z"
EARLY, MLP_IN, LATE = "blocks.0.hook_mlp_out", "blocks.2.ln2.hook_out", "blocks.3.hook_resid_post"
FEATURES = f"{PRE}.hook_sae_acts_post"
# Token 0 is special.
TOKENS = random_tokens(3, 7).index_fill(1, torch.tensor([0, 4]), 0)
GREEDY = {"do_sample": False, "verbose": False, "stop_at_eos": False, "max_new_tokens": 6}
KINDS = {
    "standard": lambda: random_sae(PRE),
    "bridge's spelling": lambda: random_sae("blocks.1.hook_out"),
    "gated": lambda: random_sae(MLP, "GatedSAE"),
    "jumprelu": lambda: random_sae("blocks.1.mlp.hook_post", "JumpReLUSAE", d_in=192),
    "topk": lambda: random_sae(PRE, "TopKSAE", k=5, normalize_activations="layer_norm"),
    "matching pursuit": lambda: random_sae(PRE, "MatchingPursuitSAE", max_iterations=3),
    "temporal": lambda: random_sae(PRE, "TemporalSAE", n_heads=2, bottleneck_factor=2, kval_topk=5),
    "hook_z": lambda: random_sae(Z, reshape_activations="hook_z"),
    "transcoder": lambda: random_sae(MLP_IN, "Transcoder", MLP),
    "skip transcoder": lambda: random_sae("blocks.2.mlp.hook_in", "SkipTranscoder", MLP),
    "across layers": lambda: random_sae(PRE, "JumpReLUTranscoder", MLP),
}


@pytest.fixture(scope="module")
def _oracle(tiny):
    return boot_sae_oracle(tiny("llama"))


@pytest.fixture
def oracle(_oracle):
    yield _oracle
    _oracle.reset_hooks()
    _oracle.reset_saes()


def of_saes(cache):
    return {name: cache[name] for name in cache if "hook_sae_" in name}


def halve_some(features, hook):
    features[:, 1:, ::2] *= 0.5


@pytest.mark.parametrize(
    "name",
    "add_sae reset_saes saes get_sae_hook_name run_with_saes run_with_cache_with_saes run_with_hooks_with_saes".split(),
)
def test_the_arguments_and_defaults_are_saelens(name):
    ours, theirs = (
        [(each.name, each.kind, [] if each.default == () else each.default) for each in parameters.values()]
        for parameters in (inspect.signature(getattr(c, name)).parameters for c in (VLLMBridge, SAETransformerBridge))
    )
    assert ours == theirs


@pytest.mark.parametrize(
    "options", [{}, {"use_error_term": True, "exclude_special_tokens": True}, {"exclude_special_tokens": [0, 45]}]
)
@pytest.mark.parametrize("kind", KINDS)
@torch.no_grad()
def test_logits_and_caches_match(llama, oracle, kind, options):
    sae = KINDS[kind]()
    expected, expected_cache = oracle.run_with_cache_with_saes(TOKENS, saes=[sae], **options)
    logits, cache = llama.run_with_cache_with_saes(TOKENS, saes=[sae], **options)
    assert_close(logits, expected)
    assert_same_tensors(of_saes(cache), of_saes(expected_cache))
    assert_close(cache[LATE], expected_cache[LATE])
    assert llama.get_sae_hook_name(sae) == oracle.get_sae_hook_name(sae)
    assert_close(llama.run_with_saes(TOKENS, saes=sae, **options), expected)
    assert (relative_error(llama(TOKENS), expected) < 1e-4) == ("use_error_term" in options)
    assert sae.hook_z_reshaping_mode == (kind == "hook_z")


def test_hook_names_resolve_as_in_saelens(llama, oracle):
    sae, names = random_sae(PRE), [name for name in llama.hook_dict if name.startswith(("blocks.1.", "hook_embed"))]
    compared = 0
    for name in names:
        sae.cfg.metadata.hook_name = name
        if name in oracle.hook_dict and not name.endswith(("_input", "hook_attn_in", "hook_mlp_in", "hook_result")):
            assert llama.get_sae_hook_name(sae, "hook_sae_input") == oracle.get_sae_hook_name(sae, "hook_sae_input")
            compared += 1
    assert compared > 20


@pytest.mark.parametrize("use_error_term", [False, True])
@pytest.mark.parametrize("leaf", ["input", "acts_pre", "acts_post", "recons", "output"])
@torch.no_grad()
def test_hooks_inside_an_sae_match(llama, oracle, leaf, use_error_term):
    def shift(x, hook):
        return x + random_vector(*x.shape).to(x.device)

    saes = [random_sae(PRE), random_sae(MLP_IN, "Transcoder", MLP)]
    hooks = [(f"{PRE}.hook_sae_{leaf}", shift), (f"blocks.2.mlp.hook_out.hook_sae_{leaf}", shift), (EARLY, shift)]
    ours, theirs = (
        model.run_with_hooks_with_saes(TOKENS, saes=saes, fwd_hooks=hooks, use_error_term=use_error_term)
        for model in (llama, oracle)
    )
    assert_close(ours, theirs)


@pytest.mark.parametrize(
    "edit",
    [
        edits.Scale(random_vector(D_SAE)),
        edits.Set(0.0, positions=-1),
        edits.Add(random_vector(3, 2, D_SAE), positions=[1, 3]),
        edits.PerPrompt([None, edits.ProjectOut(random_vector(D_SAE)), edits.Scale(2.0, positions=slice(2, None))]),
        halve_some,
    ],
)
def test_edits_of_features_match(llama, oracle, edit):
    options = {"saes": random_sae(PRE), "fwd_hooks": [(FEATURES, edit)], "use_error_term": True}
    with torch.no_grad():
        expected = oracle.run_with_hooks_with_saes(TOKENS, **options)
    assert_close(llama.run_with_hooks_with_saes(TOKENS, **options), expected)
    assert relative_error(llama(TOKENS), expected) > 1e-3


@pytest.mark.parametrize("options", [{}, {"pos_slice": -1}, {"pos_slice": [0, 2], "device": "cpu"}])
@pytest.mark.parametrize(
    "names_filter",
    [FEATURES, ["blocks.1.hook_in.hook_sae_acts_post", LATE], lambda name: name.endswith("hook_sae_acts_post")],
    ids=["name", "list", "function"],
)
def test_a_cache_takes_every_filter_and_option(llama, oracle, names_filter, options):
    options = options | {"saes": random_sae(PRE), "names_filter": names_filter, "remove_batch_dim": True}
    _, expected = oracle.run_with_cache_with_saes(TOKENS[:1], **options)
    _, cache = llama.run_with_cache_with_saes(TOKENS[:1], return_cache_object=False, return_type=None, **options)
    assert len(cache) == (2 if isinstance(names_filter, list) else 1)
    reference = next(iter(of_saes(expected).values()))
    for name in (FEATURES, "blocks.1.hook_in.hook_sae_acts_post"):
        assert_close(cache[name], reference)
        assert cache[name].device == torch.device(options.get("device", llama.device))
        assert not cache[name].requires_grad


@settings(max_examples=10)
@given(st.lists(st.integers(1, 7), min_size=2, max_size=3), st.booleans(), st.booleans())
def test_a_ragged_batch_gives_each_prompt_its_own_features_and_zeros(_llama, _oracle, lengths, left, has_graph):
    options = {"saes": [random_sae(PRE), random_sae(MLP_IN, "Transcoder", MLP)], "exclude_special_tokens": True}
    mask = torch.arange(7) < torch.tensor(lengths)[:, None]
    tokens, mask = TOKENS[: len(lengths)], mask.flip(1) if left else mask
    with torch.set_grad_enabled(has_graph):
        logits, cache = _llama.run_with_cache_with_saes(tokens, attention_mask=mask.long(), **options)
    for row, real in enumerate(mask):
        expected, expected_cache = _oracle.run_with_cache_with_saes(tokens[row, real][None], **options)
        assert_close(logits[row].cpu()[real], expected[0])
        for name, x in of_saes(cache).items():
            assert_close(x[row].cpu()[real], expected_cache[name][0], what=name)
            assert not x[row].cpu()[~real].any()


@pytest.mark.parametrize("recompute", [False, True])
@pytest.mark.parametrize("use_error_term", [False, True])
@pytest.mark.parametrize("kind", ["standard", "hook_z", "skip transcoder", "across layers"])
def test_gradients_reach_features_earlier_hooks_and_parameters(llama, oracle, kind, use_error_term, recompute):
    def gradients(model):
        sae, kept = KINDS[kind](), {}
        names = [EARLY, model.get_sae_hook_name(sae), model.get_sae_hook_name(sae, "hook_sae_input")]
        hooks = [(name, lambda gradient, hook, name=name: kept.update({name: gradient.clone()})) for name in names]
        hooks.append((model.get_sae_hook_name(sae, "hook_sae_acts_pre"), lambda gradient, hook: (gradient * 2,)))
        with model.saes([sae], use_error_term=use_error_term), model.hooks(bwd_hooks=hooks):
            model(TOKENS, return_type="loss").backward()
        return kept | {name: each.grad for name, each in sae.named_parameters() if each.grad is not None}

    llama.recompute = recompute
    expected = gradients(oracle)
    assert {EARLY, "W_enc", "W_dec"} < expected.keys()
    assert_same_tensors(gradients(llama), expected)


def test_a_plain_call_trains_the_sae_and_a_frozen_one_leaves_no_graph(llama, oracle):
    ours, theirs = random_sae(PRE), random_sae(PRE)
    llama.run_with_saes(TOKENS, saes=ours, return_type="loss").backward()
    oracle.run_with_saes(TOKENS, saes=theirs, return_type="loss").backward()
    assert_close(ours.W_enc.grad, theirs.W_enc.grad)
    assert not llama.run_with_saes(TOKENS, saes=ours.requires_grad_(False)).requires_grad


@pytest.mark.parametrize("learned_at", [f"{MLP}.hook_sae_acts_post", "blocks.2.mlp.hook_post", LATE])
def test_each_hook_runs_once_in_a_call_that_turns_out_to_need_a_graph(llama, oracle, learned_at):
    def run(model):
        learned, seen = torch.tensor(0.5, requires_grad=True), []
        saes = [random_sae(PRE).requires_grad_(False), random_sae(MLP_IN, "Transcoder", MLP).requires_grad_(False)]
        hooks = [(name, lambda x, hook: seen.append(1)) for name in (FEATURES, f"{MLP}.hook_sae_acts_pre")]
        with model.saes(saes, use_error_term=False), model.hooks([*hooks, (learned_at, lambda x, hook: x + learned)]):
            loss, cache = model.run_with_cache(TOKENS, return_type="loss", names_filter=FEATURES)
        loss.backward()
        assert len(seen) == 2
        # Without an error term, nothing reads the MLP.
        gradient = torch.zeros(()) if learned.grad is None else learned.grad
        return {"loss": loss, "gradient": gradient, "features": next(iter(of_saes(cache).values()))}

    assert_same_tensors(run(llama), run(oracle))


def test_incl_bwd_and_attached_caches_give_the_features_gradient(llama, oracle):
    sae, names = random_sae(PRE).requires_grad_(False), [FEATURES, EARLY]
    options = {"saes": sae, "use_error_term": True, "return_type": "loss", "names_filter": names}
    _, expected = oracle.run_with_cache_with_saes(TOKENS, incl_bwd=True, **options)
    _, cache = llama.run_with_cache_with_saes(TOKENS, incl_bwd=True, pos_slice=(1, 4), **options)
    loss, attached = llama.requires_grad_(True).run_with_cache_with_saes(TOKENS, **options)
    for name, gradient in zip(names, torch.autograd.grad(loss, [attached[name] for name in names]), strict=True):
        assert_close(cache[f"{name}_grad"], expected[f"{name}_grad"][:, 1:4])
        assert_close(gradient, expected[f"{name}_grad"])


def test_the_error_term_and_a_learned_edit_have_gradients(llama, oracle):
    options, kept = {"saes": random_sae(PRE), "use_error_term": True, "return_type": "loss"}, {}
    vectors = [random_vector(D_SAE).requires_grad_() for _ in range(2)]
    for model, vector, leaf in zip((llama, oracle), vectors, ("error", "output"), strict=True):
        backward = [(f"{PRE}.hook_sae_{leaf}", lambda gradient, hook, leaf=leaf: kept.update({leaf: gradient}))]
        with model.saes(options["saes"], use_error_term=True), model.hooks([(FEATURES, edits.Add(vector))], backward):
            model(TOKENS, return_type="loss").backward()
    assert_close(vectors[0].grad, vectors[1].grad)
    # The error is added to make the output.
    assert_close(kept["error"], kept["output"])


@torch.no_grad()
def test_a_transcoder_reads_what_the_hooks_on_its_input_leave(llama, oracle):
    sae = KINDS["transcoder"]()
    oracle.add_hook(MLP_IN, lambda x, hook: x * 3)
    logits = llama.run_with_hooks_with_saes(TOKENS, saes=sae, fwd_hooks=[(MLP_IN, edits.Scale(3.0))])
    assert_close(logits, oracle.run_with_saes(TOKENS, saes=sae))


@torch.no_grad()
def test_the_hook_that_an_sae_is_on_has_its_output(llama, oracle):
    sae, edit = random_sae(PRE), edits.Add(random_vector(128))
    expected = oracle.run_with_hooks_with_saes(TOKENS, saes=sae, fwd_hooks=[(f"{PRE}.hook_sae_output", edit)])
    logits, cache = llama.run_with_cache_with_saes(TOKENS, saes=sae, fwd_hooks=[(PRE, edit)])
    assert_close(logits, expected)
    assert_close(cache[PRE].cpu(), edit(cache[f"{PRE}.hook_sae_output"].cpu()))


@pytest.mark.parametrize("kind", ["standard", "hook_z", "transcoder"])
def test_generation_matches_and_caches_every_token(llama, oracle, kind):
    sae = KINDS[kind]()
    name, prompts = llama.get_sae_hook_name(sae), TOKENS[:, :4]
    hooks = [(name, lambda x, hook: x * 1.5)]
    with oracle.saes(sae):
        # The excluded ids are among those that are generated.
        excluded = oracle.generate(prompts, **GREEDY)[:, 4].tolist()
    with oracle.saes(sae, exclude_special_tokens=excluded), oracle.hooks(hooks):
        expected = oracle.generate(prompts, **GREEDY)
        _, expected_cache = oracle.run_with_cache(expected, names_filter=[name, LATE])
    assert torch.isin(expected[:, 4:-1], torch.tensor(excluded)).any()
    with llama.saes(sae, exclude_special_tokens=excluded), llama.hooks(hooks):
        tokens, cache = llama.generate(prompts, return_cache=True, names_filter=[name, LATE], **GREEDY)
        assert torch.equal(llama.generate(prompts, **GREEDY), tokens)
        assert torch.equal(llama.generate(prompts, use_past_kv_cache=False, **GREEDY), tokens)
    assert torch.equal(tokens.cpu(), expected)
    for each in (name, LATE):
        assert_close(cache[each], expected_cache[each], what=each)


def test_rows_that_stop_early_have_their_own_edits_and_then_zeros(llama, oracle):
    sae, texts, vector = random_sae(PRE), ["w5 w6 w7", "w9"], random_vector(D_SAE)
    with llama.saes(sae, exclude_special_tokens=True):
        tokens, cache = llama.generate(
            texts,
            return_type="tokens",
            return_cache=True,
            names_filter=FEATURES,
            fwd_hooks=[(FEATURES, edits.Add(vector, positions="generated"))],
            stopping_criteria=lambda ids, scores: torch.tensor([ids.shape[1] >= 6, False]),
            **GREEDY,
        )
    real, features = cache.attention_mask.bool().cpu(), cache[FEATURES].cpu()
    assert not real[0, -1] and real[1, -1] and not features[~real].any()
    for row, text in enumerate(texts):
        edit = edits.Add(vector, positions=slice(llama.to_tokens(text).shape[1], None))
        with oracle.saes(sae, exclude_special_tokens=True), oracle.hooks([(FEATURES, edit)]):
            _, expected = oracle.run_with_cache(tokens[row].cpu()[real[row]][None], names_filter=FEATURES)
        assert_close(features[row, real[row]], expected[FEATURES][0])


def test_compatibility_mode_matches(gpt2, tiny):
    oracle = boot_sae_oracle(tiny("gpt2"))
    oracle.enable_compatibility_mode(disable_warnings=True)
    gpt2.enable_compatibility_mode(disable_warnings=True)
    for kind in ("standard", "gated", "hook_z", "transcoder", "skip transcoder"):
        options = {"saes": KINDS[kind](), "return_type": "loss", "incl_bwd": True}
        name = gpt2.get_sae_hook_name(options["saes"])
        (loss, cache), (expected, expected_cache) = (
            model.run_with_cache_with_saes(TOKENS, names_filter=[name, LATE], **options) for model in (gpt2, oracle)
        )
        assert_close(loss, expected)
        for each in (name, f"{name}_grad", LATE):
            assert_close(cache[each], expected_cache[each], what=f"{kind} {each}")
