"""Pooled generations inside CUDA graphs, where requests run on past the ends of their replies."""

import pytest

from ..support.gpu_engines import Steps
from ..support.pooling import POOLS, assert_replies_pool

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("pool", POOLS)
def test_replies_are_pooled_from_graphs(bridge, llama_oracle, pool):
    with Steps(bridge) as steps:
        lengths = assert_replies_pool(bridge, llama_oracle, pool, n_new=100)
    assert steps.replays >= max(lengths) and steps.eager <= 1
    assert_replies_pool(bridge, llama_oracle, pool, lengths=range(2, 60), device="cpu")
    assert_replies_pool(bridge, llama_oracle, pool, names=("blocks.2.attn.hook_z",))
