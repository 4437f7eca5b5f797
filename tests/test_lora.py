"""LoRA per request, against PEFT."""

import peft
import pytest
import torch
from transformers import AutoModelForCausalLM

from transformer_lens_vllm import VLLMBridge

from .support import HAS_GPU, assert_close, random_tokens

# vLLM's LoRA kernels for the GPU take half precision only.
DTYPE, TOLERANCE = ("float16", 1e-2) if HAS_GPU else ("float32", 1e-4)
MID = "blocks.2.hook_resid_pre"


def make_adapter(base, folder, seed, targets=("q_proj", "v_proj", "o_proj", "up_proj", "down_proj"), rank=8):
    torch.manual_seed(seed)
    config = peft.LoraConfig(r=rank, lora_alpha=4, target_modules=list(targets), init_lora_weights=False)
    model = peft.get_peft_model(AutoModelForCausalLM.from_pretrained(base), config).eval()
    model.save_pretrained(folder)
    return model


@pytest.fixture(scope="module")
def bridge(tiny):
    with VLLMBridge.from_pretrained(tiny("llama"), dtype=DTYPE, enable_lora=True, max_loras=2, block_size=32) as bridge:
        yield bridge


def test_base_and_adapters_in_one_batch(bridge, tiny, tmp_path):
    folders = [None, tmp_path / "a", None, tmp_path / "b", tmp_path / "c"]
    base = AutoModelForCausalLM.from_pretrained(tiny("llama"))
    models = [make_adapter(tiny("llama"), folder, seed) if folder else base for seed, folder in enumerate(folders)]
    tokens, replays = random_tokens(1, 70), bridge.step_counts.graph_replays
    logits, cache = bridge.run_with_cache(tokens.repeat(5, 1), names_filter=MID, lora=folders)
    grown, grown_cache = bridge.generate(
        tokens.repeat(5, 1), 4, stop_at_eos=False, lora=folders, return_cache=True, names_filter=MID
    )
    last = bridge(tokens.repeat(5, 1), positions=[-1] * 5, lora=folders)
    for row, model in enumerate(models):
        expected = model(grown[row, None].cpu(), output_hidden_states=True)
        assert_close(logits[row], expected.logits[0, :70], TOLERANCE)
        assert_close(last[row], expected.logits[0, 69:70], TOLERANCE)
        assert_close(cache[MID][row], expected.hidden_states[2][0, :70], TOLERANCE)
        assert_close(grown_cache[MID][row], expected.hidden_states[2][0], TOLERANCE)
    assert (logits[0] - logits[1]).norm() > 0.1 * logits[0].norm()
    assert (bridge.step_counts.graph_replays > replays) == HAS_GPU


def test_what_an_adapter_would_make_wrong_is_refused(bridge, tiny, tmp_path):
    make_adapter(tiny("llama"), tmp_path / "fine", 0)
    make_adapter(tiny("llama"), tmp_path / "head", 0, targets=["lm_head"])
    make_adapter(tiny("llama"), tmp_path / "wide", 0, rank=64)
    expected = bridge("w5")
    bridge.set_use_attn_result(True)
    for folder, error, message in [
        ("fine", NotImplementedError, "hook_result.*base weights"),
        ("head", NotImplementedError, "lm_head"),
        ("wide", ValueError, "max_lora_rank=64"),
        ("missing", FileNotFoundError, "adapter_config.json"),
    ]:
        with pytest.raises(error, match=message):
            bridge.run_with_cache("w5", lora=tmp_path / folder)
        bridge.set_use_attn_result(False)
    assert_close(bridge("w5"), expected, TOLERANCE)
