"""What only a GPU shows: CUDA graphs, async scheduling and pinned memory.

The rest of the suite runs on the GPU too, where there is one.
"""

import asyncio
import gc

import pytest
import torch
import vllm

from transformer_lens_vllm import VLLMBridge, edits

from ..support import (
    TINY_CONFIGS,
    assert_caches_close,
    assert_close,
    boot_oracle,
    random_tokens,
    relative_error,
    save_tiny_model,
)
from ..support.failing_hooks import assert_failing_hooks_lose_nothing
from ..support.generation import GREEDY, assert_logits_processors_keep_to_their_prompts, assert_rows_equal_one_pass
from ..support.gpu_engines import POST, PRE, READ, Steps, V, boot, in_graphs

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_captures_come_from_graphs_and_other_hooks_cost_only_their_own_steps(bridge, llama_oracle, device):
    tokens = random_tokens(3, 11, seed=21)
    expected_logits, expected = llama_oracle.run_with_cache(tokens)
    for names_filter, counts in [(in_graphs, (1, 0)), (None, (0, 1)), (in_graphs, (1, 0))]:
        with Steps(bridge) as steps:
            logits, cache = bridge.run_with_cache(tokens, names_filter=names_filter, device=device)
        assert (steps.replays, steps.eager) == counts
        assert cache[POST].device.type == device
        assert_close(logits, expected_logits)
        assert_caches_close(cache, expected)
    with Steps(bridge) as steps:
        bridge.generate(tokens, 9, fwd_hooks=[("blocks.0.attn.hook_z", edits.Scale(0.5, "prompt"))], **GREEDY)
    assert (steps.replays, steps.eager) == (8, 1)


@pytest.mark.parametrize("lengths", [[500] * 40, list(range(1, 200))], ids=["long", "ragged"])
def test_large_steps_copy_to_the_host_beside_the_forward_pass(bridge, llama_oracle, lengths):
    tokens = random_tokens(len(lengths), max(lengths), seed=22)
    prompts = [row[:length] for row, length in zip(tokens.tolist(), lengths, strict=True)]
    cache = bridge.run_with_cache(prompts, names_filter=in_graphs, device="cpu", return_type=None)[1]
    expected = llama_oracle.run_with_cache(tokens, names_filter=list(cache))[1]
    for name in cache:
        assert_close(cache[name], expected[name] * cache.attention_mask[..., None], what=name)


def test_dropped_pages_are_used_again_and_kept_ones_are_not(bridge):
    def capture(seed):
        return bridge.run_with_cache(
            random_tokens(80, 500, seed=seed), names_filter=POST, device="cpu", return_type=None
        )[1][POST]

    first = capture(1)
    kept, address, copy = first[3], first.data_ptr(), first[3].clone()
    del first
    assert capture(2).data_ptr() != address
    assert torch.equal(kept, copy)
    del kept
    assert address in [each.data_ptr() for each in (capture(3), capture(4))]


def test_each_request_is_steered_on_generated_positions_inside_graphs(bridge, llama_oracle):
    prompts = [random_tokens(length, seed=length).tolist() for length in (3, 9, 5, 7, 4, 8, 2, 6)]

    def hooks_for(positions):
        own = [
            edits.Add(V, 0.5, positions(0)),
            edits.Add(-V, 0.4, positions(1), norm_match=True),
            edits.Set(V, positions(2)),
            edits.Scale(0.3, positions(3)),
            edits.ProjectOut(V, positions(4)),
            edits.Clamp(V, 1.0, 2.0, positions=positions(5)),
            edits.When(READ, 0.0, edits.When(-V, -20.0, edits.Clamp(V, max=-0.2, read=READ, positions=positions(6)))),
            None,
        ]
        sites = ["blocks.0.hook_attn_out", "blocks.0.hook_resid_mid", "blocks.0.hook_mlp_out", PRE, PRE]
        return [(site, own) for site in sites]

    hooks = [(site, edits.PerPrompt(own)) for site, own in hooks_for(lambda row: "generated")]
    options = {"max_new_tokens": 12, "return_cache": True, "device": "cpu", **GREEDY}
    with Steps(bridge) as steps:
        tokens, cache = bridge.generate(prompts, fwd_hooks=hooks, names_filter=in_graphs, **options)
    assert (steps.replays, steps.eager) == (13, 0)
    with Steps(bridge) as steps:
        eager_tokens, eager = bridge.generate(prompts, fwd_hooks=hooks, **options)
    assert steps.replays == 0
    assert torch.equal(tokens, eager_tokens)
    assert_caches_close(cache, eager)
    plain = bridge.generate(prompts, names_filter=POST, **options)[1]
    assert [relative_error(cache[POST][row], plain[POST][row]) > 0.01 for row in range(8)] == [True] * 7 + [False]
    absolute = hooks_for(lambda row: slice(len(prompts[row]), None))

    def in_place(edit):
        """TransformerLens 4.5 loses a tensor that is returned at hook_resid_mid."""
        return lambda x, hook: x.copy_(edit(x, hook))

    assert_rows_equal_one_pass(
        llama_oracle,
        tokens,
        cache,
        lambda row: [(site, in_place(own[row]) if "mid" in site else own[row]) for site, own in absolute if own[row]],
    )


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_long_replies_whose_orders_change_on_the_way(bridge, llama_oracle, device):
    """Steps that are alike share their orders and their copy to the host. Each prompt's change at another step."""
    prompts = [random_tokens(length, seed=length).tolist() for length in (3, 11, 6)]
    hooks = [
        (PRE, edits.Add(V, 0.3, slice(15, 19))),
        ("blocks.2.hook_mlp_out", edits.Scale(0.2, [24, 26])),
        ("blocks.2.attn.hook_z", edits.Scale(0.5, 30)),
    ]
    options = {"fwd_hooks": hooks, "names_filter": in_graphs, "device": device, **GREEDY}
    with Steps(bridge) as steps:
        tokens, cache = bridge.generate(prompts, 100, return_cache=True, **options)
    assert (steps.replays, steps.eager) == (98, 3)
    assert_rows_equal_one_pass(llama_oracle, tokens, cache, lambda row: hooks)

    async def streamed():
        return [each async for each in bridge.astream(prompts[1], max_new_tokens=40, **options)]

    rows = torch.stack([each.activations[POST] for each in asyncio.run(streamed())])
    assert_close(rows, cache[POST][1, 11:51])


def test_an_early_stop_under_async_scheduling_leaves_no_surplus_row(bridge, llama_oracle):
    prompts = random_tokens(3, 4, seed=4)
    free = bridge.generate(prompts, 12, **GREEDY)
    stops = [free[0, 6].item(), free[1, 8].item(), free[2, 9].item()]
    before = bridge.step_counts.tokens
    tokens, cache = bridge.generate(
        prompts, 12, eos_token_id=stops, do_sample=False, return_cache=True, names_filter=in_graphs, device="cpu"
    )
    # The engine did run ahead.
    assert bridge.step_counts.tokens - before > cache.attention_mask.sum()
    assert torch.equal(tokens.cpu(), llama_oracle.generate(prompts, 12, eos_token_id=stops, do_sample=False))
    assert_rows_equal_one_pass(llama_oracle, tokens, cache)


def test_steered_and_plain_requests_share_no_blocks(bridge, llama_oracle):
    tokens, hooks = random_tokens(1, 300, seed=23), [(PRE, edits.Add(V))]
    plain, steered = llama_oracle(tokens)[:, -1:], llama_oracle.run_with_hooks(tokens, fwd_hooks=hooks)[:, -1:]
    for own, expected in [(hooks, steered), ([], plain), (hooks, steered)]:
        assert_close(bridge(tokens, fwd_hooks=own, positions=[-1]), expected)


def test_captures_go_on_unpinned_when_cuda_refuses_the_pages(llama_oracle, tiny, monkeypatch):
    monkeypatch.setattr("transformer_lens_vllm._utils.pages._PORTABLE_AND_MAPPED", 0xFFFF)
    with boot(tiny("llama"), "default") as bridge:
        for names_filter in (in_graphs, None):
            options = {"return_cache": True, "names_filter": names_filter, "device": "cpu", **GREEDY}
            tokens, cache = bridge.generate(random_tokens(3, 11), 5, **options)
            assert not cache[POST].is_pinned()
            assert_rows_equal_one_pass(llama_oracle, tokens, cache)


def test_a_second_bridge_does_not_inherit_the_first_ones_gpu(tiny):
    last = torch.cuda.device_count() - 1
    with boot(tiny("llama"), "default", device_ids=[last], enforce_eager=True) as first:
        assert vllm.platforms.interface.get_assigned_physical_gpu_ids() is None
        with pytest.raises(ValueError, match="device_ids"):
            boot(tiny("llama"), "default", device_ids=[last + 1])
        with boot(tiny("llama"), "default", device_ids=[0], enforce_eager=True) as second:
            assert (first.cfg.device, second.cfg.device) == (f"cuda:{last}", "cuda:0")
            assert_close(first("w5"), second("w5"))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_hook_that_changes_nothing_changes_no_bit(tiny, dtype):
    idle = [(name, lambda x, hook: x.clone()) for name in ("blocks.1.attn.hook_z", "blocks.2.attn.hook_pattern")]
    with boot(tiny("llama"), "default", dtype=dtype, enable_prefix_caching=False) as bridge:
        for lengths in [(1,), (12,), (5, 70, 33), (300, 300, 200), (500,) * 3]:
            prompts = [random_tokens(length, seed=row).tolist() for row, length in enumerate(lengths)]
            options = {"output_logits": True, "max_new_tokens": 5, **GREEDY}
            clean = bridge(prompts), torch.stack(bridge.generate(prompts, **options).logits)
            with Steps(bridge) as steps, bridge.hooks(fwd_hooks=idle):
                assert torch.equal(bridge(prompts), clean[0]), lengths
                assert torch.equal(torch.stack(bridge.generate(prompts, **options).logits), clean[1]), lengths
            assert steps.replays == 0
            assert torch.equal(bridge.run_with_cache(prompts)[0], clean[0]), lengths


@pytest.mark.parametrize(("dtype", "bound"), [("float32", 1e-5), ("bfloat16", 0.03)])
def test_a_prefix_hit_that_the_hooked_call_lacks_differs_by_rounding_alone(tiny, dtype, bound):
    tokens, idle = random_tokens(4, 300), [("blocks.1.attn.hook_z", lambda x, hook: x.clone())]
    with boot(tiny("llama"), "default", dtype=dtype) as bridge:
        bridge(tokens, positions=[-1] * 4)
        before = bridge.step_counts.tokens
        plain = bridge(tokens, positions=[-1] * 4)
        assert bridge.step_counts.tokens - before < 300
        error = relative_error(bridge(tokens, positions=[-1] * 4, fwd_hooks=idle), plain)
    print(f"relative error in {dtype}: {error:.2g}")
    assert error < bound


def test_python_hooks_and_logits_processors(bridge, llama_oracle):
    tokens, hooks = random_tokens(2, 7), [("blocks.2.attn.hook_z", lambda z, hook: z.flip(2) * bridge.W_O.norm() / 20)]
    expected = llama_oracle.run_with_hooks(
        tokens, fwd_hooks=[(hooks[0][0], lambda z, hook: z.flip(2) * llama_oracle.W_O.norm() / 20)]
    )
    assert_close(bridge.run_with_hooks(tokens, fwd_hooks=hooks), expected)
    assert_failing_hooks_lose_nothing(bridge, PRE)
    assert_logits_processors_keep_to_their_prompts(bridge)


@pytest.mark.parametrize(
    ("d_head", "engine"),
    [
        (64, "default"),
        (128, "default"),
        (256, "default"),
        (128, "piecewise-prompts"),
    ],
)
def test_bfloat16_graphs_agree_with_eager_steps_and_with_the_oracle(tmp_path, d_head, engine):
    """FlashAttention chooses its mask and its tiles by the head size and by the longest prompt that it expects."""
    config = TINY_CONFIGS["llama"]()
    config.head_dim = d_head
    folder = save_tiny_model(config, tmp_path)
    llama_oracle = boot_oracle(folder)
    tokens, hooks = random_tokens(2, 230), [(PRE, edits.Add(V, 0.3, norm_match=True)), (POST, edits.ProjectOut(V))]
    with llama_oracle.hooks(fwd_hooks=hooks):
        expected = llama_oracle.run_with_cache(tokens)[1]
    with boot(folder, engine, dtype="bfloat16") as bridge, bridge.hooks(fwd_hooks=hooks):
        with Steps(bridge) as steps:
            cache = bridge.run_with_cache(tokens, names_filter=in_graphs, device="cpu")[1]
        assert (steps.replays, steps.eager) == (1, 0)
        # Several times bfloat16's rounding of 0.004, over four layers.
        assert_caches_close(cache, bridge.run_with_cache(tokens)[1], 0.03)
        assert_caches_close(cache, expected, 0.03)
        # One token for each request, in a graph that is exactly full and in two that are padded.
        for n_prompts, length in [(2, 230), (5, 70), (40, 1)]:
            prompts = random_tokens(n_prompts, length, seed=length)
            with Steps(bridge) as steps:
                grown, cache = bridge.generate(prompts, 8, return_cache=True, names_filter=in_graphs, **GREEDY)
            assert steps.eager == 0
            eager = bridge.run_with_cache(grown)[1]
            assert_caches_close(
                {name: cache[name][:, -9:] for name in cache}, {n: eager[n][:, -9:] for n in cache}, 0.03
            )


def test_boot_after_cuda_was_used_and_close_gives_the_memory_back(tiny):
    mine = torch.ones(1000, device="cuda")
    in_use = []
    for family in ("gpt2", "llama", "gpt2"):
        with VLLMBridge.from_pretrained(tiny(family), kv_cache_memory_bytes=2**30) as bridge:
            bridge("w5 w6")
            while_open = torch.cuda.memory_reserved()
        gc.collect()
        assert while_open - torch.cuda.memory_reserved() >= 2**30
        in_use.append(torch.cuda.memory_allocated())
    # cuBLAS keeps a workspace for each stream that it has seen.
    assert in_use[-1] - in_use[0] < 2**28
    assert mine.sum() == 1000
