"""Properties of calls whose prompts share work, for any bridge."""

from contextlib import contextmanager
from dataclasses import replace
from functools import partial

import pandas as pd
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from transformer_lens_vllm import edits, patching
from transformer_lens_vllm.engine.scheduling import sharing
from transformer_lens_vllm.engine.scheduling.lanes import Lanes
from transformer_lens_vllm.patching import sweep

from . import assert_caches_close, assert_close, engine_of, random_tokens, random_vector

# Longer than the windows of the tiny families.
LENGTH = 21
ROLES = ["hook_resid_pre", "attn.hook_k", "attn.hook_z", "attn.hook_pattern", "hook_mlp_out", "hook_resid_post"]
GRIDS = ["resid_pre", "mlp_out", "attn_head_out_all_pos", "attn_head_v_by_pos", "attn_head_pattern_by_pos"]


def support_of(bridge):
    return engine_of(bridge).runtime.lanes.support


@contextmanager
def always_sharing(bridge, **budget):
    """However little it saves, as it would not on a tiny model."""
    lanes = engine_of(bridge).runtime.lanes
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(vars(lanes), "budget", replace(lanes.budget, **{"pass_tokens": 1, "handicap": 0, **budget}))
        patch.setattr(sharing, "_has_common_beginnings", lambda spec: True)
        patch.setattr(Lanes, "_fits_a_step", lambda self, lengths: False)
        patch.setattr(Lanes, "_leaves_a_prefix", lambda *_: False)
        yield


@contextmanager
def never_sharing():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Lanes, "shared_pieces", lambda *_: None)
        yield


def work_shared(bridge):
    counts = bridge.step_counts
    return counts.shared_tokens + counts.shared_blocks


def _sites(bridge, roles):
    names = [f"blocks.{layer}.{role}" for layer in range(bridge.cfg.n_layers) for role in roles]
    return [name for name in ("hook_embed", *names, "ln_final.hook_normalized") if name in bridge.coverage]


@st.composite
def _prompts(draw, d_vocab):
    """Each is one of a few stems, cut short or given another ending."""
    stem = random_tokens(LENGTH, seed=draw(st.integers(0, 99)), d_vocab=d_vocab).tolist()
    forks = draw(st.lists(st.tuples(st.sampled_from([0, 4, 15, 19]), st.sampled_from([2, 5])), max_size=3))
    kinds = [stem, *(stem[:at] + random_tokens(n, seed=n, d_vocab=d_vocab).tolist() for at, n in forks), stem[:15]]
    return [stem, stem, *draw(st.lists(st.sampled_from(kinds), min_size=1, max_size=5))][::-1]


def _edit(site, length):
    positions = st.sampled_from([None, -1, [-1, 0], slice(length // 2, None)])
    if site.endswith("hook_attn_scores"):
        return st.builds(edits.MaskAttention, st.just(0), st.sampled_from([-1, slice(length // 2, None)]))
    if site.endswith("hook_pattern"):
        # It opens later tokens.
        return st.builds(edits.Add, st.just(0.05), positions=positions)
    return st.builds(edits.Scale, st.sampled_from([0.5, -1.0]), positions)


def assert_batches_agree(bridge, n_examples, tolerance=1e-4):
    """Any prompts, with any edits, have the logits, the cache and the scores that they have with nothing shared."""
    before = work_shared(bridge)

    @settings(max_examples=n_examples)
    @given(st.data())
    def agree(data):
        prompts = data.draw(_prompts(bridge.cfg.d_vocab))
        hooks = []
        for site in data.draw(st.lists(st.sampled_from(_sites(bridge, [*ROLES, "attn.hook_attn_scores"])), max_size=4)):
            own = st.tuples(*(st.none() | _edit(site, len(prompt)) for prompt in prompts)).map(list)
            hooks.append((site, data.draw(own.map(edits.PerPrompt) | _edit(site, 2))))
        names = _sites(bridge, ["hook_resid_pre", "attn.hook_z", "hook_mlp_out"])
        options = {
            "fwd_hooks": hooks,
            "names_filter": names[: data.draw(st.integers(1, len(names)))],
            "pos_slice": data.draw(st.sampled_from([None, -1, [1, 0]])),
            "padding_side": data.draw(st.sampled_from(["left", "right"])),
            "return_type": data.draw(st.sampled_from(["logits", "logits", None])),
        }
        budget = {"pass_tokens": data.draw(st.sampled_from([1, 12])), "step_tokens": data.draw(st.integers(24, 90))}
        with always_sharing(bridge, **budget):
            logits, cache = bridge.run_with_cache(prompts, **options)
        with never_sharing():
            expected, expected_cache = bridge.run_with_cache(prompts, **options)
        assert_caches_close(cache, expected_cache, tolerance)
        if expected is not None:
            assert_close(logits, expected, tolerance)

    agree()
    assert work_shared(bridge) > before
    prompts = random_tokens(2, LENGTH, d_vocab=bridge.cfg.d_vocab).repeat_interleave(3, dim=0).tolist()
    pooled = {"names_filter": _sites(bridge, ["hook_resid_post"]), "pool": "mean", "return_type": None}
    with always_sharing(bridge):
        _, means = bridge.run_with_cache(prompts, **pooled)
    with never_sharing():
        assert_caches_close(means, bridge.run_with_cache(prompts, **pooled)[1], tolerance)
    completions = [[5, 6, 7], [5, 6], [8]] * 2
    with always_sharing(bridge):
        scores = bridge.score(prompts, completions)
    with never_sharing():
        assert_close(scores, bridge.score(prompts, completions), tolerance)


def assert_grids_agree(bridge, n_examples, tolerance=1e-4):
    """Every cell has the logits that it has in a call of its own, whatever the metric does with them."""
    before = work_shared(bridge)
    corrupted, clean = (random_tokens(2, LENGTH, seed=seed, d_vocab=bridge.cfg.d_vocab) for seed in (1, 2))
    _, cache = bridge.run_with_cache(clean)

    @settings(max_examples=n_examples)
    @given(st.data(), st.sampled_from(GRIDS), st.sampled_from([_keep, _change, _change_unseen]))
    def agree(data, name, metric):
        grid = getattr(patching, f"get_act_patch_{name}")
        suffix = f"hook_{grid.keywords['activation_name']}"
        layers = [int(each.split(".")[1]) for each in cache if each.endswith(suffix)]
        values = {"layer": st.sampled_from(layers), "head": st.just(0), "head_index": st.just(0)}
        axes = {axis: values.get(axis, st.integers(0, LENGTH - 1)) for axis in grid.keywords["index_axis_names"]}
        cells = pd.DataFrame(data.draw(st.lists(st.fixed_dictionaries(axes), min_size=2, max_size=6)))[list(axes)]
        run = partial(grid, bridge, corrupted, cache, index_axis_names=None, index_df=cells)
        seen, expected = [], []
        with always_sharing(bridge), pytest.MonkeyPatch.context() as patch:
            patch.setattr(sweep, "COPIED_BYTES", data.draw(st.sampled_from([0, sweep.COPIED_BYTES])))
            run(partial(metric, seen))
        # A setter of one's own is run as a Python hook, one cell at a time.
        run(partial(_keep, expected), patch_setter=partial(grid.keywords["patch_setter"]))
        assert_close(torch.stack(seen), torch.stack(expected), tolerance)

    agree()
    assert work_shared(bridge) > before


def assert_a_sweep_agrees(bridge, tolerance):
    """One quick case, in which a prompt leaves the others at each layer, and one by its tokens."""
    n_layers = bridge.cfg.n_layers
    tokens = random_tokens(1, 2 * LENGTH, d_vocab=bridge.cfg.d_vocab).repeat(n_layers + 2, 1)
    tokens[-1, -5:] = 7
    hooks = []
    for layer in range(n_layers):
        own = [edits.Scale(-1.0, positions=-3 - 4 * layer) if row == layer else None for row in range(len(tokens))]
        hooks.append((f"blocks.{layer}.hook_resid_pre", edits.PerPrompt(own)))
    with always_sharing(bridge):
        logits = bridge.run_with_hooks(tokens, fwd_hooks=hooks)
    with never_sharing():
        expected = bridge.run_with_hooks(tokens, fwd_hooks=hooks)
    assert_close(logits[:, -LENGTH:], expected[:, -LENGTH:], tolerance)


def assert_a_late_gradient_agrees(bridge, tolerance):
    """With the blocks below its hook run as in inference, and with a graph throughout."""
    tokens = random_tokens(2, LENGTH, d_vocab=bridge.cfg.d_vocab)
    gradients = []
    for throughout in (False, True):
        vector = torch.zeros(bridge.cfg.d_model, requires_grad=True)
        hooks = [(f"blocks.{bridge.cfg.n_layers // 2}.hook_resid_pre", edits.Add(vector))]
        try:
            bridge.requires_grad_(throughout).run_with_hooks(tokens, fwd_hooks=hooks, return_type="loss").backward()
        finally:
            bridge.requires_grad_(False)
        gradients.append(vector.grad)
    assert_close(*gradients, tolerance)


def assert_an_overflow_stays_in_its_prompt(bridge, tolerance):
    tokens = random_tokens(1, LENGTH, d_vocab=bridge.cfg.d_vocab).expand(4, -1)
    factors = [3e38, 0.5, 2.0, -1.0]

    def last_logits_and_means(factors):
        per_prompt = edits.PerPrompt([edits.Scale(factor, positions=-1) for factor in factors])
        with always_sharing(bridge), bridge.hooks([("blocks.1.hook_resid_pre", per_prompt)] * 2):
            _, means = bridge.run_with_cache(tokens, names_filter="blocks.2.hook_resid_post", pool="mean")
            return bridge(tokens)[:, -1], means["blocks.2.hook_resid_post"]

    for ours, expected in zip(last_logits_and_means(factors), last_logits_and_means([1.0, *factors[1:]]), strict=True):
        assert ours[0].isnan().all()
        assert_close(ours[1:], expected[1:], tolerance)


def assert_sharing_agrees(bridge, n_examples, tolerance=1e-4):
    assert_batches_agree(bridge, n_examples, tolerance)
    assert_grids_agree(bridge, n_examples // 2, tolerance)
    assert_an_overflow_stays_in_its_prompt(bridge, tolerance)


def _keep(seen, logits):
    seen.append(logits)
    return logits[0, -1, 0]


def _change(seen, logits):
    seen.append(logits.clone())
    return logits.mul_(random_vector(logits.shape[-1]).to(logits.device)).sum()


def _change_unseen(seen, logits):
    """Autograd's count of a tensor's versions misses this."""
    seen.append(logits.clone())
    return logits.data.zero_().sum()
