"""Quantised models, against Hugging Face on their dequantised weights. These are the CPU's kernels."""

import os
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file

from transformer_lens_vllm.worker.dequantise import UnknownFormatError, dequantise

from ..support import HAS_GPU, assert_close, boot_oracle, random_tokens, random_vector, restored
from ..support.adapters import make_adapter
from ..support.families import assert_own_gradients
from ..support.quantised import (
    FORMATS,
    GROUP,
    assert_matches_twin,
    assert_same_branches,
    boot,
    load_twin,
    save_quantised,
)

pytestmark = pytest.mark.skipif(HAS_GPU, reason="these are the CPU's kernels")

TOKENS = random_tokens(2, 12)


@pytest.fixture(scope="module")
def _pair(tmp_path_factory):
    folder, twin = save_quantised("dense", "awq", tmp_path_factory.mktemp("awq"))
    with boot(folder) as bridge:
        yield bridge, twin


@pytest.fixture
def pair(_pair):
    with restored(_pair[0]):
        yield _pair


@pytest.mark.parametrize("form", ["int4", "int4-zeros", "awq", "gptq-head", "fp8-channels", "int8-static"])
def test_a_dense_model_matches(form, tmp_path):
    folder, twin = save_quantised("dense", form, tmp_path)
    with boot(folder) as bridge:
        assert_matches_twin(bridge, twin, form)


@pytest.fixture
def expert_kernels(monkeypatch):
    if not torch.cpu._is_avx512_bf16_supported():
        pytest.skip("the kernels need AVX-512 with bfloat16")
    from vllm.model_executor.kernels.linear.scaled_mm.cpu import CPUFp8BlockScaledMMKernel
    from vllm.model_executor.layers.fused_moe.experts import cpu_moe

    # vLLM asks for AMX, and its kernels also run without.
    monkeypatch.setattr(CPUFp8BlockScaledMMKernel, "is_supported", staticmethod(lambda *_, **__: (True, None)))
    for kernel in (cpu_moe.CPUExpertsFp8, cpu_moe.CPUExpertsInt4, cpu_moe.CPUExpertsMxfp4):
        monkeypatch.setattr(kernel, "_supports_current_device", staticmethod(lambda: True))
    # So that the experts are dequantised a few at a time, as those of a large model are.
    monkeypatch.setattr("transformer_lens_vllm.vllm_compat.worker.expert_weights._MOST_ELEMENTS", 3 * 3 * 256 * 512)


@pytest.mark.usefixtures("expert_kernels")
def test_deepseeks_layers_in_fp8_match(tmp_path):
    folder, twin = save_quantised("latent", "fp8-blocks", tmp_path)
    with boot(folder) as bridge:
        assert_same_branches(bridge, load_twin(twin), "fp8-blocks")


@pytest.mark.usefixtures("expert_kernels")
@pytest.mark.parametrize("form", ["fp8-blocks", "int4", "gptq", "awq", "mxfp4"])
def test_a_mixture_of_experts_matches(form, tmp_path):
    folder, twin = save_quantised("gpt_oss" if form == "mxfp4" else "experts", form, tmp_path)
    with boot(folder) as bridge:
        assert_matches_twin(bridge, twin, form)


@pytest.mark.slow
@pytest.mark.usefixtures("ranks")
def test_two_ranks_match(tmp_path):
    folder, twin = save_quantised("dense", "awq", tmp_path)
    with boot(folder, tensor_parallel_size=2, enforce_eager=True) as bridge:
        assert_matches_twin(bridge, twin, "awq")


def test_direct_logit_attribution_is_transformer_lens(pair):
    def attribution(model):
        model.enable_compatibility_mode()
        _, cache = model.run_with_cache(TOKENS)
        heads = cache.stack_head_results(pos_slice=-1)
        return cache.logit_attrs(heads, TOKENS[:, 0], pos_slice=-1).float()

    bridge, twin = pair
    assert_close(attribution(bridge), attribution(boot_oracle(twin)), 0.03)


def test_a_heads_own_input_has_transformer_lens_effect_and_gradient(pair):
    def run(model):
        vector = (random_vector(4, 256) / 10).requires_grad_()
        model.set_use_split_qkv_input(True)
        hooks = [("blocks.0.hook_v_input", lambda x, hook: x + vector.to(x))]
        logits = model.run_with_hooks(TOKENS, fwd_hooks=hooks).float()
        return logits, *torch.autograd.grad(logits[:, -1, 5].sum(), vector)

    bridge, twin = pair
    for ours, theirs in zip(run(bridge), run(boot_oracle(twin)), strict=True):
        assert_close(ours, theirs, 0.03)


def test_a_graph_changes_no_value_of_a_layer_that_rounds(tmp_path):
    with boot(save_quantised("dense", "fp8-channels", tmp_path)[0]) as bridge:
        name = "blocks.0.attn.hook_v"
        _, plain = bridge.run_with_cache(TOKENS, names_filter=name)
        _, with_graph = bridge.run_with_cache(TOKENS, names_filter=name, return_type="loss", incl_bwd=True)
    # A product with the dequantised weights would differ by 3%.
    assert_close(with_graph[name], plain[name], 0.015)


def test_batched_gradients_are_those_of_each_member(pair):
    def logits(vector):
        hooks = [("blocks.0.hook_resid_pre", lambda x, hook: x + vector.to(x))]
        return pair[0].run_with_hooks(TOKENS, fwd_hooks=hooks)[0, -1, :3]

    batched, each = (torch.autograd.functional.jacobian(logits, torch.zeros(256), vectorize=on) for on in (True, False))
    assert_close(batched, each, 0.02)


def test_an_adapter_on_quantised_weights_has_pefts_gradients(tmp_path):
    folder, twin = save_quantised("dense", "int4", tmp_path)
    model = make_adapter(twin, tmp_path / "adapter", seed=0)
    with boot(folder, enable_lora=True) as bridge:
        assert_own_gradients(bridge, [model], TOKENS[:1].tolist(), 0.03, lora=str(tmp_path / "adapter"))


def test_edits_of_quantised_weights_are_refused_and_others_act(pair):
    bridge, _ = pair
    before = bridge(TOKENS)
    for name in ("W_O", "b_O"):
        weight = getattr(bridge.blocks[0].attn, name)
        with pytest.raises(NotImplementedError, match=f"{name} cannot be edited.*quantised"):
            weight.zero_()
        assert weight.any()
    assert torch.equal(bridge(TOKENS), before)
    bridge.W_U.mul_(2)
    assert_close(bridge(TOKENS), 2 * before)


@pytest.mark.parametrize(("keeps_time", "cause"), [(False, "has changed or gone"), (True, "miss its kernel's output")])
def test_a_checkpoint_that_changed_after_the_boot_is_never_served(keeps_time, cause, tmp_path):
    folder, _ = save_quantised("dense", "gptq", tmp_path)
    file = Path(folder) / "model.safetensors"
    with boot(folder) as bridge:
        before, status = bridge(TOKENS), file.stat()
        tensors = {name: x.flip(0) if "down_proj.qweight" in name else x.clone() for name, x in load_file(file).items()}
        save_file(tensors, file)
        if keeps_time:
            os.utime(file, ns=(status.st_atime_ns, status.st_mtime_ns))
        with pytest.raises(NotImplementedError, match=cause):
            _ = bridge.blocks[0].mlp.W_out
        with pytest.raises(NotImplementedError, match=cause):
            bridge.run_with_cache(TOKENS, return_type="loss", incl_bwd=True)
        assert torch.equal(bridge(TOKENS), before)


def test_repacked_weights_that_no_file_holds_are_refused_with_that_cause(tmp_path):
    with boot(save_quantised("dense", "int8-static", tmp_path)[0], load_format="dummy") as bridge:
        with pytest.raises(NotImplementedError, match=r"W_O is not available.*no safetensors file"):
            _ = bridge.W_O
        with pytest.raises(NotImplementedError, match="no safetensors file"):
            bridge.run_with_cache(TOKENS, return_type="loss", incl_bwd=True)
        assert "blocks.0.attn.hook_result" not in bridge.coverage
        assert bridge(TOKENS).isfinite().all()


@given(st.sampled_from(sorted(FORMATS.keys() - {"mxfp4"})), st.integers(1, 3), st.integers(1, 3), st.booleans())
def test_each_format_gives_its_matrix_alone_or_among_experts(form, n_rows, n_columns, as_expert):
    tensors, expected = FORMATS[form][1](random_vector(n_rows * GROUP, n_columns * GROUP))
    if as_expert:
        tensors = {name: torch.stack([x.float().mul(0).to(x.dtype), x]) for name, x in tensors.items()}
    ours = dequantise(tensors, n_columns * GROUP, torch.float32)
    assert torch.equal(ours[1] if as_expert else ours, expected)


@given(st.integers(1, 9), st.integers(2, 9))
def test_the_last_block_of_scales_may_be_cut_short(d_out, d_in):
    codes, scales = random_vector(d_out, d_in).to(torch.float8_e4m3fn), random_vector(-(-d_out // 4), -(-d_in // 4))
    ours = dequantise({"weight": codes, "weight_scale_inv": scales}, d_in, torch.float32, block=[4, 4])
    assert torch.equal(ours, codes.float() * scales[torch.arange(d_out)[:, None] // 4, torch.arange(d_in) // 4])


def test_other_formats_are_unknown():
    three_bits = {"weight_packed": torch.zeros(8, 12, dtype=torch.int32), "weight_scale": torch.ones(8, 1)}
    nvfp4 = {"weight": torch.zeros(8, 64, dtype=torch.uint8), "weight_scale": torch.ones(8, 8)}
    for tensors in (three_bits, nvfp4 | {"weight_scale_2": torch.ones(1)}, {"weight": torch.zeros(8, 128).char()}):
        with pytest.raises(UnknownFormatError):
            dequantise(tensors, 128, torch.float32)
