"""Tensor and pipeline parallelism against a single rank. Each layout boots once."""

import asyncio
import os
import signal
import time
from functools import partial
from pathlib import Path

import pytest
import torch

from transformer_lens_vllm import VLLMBridge, edits

from ..support import assert_caches_close, assert_close, engine_of, random_tokens, random_vector
from ..support.failing_hooks import assert_failing_hooks_lose_nothing
from ..support.generation import GREEDY, assert_logits_processors_keep_to_their_prompts
from ..support.knockouts import scores_of
from ..support.parity import perturb
from ..support.pooling import assert_replies_pool
from ..support.ranks import FULL_MEMORY, workers, workers_of
from ..support.readouts import assert_cache_matches, assert_replies_stop_where_they_fire, every_kind, named
from ..support.weight_edits import assert_direction_is_removed, assert_gradients_follow_an_edit, edit_writers

pytestmark = [pytest.mark.slow, pytest.mark.alone]

# Family, tensor ranks, pipeline stages, other options.
LAYOUTS = {
    "tp2": ("llama_one_kv_head", 2, 1, {}),
    "pp2": ("gpt2", 1, 2, {}),
    "tp2-pp2": ("llama", 2, 2, {"model_impl": "transformers"}),
    # The CPU build never schedules asynchronously.
    "pp2-sync": ("llama", 1, 2, {"async_scheduling": False}),
}
PRE, Z, POST = "blocks.1.hook_resid_pre", "blocks.2.attn.hook_z", "blocks.3.hook_resid_post"
TEXTS = ["w5 w6 w7 w8 w9 w10", "w11", "w12 w13 w14"]
V = random_vector(128)


class Pair:
    """The bridges of one layout. They boot again only after a test that kills an engine."""

    def __init__(self, tiny, layout):
        family, tensor, pipeline, options = LAYOUTS[layout]
        self._boot = partial(VLLMBridge.from_pretrained, tiny(family))
        self._options = {"tensor_parallel_size": tensor, "pipeline_parallel_size": pipeline, **options}
        self._n_ranks = tensor * pipeline
        self._bridges = ()

    def open(self):
        if not self._bridges or "closed" in repr(self._bridges[0]):
            self.close()
            self._in_shared_memory = set(Path("/dev/shm").iterdir())
            self._bridges = self._boot(**self._options), self._boot()
            assert len(workers()) == self._n_ranks
            for bridge in self._bridges:
                for setter in (bridge.set_use_attn_result, bridge.set_use_hook_mlp_in, bridge.set_use_split_qkv_input):
                    setter(True)
        return self._bridges

    def close(self):
        if self._bridges:
            for bridge in self._bridges:
                bridge.close()
            assert not workers()
            assert set(Path("/dev/shm").iterdir()) <= self._in_shared_memory


@pytest.fixture(
    scope="module", params=[pytest.param(name, marks=[pytest.mark.gpu] * ("sync" in name)) for name in LAYOUTS]
)
def pair(request, tiny, ranks):
    yield (pair := Pair(tiny, request.param))
    pair.close()


@pytest.fixture
def both(pair):
    """The parallel bridge, and a single rank's."""
    yield (bridges := pair.open())
    for bridge in bridges:
        if "closed" not in repr(bridge):
            bridge.reset_weights()
        if bridge.compatibility_mode:
            bridge.enable_compatibility_mode(no_processing=True)


def assert_same_run(both, **options):
    (logits, cache), (expected_logits, expected) = (bridge.run_with_cache(TEXTS, **options) for bridge in both)
    assert list(cache) == list(expected)
    assert_close(logits, expected_logits, what=str(options))
    assert_caches_close(cache, expected)


def test_coverage_knows_each_hooks_ranks(both):
    parallel, single = both
    layout = engine_of(parallel).runtime.configuration.vllm.parallel_config
    tensor, n_ranks = layout.tensor_parallel_size, layout.world_size
    assert list(parallel.coverage) == list(single.coverage)
    assert parallel.coverage["hook_embed"] == parallel.coverage[PRE] == tuple(range(tensor))
    assert parallel.coverage[POST] == parallel.coverage[Z] == tuple(range(n_ranks - tensor, n_ranks))
    (row,) = [line for line in str(parallel.coverage).splitlines() if line.startswith("blocks.N.attn.hook_z")]
    assert row.count("N = ") == n_ranks
    assert ("2-3" in row) == (layout.pipeline_parallel_size == 2)


def test_readouts_conditional_edits_and_stop_when(both):
    (bridge, single), kinds = both, every_kind()
    hooks = [(PRE, edits.When(V, 0.0, edits.Clamp(V, max=0.1))), (Z, edits.Clamp(V[:32], min=0.2))]
    options = {"readouts": named(kinds), "fwd_hooks": hooks, "device": "cpu"}
    for call in (bridge.run_with_cache, partial(bridge.generate, return_cache=True, **GREEDY)):
        assert_cache_matches(kinds, call(TEXTS, **options)[1], single, hooks)
    assert_replies_stop_where_they_fire(bridge, random_tokens(5, 4, seed=3), 20)


def test_knockouts_reach_each_ranks_heads(both):
    hooks = [
        (scores_of(0), edits.MaskAttention(0, slice(1, None), 3)),
        (scores_of(3), edits.MaskAttention(-1, heads=1)),
    ]
    for names in (POST, [POST, scores_of(3)]):
        assert_same_run(both, names_filter=names, fwd_hooks=hooks)
    options = {"fwd_hooks": hooks, "return_cache": True, "names_filter": POST, **GREEDY}
    assert_caches_close(*(bridge.generate(TEXTS, 4, **options)[1] for bridge in both))
    options = {"fwd_hooks": hooks, "names_filter": "blocks.0.hook_resid_pre", "incl_bwd": True, "return_type": "loss"}
    assert_caches_close(*(bridge.run_with_cache(TEXTS, **options)[1] for bridge in both))


@pytest.mark.parametrize("pool", ["mean", "last"])
def test_replies_and_passes_are_pooled_on_each_stage(both, pool):
    assert_replies_pool(*both, pool, n_new=12)
    assert_same_run(both, names_filter=[PRE, Z, POST], pool=pool)


def test_every_hook_and_weight_comes_back_whole(both):
    assert_same_run(both, names_filter=lambda name: True)
    assert_same_run(both, pos_slice=-1, padding_side="left")
    weights, expected = (bridge.tl_parameters() for bridge in both)
    assert weights.keys() == expected.keys()
    assert all(torch.equal(weights[name], expected[name]) for name in expected)
    assert_close(*(bridge(TEXTS, stop_at_layer=1) for bridge in both))


def test_every_hook_takes_python_hooks_and_edits_on_every_stage(both):
    roles = {name.split(".", 2)[-1] if name.startswith("blocks") else name for name in both[1].coverage}
    for role in sorted(roles - {"hook_attn_in"}):
        at_role = lambda name, role=role: name == role or name.split(".", 2)[-1] == role  # noqa: E731
        for hook in (perturb, edits.Scale(0.9, positions=-1)):
            assert_same_run(both, names_filter=POST, fwd_hooks=[(at_role, hook)])


def test_zeroing_each_head_in_turn_runs_the_hook_once(both):
    for site, head in [*((Z, head) for head in range(4)), ("blocks.0.attn.hook_v", -1)]:
        calls = []

        def zero(x, hook, head=head, calls=calls):
            calls.append(x.shape)
            x[:, :, head] = 0

        assert_same_run(both, names_filter=[site, POST], fwd_hooks=[(site, zero)])
        assert len(calls) == 2 and calls[0] == calls[1]


def test_generation_with_edits_hooks_and_logits_processors(both):
    steer = (PRE, edits.PerPrompt([edits.Add(V, positions="generated"), None, edits.ProjectOut(V)]))
    for hooks in ([steer], [steer, (Z, lambda z, hook: z.flip(2))]):
        options = {"fwd_hooks": hooks, "return_cache": True, "return_type": "tokens", **GREEDY}
        (tokens, cache), (expected_tokens, expected) = (bridge.generate(TEXTS, 5, **options) for bridge in both)
        assert torch.equal(tokens, expected_tokens)
        assert_caches_close(cache, expected)
    assert_logits_processors_keep_to_their_prompts(both[0])

    async def stream(bridge):
        return [step.activations[POST] async for step in bridge.astream("w5", POST, max_new_tokens=4, **GREEDY)]

    assert_close(*(torch.stack(asyncio.run(stream(bridge))) for bridge in both))


def test_captures_are_right_when_shared_memory_is_too_small(both, monkeypatch):
    monkeypatch.setattr("transformer_lens_vllm.engine.page_pool.shared_bytes_free", lambda: 0)
    tokens = random_tokens(30, 100)
    assert_caches_close(*(bridge.run_with_cache(tokens, return_type=None)[1] for bridge in both))


def test_a_failing_hook_gives_its_error_and_a_hook_may_read_weights(both):
    parallel, single = both
    for site in (PRE, Z):
        assert_failing_hooks_lose_nothing(parallel, site)
    for bridge in both:
        bridge.enable_compatibility_mode()
    seen = []
    parallel.run_with_hooks("w5", fwd_hooks=[(PRE, lambda x, hook: seen.append(parallel.W_O))])
    assert_close(seen[0], single.W_O)
    assert_same_run(both)


def test_weight_edits_reach_every_rank(both):
    parallel = both[0]
    length = min(parallel.cfg.n_ctx - 10, 200)
    # GPT-2's context ends before the CPU's first KV block does.
    assert assert_direction_is_removed(parallel, parallel.cfg.model_name, random_tokens(1, length)) or length < 200
    assert_gradients_follow_an_edit(*both)
    for bridge in both:
        for seed, weight in enumerate(bridge.parameters()):
            weight += 0.05 * random_vector(*weight.shape, seed=seed).to(weight.device)
    assert_same_run(both)
    for bridge in both:
        bridge.enable_compatibility_mode()
        edit_writers(bridge)
    assert_same_run(both)
    assert torch.equal(*(bridge.generate(TEXTS, 5, return_type="tokens", **GREEDY) for bridge in both))
    for bridge in both:
        bridge.reset_weights()
    assert_same_run(both)


def test_ctrl_c_reaches_the_workers_too_and_the_next_call_works(both):
    def interrupt(x, hook):
        for pid in [*(worker.pid for worker in workers()), os.getpid()]:
            os.kill(pid, signal.SIGINT)
        time.sleep(30)

    with pytest.raises(KeyboardInterrupt):
        both[0].generate(TEXTS, 20, fwd_hooks=[(Z, interrupt)])
    assert_same_run(both, names_filter=POST)


@pytest.mark.timeout(120, func_only=True)
def test_a_tap_that_fails_on_one_rank_fails_its_call_alone(both):
    pattern_and_result = lambda name: name.endswith(("hook_pattern", "hook_result"))  # noqa: E731
    for rank, worker in enumerate(workers_of(both[0])):
        worker.send_signal(FULL_MEMORY)
        with pytest.raises(RuntimeError, match=f"Rank {rank}.*this rank is full"):
            both[0].run_with_cache(TEXTS, names_filter=pattern_and_result, fwd_hooks=[(pattern_and_result, perturb)])
        worker.send_signal(FULL_MEMORY)
        assert_same_run(both, names_filter=pattern_and_result)


@pytest.mark.timeout(120, func_only=True)
def test_a_killed_worker_gives_an_error(both):
    parallel, victim = both[0], workers()[-1]
    with pytest.raises(RuntimeError, match=r"died.*new bridge"):
        parallel.generate(TEXTS, 20, fwd_hooks=[(PRE, lambda x, hook: victim.kill())], **GREEDY)
    with pytest.raises(RuntimeError, match="died"):
        parallel("w5")
