"""Masks with four axes, and changes to `cfg`."""

import copy
import pickle

import pytest
import torch

from ..support import assert_close, random_tokens, random_vector

TOKENS = random_tokens(2, 6)
CAUSAL = torch.ones(6, 6, dtype=torch.bool).tril().expand(2, 1, 6, 6)


def without(*index, heads=1):
    mask = CAUSAL.repeat(1, heads, 1, 1)
    mask[index] = False
    return mask


ALL = slice(None)
MASKS = {
    "causal": CAUSAL,
    "packed": without(0, 0, slice(3, None), slice(3)),
    "one head": without(ALL, 2, slice(1, None), 0, heads=4),
    "one key": without(1, 0, ALL, 2),
    "added": random_vector(2, 4, 6, 6).clamp(min=-0.9).masked_fill(~CAUSAL, torch.finfo(torch.float32).min),
    "infinite": torch.zeros(2, 1, 6, 6).masked_fill(~without(ALL, 0, 4, 1), -torch.inf),
}


@pytest.mark.parametrize("mask", MASKS.values(), ids=MASKS)
def test_a_mask_with_four_axes(llama, llama_oracle, mask):
    options = {"attention_mask": mask, "return_type": "both", "names_filter": "blocks.2.attn.hook_pattern"}
    (logits, loss), cache = llama.run_with_cache(TOKENS, **options)
    (expected_logits, expected_loss), expected = llama_oracle.run_with_cache(TOKENS, **options)
    assert_close(logits, expected_logits)
    assert_close(cache["pattern", 2], expected["pattern", 2])
    for ours in (loss, llama(TOKENS, "loss", attention_mask=mask), llama.loss_fn(logits, TOKENS, mask)):
        assert_close(ours, expected_loss)


def test_a_block_and_a_later_start_take_it_too(llama):
    logits, cache = llama.run_with_cache(TOKENS, attention_mask=MASKS["packed"])
    assert_close(llama(cache["resid_pre", 2], start_at_layer=2, attention_mask=MASKS["packed"]), logits)
    assert_close(llama.blocks[1](cache["resid_pre", 1], attention_mask=MASKS["packed"])[0], cache["resid_post", 1])


@pytest.mark.local
def test_a_mask_is_learned(llama, llama_oracle):
    mask = MASKS["added"].clone().requires_grad_()
    ours, expected = (
        torch.autograd.grad(model(TOKENS, "loss", attention_mask=mask), mask)[0] for model in (llama, llama_oracle)
    )
    assert_close(ours, expected)


def test_a_mask_of_two_axes_that_is_meant_to_be_added_is_refused(llama):
    with pytest.raises(ValueError, match="not added"):
        llama(TOKENS[:1, :3], attention_mask=torch.tensor([[-torch.inf, 0.0, 0.0]]))


def test_masks_that_the_engine_cannot_apply_are_refused(llama):
    for mask in (torch.ones_like(CAUSAL), CAUSAL.long(), torch.zeros(2, 1, 1, 6)):
        with pytest.raises(NotImplementedError, match="see later ones"):
            llama(TOKENS, attention_mask=mask)
    with pytest.raises(ValueError, match="does not broadcast"):
        llama(TOKENS[:, :5], attention_mask=CAUSAL)
    with pytest.raises(ValueError, match="one length"):
        llama([TOKENS[0].tolist(), [5]], attention_mask=CAUSAL)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("ungroup_grouped_query_attention", True),
        ("attention_dir", "bidirectional"),
        ("output_logits_soft_cap", 30.0),
        ("eps", 0.1),
        ("n_layers", 2),
    ],
)
def test_a_change_of_cfg_that_the_engine_would_ignore_is_refused(llama, name, value):
    before = dict(vars(llama.cfg))
    try:
        with pytest.raises(NotImplementedError, match=name):
            setattr(llama.cfg, name, value)
        assert vars(llama.cfg) == before
    finally:
        llama.cfg.__dict__ = before
    for own in (copy.copy(llama.cfg), copy.deepcopy(llama.cfg), pickle.loads(pickle.dumps(llama.cfg))):
        assert vars(own) == before
        setattr(own, name, value)


def test_settings_and_changes_that_mean_nothing_are_taken(llama):
    before = dict(vars(llama.cfg))
    try:
        llama.cfg.ungroup_grouped_query_attention = False
        llama.cfg.output_logits_soft_cap = 0.0
        llama.cfg.note = "mine"
        llama.cfg.use_attn_in = True
        assert llama.run_with_cache(TOKENS)[1]["blocks.0.hook_attn_in"].shape == (2, 6, 4, 128)
        with pytest.raises(ValueError, match="excludes use_attn_in"):
            llama.set_use_split_qkv_input(True)
    finally:
        llama.cfg.__dict__ = before
