"""One vector for each prompt, against the same reduction of TransformerLens' cache."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from transformer_lens_vllm import VLLMBridge, edits, readouts, spans
from transformer_lens_vllm.engine.backend import LocalBackend
from transformer_lens_vllm.protocol.pooling import COUNTS, RunningPool, finished
from transformer_lens_vllm.worker.pooling import PassTotals, ReplyTotals

from ..support import assert_close, random_tokens, random_vector
from ..support.encoding import through_the_wire
from ..support.generation import GREEDY, TIGHT
from ..support.pooling import POOLS, POST, PRE, assert_replies_pool
from ..support.readouts import assert_top, every_kind, named
from ..support.sharing import always_sharing

Z, PATTERN = "blocks.2.attn.hook_z", "blocks.2.attn.hook_pattern"
TEXTS = ["w5 w6 w7 w8 w9", "w10 w7", "w7 w11 w12 w7"]
each_pool = pytest.mark.parametrize("pool", POOLS)


def random_sae(site):
    """Imported here, so that only these tests skip without SAELens."""
    from ..support import saes

    return saes.random_sae(site)


@each_pool
@pytest.mark.parametrize(
    ("options", "chosen"),
    [
        ({}, [range(6), range(3), range(5)]),
        ({"positions": ~spans.special() - spans.text("w7"), "padding_side": "left"}, [[1, 2, 4, 5], [1], [2, 3]]),
        ({"positions": [[4, 1], 0, [-1, 2]]}, [[1, 4], [0], [2, 4]]),
        ({"pos_slice": (-2, None)}, [[4, 5], [1, 2], [3, 4]]),
    ],
    ids=["all", "span", "lists", "slice"],
)
def test_a_pass(llama, llama_oracle, pool, options, chosen):
    cache = llama.run_with_cache(TEXTS, names_filter=[POST, Z], pool=pool, prepend_bos=True, **options)[1]
    for row, text in enumerate(TEXTS):
        expected = llama_oracle.run_with_cache(llama.to_tokens(text, prepend_bos=True).cpu())[1]
        for name in (POST, Z):
            assert_close(cache[name][row], POOLS[pool](expected[name][0, list(chosen[row])]))


@pytest.mark.parametrize("pool", ["mean", "max"])
@pytest.mark.parametrize("generates", [False, True])
def test_readouts_pool_every_feature_before_the_strongest_are_kept(llama, llama_oracle, pool, generates):
    kinds, tokens = every_kind(random_sae(PRE)), random_tokens(3, 9)
    del kinds["lens"]
    options = {"readouts": named(kinds), "pool": pool}
    if generates:
        tokens, cache = llama.generate(tokens[:, :4], 5, return_cache=True, positions="generated", **options, **GREEDY)
    else:
        cache = llama.run_with_cache(tokens, pos_slice=(4, None), **options)[1]
    plain = llama_oracle.run_with_cache(tokens.cpu())[1]
    for name, (_, dense) in kinds.items():
        expected = POOLS[pool](dense(llama_oracle, plain)[:, 4:].transpose(0, 1))
        if name == "probe":
            assert_close(cache[name], expected)
        else:
            assert_top(cache[f"{name}.values"], cache[f"{name}.indices"], expected, name, by_size=True)


@each_pool
def test_hooks_inside_an_sae(llama, pool):
    name, tokens = f"{PRE}.hook_sae_acts_post", random_tokens(2, 6)
    with llama.saes([random_sae(PRE)]), torch.no_grad():
        whole, generated = llama.generate(tokens, 3, return_cache=True, names_filter=name, pool=pool, **GREEDY)
        expected = POOLS[pool](llama.run_with_cache(whole, names_filter=name)[1][name].transpose(0, 1))
        assert_close(generated[name], expected)
        assert_close(llama.run_with_cache(whole, names_filter=name, pool=pool)[1][name], expected)


@each_pool
def test_a_pooled_cache_has_a_gradient(llama, pool):
    llama.requires_grad_(True)
    gradients = []
    for options in ({"pool": pool}, {}):
        with llama.hooks(bwd_hooks=[(PRE, lambda gradient, hook: gradients.append(gradient.clone()))]):
            x = llama.run_with_cache(random_tokens(2, 6), names_filter=POST, pos_slice=(2, 5), **options)[1][POST]
            (x if options else POOLS[pool](x.transpose(0, 1))).square().sum().backward()
    assert_close(*gradients)


@each_pool
def test_replies_that_end_at_any_length(llama, llama_oracle, pool):
    lengths = assert_replies_pool(through_the_wire(llama), llama_oracle, pool, names=(PRE, POST, Z))
    assert len(set(lengths)) > 2


@each_pool
def test_replies_that_a_readout_cuts_back(llama, llama_oracle, pool):
    rule = readouts.Linear(PRE, random_vector(128)).above(3.0)
    assert min(assert_replies_pool(llama, llama_oracle, pool, stop_when=rule)) < 40


def test_pooling_has_no_buffer_that_grows_with_the_tokens(llama, monkeypatch):
    n_rows, submit = [], LocalBackend.submit

    def watch(backend, spec, *arguments):
        n_rows.append(sum(capture.n_rows() for capture in spec.captures))
        return submit(backend, spec, *arguments)

    monkeypatch.setattr(LocalBackend, "submit", watch)
    for n_new in (2, 30):
        llama.generate(TEXTS, n_new, return_cache=True, names_filter=POST, positions="generated", pool="mean", **GREEDY)
    llama.run_with_cache(TEXTS, names_filter=POST, pool="max", return_type=None)
    assert n_rows == [4 * len(TEXTS), 4 * len(TEXTS), len(TEXTS)]


@pytest.mark.slow
def test_rows_that_run_again_after_a_preemption_count_once(tiny, llama_oracle):
    with VLLMBridge.from_pretrained(tiny("llama"), **TIGHT) as bridge:
        prompts = random_tokens(4, 30)
        tokens, cache = bridge.generate(prompts, 60, return_cache=True, names_filter=POST, pool="mean", **GREEDY)
        assert bridge.step_counts.recomputed_tokens > 0
    assert_close(cache[POST], llama_oracle.run_with_cache(tokens.cpu())[1][POST].mean(dim=1))


steps = st.lists(st.tuples(st.integers(0, 3), st.integers(0, 7)), min_size=3, max_size=3)


@given(st.sampled_from(list(POOLS)), st.lists(st.tuples(steps, st.booleans()), min_size=1, max_size=4))
def test_a_rank_has_each_recent_total_however_the_rows_come(kind, schedule):
    """In a step, each prompt goes back by some positions and then runs some. The sites come in turn or together."""
    depth, rows = 3, random_vector(3, 40, 5)
    totals = ReplyTotals(RunningPool(kind, depth), [0, 40, 80], torch.device("cpu"))
    buffers, reached = {"x": torch.zeros(3 * depth, 5), COUNTS: torch.zeros(3 * depth, dtype=torch.long)}, [0, 0, 0]
    for step, are_together in schedule:
        places = []
        for prompt, (n_back, n_run) in enumerate(step):
            first = max(reached[prompt] - n_back, 0)
            places += range(40 * prompt + first, 40 * prompt + first + n_run)
            reached[prompt] = max(reached[prompt], first + n_run)
        places = np.array(places[::-1], dtype=int)
        x = rows.flatten(0, 1)[places]
        if are_together:
            results = [totals.add_all(["x", "other"], torch.stack([x, -x], dim=1), places)]
        else:
            results = [totals.add("other", -x, places), totals.add("x", x, places)]
        for written, targets in filter(None, results):
            for name in written.keys() & buffers.keys():
                buffers[name][targets.index] = written[name]
    for prompt, n_reached in enumerate(reached):
        for count in range(max(n_reached - depth, 0) + 1, n_reached + 1):
            row = prompt * depth + count % depth
            assert buffers[COUNTS][row] == count
            assert_close(
                finished(kind, buffers["x"][[row]], torch.tensor([count]))[0], POOLS[kind](rows[prompt, :count])
            )


@given(st.sampled_from(["mean", "max"]), st.permutations(range(12)), st.integers(1, 5), st.integers(0, 2))
def test_a_rank_has_the_totals_of_a_pass_in_any_order_and_with_repeats(kind, order, size, n_repeated):
    rows, found = random_vector(12, 5), torch.zeros(3, 5)
    totals = PassTotals(RunningPool(kind), [0, 1, 7], 12, torch.device("cpu"))
    for first in range(0, 12, size):
        places = np.array(order[max(first - n_repeated, 0) : first + size])
        written, targets = totals.add("x", rows[places], places)
        found[targets.index] = written["x"]
    expected = torch.stack([POOLS[kind](own) for own in rows.split([1, 6, 5])])
    assert_close(finished(kind, found, torch.tensor([1, 6, 5])), expected)


@pytest.mark.parametrize("pool", ["mean", "max"])
def test_prompts_that_share_layers_and_positions(llama, pool):
    tokens = random_tokens(1, 120).repeat(40, 1)
    # The others take their rows from the first, which has no edit.
    own = [None, *(edits.Scale(2.0, 3 * row) for row in range(1, 40))]
    hooks = [("blocks.2.hook_resid_pre", edits.PerPrompt(own))]
    options = {"names_filter": [PRE, POST], "fwd_hooks": hooks, "return_type": None}
    before = llama.step_counts.tokens
    with always_sharing(llama):
        pooled = llama.run_with_cache(tokens, pool=pool, **options)[1]
    assert llama.step_counts.tokens - before < tokens.numel()
    for name, x in llama.run_with_cache(tokens, **options)[1].items():
        assert_close(pooled[name], POOLS[pool](x.transpose(0, 1)))


def test_what_cannot_be_pooled_is_refused_if_named_and_else_left_out(llama):
    cache = llama.run_with_cache(TEXTS, pool="mean")[1]
    assert Z in cache and PATTERN not in cache and cache[POST].shape == (3, 128)
    for options, message in [
        ({"names_filter": PATTERN}, "different shape for each prompt"),
        ({"names_filter": "embed.hook_in"}, "indices, which have no mean"),
        ({"readouts": {"lens": readouts.TopTokens(POST)}}, "gives tokens, which have no mean"),
        ({"pool": "sum"}, "`pool` must be"),
    ]:
        for call in (llama.run_with_cache, lambda *args, **own: llama.generate(*args, return_cache=True, **own)):
            with pytest.raises(ValueError, match=message):
                call(TEXTS, **{"pool": "mean"} | options)
    with pytest.raises(ValueError, match="Leave out `pool`"):
        llama.run_with_cache(TEXTS, pool="mean", incl_bwd=True, return_type="loss")
    with pytest.raises(ValueError, match="Prompt 1 has no chosen position"):
        llama.run_with_cache(TEXTS, pool="mean", pos_slice=(3, None))
    with pytest.raises(ValueError, match="Pass return_cache=True"):
        llama.generate(TEXTS, pool="mean")
    with pytest.raises(TypeError, match="takes no `pool`"):
        llama.astream(TEXTS, POST, pool="mean")
