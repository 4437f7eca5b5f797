"""The benchmark of attention knockout runs, and its check can fail."""

from dataclasses import replace

import pytest

from benchmarks import attention
from benchmarks.notebook.rows import Call

from ..support import random_tokens

SHAPE = replace(attention.SHAPES["tiny"], n_layers=4)


@pytest.mark.parametrize("name", attention.ROWS)
def test_each_row_passes_its_check(llama, name):
    tokens = random_tokens(2, 16).to(llama.cfg.device)
    attention.ROWS[name].work(Call(llama, SHAPE, tokens, is_ours=True, warm_up=True))()


def test_a_hook_that_masks_nothing_fails_the_check(llama):
    idle = [("blocks.2.attn.hook_attn_scores", lambda x, hook: x)]
    with pytest.raises(AssertionError, match="largest value"):
        attention.check_hidden(Call(llama, SHAPE, random_tokens(2, 16), is_ours=True), idle)
