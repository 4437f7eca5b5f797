"""The benchmarks of attention knockout and of pooling run, and the knockout's check can fail."""

from dataclasses import replace

import pytest

from benchmarks import attention, pooling
from benchmarks.notebook.rows import Call

from ..support import random_tokens

SHAPE = replace(attention.SHAPES["tiny"], n_layers=4)


@pytest.mark.parametrize("row", [*attention.ROWS.values(), *pooling.ROWS.values()], ids=lambda row: row.title)
def test_each_row_passes_its_check(llama, row):
    tokens = random_tokens(2, 16).to(llama.cfg.device)
    row.work(Call(llama, SHAPE, tokens, is_ours=True, warm_up=True))()


def test_a_hook_that_masks_nothing_fails_the_check(llama):
    idle = [("blocks.2.attn.hook_attn_scores", lambda x, hook: x)]
    with pytest.raises(AssertionError, match="largest value"):
        attention.check_hidden(Call(llama, SHAPE, random_tokens(2, 16), is_ours=True), idle)
