"""TransformerLens' loading arguments, and refactored attention matrices."""

import inspect
from pathlib import Path

import pytest
import torch
import transformers
from transformer_lens.model_bridge import TransformerBridge
from vllm import EngineArgs

from transformer_lens_vllm import VLLMBridge, edits
from transformer_lens_vllm.harvest.storage.provenance import _fingerprint
from transformer_lens_vllm.lens.loading import UNSUPPORTED, Checkpoint

from ..support import PYTHIA, assert_caches_close, assert_close, boot_oracle, random_tokens, random_vector
from ..support.parity import assert_same_weights, perturb

TOKENS = random_tokens(2, 7)
REFACTOR = {"refactor_factored_attn_matrices": True}


@pytest.fixture(scope="module")
def refactored(tiny):
    with VLLMBridge.from_pretrained(tiny("gpt2"), block_size=32, **REFACTOR) as bridge:
        oracle = boot_oracle(tiny("gpt2"))
        oracle.enable_compatibility_mode(**REFACTOR)
        for model in (bridge, oracle):
            model.set_use_attn_result(True)
        yield bridge, oracle


def test_refactored_weights_and_activations_are_transformer_lens(refactored):
    bridge, oracle = refactored
    assert bridge.compatibility_mode
    assert_same_weights(bridge, oracle)
    (logits, cache), (expected_logits, expected) = (model.run_with_cache(TOKENS) for model in refactored)
    assert_close(logits, expected_logits)
    assert_caches_close(cache, expected)
    for role in "qkvz":
        name = f"blocks.2.attn.hook_{role}"
        assert_close(bridge.run_with_cache(TOKENS, names_filter=name)[1][name], expected[name], what=name)


@pytest.mark.parametrize("role", ["q", "k", "v", "pattern", "z", "result"])
def test_an_edit_of_a_refactored_head_does_the_same(refactored, role):
    hooks = [(f"blocks.1.attn.hook_{role}", perturb)]
    ours, expected = (model.run_with_hooks(TOKENS, fwd_hooks=hooks) - model(TOKENS) for model in refactored)
    assert_close(ours, expected, 1e-3)


def test_refactored_keys_and_values_stay_out_of_a_plain_calls_prefix(refactored):
    prompt, hooks = random_tokens(1, 70), [("blocks.1.attn.hook_v", edits.Add(random_vector(4, 32)))]
    options = {"max_new_tokens": 4, "do_sample": False, "stop_at_eos": False, "output_logits": True, "verbose": False}
    for attached in ([], hooks, []):
        with refactored[0].hooks(fwd_hooks=attached), refactored[1].hooks(fwd_hooks=attached):
            ours, expected = (torch.stack(model.generate(prompt, **options).logits) for model in refactored)
        assert_close(ours, expected)


def test_refactored_weights_cannot_be_edited_and_the_mlps_can(refactored):
    bridge, oracle = refactored
    for weight in (bridge.blocks[1].attn.W_O, bridge.blocks[1].attn.b_O):
        with pytest.raises(NotImplementedError, match="refactored"):
            weight.data += 1
    names = ["blocks.1.mlp.out.hook_out", "blocks.2.attn.hook_z"]
    try:
        bridge.blocks[1].mlp.b_out.data += 1
        with oracle.hooks([(names[0], lambda x, hook: x + 1)]):
            assert_caches_close(*(model.run_with_cache(TOKENS, names_filter=names)[1] for model in refactored))
    finally:
        bridge.reset_weights()


def test_the_gradients_of_refactored_heads_are_transformer_lens(refactored):
    options = {
        "names_filter": [f"blocks.1.attn.hook_{role}" for role in "qkvz"],
        "incl_bwd": True,
        "return_type": "loss",
    }
    ours, expected = (model.run_with_cache(TOKENS, **options)[1] for model in refactored)
    assert len(ours) == 8
    assert_caches_close(ours, expected, 1e-3)


def test_refactoring_alone_also_folds_the_value_biases(refactored, tiny):
    flags = dict.fromkeys(["fold_ln", "center_writing_weights", "center_unembed", "fold_value_biases"], False)
    bridge, oracle = refactored[0], boot_oracle(tiny("gpt2"))
    oracle.process_weights(**flags, **REFACTOR)
    try:
        bridge.process_weights(**flags, **REFACTOR)
        assert_same_weights(bridge, oracle)
        names = ["blocks.1.attn.hook_z", "blocks.1.hook_attn_out"]
        assert_caches_close(*(model.run_with_cache(TOKENS, names_filter=names)[1] for model in (bridge, oracle)))
    finally:
        bridge.enable_compatibility_mode(**REFACTOR)


def test_a_rotary_model_cannot_be_refactored_and_stays_as_it_was(llama):
    with pytest.raises(NotImplementedError, match="rotary"):
        llama.enable_compatibility_mode(**REFACTOR)
    assert not llama.compatibility_mode


def test_a_model_in_memory_gives_the_weights_and_the_name_gives_the_tokenizer(tiny, tmp_path):
    model = transformers.AutoModelForCausalLM.from_pretrained(tiny("llama"), rms_norm_eps=0.1)
    model.model.layers[1].mlp.down_proj.weight.data *= 3
    options = {
        "hf_config_overrides": {"rms_norm_eps": 0.1},
        "default_prepend_bos": False,
        "default_padding_side": "left",
    }
    expected, model.config.rms_norm_eps = model(TOKENS).logits, 1e-6
    with VLLMBridge.from_pretrained_no_processing(tiny("llama"), hf_model=model, n_devices=1, **options) as bridge:
        assert bridge.compatibility_mode and bridge.cfg.model_name == tiny("llama")
        assert_close(bridge(TOKENS), expected)
        assert bridge.to_tokens(["w5", "w6 w7"]).tolist() == [[0, 5], [6, 7]]
        saved = Path(bridge._context.info.name)
        revision = bridge.harvest(["w5"], tmp_path, "hook_embed", verbose=False).manifest.settings.revision
    assert not saved.exists()
    assert revision.startswith("files-") and revision != _fingerprint(Path(tiny("llama")))


def test_n_devices_divides_the_layers():
    assert Checkpoint.named("gpt2", {}, n_devices=2).options == {"pipeline_parallel_size": 2}


@pytest.mark.slow
@pytest.mark.download
def test_all_of_a_checkpoint_goes_to_cache_dir(tmp_path):
    with VLLMBridge.boot_transformers("pythia-70m", cache_dir=tmp_path) as bridge:
        assert bridge.cfg.model_name == PYTHIA
        assert_close(bridge("Hello there"), boot_oracle(PYTHIA)("Hello there"), 3e-3)
    assert {"config.json", "tokenizer.json", "model.safetensors"} < {x.name for x in tmp_path.glob("*/snapshots/*/*")}


@pytest.mark.parametrize(("index", "value"), [(10, None), (-144, None), (None, 512)])
def test_a_training_checkpoint_is_a_revision(index, value):
    checkpoint = Checkpoint.named("pythia-70m", {})
    checkpoint.choose_step(index, value)
    assert checkpoint.options == {"revision": "step512"}
    assert (checkpoint.facts["checkpoint_index"], checkpoint.facts["checkpoint_value"]) == (10, 512)


def test_every_argument_of_boot_transformers_is_taken_or_refused():
    theirs = list(inspect.signature(TransformerBridge.boot_transformers).parameters)
    assert list(inspect.signature(VLLMBridge.boot_transformers).parameters)[:5] == theirs[:5]
    others = set(theirs) - inspect.signature(VLLMBridge.from_pretrained).parameters.keys() - UNSUPPORTED.keys()
    assert others <= inspect.signature(EngineArgs).parameters.keys()


@pytest.mark.parametrize(
    ("name", "options", "error", "message"),
    [
        ("gpt2", {"load_weights": False}, NotImplementedError, "hf_model"),
        ("gpt2", {"device_map": "auto"}, NotImplementedError, "n_devices"),
        ("gpt2", {"n_devices": 2, "pipeline_parallel_size": 3}, ValueError, "same setting"),
        ("gpt2", {"n_devices": 0}, ValueError, "n_devices"),
        ("gpt2", {"hf_model": torch.nn.Identity()}, TypeError, "merge_and_unload"),
        ("gpt2", {"checkpoint_index": 1}, ValueError, "revision"),
        ("gpt2", {"default_padding_side": "top"}, ValueError, "'left' or 'right'"),
        (PYTHIA, {"checkpoint_value": 3}, ValueError, "not in available"),
        (PYTHIA, {"checkpoint_value": 2, "checkpoint_index": 0}, ValueError, "Pass one"),
        ("attn-only-2l", {}, NotImplementedError, "own format"),
    ],
)
def test_a_bad_loading_argument_is_refused_before_any_download(name, options, error, message):
    with pytest.raises(error, match=message):
        VLLMBridge.boot_transformers(name, **options)
