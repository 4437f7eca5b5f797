"""Masks with four axes."""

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
