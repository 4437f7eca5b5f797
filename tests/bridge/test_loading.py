"""TransformerLens' loading arguments."""

import inspect
from pathlib import Path

import pytest
import torch
import transformers
from transformer_lens.model_bridge import TransformerBridge
from vllm import EngineArgs

from transformer_lens_vllm import VLLMBridge
from transformer_lens_vllm.harvest.storage.provenance import _fingerprint
from transformer_lens_vllm.lens.loading import UNSUPPORTED, Checkpoint

from ..support import PYTHIA, assert_close, boot_oracle, random_tokens

TOKENS = random_tokens(2, 7)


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
