"""Every family that takes images, against Hugging Face."""

import pytest
import torch

from transformer_lens_vllm import VLLMBridge, spans

from ..support import assert_close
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
