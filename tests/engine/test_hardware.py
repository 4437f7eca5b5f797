"""No default stops a boot: the choices that depend on the card, for cards that the tests never meet."""

import json

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from transformer_lens_vllm import VLLMBridge
from transformer_lens_vllm.engine.boot import hardware, limits, options
from transformer_lens_vllm.engine.boot.hardware import Traits
from transformer_lens_vllm.vllm_compat.engine.isolation import Isolation

from ..support.families import CONFIGS

CARDS = {"cpu": None, "T4": (7, 5), "A100": (8, 0), "4090": (8, 9), "H100": (9, 0), "B200": (10, 0), "5090": (12, 0)}


def heads(*sizes, **traits):
    return Traits(frozenset(sizes), **traits)


@pytest.mark.parametrize(
    ("model", "keywords", "in_float32"),
    [
        (heads(128), {}, "cpu T4 A100 4090 H100 B200 5090"),
        (heads(256), {}, "cpu A100 4090 H100 5090"),
        (heads(256, 512), {}, "cpu A100 H100"),
        (heads(576, latent_attention=True), {}, "cpu"),
        (heads(128, linear_attention=True), {}, ""),
        (heads(64), {"enable_lora": True}, "cpu"),
        (heads(64), {"attention_backend": "FLASH_ATTN"}, "cpu"),
    ],
)
def test_the_default_is_float32_where_that_runs_and_else_the_best_other(model, keywords, in_float32):
    for name, card in CARDS.items():
        dtype, notice = hardware.choose_dtype(card, model, keywords)
        if name in in_float32.split():
            assert (dtype, notice) == ("float32", None), name
            continue
        assert dtype == ("float16" if name == "T4" else "bfloat16"), name
        assert f"runs in {dtype}" in notice
        with pytest.raises(NotImplementedError, match=f"float32. Pass dtype='{dtype}'"):
            hardware.choose_dtype(card, model, {**keywords, "dtype": "float32"})


def test_a_model_that_no_dtype_runs_gets_every_reason():
    with pytest.raises(NotImplementedError, match=r"shared memory.*no bfloat16.*overflows"):
        hardware.choose_dtype(CARDS["T4"], heads(256, float16_fault="It overflows"), {})


@given(
    st.sampled_from(list(CARDS.values())),
    st.builds(heads, st.integers(32, 576), latent_attention=st.booleans(), linear_attention=st.booleans()),
    st.fixed_dictionaries({"enable_lora": st.booleans()}),
)
def test_the_chosen_dtype_can_be_asked_for_and_then_gives_no_notice(card, model, keywords):
    dtype, _ = hardware.choose_dtype(card, model, keywords)
    assert hardware.choose_dtype(card, model, {**keywords, "dtype": dtype}) == (dtype, None)


def traits_of(folder, family, architecture, **keywords):
    config = CONFIGS[family]()
    config.architectures = [architecture]
    config.save_pretrained(folder)
    return options._traits(options.make_model_config({"model": str(folder), **keywords}))


def test_traits_are_read_from_real_configs(tmp_path):
    gemma = traits_of(tmp_path / "gemma4", "gemma4", "Gemma4ForCausalLM")
    assert gemma.head_sizes == {64, 128} and hardware.graph_mode(gemma) == "FULL"
    assert traits_of(tmp_path / "gemma2", "gemma2", "Gemma2ForCausalLM").float16_fault
    latent = traits_of(tmp_path / "deepseek", "deepseek_v3", "DeepseekV3ForCausalLM")
    assert hardware.graph_mode(latent) == "FULL_DECODE_ONLY"
    mamba = traits_of(tmp_path / "nemotron", "nemotron_h", "NemotronHForCausalLM")
    assert hardware.graph_mode(mamba) == "FULL_DECODE_ONLY" and hardware.choose_dtype(None, mamba, {})[0] == "float32"
    assert hardware.graph_mode(traits_of(tmp_path / "llama4", "llama4", "Llama4ForCausalLM")) == "NONE"
    for backend, mode in [("auto", "FULL"), ("transformers", "NONE")]:
        assert hardware.graph_mode(traits_of(tmp_path, "gpt_oss", "GptOssForCausalLM", model_impl=backend)) == mode


def test_a_checkpoint_that_is_quantised_only_by_a_file_beside_its_config_keeps_its_dtype(tmp_path):
    quantisation = {"producer": {"name": "modelopt"}, "quantization": {"quant_algo": "FP8"}}
    (tmp_path / "hf_quant_config.json").write_text(json.dumps(quantisation))
    traits = traits_of(tmp_path, "llama", "LlamaForCausalLM")
    assert hardware.choose_dtype(CARDS["H100"], traits, {}) == ("bfloat16", None)


@pytest.mark.parametrize(("gigabytes", "expected"), [(16, 64), (24, 64), (40, 128), (80, 256), (640, 256)])
def test_qwen3_5_runs_as_many_requests_as_its_states_leave_room_for(gigabytes, expected):
    # Qwen3.5-4B's, whose states take 50 MB for each request.
    sizes = {"linear_num_value_heads": 32, "linear_key_head_dim": 128, "linear_value_head_dim": 128}
    layers = {"layer_types": (["linear_attention"] * 3 + ["full_attention"]) * 8}
    assert limits.recurrent_requests(sizes | layers, gigabytes * 10**9) == expected
    assert limits.recurrent_requests({"model_type": "nemotron_h"}, gigabytes * 10**9) == 64


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("VLLM_USE_V2_MODEL_RUNNER", "0"),
        ("VLLM_CUDAGRAPH_WARMUP_ONCE_PER_REGIME", "1"),
        ("VLLM_RESIDUAL_SP_MIN_TOKENS", "1024"),
    ],
)
def test_a_variable_that_would_bypass_the_taps_is_refused(name, value):
    options.check_variables(options.boot_environment({})[0])
    with pytest.raises(NotImplementedError, match=f"{name}={value}.*Unset"):
        options.check_variables({name: value})


def test_a_gpu_of_another_generation_than_the_first_is_refused():
    cards = [CARDS["H100"], CARDS["T4"], CARDS["H100"]]
    assert hardware.common_card(cards, [2, 0]) == CARDS["H100"]
    with pytest.raises(NotImplementedError, match=r"GPU 1 .*CUDA_VISIBLE_DEVICES"):
        hardware.common_card(cards, [2, 1])
    with pytest.raises(ValueError, match="sees 3"):
        hardware.common_card(cards, [3])


def test_what_vllm_makes_at_first_use_belongs_to_one_engine():
    from vllm.utils import torch_utils

    first, second, found = Isolation(), Isolation(), []
    for isolation in (first, second, first, second):
        with isolation.entered():
            found.append(torch_utils._aux_stream)
            torch_utils._aux_stream = isolation
    assert found == [None, None, first, second] and torch_utils._aux_stream not in (first, second)


def test_flashinfers_sampler_is_never_compiled():
    assert options.boot_environment({})[0]["VLLM_USE_FLASHINFER_SAMPLER"] == "0"


@pytest.mark.gpu
def test_lora_boots_with_the_default_dtype_and_says_once_which_it_got(tiny):
    with pytest.warns(UserWarning, match="LoRA.*runs in") as caught:
        bridge = VLLMBridge.from_pretrained(tiny("llama"), enable_lora=True, enforce_eager=True)
    with bridge:
        assert bridge.cfg.dtype != torch.float32 and bridge("w5").isfinite().all()
    assert sum("runs in" in str(each.message) for each in caught) == 1
