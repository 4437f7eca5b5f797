"""Readouts over a corpus: streamed, harvested, and searched for each feature's strongest examples."""

import tracemalloc
from itertools import chain, pairwise

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from transformer_lens_vllm import edits, readouts
from transformer_lens_vllm.harvest import ActivationBatch, Harvest
from transformer_lens_vllm.harvest.corpus.prompts import RowPrompt
from transformer_lens_vllm.harvest.top_activations import RunningTop
from transformer_lens_vllm.protocol.readouts import ReadoutOp

from ..support import assert_close, random_tokens, random_vector
from ..support.readouts import (
    BIAS,
    POST,
    PRE,
    WEIGHT,
    TanhEncoder,
    Z,
    assert_row_matches,
    assert_top,
    every_kind,
    named,
)
from ..support.saes import D_SAE, random_sae

ROWS = [random_tokens(length, seed=length).tolist() for length in (7, 1, 12, 3, 9, 5)]
SAE = random_sae(PRE)
KINDS = every_kind(SAE)
STEERED = [("blocks.0.hook_resid_post", edits.Add(random_vector(128), 0.3))]


def activations(oracle, hook):
    return [oracle.run_with_cache(torch.tensor([row]), names_filter=hook, device="cpu")[1][hook][0] for row in ROWS]


def test_a_stream_and_a_harvest_hold_the_readouts_alone(llama, llama_oracle, tmp_path):
    with llama.hooks(fwd_hooks=STEERED):
        batches = list(llama.iter_activations(ROWS, readouts=named(KINDS), batch_tokens=16))
        llama.harvest(ROWS, tmp_path, readouts=named(KINDS), shard_tokens=16, verbose=False)
    harvest = Harvest(tmp_path)
    assert len(batches) > 2 and set(harvest.hook_names) == set(batches[0].activations) and len(harvest.hook_names) == 7
    for number, row in enumerate(ROWS):
        assert_row_matches(KINDS, harvest.prompt(number).activations, llama_oracle, row, hooks=STEERED)
    for batch in batches:
        for start, stop in pairwise(batch.offsets.tolist()):
            found = {name: x[start:stop] for name, x in batch.activations.items()}
            assert_row_matches(KINDS, found, llama_oracle, batch.token_ids[start:stop], hooks=STEERED)
    assert torch.cat([batch.token_ids for batch in batches]).tolist() == list(chain(*ROWS))


def test_pools_apply_to_readouts_and_to_the_hooks_beside_them(llama, llama_oracle, tmp_path):
    last = llama.harvest(ROWS, tmp_path / "last", POST, readouts=named(KINDS), pool="last", verbose=False)
    for number, row in enumerate(ROWS):
        assert_row_matches(KINDS, last[number], llama_oracle, row, -1)
    assert_close(last[:][POST], torch.stack([x[-1] for x in activations(llama_oracle, POST)]))

    module = TanhEncoder()
    whole = {"sae": readouts.Features(PRE, SAE, D_SAE), "module": readouts.Features(PRE, module, 40)}
    whole["probe"] = KINDS["probe"][0]
    means, streams = (
        llama.harvest(ROWS, tmp_path / "mean", readouts=whole, pool="mean")[:],
        activations(llama_oracle, PRE),
    )
    assert_close(means["probe"], torch.stack([(x @ WEIGHT + BIAS).mean(0) for x in streams]))
    for name, encoder in {"sae": SAE, "module": module}.items():
        expected = torch.stack([encoder.encode(x).mean(0) for x in streams])
        assert_top(means[f"{name}.values"], means[f"{name}.indices"], expected, name, by_size=True)


def test_a_harvest_resumes_with_the_same_readouts_only(llama, tmp_path):
    module = TanhEncoder()

    def harvest(weight):
        both = {"probe": readouts.Linear(PRE, weight), "module": readouts.Features(PRE, module, 4)}
        return llama.harvest(ROWS, tmp_path, readouts=both, verbose=False)

    assert harvest(WEIGHT).manifest == harvest(WEIGHT.clone()).manifest
    with pytest.raises(ValueError, match="the readouts changed"):
        harvest(2 * WEIGHT)
    module.weight.data[0, 0] += 1
    with pytest.raises(ValueError, match="the readouts changed"):
        harvest(WEIGHT)


class PlainEncoder:
    def encode(self, x):
        return x.relu()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "Say what to keep"),
        ({"readouts": {"rows": KINDS["probe"][0]}}, "its own 'rows'"),
        ({"readouts": {"lens": KINDS["lens"][0]}, "pool": "mean"}, "have no mean"),
        ({"readouts": {"narrow": readouts.Linear(PRE, WEIGHT[:7])}}, "'narrow' cannot run.*width 7"),
        ({"readouts": {"plain": readouts.Features(PRE, PlainEncoder(), 4)}}, "no torch module"),
    ],
)
def test_what_a_harvest_cannot_keep_is_refused_before_anything_is_written(llama, tmp_path, options, message):
    with pytest.raises(ValueError, match=message):
        llama.harvest(ROWS, tmp_path / "out", **options)
    assert not (tmp_path / "out").exists()


def assert_examples(top, dense, context, first=0, floor=-torch.inf):
    """`dense` has `[position, *feature]` for each row."""
    k, places = top.values.shape[-1], [(row, at) for row, x in enumerate(dense) for at in range(first, len(x))]
    values, tokens = torch.cat([x[first:] for x in dense]).detach().movedim(0, -1).topk(k)
    found = values > floor
    assert_close(top.values, values.where(found, 0.0))
    assert torch.equal(
        torch.stack([top.rows, top.positions], -1), torch.tensor(places)[tokens].where(found[..., None], -1)
    )
    windows = [([-1] * context + ROWS[row] + [-1] * context)[at : at + 2 * context + 1] for row, at in places]
    assert torch.equal(top.token_ids, torch.tensor(windows)[tokens].where(found[..., None], -1))


def test_top_activations_are_those_of_transformerlens_cache(llama, llama_oracle):
    streams, sparse = activations(llama_oracle, PRE), random_sae(PRE, "TopKSAE", k=3)
    top = llama.top_activations(iter(ROWS), readouts.Features(PRE, sparse, 3), k=4, batch_tokens=12)
    assert (top.rows == -1).any() and (top.rows[:, -1] >= 0).any()
    assert_examples(top, [sparse.encode(x) for x in streams], 8, floor=0)
    top = llama.top_activations(ROWS, KINDS["probe"][0], context=2, from_position=1)
    assert_examples(top, [x @ WEIGHT + BIAS for x in streams], 2, first=1)
    best = top.examples(1)[0]
    own = [f"w{token}" for token in ROWS[best.row]]
    assert (best.before.split(), best.token.strip(), best.after.split()) == (
        own[max(best.position - 2, 0) : best.position],
        own[best.position],
        own[best.position + 1 : best.position + 3],
    )
    top = llama.top_activations(ROWS, readouts.Linear(Z, WEIGHT[:32]), k=3, context=0, batch_tokens=12)
    assert_examples(top, [z @ WEIGHT[:32] for z in activations(llama_oracle, Z)], 0)
    assert len(top.examples((3, 2))) == 3
    with pytest.raises(ValueError, match="Name one feature"):
        top.examples(0)


@pytest.mark.parametrize("sae", [SAE, random_sae(PRE, "TopKSAE", k=9), random_sae(PRE, "GatedSAE")], ids=type)
def test_top_activations_count_features_that_a_tokens_top_k_leaves_out(llama, llama_oracle, sae, monkeypatch):
    dense = [sae.encode(x) for x in activations(llama_oracle, PRE)]
    assert all(((x > 0).sum(dim=-1) > 2).all() for x in dense)
    assert_examples(llama.top_activations(ROWS, readouts.Features(PRE, sae, 2), k=3), dense, 8, floor=0)
    # Five tokens at a time.
    monkeypatch.setattr("transformer_lens_vllm.protocol.readouts._OUTPUTS_AT_ONCE", 5 * D_SAE)
    top = llama.top_activations(ROWS, readouts.Features(PRE, sae, 2), k=3, from_position=1, batch_tokens=20)
    assert_examples(top, dense, 8, first=1, floor=0)
    (batch,) = llama.iter_activations(ROWS, readouts={"sae": readouts.Features(PRE, sae, 2)}, pool="mean")
    assert_top(batch["sae.values"], batch["sae.indices"], torch.stack([x.mean(dim=0) for x in dense]))


def test_bad_searches_are_refused_and_the_next_works(llama):
    probe = KINDS["probe"][0]
    with pytest.raises(TypeError, match="one readout"):
        llama.top_activations(ROWS, {"probe": probe})
    with pytest.raises(ValueError, match="`k`"):
        llama.top_activations(ROWS, probe, k=0)
    with pytest.raises(MemoryError, match="Lower `k`"):
        llama.top_activations(ROWS, probe, k=10**11)
    with llama.hooks(fwd_hooks=[(PRE, lambda x, hook: x * torch.nan)]), pytest.raises(ValueError, match="NaN in row 0"):
        llama.top_activations(ROWS, probe)
    assert (llama.top_activations([[5]], probe, k=2).rows == torch.tensor([0, -1])).all()


def test_a_search_holds_no_more_for_ten_times_the_corpus(llama):
    def peak(n_rows):
        tracemalloc.start()
        llama.top_activations(([100 + row % 100] * 128 for row in range(n_rows)), readouts.Linear("hook_embed", WEIGHT))
        size = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return size

    assert peak(10_000) < 1.5 * peak(1000)


@given(st.lists(st.lists(st.tuples(*[st.integers(-2, 2)] * 2), min_size=1, max_size=5), min_size=1), st.integers(1, 4))
def test_any_batches_give_the_earliest_of_the_largest(prompts, k):
    top = RunningTop(ReadoutOp("linear", 1, 2), (), k, 0, 0, torch.device("cpu"))
    for row, values in enumerate(prompts):
        top.add(ActivationBatch.of([RowPrompt(row, [0] * len(values))], {}), {"values": torch.tensor(values).float()})
    found = top.result(None)
    for feature in range(2):
        every = sorted((-x[feature], row, at) for row, values in enumerate(prompts) for at, x in enumerate(values))
        ours = zip(
            (-found.values[feature]).tolist(),
            *(x[feature].tolist() for x in (found.rows, found.positions)),
            strict=True,
        )
        assert list(ours) == (every + [(0, -1, -1)] * k)[:k]
