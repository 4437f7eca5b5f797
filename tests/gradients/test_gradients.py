"""Gradients, against TransformerLens on the same checkpoint."""

import asyncio
import gc
import weakref

import pytest
import torch
from torch.autograd import forward_ad
from torch.autograd.functional import hvp, jacobian, jvp
from torch.utils._python_dispatch import TorchDispatchMode

from transformer_lens_vllm import VLLMBridge, edits
from transformer_lens_vllm.protocol.unembed import project

from ..support import SERVERS, assert_close, assert_same_tensors, random_tokens, random_vector, relative_error
from ..support.ranks import ask_workers

TOKENS = random_tokens(3, 9)
RAGGED = torch.tensor([[1] * 9, [1] * 4 + [0] * 5, [1] * 7 + [0] * 2])
PRE, Z, POST = "blocks.1.hook_resid_pre", "blocks.2.attn.hook_z", "blocks.3.hook_resid_post"
EARLY = "blocks.0.hook_attn_out"


SEVERAL_RANKS = [pytest.param(kind, marks=[pytest.mark.slow, pytest.mark.local]) for kind in ("tensor", "pipeline")]


@pytest.fixture(scope="module", params=[None, *SEVERAL_RANKS])
def _bridge(request, tiny):
    if request.param is None:
        yield request.getfixturevalue("_llama")
        return
    request.getfixturevalue("ranks")
    options = {f"{request.param}_parallel_size": 2, "enforce_eager": True}
    with VLLMBridge.from_pretrained(tiny("llama"), **options) as bridge:
        yield bridge


@pytest.fixture(params=[False, True], ids=["kept", "recomputed"])
def bridge(_bridge, request):
    _bridge.recompute = request.param
    yield _bridge
    _bridge.recompute = None
    _bridge.requires_grad_(False).reset_hooks()


@pytest.fixture(scope="module")
def half_llama(tiny):
    with VLLMBridge.from_pretrained(tiny("llama"), dtype="bfloat16", enforce_eager=True) as bridge:
        yield bridge


def gradients_of(model, names, fwd_hooks=(), bwd_hooks=(), **options):
    kept = {}

    def keep(name):
        return name, lambda gradient, hook: kept.update({name: gradient.clone()})

    with model.hooks(fwd_hooks=list(fwd_hooks), bwd_hooks=[*map(keep, names), *bwd_hooks]):
        model(TOKENS, return_type="loss", **options).backward()
    return kept


def test_incl_bwd_gives_every_hooks_gradient(bridge, llama_oracle):
    loss, cache = bridge.run_with_cache(TOKENS, return_type="loss", incl_bwd=True)
    expected_loss, expected = llama_oracle.run_with_cache(TOKENS, return_type="loss", incl_bwd=True)
    assert_close(loss, expected_loss)
    names = [name for name in cache if not name.endswith("_grad")]
    assert len(cache) == 2 * len(names) and not cache[PRE].requires_grad
    # TransformerLens' hook of that name is beside the skip connection.
    for name in (name for name in names if "resid_mid" not in name):
        assert_close(cache[f"{name}_grad"], expected[f"{name}_grad"], what=name)
    assert_close(cache["blocks.1.hook_resid_mid_grad"], expected["blocks.1.hook_attn_out_grad"])
    assert cache["blocks.1.hook_in_grad"] is cache[f"{PRE}_grad"]


def test_a_ragged_batch_has_each_prompts_own_gradients(bridge, llama_oracle):
    names = [PRE, Z, "blocks.0.attn.hook_k", "blocks.1.ln1.hook_scale"]
    ours, theirs = (gradients_of(each, names, attention_mask=RAGGED) for each in (bridge, llama_oracle))
    assert_same_tensors(ours, theirs)
    options = {"return_type": "loss", "incl_bwd": True, "names_filter": Z, "attention_mask": RAGGED}
    _, cache = bridge.run_with_cache(TOKENS, pos_slice=-2, **options)
    assert_close(cache[f"{Z}_grad"][:, 0], theirs[Z][[0, 1, 2], [7, 2, 5]])


@pytest.mark.parametrize(
    "hooks",
    [
        {"bwd_hooks": [(PRE, lambda gradient, hook: (gradient * 3,))]},
        {"bwd_hooks": [("blocks.1.attn.hook_pattern", lambda gradient, hook: torch.zeros_like(gradient))]},
        {"fwd_hooks": [("blocks.1.ln1.hook_scale", lambda x, hook: x.detach())]},
        {"fwd_hooks": [("blocks.2.hook_mlp_out", lambda x, hook: x.detach())]},
        {"fwd_hooks": [(Z, lambda x, hook: x.tanh()), (PRE, edits.Add(random_vector(128), 0.3, norm_match=True))]},
        # What a backward hook returns goes round the forward hooks of its point.
        {"fwd_hooks": [(Z, edits.Scale(0.5))], "bwd_hooks": [(Z, lambda gradient, hook: gradient)]},
    ],
)
def test_hooks_change_the_gradient_as_in_transformer_lens(bridge, llama_oracle, hooks):
    ours, theirs = (gradients_of(each, [EARLY], **hooks) for each in (bridge, llama_oracle))
    assert_same_tensors(ours, theirs)
    assert not torch.allclose(ours[EARLY], gradients_of(bridge, [EARLY])[EARLY], rtol=1e-3, atol=0)


def test_the_users_tensors_and_modules_learn_and_each_hook_runs_once(bridge, llama_oracle):
    def run(model):
        device, calls = model.cfg.device, []
        vector, mask, scale = (random_vector(*shape).to(device).requires_grad_() for shape in ([128], [4, 1], [1]))
        coder = torch.nn.Linear(128, 128, bias=False, device=device)
        coder.weight.data = random_vector(128, 128).to(device) / 12

        def halve(x, hook):
            calls.append("halve")
            x[:, 2] /= 2

        def splice(x, hook):
            calls.append("splice")
            return coder(x).relu()

        plain = [(EARLY, halve), (PRE, splice), (Z, lambda x, hook: x * mask)]
        model.run_with_hooks(TOKENS, fwd_hooks=plain, return_type="loss").backward()
        learned = [(PRE, edits.Add(vector, scale, positions=[1, -2])), (Z, edits.Scale(mask))]
        model.run_with_hooks(TOKENS, fwd_hooks=learned)[:, -1, 7].sum().backward()
        assert calls == ["halve", "splice"]
        return {"vector": vector.grad, "mask": mask.grad, "scale": scale.grad, "coder": coder.weight.grad}

    assert_same_tensors(run(bridge), run(llama_oracle))


def test_a_kept_graph_serves_many_gradients_and_a_used_one_says_so(bridge, llama_oracle):
    def run(model):
        kept = {}
        hooks = [(name, lambda x, hook, name=name: kept.setdefault(name, x)) for name in (PRE, Z, POST)]
        logits = model.run_with_hooks(TOKENS, fwd_hooks=hooks)
        pairs = [(logits[0, -1, 5], Z), (kept[Z].square().sum(), PRE), (logits[1, 3, 9] + kept[POST].sum(), PRE)]
        found = {n: torch.autograd.grad(y, kept[name], retain_graph=True)[0] for n, (y, name) in enumerate(pairs)}
        logits.sum().backward()
        with pytest.raises(RuntimeError, match="second time"):
            logits.sum().backward()
        return found

    assert_same_tensors(run(bridge.requires_grad_(True)), run(llama_oracle))


def test_after_requires_grad_the_cache_is_part_of_the_graph(bridge, llama_oracle):
    expected = gradients_of(llama_oracle, [PRE, "blocks.2.attn.hook_pattern", "unembed.hook_out"])
    loss, cache = bridge.requires_grad_(True).run_with_cache(TOKENS, names_filter=list(expected), return_type="loss")
    found = torch.autograd.grad(loss, [cache[name] for name in expected])
    assert_same_tensors(dict(zip(expected, found, strict=True)), expected)
    loss, cache = bridge.run_with_cache(TOKENS, names_filter=PRE, pos_slice=[4, 2], return_type="loss")
    assert_close(torch.autograd.grad(loss, cache[PRE])[0], expected[PRE][:, [4, 2]])


def test_an_input_gets_its_gradient(bridge, llama_oracle):
    def run(model):
        embeddings, stream = (random_vector(2, 5, 128, seed=seed).requires_grad_() for seed in (1, 2))
        (model(embeddings)[..., 3].sum() + model(stream, start_at_layer=3)[..., 4].sum()).backward()
        return {"embeddings": embeddings.grad, "stream": stream.grad}

    assert_same_tensors(run(bridge), run(llama_oracle))


def test_async_calls_have_gradients_and_an_error_in_a_backward_hook_loses_nothing(bridge, llama_oracle):
    async def both():
        options = {"names_filter": Z, "return_type": "loss", "fwd_hooks": [(PRE, lambda x, hook: (x * factor).sin())]}
        return await asyncio.gather(*(bridge.arun_with_cache(TOKENS, **options) for _ in range(2)))

    def fail(gradient, hook):
        raise KeyError("mine")

    with pytest.raises(KeyError, match="mine"):
        gradients_of(bridge, [EARLY], bwd_hooks=[(Z, fail)])
    factor, expected = (torch.tensor(0.5, requires_grad=True) for _ in range(2))
    sum(loss for loss, _ in asyncio.run(both())).backward()
    hooks = [(PRE, lambda x, hook: (x * expected).sin())]
    llama_oracle.run_with_hooks(TOKENS, fwd_hooks=hooks, return_type="loss").backward()
    assert_close(factor.grad, 2 * expected.grad)


def test_a_dropped_graph_is_freed_with_no_garbage_collection(bridge):
    class Marker:
        """Lives as long as the graph whose hook refers to it."""

        def __call__(self, gradient, hook):
            pass

    marker = Marker()
    alive = weakref.ref(marker)
    gc.disable()
    try:
        loss = bridge.run_with_hooks(TOKENS, bwd_hooks=[(PRE, marker), (Z, marker)], return_type="loss")
        loss.backward(retain_graph=True)
        del marker
        assert alive() is not None
        is_here = len(bridge._context.info.ranks) == 1 or bool(SERVERS)
        assert is_here or all(ask_workers(bridge, "tests_graphs"))
        del loss
        bridge(TOKENS)
        assert alive() is None
        assert is_here or not any(ask_workers(bridge, "tests_graphs"))
    finally:
        gc.enable()


def test_a_call_has_a_graph_only_when_something_calls_for_one(llama):
    vector = random_vector(128).requires_grad_()
    learned, watched = [(PRE, edits.Add(vector))], [(Z, lambda gradient, hook: None)]
    assert not llama(TOKENS).requires_grad
    assert not llama.run_with_hooks(TOKENS, fwd_hooks=[(PRE, lambda x, hook: x * 2)]).requires_grad
    with torch.no_grad():
        expected = llama.run_with_hooks(TOKENS, fwd_hooks=learned, bwd_hooks=watched)
        assert not expected.requires_grad
        with pytest.raises(ValueError, match="no_grad"):
            llama.run_with_cache(TOKENS, return_type="loss", incl_bwd=True)
    with llama.hooks(fwd_hooks=learned, bwd_hooks=watched):
        assert llama(TOKENS).requires_grad
        assert_close(llama(TOKENS), expected)
        assert llama.generate(TOKENS, 2, stop_at_eos=False, verbose=False).shape == (3, 11)
    assert not llama.hook_dict[Z].bwd_hooks and not llama(TOKENS).requires_grad
    with pytest.raises(ValueError, match="return_type='loss'"):
        llama.run_with_cache(TOKENS, incl_bwd=True)
    with pytest.raises(RuntimeError, match=r"requires_grad_\(True\)"):
        llama.run_with_hooks(TOKENS, fwd_hooks=[(PRE, lambda x, hook: x.retain_grad())])


def test_caching_hooks_keep_gradients(llama, llama_oracle):
    caches = [model.add_caching_hooks(Z, incl_bwd=True) for model in (llama, llama_oracle)]
    for model in (llama, llama_oracle):
        model(TOKENS, return_type="loss").backward()
        model.reset_hooks()
    assert_close(caches[0][f"{Z}_grad"], caches[1][f"{Z}_grad"])
    assert not caches[0][Z].requires_grad and not llama(TOKENS).requires_grad


def test_gradients_pass_through_saes_and_a_transcoder_across_layers(bridge, tiny):
    from ..support.saes import boot_sae_oracle, random_sae

    def run(model):
        saes = [random_sae(PRE), random_sae("blocks.1.hook_resid_post", "Transcoder", "blocks.3.hook_mlp_out")]
        with model.saes(saes, use_error_term=True):
            kept = gradients_of(model, [EARLY, *map(model.get_sae_hook_name, saes)])
        return kept | {f"W_enc {number}": sae.W_enc.grad for number, sae in enumerate(saes)}

    assert_same_tensors(run(bridge), run(boot_sae_oracle(tiny("llama"))))


def steered(model, site, return_type="loss", **options):
    """The model's output as a function of a vector that a hook adds at `site`."""

    def output(vector):
        hooks = [(site, lambda x, hook: x + vector.to(x))]
        return model.run_with_hooks(TOKENS, fwd_hooks=hooks, return_type=return_type, **options).cpu()

    return output


@pytest.mark.parametrize("site", [POST, "blocks.3.hook_attn_out", PRE])
def test_second_derivatives_are_right_on_one_rank_and_raise_on_several(bridge, llama_oracle, site):
    start, direction = random_vector(128) / 10, random_vector(128, seed=1)

    def through_backward(model):
        vector = start.clone().requires_grad_()
        (gradient,) = torch.autograd.grad(
            steered(model, site, attention_mask=RAGGED)(vector), vector, create_graph=True
        )
        gradient.square().sum().backward()
        return vector.grad

    def hessian_times_vector(model):
        return hvp(steered(model, site), start, direction)[1]

    def tangent(model):
        return jvp(steered(model, site, "logits"), start, direction)[1]

    for derive in (through_backward, hessian_times_vector, tangent):
        if len(bridge._context.info.ranks) == 1 and not SERVERS:
            assert_close(derive(bridge), derive(llama_oracle), what=derive.__name__)
        else:
            with pytest.raises(NotImplementedError, match="Second derivatives"):
                derive(bridge)
    assert_close(*(jacobian(steered(each, site), start, create_graph=True) for each in (bridge, llama_oracle)))


def test_batched_gradients_are_transformer_lens(bridge, llama_oracle):
    def run(model):
        logits = steered(model, EARLY, "logits", attention_mask=RAGGED)
        whole = jacobian(lambda vector: logits(vector)[:, 3, 7], random_vector(128), vectorize=True)
        vector = random_vector(128).requires_grad_()
        fwd_hooks = [("blocks.1.attn.hook_pattern", lambda x, hook: x * 1.5)]
        with model.hooks(fwd_hooks=fwd_hooks, bwd_hooks=[(Z, lambda gradient, hook: gradient * 2)]):
            losses = steered(model, EARLY, attention_mask=RAGGED, loss_per_token=True)(vector)
            weights = random_vector(2, *losses.shape)
            (hooked,) = torch.autograd.grad(losses, vector, weights, is_grads_batched=True)
        return {"jacobian": whole, "hooked": hooked}

    assert_same_tensors(run(bridge), run(llama_oracle))


@pytest.mark.parametrize("recompute", [False, True])
@pytest.mark.local
def test_a_batched_gradient_in_half_precision_is_as_near_as_its_members(half_llama, llama_oracle, recompute):
    """It takes a way of its own around the fused attention and the norms."""
    half_llama.recompute = recompute
    start = random_vector(128)
    rows = {}
    for name, model, vectorize in (
        ("exact", llama_oracle, True),
        ("batched", half_llama, True),
        ("each", half_llama, False),
    ):
        logits = steered(model, EARLY, "logits", attention_mask=RAGGED)
        rows[name] = jacobian(lambda vector: logits(vector)[:, 3, :4], start, vectorize=vectorize)  # noqa: B023
    errors = {name: relative_error(rows[name], rows["exact"]) for name in ("batched", "each")}
    assert errors["batched"] < 1.25 * errors["each"] < 0.1, errors


def assert_the_cache_has_the_gradients_of_incl_bwd(bridge, **options):
    options |= {"return_type": "loss", "attention_mask": RAGGED}
    _, expected = bridge.requires_grad_(False).run_with_cache(TOKENS, incl_bwd=True, **options)
    loss, cache = bridge.requires_grad_(True).run_with_cache(TOKENS, **options)
    names = [name for name in cache if name != "unembed.hook_out"]
    for name, gradient in zip(names, torch.autograd.grad(loss, [cache[name] for name in names]), strict=True):
        assert_close(gradient, expected[f"{name}_grad"], what=name)


def test_a_ragged_batchs_whole_cache_is_part_of_the_graph(bridge):
    assert_the_cache_has_the_gradients_of_incl_bwd(bridge)


def test_in_compatibility_mode_the_cache_has_the_processed_models_gradients(gpt2):
    for refactored in (False, True):
        gpt2.enable_compatibility_mode(refactor_factored_attn_matrices=refactored)
        assert_the_cache_has_the_gradients_of_incl_bwd(gpt2)
        for name in [name for name in gpt2.hook_dict if name.startswith("blocks.1.") and name in gpt2.coverage]:
            if not name.endswith(("hook_result", "_input", "hook_attn_in", "hook_mlp_in")):
                assert_the_cache_has_the_gradients_of_incl_bwd(gpt2, names_filter=name)


def test_a_float16_unembedding_has_a_second_derivative():
    matrix, direction = random_vector(16, 40).half(), random_vector(2, 16, seed=1).half()
    _, tangent = jvp(lambda rows: project(rows, matrix, None), random_vector(2, 16).half(), direction)
    assert_close(tangent, direction.float() @ matrix.float())


def zero_through_data(x, hook):
    x.data[..., :20] = 0


def replace_data(x, hook):
    x.data = x.data * 3


@pytest.mark.parametrize("write", [zero_through_data, replace_data])
@pytest.mark.parametrize("site", [Z, "unembed.hook_out"])
def test_a_write_to_a_gradients_data_acts(bridge, llama_oracle, write, site):
    def returning(x, hook):
        own = x.clone()
        write(own, hook)
        return own

    ours = gradients_of(bridge, [EARLY], bwd_hooks=[(site, write)], attention_mask=RAGGED)
    assert_same_tensors(ours, gradients_of(llama_oracle, [EARLY], bwd_hooks=[(site, returning)], attention_mask=RAGGED))


def test_a_later_write_to_what_a_hook_returned_changes_no_gradient(bridge, llama_oracle):
    patch = random_vector(3, 9, 192).to(bridge.cfg.device)
    hooks = [("blocks.1.mlp.hook_pre", lambda x, hook: patch.to(x.device))]
    expected = gradients_of(llama_oracle, [EARLY], fwd_hooks=hooks)
    # In the backward pass, this one runs before the block of the first runs again.
    spoil = [(POST, lambda gradient, hook: zero_through_data(patch, hook))]
    assert_same_tensors(gradients_of(bridge, [EARLY], fwd_hooks=hooks, bwd_hooks=spoil), expected)


@pytest.mark.parametrize("site", ["hook_embed", Z, "unembed.hook_out"])
def test_a_hook_may_start_the_graph_where_there_is_a_backward_hook(bridge, llama_oracle, site):
    leaves = []

    def start_graph(x, hook):
        x.requires_grad = True
        leaves.append(x)
        return x

    expected = gradients_of(llama_oracle, [site], attention_mask=RAGGED)
    assert_same_tensors(gradients_of(bridge, [site], [(site, start_graph)], attention_mask=RAGGED), expected)
    assert_close(leaves[0].grad, expected[site])


def test_a_graphs_first_hook_may_edit_in_place_and_keep_its_gradient(llama, llama_oracle):
    def keep(x, hook):
        x.retain_grad()
        kept.append(x)
        return x

    kept = []
    gradients_of(llama, [PRE], [(PRE, lambda x, hook: keep(x.mul_(0.5), hook))])
    gradients_of(llama_oracle, [PRE], [(PRE, lambda x, hook: keep(x * 0.5, hook))])
    assert_close(kept[0].grad, kept[1].grad)


def test_forward_mode_and_torch_func_are_refused_by_name(llama, llama_oracle):
    start, direction = random_vector(128), random_vector(128, seed=1)
    loss = steered(llama, PRE, attention_mask=RAGGED)

    def edited(vector):
        return llama.run_with_hooks(["w5 w6", "w7"], fwd_hooks=[(PRE, edits.Add(vector))])

    def as_input(vector):
        return llama(vector.expand(1, 2, 128))

    for function in (loss, edited, as_input):
        with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="dual_level"):
            function(forward_ad.make_dual(start, direction))
        for transform in (torch.func.grad, torch.func.jacrev, torch.func.jacfwd):
            with pytest.raises(NotImplementedError, match=r"torch\.func"):
                transform(function)(start)
    assert_close(loss(start), steered(llama_oracle, PRE, attention_mask=RAGGED)(start))


class CountElements(TorchDispatchMode):
    """Counts the numbers that this thread's operations make."""

    count = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        self.count += result.numel() if isinstance(result, torch.Tensor) else 0
        return result


@pytest.mark.parametrize("is_learned", [True, False])
def test_an_edit_for_each_prompt_costs_in_proportion(llama, llama_oracle, is_learned):
    def run(model, n_prompts):
        vectors = [random_vector(128, seed=seed).requires_grad_(is_learned) for seed in range(n_prompts)]
        own = [edits.Add(vector, 1 + number / 100, positions=number % 4) for number, vector in enumerate(vectors)]
        start = torch.zeros(128, requires_grad=True)
        hooks = [(EARLY, edits.Add(start)), (POST, edits.PerPrompt(own))]
        loss = model.run_with_hooks(random_tokens(n_prompts, 5), fwd_hooks=hooks, return_type="loss")
        with CountElements() as made, torch.autograd.set_multithreading_enabled(False):
            loss.backward()
        return torch.stack([each.grad for each in (start, *vectors) if each.requires_grad]), made.count

    (gradients, few), (_, many) = run(llama, 20), run(llama, 200)
    assert_close(gradients, run(llama_oracle, 20)[0])
    assert many < 11 * few
