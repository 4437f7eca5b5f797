"""Checkpoints as people save them: the weights and config that Hugging Face would use, or an error with the cause."""

import json
import shutil

import huggingface_hub
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from transformer_lens_vllm.authoring.tiny import random_model, shrink
from transformer_lens_vllm.vllm_compat.loading.weight_check import _absent_experts

from ..support import assert_close, edit_json, random_tokens
from ..support.families import CONFIGS, assert_matches_hugging_face, boot, save_family
from ..support.quantised import FORMATS

TOKENS = random_tokens(1, 40)
K_PROJ = "model.layers.3.self_attn.k_proj"
BACKEND = {"model_impl": "transformers"}


@pytest.fixture
def copy_of(tiny, tmp_path):
    def copy(family):
        if family in ("llama", "llama_one_kv_head", "gpt2"):
            shutil.copytree(tiny(family), tmp_path, dirs_exist_ok=True)
        else:
            save_family(family, tmp_path)
        return tmp_path, load_file(tmp_path / "model.safetensors")

    return copy


def save(weights, path):
    weights = {name: tensor.clone() for name, tensor in weights.items()}
    save_file(weights, path, {"format": "pt"}) if path.suffix == ".safetensors" else torch.save(weights, path)


def save_instead(weights, path):
    weights = {name: tensor.clone() for name, tensor in weights.items()}
    (path.parent / "model.safetensors").unlink()
    save(weights, path)


def assert_logits_match(source, **options):
    expected = AutoModelForCausalLM.from_pretrained(source, attn_implementation="eager")(TOKENS, use_cache=False).logits
    with boot(source, enforce_eager=True, **options) as bridge:
        assert_close(bridge(TOKENS), expected)


@pytest.mark.parametrize(
    ("family", "lost", "file", "options"),
    [
        ("llama", "lm_head.weight", "model.safetensors", {}),
        ("llama", f"{K_PROJ}.weight", "model.safetensors", {}),
        ("llama", "k_proj.weight", "model.safetensors", {}),
        ("llama", "model.layers.0.mlp.up_proj.weight", "pytorch_model.bin", BACKEND),
        ("llama_one_kv_head", f"{K_PROJ}.bias", "model.safetensors", {}),
        ("mixtral", "model.layers.1.block_sparse_moe.experts.5.w3.weight", "model.safetensors", {}),
        pytest.param(
            "llama",
            f"{K_PROJ}.weight",
            "model.safetensors",
            {"dtype": "bfloat16", "quantization": "fp8"},
            marks=pytest.mark.gpu,
        ),
    ],
)
def test_a_missing_weight_is_named(copy_of, family, lost, file, options):
    folder, weights = copy_of(family)
    save_instead({name: tensor for name, tensor in weights.items() if not name.endswith(lost)}, folder / file)
    with pytest.raises(ValueError, match=f"lacks .*{lost}"):
        boot(folder, **options)


@pytest.mark.slow
@pytest.mark.usefixtures("ranks")
def test_a_missing_weight_is_named_from_a_worker_process(copy_of):
    folder, weights = copy_of("llama")
    del weights[f"{K_PROJ}.weight"]
    save_instead(weights, folder / "model.safetensors")
    with pytest.raises(RuntimeError, match=f"lacks .*{K_PROJ}"):
        boot(folder, pipeline_parallel_size=2)


@pytest.mark.parametrize(
    "changes", [{"intermediate_size": 128}, {"intermediate_size": 256}, {"num_key_value_heads": 1}]
)
def test_a_weight_of_another_shape_is_named(copy_of, changes):
    folder, _ = copy_of("llama")
    edit_json(folder / "config.json", **changes)
    with pytest.raises(ValueError, match=r"_proj.weight`, of shape"):
        boot(folder)


def save_in_int8(folder, weights, lost):
    """In int8, with one scale for each output and one for each input."""
    for name in [name for name in weights if name.endswith("_proj.weight")]:
        weights[name.replace(".weight", ".input_scale")] = torch.tensor([0.05])
        weights[f"{name}_scale"] = scale = weights[name].abs().amax(1, keepdim=True) / 127
        weights[name] = (weights[name] / scale).round().to(torch.int8)
    save_instead({name: x for name, x in weights.items() if not name.endswith(lost)}, folder / "model.safetensors")
    edit_json(folder / "config.json", quantization_config=FORMATS["int8-static"][0])


@pytest.mark.parametrize(
    "lost",
    [
        "k_proj.weight",
        f"{K_PROJ}.weight_scale",
        "k_proj.weight_scale",
        "down_proj.weight_scale",
        "o_proj.input_scale",
        "v_proj.bias",
    ],
)
def test_a_weight_missing_from_a_quantised_checkpoint_is_named(copy_of, lost):
    folder, weights = copy_of("llama_one_kv_head")
    save_in_int8(folder, weights, lost)
    with pytest.raises(ValueError, match=rf"calls for: (\S*{lost}(, )?)+\.$"):
        boot(folder, dtype="bfloat16")


def test_experts_are_counted_where_padding_hides_a_gap():
    """Only kernels for the GPU pad them."""
    names = [f"layers.0.experts.{number}.{part}.weight" for number in (4, 5, 6) for part in ("w1", "w3")]
    assert _absent_experts(names, 3) == _absent_experts(["layers.0.experts.gate_up_proj"], 3) == []
    assert _absent_experts(names[:-1], 3) == names[-1:]
    assert _absent_experts(names[:-2], 3) == ["layers.0.experts.N.w1.weight of some expert N"]


def test_a_whole_quantised_checkpoint_boots(copy_of):
    folder, weights = copy_of("llama_one_kv_head")
    expected = AutoModelForCausalLM.from_pretrained(folder)(TOKENS).logits
    save_in_int8(folder, weights, "nothing")
    with boot(folder, dtype="bfloat16", enforce_eager=True) as bridge:
        # Eight bits, with one scale for all inputs.
        assert_close(bridge(TOKENS), expected, 0.2)


@pytest.mark.parametrize("suffix", [".safetensors", ".bin"])
def test_two_saved_steps_in_one_folder_are_refused(copy_of, suffix):
    folder, weights = copy_of("llama")
    save_instead(weights, folder / f"step100{suffix}")
    save({name: -x for name, x in weights.items()}, folder / f"step200{suffix}")
    with pytest.raises(ValueError, match=r"step100.*step200.* both hold"):
        boot(folder)


def test_dummy_weights_need_no_files(copy_of):
    folder, _ = copy_of("llama")
    (folder / "model.safetensors").unlink()
    with boot(folder, load_format="dummy", enforce_eager=True) as bridge:
        assert bridge(TOKENS).isfinite().all()


def test_an_unembedding_that_the_config_calls_tied_is_not_dropped(copy_of):
    folder, weights = copy_of("llama")
    edit_json(folder / "config.json", tie_word_embeddings=True)
    save_instead(weights, folder / "pytorch_model.bin")
    with pytest.raises(ValueError, match=r"lm_head.weight.*tie_word_embeddings"):
        boot(folder)
    assert_logits_match(folder, hf_overrides={"tie_word_embeddings": False})


@pytest.mark.parametrize(
    ("file", "lost"), [("pytorch_model.bin", None), ("model.safetensors", "transformer.wte.weight")]
)
def test_tied_weights_may_be_saved_under_either_name(copy_of, file, lost):
    folder, weights = copy_of("gpt2")
    weights["lm_head.weight"] = weights["transformer.wte.weight"]
    weights.pop(lost, None)
    save_instead(weights, folder / file)
    assert_logits_match(folder)


@pytest.mark.parametrize(
    ("real", "strays"),
    [
        ("model.safetensors", ["model_step100.safetensors", "consolidated.safetensors", "pytorch_model.bin"]),
        ("pytorch_model.bin", ["adapter_model.safetensors", "training_args.bin", "pytorch_model_old.bin"]),
    ],
)
def test_stray_files_are_not_read(copy_of, real, strays):
    folder, weights = copy_of("gpt2")
    # As GPT-2 is published.
    weights = {name.removeprefix("transformer."): tensor.clone() for name, tensor in weights.items()}
    save_instead(weights, folder / real)
    for stray in strays:
        save({"lm_head.weight": weights["wte.weight"] * 3} | {k: v * 2 for k, v in weights.items()}, folder / stray)
    (folder / "params.json").write_text("{}")
    assert_logits_match(folder)


def test_a_single_file_comes_before_an_index(copy_of):
    folder, weights = copy_of("llama")
    save({name: tensor * 2 for name, tensor in weights.items()}, folder / "shard.safetensors")
    index = {"metadata": {}, "weight_map": dict.fromkeys(weights, "shard.safetensors")}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    assert_logits_match(folder)
    (folder / "model.safetensors").rename(folder / "old.safetensors")
    assert_logits_match(folder)
    (folder / "shard.safetensors").unlink()
    with pytest.raises(ValueError, match=r"shard.safetensors"):
        boot(folder)


def test_a_snapshot_of_the_hub_is_read_as_a_folder_is(copy_of, tmp_path_factory, monkeypatch):
    folder, weights = copy_of("llama")
    save({name: tensor * 2 for name, tensor in weights.items()}, folder / "model_step100.safetensors")
    cache, commit = tmp_path_factory.mktemp("hub"), "a" * 40
    shutil.copytree(folder, cache / "models--lab--tiny/snapshots" / commit)
    (cache / "models--lab--tiny/refs").mkdir()
    (cache / "models--lab--tiny/refs/main").write_text(commit)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(cache))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    assert_logits_match("lab/tiny")


def test_an_adapter_that_hugging_face_would_apply_is_not_left_out(copy_of):
    folder, _ = copy_of("llama")
    (folder / "adapter_config.json").write_text("{}")
    with pytest.raises(ValueError, match=r"adapter_config.json.*enable_lora"):
        boot(folder)


WINDOWS = {"use_sliding_window": True, "sliding_window": 8, "layer_types": ["full_attention", "sliding_attention"] * 2}


def save_with(family, folder, changes):
    config = shrink(CONFIGS[family]())
    random_model(type(config).from_dict(config.to_dict() | changes)).save_pretrained(folder)
    return folder


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("gpt2", {"scale_attn_weights": False}),
        ("gpt2", {"scale_attn_by_inverse_layer_idx": True, "reorder_and_upcast_attn": True}),
        ("llama", {"sliding_window": 8, "logit_scale": 0.5}),
        ("qwen2", {"partial_rotary_factor": 0.5}),
        ("qwen3", WINDOWS),
        ("gemma", {"hidden_act": "silu", "attention_bias": True}),
        ("gemma2", {"tie_word_embeddings": False}),
        ("deepseek_v2", {"norm_topk_prob": True, "n_group": 4, "rms_norm_eps": 0.1}),
        ("deepseek_v3", {"scoring_func": "softmax"}),
        ("olmoe", {"norm_topk_prob": True, "rms_norm_eps": 0.1}),
        ("stablelm", {"norm_eps": 0.1, "sliding_window": 8}),
    ],
)
def test_config_keys_mean_what_they_do_to_hugging_face(tmp_path, family, changes):
    with boot(save_with(family, tmp_path, changes), enforce_eager=True) as bridge:
        assert_matches_hugging_face(bridge, str(tmp_path))


def unscaled(config):
    config.scale_attn_weights = False
    return config


@pytest.mark.parametrize(
    ("family", "options", "key"),
    [
        ("gpt2", {"hf_overrides": {"scale_attn_weights": False}, "model_impl": "vllm"}, "scale_attn_weights"),
        ("gpt2", {"hf_overrides": unscaled, "model_impl": "vllm"}, "scale_attn_weights"),
        ("llama", {"hf_overrides": {"logit_scale": 0.5}}, "logit_scale"),
        ("llama", {"hf_overrides": {"is_causal": False}}, "is_causal"),
        ("llama", {"hf_overrides": {"rope_theta": 1e3}}, "rope_theta"),
        ("llama", {"hf_overrides": {"rope_scaling": {"rope_type": "linear", "factor": 2.0}}}, "rope_theta"),
        ("mistral", {"hf_overrides": {"rope_scaling": {"rope_type": "dynamic", "factor": 2.0}}}, "dynamic RoPE"),
        ("mixtral", {"hf_overrides": {"hidden_act": "gelu"}}, "hidden_act"),
        ("gpt_oss", {"hf_overrides": {"swiglu_limit": 1.0}}, "swiglu_limit"),
        ("deepseek_v3", {"hf_overrides": {"rope_interleave": False}}, "rope_interleave"),
        ("gemma3_wrapped", {"hf_overrides": {"text_config": {"use_bidirectional_attention": True}}}, "bidirectional"),
    ],
)
def test_a_key_that_vllm_would_misread_is_named(tmp_path, family, options, key):
    shrink(CONFIGS[family]()).save_pretrained(tmp_path)
    with pytest.raises(NotImplementedError, match=key):
        boot(tmp_path, **options)
