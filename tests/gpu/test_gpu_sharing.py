"""Shared work on a GPU, where FlashAttention reads the shared keys in half precision."""

import pytest
import torch

from transformer_lens_vllm import patching
from transformer_lens_vllm.patching import sweep

from ..support import assert_close, random_tokens
from ..support.families import boot, save_family
from ..support.sharing import always_sharing, assert_a_late_gradient_agrees, assert_sharing_agrees, support_of

pytestmark = pytest.mark.gpu


def test_shared_and_unshared_runs_agree(bridge):
    assert_sharing_agrees(bridge, 20, 1e-3)


def test_a_metric_may_keep_its_logits_on_a_stream_of_its_own(bridge, monkeypatch):
    monkeypatch.setattr(sweep, "COPIED_BYTES", 0)
    corrupted = random_tokens(2, 12)
    _, cache = bridge.run_with_cache(corrupted.flip(1))
    kept = []

    def keep(logits):
        kept.append(logits)
        return logits[0, -1, 0]

    for stream in (torch.cuda.default_stream(), torch.cuda.Stream()):
        with torch.cuda.stream(stream), always_sharing(bridge):
            patching.get_act_patch_resid_pre(bridge, corrupted, cache, keep)
        torch.cuda.synchronize()
    assert_close(*torch.stack(kept).chunk(2))


@pytest.mark.parametrize(
    ("family", "dtype", "tolerance"),
    [("llama", "float16", 0.005), ("mistral", "float16", 0.005), ("gemma2", "bfloat16", 0.04)],
)
def test_they_agree_in_half_precision(family, dtype, tolerance, tmp_path):
    with boot(save_family(family, tmp_path), dtype=dtype, enforce_eager=True) as bridge:
        assert support_of(bridge).shares_layers and support_of(bridge).shares_positions
        assert_sharing_agrees(bridge, 20, tolerance)
        assert_a_late_gradient_agrees(bridge, tolerance)
