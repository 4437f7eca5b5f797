"""Hooks that no kernel serves, between the pieces of a CUDA graph."""

import asyncio

import pytest
import torch

from transformer_lens_vllm import edits

from ..support import assert_caches_close, assert_close, random_tokens
from ..support.generation import GREEDY, assert_rows_equal_one_pass
from ..support.gpu_engines import PRE, Steps, V, boot, in_graphs

pytestmark = pytest.mark.gpu


def square(x, hook):
    return x + 0.3 * x.square()


def test_python_hooks_on_the_stream_see_what_came_before_them(bridge, llama_oracle):
    prompts, seen = [random_tokens(length, seed=length).tolist() for length in (5, 9, 2)], []

    def watch(x, hook):
        seen.append(x.clone())

    # Given out of order.
    mlp = "blocks.2.hook_mlp_out"
    hooks = [(mlp, square), (PRE, edits.Add(V, 0.2)), (PRE, square), (PRE, edits.Scale(0.7)), (PRE, watch)]
    options = {"return_cache": True, "names_filter": in_graphs, "device": "cpu", **GREEDY}
    with Steps(bridge) as steps:
        tokens, cache = bridge.generate(prompts, 6, fwd_hooks=hooks, **options)
    # The first step of each shape is not recorded.
    assert (steps.eager, steps.piecewise) == (7, 5)
    assert torch.equal(torch.cat(seen, dim=1).cpu(), cache[PRE])
    assert_rows_equal_one_pass(llama_oracle, tokens, cache, lambda row: hooks)


def test_a_head_is_zeroed_and_neurons_are_kept_while_decoding(bridge, llama_oracle):
    kept = torch.ones(bridge.cfg.n_heads, 1)
    kept[1] = 0
    for layer in range(3):
        hooks = [(f"blocks.{layer}.attn.hook_z", edits.Scale(kept))]
        options = {"fwd_hooks": hooks, "names_filter": f"blocks.{layer + 1}.mlp.hook_post", "device": "cpu", **GREEDY}
        with Steps(bridge) as steps:
            tokens, cache = bridge.generate(random_tokens(5, 7, seed=layer), 8, return_cache=True, **options)
        assert steps.piecewise == 7
        assert_rows_equal_one_pass(llama_oracle, tokens, cache, lambda row, hooks=hooks: hooks)


def test_a_sweep_over_layers_needs_one_recording(bridge, llama_oracle):
    tokens = random_tokens(2, 9)
    with Steps(bridge) as steps:
        for layer in range(4):
            hooks = [(f"blocks.{layer}.mlp.hook_post", square)]
            assert_close(*(each.run_with_hooks(tokens, fwd_hooks=hooks) for each in (bridge, llama_oracle)))
    assert steps.piecewise == 3


@pytest.mark.parametrize(
    "name",
    [*(f"attn.hook_{leaf}" for leaf in ("q", "rot_k", "pattern", "result")), "ln1.hook_normalized", "hook_resid_mid"],
)
def test_a_replay_gives_the_bits_of_the_eager_pass(bridge, name):
    def run(tokens):
        return bridge.run_with_cache(tokens, fwd_hooks=[(f"blocks.1.{name}", lambda x, hook: x.mul_(0.5))])

    bridge.set_use_attn_result(True)
    try:
        tokens = random_tokens(3, 13)
        logits, cache = run(tokens)
        # Other tokens and fewer of them, in the same graph.
        assert not torch.equal(run(random_tokens(3, 12, seed=1))[0][:, 0], logits[:, 0])
        with Steps(bridge) as steps:
            replayed_logits, replayed = run(tokens)
    finally:
        bridge.set_use_attn_result(False)
    assert steps.piecewise == 1
    assert torch.equal(replayed_logits, logits)
    assert [each for each in cache if not torch.equal(replayed[each], cache[each])] == []
    assert not torch.allclose(logits, bridge(tokens), atol=1e-3)


def test_an_edit_of_a_modules_input_is_never_replayed(bridge, llama_oracle):
    tokens, hooks = random_tokens(2, 11), [("blocks.1.mlp.hook_in", square)]
    for _ in range(2):
        plain = bridge.run_with_cache(tokens, names_filter=hooks[0][0])[1]
    assert_caches_close(plain, llama_oracle.run_with_cache(tokens)[1])
    with Steps(bridge) as steps:
        logits = bridge.run_with_hooks(tokens, fwd_hooks=hooks)
    assert steps.piecewise == 0
    assert_close(logits, llama_oracle.run_with_hooks(tokens, fwd_hooks=hooks))


def test_nothing_is_recorded_while_the_users_own_code_may_run(tiny):
    options = {"fwd_hooks": [("blocks.1.attn.hook_z", edits.Scale(0.5))], "max_new_tokens": 30, **GREEDY}

    async def beside_other_work():
        call = asyncio.ensure_future(own.agenerate(random_tokens(2, 5), **options))
        for _ in range(10**6):
            # Both would raise during a recording.
            torch.randn(3, device="cuda")
            torch.cuda.synchronize()
            if (await asyncio.wait([call], timeout=0.001))[0]:
                return call.result()

    with boot(tiny("llama"), "default") as own:
        with Steps(own) as steps:
            tokens = asyncio.run(beside_other_work())
        assert steps.piecewise == 0
        assert torch.equal(own.generate(random_tokens(2, 5), **options), tokens)
        with Steps(own) as steps:
            assert torch.equal(asyncio.run(beside_other_work()), tokens)
        assert steps.piecewise == 30
