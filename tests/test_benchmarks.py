"""The benchmark's rows run on our contender, and its check refuses work that was not done."""

from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from benchmarks.contenders.ours import Contender
from benchmarks.measure import measure
from benchmarks.profile import covered
from benchmarks.work import ROWS, SHAPES, check

SHAPE = SHAPES["tiny"]


def shortened(row):
    return replace(row, n_prompts=min(row.n_prompts, 3), length=8, new_tokens=min(row.new_tokens, 3), repeats=1)


@pytest.fixture(scope="module")
def contender(tmp_path_factory):
    SHAPE.save(folder := tmp_path_factory.mktemp("benchmark"))
    contender = Contender(str(folder), SHAPE)
    with contender.bridge:
        yield contender


@pytest.mark.parametrize("name", ROWS)
def test_each_row_runs_and_passes_its_check(contender, name):
    row = shortened(ROWS[name])
    assert measure(row, SHAPE, contender.prepare(row))["tokens_per_second"] > 0


@pytest.mark.parametrize(
    ("asked", "done", "message"),
    [("steer", "decode", "not added"), ("project", "decode", "layers"), ("decode", "one-layer", "Size")],
)
def test_other_work_than_the_rows_fails_the_check(contender, asked, done, message):
    row, other = (replace(shortened(ROWS[name]), n_prompts=3) for name in (asked, done))
    work = contender.prepare(other)
    with pytest.raises(AssertionError, match=message):
        check(row, SHAPE, work, work.run(torch.arange(1, 25).view(3, 8)))


@given(st.lists(st.tuples(st.integers(0, 40), st.integers(0, 40)).map(sorted)))
def test_the_profile_counts_overlapping_work_once(spans):
    assert covered(spans) == len({tick for start, end in spans for tick in range(start, end)})
