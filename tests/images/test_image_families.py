"""Every family that takes images, against Hugging Face."""

import pytest
import torch
from safetensors.torch import load_file, save_file

from transformer_lens_vllm import VLLMBridge, spans

from ..support import assert_close
from ..support.adapters import DTYPE, TOLERANCE, make_adapter
from ..support.images import (
    CONFIGS,
    Oracle,
    assert_generation_matches,
    assert_pass_matches,
    assert_tower_matches,
    boot,
    picture,
    ragged_chats,
    said,
    save_family,
)

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
# The others have files of their own, which share one engine among their tests.
OTHERS = [family for family in CONFIGS if family not in ("qwen3_vl", "gemma3")]


@pytest.mark.slow
@pytest.mark.parametrize("family", OTHERS)
def test_family(family, tmp_path):
    folder = save_family(family, tmp_path)
    oracle = Oracle(folder)
    with boot(folder) as bridge:
        tolerance = 1e-4 if bridge.cfg.dtype == torch.float32 else 0.05
        assert_pass_matches(bridge, oracle, ragged_chats(), tolerance)
        assert_generation_matches(bridge, oracle, ragged_chats(), tolerance)
        assert_tower_matches(bridge, oracle, tolerance)


@pytest.mark.slow
@pytest.mark.parametrize(("family", "split"), [("qwen3_vl", "tensor_parallel_size"), ("gemma3", "n_devices")])
def test_several_ranks(ranks, family, split, tmp_path):
    folder = save_family(family, tmp_path)
    oracle = Oracle(folder)
    with boot(folder, **{split: 2}) as bridge:
        assert_pass_matches(bridge, oracle, ragged_chats(), 1e-4)
        assert_generation_matches(bridge, oracle, ragged_chats(), 1e-4)


@pytest.mark.slow
@pytest.mark.download(SMOLVLM)
def test_trained_smolvlm():
    oracle = Oracle(SMOLVLM)
    with VLLMBridge.from_pretrained(SMOLVLM, n_ctx=512) as bridge:
        # Its 17 tiles for each image would take minutes on a CPU.
        for processor in (bridge.processor, oracle.processor):
            processor.image_processor.do_image_splitting = False
        chats = [[said(picture(0, 6, 4), "What colours do you see?")]]
        assert_pass_matches(bridge, oracle, chats, 1e-3)
        assert_generation_matches(bridge, oracle, chats, 1e-3)

        asked = bridge.to_tokens(chats)[bridge.span_mask(chats, spans.role("user") - spans.images() - spans.special())]
        assert bridge.to_string(asked) == "What colours do you see?"
        # The template drops a message whose content is a string.
        assert_close(bridge([{"role": "user", "content": "Hello"}])[0], oracle.run([said("Hello")])["logits"], 1e-3)


@pytest.mark.slow
def test_an_adapter_serves_unless_it_reaches_into_the_tower(tmp_path):
    folder = save_family("llava", tmp_path / "base")
    oracle = Oracle(folder)
    make_adapter(Oracle(folder).model, tmp_path / "whole", 0, targets=["q_proj"])
    make_adapter(oracle.model, tmp_path / "text", 0, targets=["up_proj"])
    chat = ragged_chats()[0]
    with boot(folder, dtype=DTYPE, enable_lora=True, enforce_eager=True) as bridge:
        assert_close(bridge(chat, lora=tmp_path / "text")[0], oracle.run(chat)["logits"], TOLERANCE)
        with pytest.raises(NotImplementedError, match="adapts the vision tower"):
            bridge(chat, lora=tmp_path / "whole")


@pytest.mark.slow
def test_a_tower_that_is_missing_or_newer_than_the_boot_is_refused(tmp_path):
    folder = save_family("llava", tmp_path)
    file = tmp_path / "model.safetensors"
    save_file({name: x for name, x in load_file(file).items() if "linear_2" not in name}, file)
    with boot(folder) as bridge:
        with pytest.raises(NotImplementedError, match="linear_2"):
            bridge(ragged_chats()[0])
        file.touch()
        with pytest.raises(RuntimeError, match="saved after the boot"):
            bridge(ragged_chats()[0])
        assert bridge("Text").isfinite().all()
