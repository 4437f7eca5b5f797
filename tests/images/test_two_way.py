"""Gemma 3, whose images attend both ways. vLLM's kernels are causal here."""

import pytest
import torch

from transformer_lens_vllm import edits, patching, spans

from ..support import assert_close, relative_error
from ..support.images import (
    GREEDY,
    assert_generation_matches,
    assert_pass_matches,
    assert_tower_matches,
    boot,
    picture,
    ragged_chats,
    said,
)

FAMILY = "gemma3"
CHAT = [said("See ", picture(0), "and tell.")]


@pytest.fixture(scope="module")
def bridge(folder):
    with boot(folder, max_num_batched_tokens=128, max_num_seqs=8, block_size=32) as bridge:
        yield bridge


def test_it_matches_hugging_face(bridge, oracle):
    assert_pass_matches(bridge, oracle, ragged_chats(), 1e-4)
    assert_tower_matches(bridge, oracle, 1e-4)


def test_no_step_or_cached_prefix_cuts_an_image(bridge, oracle):
    """The prompts fill several steps, and the second round finds them in the prefix cache."""
    for _ in range(2):
        assert_generation_matches(bridge, oracle, ragged_chats() * 2, 1e-4, n_new=3)


def test_a_prompt_whose_images_fit_no_step_is_refused_only_in_generation(bridge, oracle):
    chat = [said("x" * 130, picture(0))]
    with pytest.raises(ValueError, match="max_num_batched_tokens"):
        bridge.generate(chat, max_new_tokens=1, **GREEDY)
    assert_close(bridge(chat)[0], oracle.run(chat)["logits"])


def test_a_knockout_reaches_an_images_later_keys(bridge):
    site = "blocks.1.attn.hook_attn_scores"
    last = int(bridge.span_mask(CHAT, spans.images())[0].nonzero()[-1])

    def masked(scores, hook):
        scores[..., last] = -torch.inf

    logits = bridge(CHAT, fwd_hooks=[(site, edits.MaskAttention(keys=spans.images()[-1]))])
    assert_close(logits, bridge(CHAT, fwd_hooks=[(site, masked)]))
    assert relative_error(logits[:, :last], bridge(CHAT)[:, :last]) > 1e-3


def test_a_patch_changes_an_images_earlier_positions(bridge):
    clean = [said("See ", picture(1), "and tell.")]
    _, cache = bridge.run_with_cache(clean)
    last = int(bridge.span_mask(CHAT, spans.images())[0].nonzero()[-1])
    site = "blocks.1.hook_resid_pre"

    def metric(logits):
        return logits[0, last - 1, 5]

    grid = patching.get_act_patch_resid_pre(bridge, CHAT, cache, metric)
    patched = metric(bridge(CHAT, fwd_hooks=[(site, edits.Set(cache[site][0, last], positions=last))]))
    assert_close(grid[1, last], patched)
    assert relative_error(patched, metric(bridge(CHAT))) > 1e-3
