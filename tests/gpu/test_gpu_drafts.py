"""Drafts in half precision, where other attention kernels run, and in each kind of graph."""

import pytest

from ..support.drafts import NGRAM, POST, Z, assert_rows_are_of_their_tokens
from ..support.gpu_engines import boot

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("engine", ["default", "piecewise-prompts"])
def test_rows_with_drafts_in_bfloat16(tiny, engine):
    with boot(tiny("llama"), engine, dtype="bfloat16", speculative_config=NGRAM) as bridge:
        for lengths in ([9], range(2, 42)):
            counts = assert_rows_are_of_their_tokens(bridge, POST, 0.05, lengths)
            assert counts.eager == counts.piecewise == 0
        assert assert_rows_are_of_their_tokens(bridge, Z, 0.05, [9]).piecewise > 0
