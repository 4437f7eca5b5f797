"""TransformerLens' own tools, unmodified, on a bridge."""

import pytest
import torch
from transformer_lens import head_detector, patching, utilities

from transformer_lens_vllm import VLLMBridge

from ..support import SMOLLM, assert_close, boot_oracle

pytestmark = [pytest.mark.slow, pytest.mark.download]

CLEAN, CORRUPTED = "Mary and John met. John saw", "Mary and John met. Mary saw"


@pytest.fixture(scope="module", params=[("gpt2", True), ("gpt2", False), (SMOLLM, True)], ids=str)
def models(request):
    name, processed = request.param
    oracle = boot_oracle(name)
    with VLLMBridge.from_pretrained(name) as bridge:
        for model in (bridge, oracle) if processed else ():
            model.enable_compatibility_mode()
        yield bridge, oracle


def assert_same(models, compute):
    assert_close(*map(compute, models), 2e-4)


def test_activation_cache_methods(models):
    caches = {id(model): model.run_with_cache(CLEAN)[1] for model in models}
    methods = [
        lambda cache: cache.decompose_resid(),
        lambda cache: cache.decompose_resid(layer=5, mlp_input=True, apply_ln=True, pos_slice=-1),
        lambda cache: cache.accumulated_resid(incl_mid=True, apply_ln=True),
        lambda cache: cache.stack_head_results(layer=-1, pos_slice=-1, incl_remainder=True),
        lambda cache: cache.apply_ln_to_stack(cache.stack_head_results(layer=4), layer=4),
        lambda cache: cache.logit_attrs(cache.decompose_resid(), " Mary", " John"),
        lambda cache: cache.stack_neuron_results(layer=1, pos_slice=-1),
        lambda cache: cache.get_full_resid_decomposition(layer=2, expand_neurons=False),
    ]
    for method in methods:
        assert_same(models, lambda model, method=method: method(caches[id(model)]))


def test_patching(models):
    def patch(model, function, **axes):
        answers = [model.to_single_token(word) for word in (" Mary", " John")]
        clean = model.run_with_cache(CLEAN)[1]
        metric = lambda logits: logits[0, -1, answers[0]] - logits[0, -1, answers[1]]  # noqa: E731
        return function(model, model.to_tokens(CORRUPTED), clean, metric, **axes)

    def two_layers(setter, name, axes, sizes):
        """The whole grids, of hundreds of passes each, are left to our own patching's tests."""
        index = patching.make_df_from_ranges(sizes, axes)
        return lambda *args: patching.generic_activation_patch(*args, setter, name, index_df=index)

    grids = [
        two_layers(patching.layer_pos_patch_setter, "resid_pre", ["layer", "pos"], [2, 8]),
        two_layers(patching.layer_pos_patch_setter, "mlp_out", ["layer", "pos"], [1, 8]),
        two_layers(patching.layer_head_vector_patch_setter, "z", ["layer", "head"], [2, 3]),
        two_layers(patching.layer_head_pattern_patch_setter, "pattern", ["layer", "head"], [2, 3]),
    ]
    for grid in grids:
        assert_same(models, lambda model, grid=grid: patch(model, grid))


def test_a_whole_grid_of_transformer_lens_patching(llama, llama_oracle):
    def grid(model):
        clean = model.run_with_cache("w5 w6 w7")[1]
        metric = lambda logits: logits[0, -1, 9]  # noqa: E731
        return patching.get_act_patch_block_every(model, model.to_tokens("w5 w8 w7"), clean, metric)

    assert_same((llama, llama_oracle), grid)


def test_direct_path_patching(llama, llama_oracle):
    def paths(model):
        clean, corrupted = (model.run_with_cache(text)[1] for text in ("w5 w6 w7", "w5 w8 w7"))
        tokens, metric = model.to_tokens("w5 w8 w7"), lambda logits: logits[0, -1, 9]
        return patching.get_act_patch_direct_path(model, tokens, clean, corrupted, metric, 1, 2, "v", verbose=False)

    assert_same((llama, llama_oracle), paths)


@pytest.mark.parametrize("mode", "QKV")
def test_composition_scores(llama, llama_oracle, mode):
    assert_same((llama, llama_oracle), lambda model: model.all_composition_scores(mode).scores)


def test_head_detector(models):
    text = "one two three one two three"
    assert_same(models, lambda model: head_detector.detect_head(model, text, "induction_head"))


def test_test_prompt(models, capsys):
    outputs = []
    for model in models:
        utilities.test_prompt("The capital of France is", " Paris", model, top_k=3)
        outputs.append(capsys.readouterr().out)
    assert "Paris" in outputs[0]
    assert outputs[0] == outputs[1]


def test_loss_fn(models):
    tokens = models[1].to_tokens(CLEAN)
    assert_same(models, lambda model: model.loss_fn(model(tokens), torch.as_tensor(tokens), per_token=True))
