"""The pure logic, on inputs that nobody thought of."""

from itertools import pairwise

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from transformer_lens_vllm import edits
from transformer_lens_vllm.engine.scheduling.salts import cache_salts
from transformer_lens_vllm.lens.text.codec import padding_of_mask
from transformer_lens_vllm.protocol.ops import EditOp, Positions
from transformer_lens_vllm.protocol.spec import Capture
from transformer_lens_vllm.protocol.tokens import Padding
from transformer_lens_vllm.worker.job import RankJob
from transformer_lens_vllm.worker.rows import Rows

from ..support.tap_programs import plan_of, spec_of

small = st.integers(0, 40)
ends = st.none() | st.integers(-12, 12)


@given(st.lists(small), st.sets(small))
def test_chunks_of_any_size_fill_each_place_once(picks, cuts):
    positions, edges, filled = Positions.of(picks), sorted({0, 41, *cuts}), {}
    for start, stop in pairwise(edges):
        for position, place in zip(*positions.within(start, stop), strict=True):
            assert place not in filled
            filled[place] = position
    assert filled == dict(enumerate(picks))


@given(st.lists(small), small)
def test_membership_changes_only_at_boundaries(picks, position):
    if (position in picks) != (position + 1 in picks):
        assert position + 1 in Positions.of(picks).boundaries()


@given(st.lists((st.lists(small) | st.builds(range, small, small)).map(Positions.of), min_size=4, max_size=4), small)
def test_steps_that_share_orders_edit_alike_and_capture_to_consecutive_rows(positions, start):
    shared, own, *captured = positions
    writes = {"graph site": [EditOp("add", 0, shared)], "eager site": [EditOp("add", 0, own, prompts=(1,))]}
    plan = plan_of([1, 1], writes=writes, captures=[Capture(["graph site"], captured, None)])
    job = RankJob(plan, [torch.zeros(1, 1, 1)], None, writes, frozenset(["graph site"]), torch.device("cpu"))
    for prompt, relevant in enumerate([[shared, captured[0]], [shared, own, captured[1]]]):
        n_steps = job.steps_alike(prompt, start)
        for each in relevant:
            places = [list(each.within(start + step, start + step + 1)[1]) for step in range(min(n_steps, 50))]
            assert places == [[place + step for place in places[0]] for step in range(len(places))]
        assert n_steps > 50 or any(start + n_steps in each.boundaries() for each in relevant)


@given(st.integers(1, 10), ends, ends, st.none() | st.integers(1, 3))
def test_an_edits_slice_selects_what_python_would(length, start, stop, step):
    edit = edits.Scale(2.0, positions=slice(start, stop, step))
    assert list(edit.resolve(length, length).within(0, length)[0]) == list(range(length))[start:stop:step]


@given(st.lists(st.integers(1, 9), min_size=1, max_size=6), st.sampled_from(["left", "right"]))
def test_padding_and_its_mask_describe_each_other(lengths, side):
    padding = Padding.on_side(lengths, side)
    rows = [[row + 1] * length for row, length in enumerate(lengths)]
    grid = padding.pad(rows, 0)
    assert torch.equal(grid != 0, padding.mask())
    assert padding_of_mask(padding.mask()) == padding
    assert [grid.flatten()[first].item() for first in padding.first_rows()] == [row[0] for row in rows]


@given(st.lists(st.integers(0, 12), min_size=1))
def test_runs_and_indices_pick_the_same_rows(picks):
    rows, x = Rows(np.array(picks), torch.device("cpu")), torch.arange(13)
    assert rows.copy_from(x).tolist() == picks
    assert [first + step for _, first, length in rows.runs for step in range(length)] == picks


an_edit = st.tuples(st.sampled_from(["a", "b"]), st.sampled_from(["add", "set"]), st.integers(0, 1), st.integers(0, 2))


@given(
    st.lists(an_edit, max_size=3),
    st.lists(an_edit, max_size=3),
    st.sampled_from([None, 1]),
    st.sampled_from([None, 1, 2]),
)
def test_salts_are_equal_only_as_far_as_histories_are(first, second, first_depth, second_depth):
    def salt(described, depth, stop):
        writes = {}
        for site, kind, value, position in described:
            writes.setdefault(site, []).append(EditOp(kind, value, Positions.of([position])))
        spec = spec_of([3], writes=writes, tensors=[torch.zeros(1, 1, 2), torch.ones(1, 1, 2)])
        ((of_all, later),) = cache_salts(spec, depth, 0)
        begun = {site: [edit for edit in writes.get(site, ()) if edit.positions.start < stop] for site in "ab"}
        return (of_all, [digest for start, digest in later.items() if start < stop][-1:]), (begun, depth)

    for stop in (1, 2, 3):
        (ours, history), (other, other_history) = salt(first, first_depth, stop), salt(second, second_depth, stop)
        assert (ours == other) == (history == other_history)
        assert (ours == (None, [])) == (history == ({"a": [], "b": []}, None))


def test_a_kind_of_write_that_the_salts_do_not_know_is_refused():
    with pytest.raises(AssertionError):
        cache_salts(spec_of([3], writes={"a": [object()]}), None, 0)
