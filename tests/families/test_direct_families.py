"""Experts and linear attention in the direct lane, against Hugging Face. `test_families.py` has one prompt of each."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace
from transformers import AutoModelForCausalLM

from transformer_lens_vllm import edits
from transformer_lens_vllm.worker.direct.experts import Experts, mix, with_backward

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


def test_a_pass_that_pauses_at_each_hook_and_the_steps_between_leave_each_other_alone(pair, monkeypatch):
    """As on a server, whose jobs have a group."""
    bridge, backend, tokens = pair[0], pair[0]._context.backend, random_tokens(2, 7)
    is_sparse = "blocks.1.mlp.hook_router_logits" in bridge.coverage
    names = [name for name in bridge.coverage if name.startswith("blocks.1.") and name in bridge.hook_dict]
    names = [name for name in names if not name.endswith(("_result", "_input", "hook_attn_in", "hook_mlp_in"))]

    def other():
        return bridge.generate(random_tokens(3, 4), 2, do_sample=False, stop_at_eos=False, verbose=False)

    def interrupt(x, hook):
        if not (is_sparse and ".mlp." in hook.name):
            with ThreadPoolExecutor(1) as thread:
                assert torch.equal(thread.submit(other).result(30), others)

    def run(hook):
        hooks = [(name, hook) for name in names]
        vector = torch.zeros(bridge.cfg.d_model, device=bridge.cfg.device, requires_grad=True)
        loss = bridge(tokens, "loss", fwd_hooks=[("blocks.0.hook_resid_pre", edits.Add(vector)), *hooks])
        return bridge(tokens, fwd_hooks=hooks), *torch.autograd.grad(loss, vector)

    def submit(spec, *args, submit=backend.submit, **kwargs):
        return submit(replace(spec, group=0, prefers_pauses=True), *args, **kwargs)

    monkeypatch.setattr(backend, "submit", submit)
    others, expected = other(), run(lambda x, hook: None)
    for ours, alone in zip(run(interrupt), expected, strict=True):
        assert_close(ours, alone, 1e-6)


@given(
    st.lists(st.lists(st.integers(-1, 2), min_size=2, max_size=2), min_size=1, max_size=4),
    st.booleans(),
    st.sampled_from([None, 1, 2, 3]),
)
def test_grouped_experts_have_the_derivatives_of_their_formula(choices, weighs_inputs, at_once):
    """A rank that has none of the chosen experts stays in the graph."""
    chosen = torch.tensor(choices).clamp(min=-1 if at_once else 0)
    first, second = random_vector(3, 8, 4) / 2, random_vector(3, 4, 8, seed=1)
    first_bias, second_bias = random_vector(3, 8, seed=2), random_vector(3, 4, seed=3)
    inputs = x, weights = [random_vector(len(chosen), width, seed=width).requires_grad_() for width in (4, 2)]

    def take(run):
        return [(first[run], first_bias[run]), (second[run], second_bias[run])]

    experts = Experts(3, lambda: take, at_once, torch.tanh, weighs_inputs)
    ours = with_backward(lambda: mix(experts, *inputs, chosen), experts, *inputs, chosen)
    before, after = (weights, weights**0) if weighs_inputs else (weights**0, weights)
    hidden = (torch.einsum("tkhd,td,tk->tkh", first[chosen], x, before) + first_bias[chosen]).tanh()
    outputs = torch.einsum("tkdh,tkh->tkd", second[chosen], hidden) + second_bias[chosen]
    expected = torch.einsum("tkd,tk->td", outputs, after * (chosen >= 0))

    def derivatives(y):
        batched = torch.autograd.grad(y, inputs, random_vector(3, *y.shape), retain_graph=True, is_grads_batched=True)
        plain = torch.autograd.grad(y.square().sum(), inputs, create_graph=True)
        total = sum(each.square().sum() for each in plain) + y.sum()
        return y, *batched, *plain, *torch.autograd.grad(total, inputs)

    exact = derivatives(expected)
    # With no experts elsewhere, autograd may also go through `mix` itself.
    for y in (ours,) if at_once else (ours, mix(experts, *inputs, chosen)):
        for own, right in zip(derivatives(y), exact, strict=True):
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
