"""Checks of a generation, for any engine."""

import asyncio

import torch

from . import assert_close, random_tokens

PRE, POST, PATTERN = "blocks.1.hook_resid_pre", "blocks.3.hook_resid_post", "blocks.2.attn.hook_pattern"
GREEDY = {"do_sample": False, "stop_at_eos": False, "verbose": False}
# It cuts prompts into chunks, and preempts one of four replies of 90 tokens.
TIGHT = {"block_size": 32, "num_gpu_blocks_override": 7, "n_ctx": 128, "max_num_batched_tokens": 16, "max_num_seqs": 4}


def streamed(bridge, *arguments, **options):
    """Every step of `astream`."""

    async def collect():
        return [step async for step in bridge.astream(*arguments, **options)]

    return asyncio.run(collect())


def assert_rows_equal_one_pass(model, tokens, cache, hooks_of_row=lambda row: []):
    """Each row of a generation's cache against one pass over that row's tokens."""
    for row in range(len(tokens)):
        real = cache.attention_mask[row].bool().cpu()
        with model.hooks(fwd_hooks=hooks_of_row(row)):
            expected = model.run_with_cache(tokens.cpu()[row, real][None], names_filter=list(cache))[1]
        for name, value in cache.items():
            value = value[row].cpu()
            own = value[:, real][..., real] if name.endswith(("pattern", "scores")) else value[real]
            assert_close(own, expected[name][0], what=f"row {row} {name}")
            assert name.endswith(("pattern", "scores", "scale")) or not value[~real].any()


class ForcePhraseInsteadOf:
    """The first time that a reply would say `token`, it says `phrase`."""

    def __init__(self, token, phrase):
        self.token, self.phrase, self.started = token, phrase, None

    def __call__(self, token_ids, logits):
        if self.started is None and logits.argmax() == self.token:
            self.started = len(token_ids)
        if self.started is None or len(token_ids) - self.started >= len(self.phrase):
            return logits
        forced = torch.full_like(logits, -torch.inf)
        forced[self.phrase[len(token_ids) - self.started]] = 0
        return forced


def assert_logits_processors_keep_to_their_prompts(bridge):
    prompts = random_tokens(1, 40, seed=5).repeat(3, 1)
    free = bridge.generate(prompts, 8, **GREEDY)[:, 40:].tolist()
    force, seen = ForcePhraseInsteadOf(free[0][2], [7, 8, 9]), []
    at = free[0].index(free[0][2])

    def watch(token_ids, logits):
        seen.append(token_ids)
        return logits

    replies = bridge.generate(prompts, 8, logits_processors=[[force, watch], None, [force]], **GREEDY)[:, 40:].tolist()
    assert replies[0][: at + 3] == [*free[0][:at], 7, 8, 9]
    assert replies[1:] == [free[1], replies[0]]
    assert seen == [replies[0][:length] for length in range(8)]
    assert force.started is None
