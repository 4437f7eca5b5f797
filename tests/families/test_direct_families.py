"""Experts and linear attention in the direct lane, against Hugging Face. `test_families.py` has one prompt of each."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoModelForCausalLM

from transformer_lens_vllm.vllm_compat.substitutes.experts import _mix
from transformer_lens_vllm.vllm_compat.worker.expert_weights import ExpertMatrices

from ..support import assert_close, random_tokens, random_vector
from ..support.families import NO_FLOAT32_ROUTER, assert_matches_hugging_face, assert_own_gradients, boot, save_family

# They fall into several grids, and the longest spans several chunks of a recurrence, or of Llama 4's attention.
PROMPTS = [random_tokens(length, seed=length).tolist() for length in (5, 70, 1, 9, 33)]
# In float32, since rounding would send some tokens to other experts.
EXPERTS = "gpt_oss" if NO_FLOAT32_ROUTER else "qwen2_moe"
RECURRENT = ["qwen3_5", "nemotron_h"]
STEP_TOKENS = 32
OPTIONS = {"n_ctx": 128, "max_num_batched_tokens": STEP_TOKENS, "max_num_seqs": 4, "enforce_eager": True}


@pytest.fixture(scope="module", params=[EXPERTS, "llama4", *RECURRENT])
def pair(request, tmp_path_factory):
    """A bridge, Hugging Face's model, and the tolerance of the bridge's dtype."""
    folder = save_family(request.param, tmp_path_factory.mktemp(request.param))
    with boot(folder, **OPTIONS) as bridge:
        yield bridge, AutoModelForCausalLM.from_pretrained(folder), 1e-3 if bridge.cfg.dtype == torch.float32 else 0.06


@pytest.mark.parametrize("recompute", [False, True])
def test_a_ragged_batch_has_each_prompts_own_gradients(pair, monkeypatch, recompute):
    bridge, model, tolerance = pair
    monkeypatch.setattr(bridge, "recompute", recompute)
    assert_own_gradients(bridge, [model] * len(PROMPTS), PROMPTS, tolerance)


def test_hooks_see_a_batch_of_many_steps_at_once(pair):
    bridge, model, tolerance = pair
    tokens, seen = random_tokens(5, STEP_TOKENS - 3), []
    names = [name for name in bridge.coverage if name.startswith("blocks.0.mlp.") or name == "blocks.0.hook_attn_out"]
    logits = bridge.run_with_hooks(
        tokens, fwd_hooks=[(name, lambda x, hook: seen.append(x.shape[:2])) for name in names]
    )
    assert seen == [tokens.shape] * len(names)
    assert_close(logits, model(tokens).logits, tolerance)


@given(st.lists(st.lists(st.integers(-1, 2), min_size=2, max_size=2), min_size=1, max_size=4), st.booleans())
def test_a_rank_runs_its_own_experts_and_stays_in_the_graph_with_none(choices, weighs_inputs):
    chosen, first, second = torch.tensor(choices), random_vector(3, 5, 4), random_vector(3, 4, 5, seed=1)
    inputs = x, weights = [random_vector(len(chosen), width, seed=width).requires_grad_() for width in (4, 2)]
    matrices = [ExpertMatrices(each, None, None) for each in (first, second)]
    ours = _mix(*matrices, torch.tanh, weighs_inputs, *inputs, chosen)
    before, after = (weights, weights**0) if weighs_inputs else (weights**0, weights)
    hidden = torch.einsum("tkhd,td,tk->tkh", first[chosen], x, before).tanh()
    expected = torch.einsum("tkdh,tkh,tk->td", second[chosen], hidden, after * (chosen >= 0))
    results = [(y, *torch.autograd.grad(y.sum(), inputs)) for y in (ours, expected)]
    for own, right in zip(*results, strict=True):
        assert_close(own, right)


@pytest.mark.slow
@pytest.mark.usefixtures("ranks")
@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("qwen3_5_moe", {}),
        ("nemotron_h", {}),
        # The CPU's kernel cannot leave experts to another rank.
        pytest.param("gpt_oss", {"enable_expert_parallel": True}, marks=pytest.mark.gpu),
    ],
)
def test_two_ranks(tmp_path, family, options):
    folder = save_family(family, tmp_path)
    with boot(folder, tensor_parallel_size=2, enforce_eager=True, **options) as bridge:
        assert_matches_hugging_face(bridge, folder, but_scales=family == "qwen3_5_moe")
