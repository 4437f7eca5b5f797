"""Quantised models on the GPU's kernels, against Hugging Face on their dequantised weights."""

import pytest

from ..support.quantised import assert_matches_twin, assert_same_branches, boot, load_twin, save_quantised

pytestmark = pytest.mark.gpu

CASES = {
    "fp8-blocks": ("dense", "fp8-blocks", {}),
    "fp8-blocks-experts": ("experts", "fp8-blocks", {}),
    "fp8-channels-experts": ("experts", "fp8-channels", {}),
    "fp8-static": ("dense", "fp8-static", {}),
    "int8-static": ("dense", "int8-static", {}),
    "mxfp4-experts": ("gpt_oss", "mxfp4", {}),
    "awq": ("dense", "awq", {}),
    "gptq-head": ("dense", "gptq-head", {"linear_backend": "triton"}),
    # Triton's kernels, since some builds of vLLM lack Marlin.
    "int4-experts": ("experts", "int4", {"moe_backend": "triton"}),
}


@pytest.mark.parametrize("case", CASES)
def test_a_quantised_model_matches(case, tmp_path):
    model, form, options = CASES[case]
    folder, twin = save_quantised(model, form, tmp_path)
    with boot(folder, **options) as bridge:
        assert_matches_twin(bridge, twin, form)


def test_deepseeks_layers_in_fp8_match(tmp_path):
    folder, twin = save_quantised("latent", "fp8-blocks", tmp_path)
    with boot(folder) as bridge:
        assert_same_branches(bridge, load_twin(twin), "fp8-blocks")


@pytest.mark.slow
@pytest.mark.usefixtures("ranks")
def test_quantised_experts_on_two_ranks_match(tmp_path):
    folder, twin = save_quantised("experts", "fp8-blocks", tmp_path)
    with boot(folder, tensor_parallel_size=2, enforce_eager=True) as bridge:
        assert_matches_twin(bridge, twin, "fp8-blocks")
