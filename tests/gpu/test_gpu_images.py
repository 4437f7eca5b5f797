"""Images with CUDA graphs, Model Runner V2 and async scheduling."""

import pytest
import torch

from ..support import assert_close
from ..support.gpu_engines import Steps
from ..support.images import (
    GREEDY,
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

pytestmark = pytest.mark.gpu
SITE = "blocks.2.hook_resid_post"


@pytest.fixture(scope="module", params=["qwen3_vl", "gemma3"])
def pair(request, tmp_path_factory):
    folder = save_family(request.param, tmp_path_factory.mktemp(request.param))
    limits = {"kv_cache_memory_bytes": 2**27, "gpu_memory_utilization": 0.02, "max_num_batched_tokens": 256}
    with boot(folder, dtype="float32", max_num_seqs=16, **limits) as bridge:
        yield bridge, Oracle(folder)


def test_passes_match_hugging_face(pair):
    assert_pass_matches(*pair, ragged_chats(), 1e-4)


def test_the_tower_matches_hugging_face(pair):
    assert_tower_matches(*pair, 1e-4)


def test_generation_replays_graphs(pair):
    bridge, oracle = pair
    for _ in range(2):
        with Steps(bridge) as steps:
            assert_generation_matches(bridge, oracle, ragged_chats() * 3, 1e-4)
        assert steps.replays


@pytest.mark.parametrize("site", [SITE, "blocks.3.attn.hook_z"])
def test_each_image_has_its_own_values_in_a_step_that_fits_a_graph(pair, site):
    """From the second time on, a step with the other hook would replay a piecewise graph."""
    bridge, oracle = pair
    for seed in range(3):
        chat = [said("Look closely at what follows: ", picture(seed), "and then say it.")]
        with Steps(bridge) as steps, torch.no_grad():
            _, cache = bridge.generate(chat, max_new_tokens=1, return_cache=True, names_filter=[SITE, site], **GREEDY)
        assert_close(cache[SITE][0, :-1], oracle.run(chat)[SITE])
        if site == SITE and not bridge._context.info.vision.family.is_two_way:
            assert not steps.eager
