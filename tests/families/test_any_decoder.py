"""Families with no overlay: what a boot works out, and how it is compared with Hugging Face."""

import string
import sys
import tomllib

import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st

from transformer_lens_vllm import edits
from transformer_lens_vllm.authoring.census_configs import census_config
from transformer_lens_vllm.authoring.judge import boot_uncompared, judge
from transformer_lens_vllm.authoring.tiny import save_tiny, small_configs
from transformer_lens_vllm.authoring.writing import overlay_text
from transformer_lens_vllm.cli import main
from transformer_lens_vllm.engine.boot.comparison import Comparison, planned
from transformer_lens_vllm.protocol.hook_groups import GRADIENTS, GROUPS
from transformer_lens_vllm.protocol.overlay import load_overlay

from ..support import assert_close, random_tokens, random_vector
from ..support.families import assert_matches_hugging_face, boot, save_config, save_family
from ..support.odd_models import DoubledMLP, Plain, ReadsEarlierBlocks, save_odd_model

TOKENS = random_tokens(1, 12)
# vLLM's own code reads this, and Hugging Face's does not.
HALF_ROTATED = {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 0.5}


def test_an_unknown_family_gets_every_hook_and_is_compared_once(tmp_path, monkeypatch, recwarn, capsys):
    folder = save_tiny(transformers.NemotronConfig(num_key_value_heads=8, head_dim=64), tmp_path / "model")
    with boot(folder) as bridge:
        assert {"blocks.1.attn.hook_pattern", "blocks.1.mlp.hook_post", "blocks.1.ln2.hook_scale"} <= {*bridge.coverage}
        assert_matches_hugging_face(bridge, folder)
        hooks = list(bridge.hook_dict)
    assert not [warning for warning in recwarn if "Hugging Face" in str(warning.message)]
    # With no interpreter, only a verdict that was kept can serve.
    monkeypatch.setattr(sys, "executable", "/bin/false")
    assert main(["new-overlay", folder, "-o", str(tmp_path / "mine.toml")]) == 0
    assert tomllib.loads((tmp_path / "mine.toml").read_text())["block"]["mlp_in"] == "mlp.up_proj"
    with boot(folder, boot_uncompared, overlay=load_overlay(tmp_path / "mine.toml")) as bridge:
        assert list(bridge.hook_dict) == hooks
    assert main(["new-overlay", folder, "-o", str(tmp_path / "mine.toml")]) == 1
    assert "exists" in capsys.readouterr().err
    with pytest.raises(NotImplementedError, match=r"No copy could be compared.*ended with code 1"):
        boot(folder, hf_overrides={"norm_eps": 1e-3})


def test_a_verdict_goes_by_the_config_and_not_by_its_folder(tmp_path):
    first, second = (save_config(transformers.ArceeConfig(), tmp_path / name) for name in "ab")

    def other_eps(config):
        config.rms_norm_eps = 0.1
        return config

    def file(folder, overlay=None, **options):
        return planned(folder, options, overlay)[1]

    assert file(first) == file(second, dtype="bfloat16", hf_token="secret")
    assert file(first, hf_overrides=other_eps) == file(first, hf_overrides={"rms_norm_eps": 0.1})
    others = [file(first, hf_overrides=other_eps), file(first, model_impl="vllm"), file(first, load_overlay("llama"))]
    assert len({file(first), *others}) == 4


@pytest.mark.slow
def test_a_family_that_vllm_computes_otherwise_is_refused_or_run_by_other_code(tmp_path):
    folder = save_tiny(transformers.Exaone4Config(hidden_size=2048, rope_parameters=dict(HALF_ROTATED)), tmp_path)
    with pytest.raises(NotImplementedError, match=r"blocks\.0\.attn\.hook_rot_q differs from Hugging Face's") as caught:
        boot(folder, model_impl="vllm")
    assert len(str(caught.value)) < 300
    with boot(folder) as bridge:
        assert_matches_hugging_face(bridge, folder)


@pytest.mark.parametrize("kind", ["deepseek_v4", "qwen4_exp_text", "gemma3n_text"])
def test_several_streams_are_told_from_the_structure(tmp_path, kind):
    verdict = judge(Comparison(save_config(census_config(kind), tmp_path), {}, None))
    assert "4 residual streams" in verdict.refusal


@pytest.mark.slow
def test_several_streams_are_refused_before_any_weight_is_read(tmp_path):
    with pytest.raises(NotImplementedError, match="4 residual streams"):
        boot(save_config(census_config("qwen4_exp_text"), tmp_path))


def test_a_stream_beside_the_first_is_refused(tmp_path):
    folder, options = save_odd_model(ReadsEarlierBlocks, tmp_path)
    with pytest.raises(NotImplementedError, match=r"several residual streams.*`model\.layers\.1` reads"):
        boot(folder, boot_uncompared, **options)


def test_a_group_that_fails_is_absent_and_the_others_serve(tmp_path):
    folder, options = save_odd_model(DoubledMLP, tmp_path)
    reference = transformers.MistralForCausalLM.from_pretrained(folder)
    for block in reference.model.layers:
        block.mlp.register_forward_hook(lambda module, args, output: output + output.roll(1, dims=-1))
    with boot(folder, boot_uncompared, **options) as bridge:
        with pytest.raises(KeyError, match="no one module's output is what the MLP adds"):
            bridge.run_with_cache(TOKENS, names_filter="blocks.1.hook_mlp_out")
        with pytest.raises(NotImplementedError, match=r"`fold_ln` is not possible.*`mlp_out`"):
            bridge.enable_compatibility_mode()
        logits, cache = bridge.run_with_cache(TOKENS)
        assert_close(logits, reference(TOKENS).logits)
        assert {"blocks.1.hook_attn_out", "blocks.1.attn.hook_z", "blocks.1.mlp.hook_post"} <= cache.keys()
        assert_close(cache.decompose_resid().sum(dim=0), cache["resid_post", -1])
        with pytest.raises(NotImplementedError, match="cannot be split into heads or neurons"):
            cache.stack_neuron_results(2)
        with pytest.raises(NotImplementedError, match="cannot be called alone"):
            bridge.blocks[1].mlp(cache["resid_mid", 1])
        vector = random_vector(bridge.cfg.d_model).requires_grad_()
        bridge.run_with_hooks(TOKENS, fwd_hooks=[("blocks.2.hook_resid_pre", edits.Add(vector))]).sum().backward()
        reference.model.layers[2].register_forward_pre_hook(lambda block, args: (args[0] + vector, *args[1:]))
        assert_close(vector.grad, torch.autograd.grad(reference(TOKENS).logits.sum(), vector)[0])


def test_the_boot_check_takes_away_a_group_that_was_guessed_wrong(tiny):
    overlay = load_overlay("llama")
    overlay.name = "<inferred>"
    overlay.conventions.norm = "layer"
    with boot(tiny("llama"), boot_uncompared, overlay=overlay) as bridge:
        assert "is not a norm of kind 'layer'" in bridge.coverage.absent["blocks.0.ln1.hook_scale"]
        assert not [name for name in bridge.coverage if ".ln" in name or name.endswith("_input")]
        assert not [name for name, _ in bridge.named_parameters() if "ln" in name]
        assert_matches_hugging_face(bridge, tiny("llama"))


@pytest.fixture(scope="module")
def home_made(tmp_path_factory):
    """The verdict on a checkpoint with code of its own goes by its folder, so one folder is judged once."""
    return save_odd_model(Plain, tmp_path_factory.mktemp("home_made"))


@pytest.mark.slow
@pytest.mark.usefixtures("ranks")
@pytest.mark.parametrize("parallel", ["tensor_parallel_size", "pipeline_parallel_size"])
def test_with_no_code_to_compare_with_the_ranks_work_the_overlay_out(home_made, parallel):
    folder, options = home_made
    expected = transformers.MistralForCausalLM.from_pretrained(folder)(TOKENS, output_hidden_states=True)
    with pytest.warns(UserWarning, match="were not compared"), boot(folder, **options, **{parallel: 2}) as bridge:
        logits, cache = bridge.run_with_cache(TOKENS)
        assert_close(logits, expected.logits)
        assert_close(cache["resid_pre", 3], expected.hidden_states[3])
        assert cache["k", 3].shape == (1, 12, 2, 64)


@pytest.mark.slow
def test_a_module_that_blocks_share_has_no_hooks(tmp_path):
    folder = save_tiny(census_config("zamba2"), tmp_path)
    with boot(folder, boot_uncompared) as bridge:
        assert "run the same modules" in bridge.coverage.absent["blocks.3.attn.hook_pattern"]
        assert_matches_hugging_face(bridge, folder)
        with pytest.raises(NotImplementedError, match="reads the token ids too"):
            bridge(torch.ones(1, 3, bridge.cfg.d_model), start_at_layer=1)


@pytest.mark.slow
def test_embeddings_are_taken_as_hugging_face_takes_them_or_refused(tmp_path):
    folder = save_family("falcon_h1", tmp_path / "known")
    reference = transformers.AutoModelForCausalLM.from_pretrained(folder)
    with boot(folder, boot_uncompared) as bridge:
        vectors = bridge.embed(TOKENS)
        assert_close(bridge(vectors), reference(inputs_embeds=vectors.cpu()).logits, 1e-3)
    with boot(save_tiny(census_config("vaultgemma"), tmp_path / "unknown"), boot_uncompared) as bridge:
        for call in (lambda: bridge.embed(TOKENS), lambda: bridge(torch.ones(1, 3, bridge.cfg.d_model))):
            with pytest.raises(NotImplementedError, match="scales its embedding"):
                call()


INFERRED = ["gpt2", "gpt_neox", "olmo2", "granite", "qwen2_moe", "deepseek_v3", "qwen3_5", "nemotron_h", "cohere"]


@pytest.mark.slow
@pytest.mark.parametrize("family", INFERRED)
def test_an_inferred_overlay_has_the_hooks_of_the_shipped_one(tmp_path, family):
    folder = save_family(family, tmp_path)
    with boot(folder, boot_uncompared) as shipped, boot(folder, boot_uncompared, infers=True) as inferred:
        assert list(inferred.hook_dict) == list(shipped.hook_dict)
        assert inferred._context.info.overlay.conventions == shipped._context.info.overlay.conventions


@given(
    st.dictionaries(st.sampled_from([*GROUPS, GRADIENTS]), st.text(string.printable, min_size=1)),
    st.sampled_from(["opt", "gemma4"]),
)
def test_a_written_overlay_reads_back(tmp_path_factory, absent, name):
    overlay = load_overlay(name)
    overlay.absent = absent
    file = tmp_path_factory.mktemp("written") / f"{name}.toml"
    file.write_text(overlay_text(overlay), encoding="utf-8")
    read = load_overlay(file)
    assert [read.model, read.block, read.conventions, read.absent] == [
        overlay.model,
        overlay.block,
        overlay.conventions,
        absent,
    ]


def test_a_small_copy_keeps_a_kind_of_block_that_no_list_names():
    config = transformers.Ernie4_5_MoeConfig(moe_layer_interval=6)
    as_it_is, narrow, _ = small_configs(config, trust_remote_code=False)
    assert as_it_is() is None
    assert narrow().num_hidden_layers == 6
    # Its second block alone has both attention and a dense MLP.
    _, narrow, _ = small_configs(census_config("lfm2_moe"), trust_remote_code=False)
    assert narrow().num_dense_layers == 2
