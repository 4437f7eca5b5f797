"""The pieces that edits, captures and ranks share, with no engine."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from transformer_lens_vllm.edits.kinds import make_edit
from transformer_lens_vllm.edits.positions import pick
from transformer_lens_vllm.protocol.ops import CallbackOp, EditOp, apply_edit, group_writes

NUMBERS = st.integers(-9, 9)
SLICES = st.builds(slice, st.none() | NUMBERS, st.none() | NUMBERS, st.none() | NUMBERS.filter(bool))


def test_an_unknown_kind_of_edit_is_an_error():
    with pytest.raises(ValueError, match="no edit of the kind 'rotate'"):
        apply_edit("rotate", torch.ones(2, 4), torch.ones(4), 1.0)
    with pytest.raises(ValueError, match="'rotate'"):
        make_edit("rotate", torch.ones(4), None)


@settings(derandomize=True, max_examples=300, deadline=None)
@given(index=NUMBERS | st.lists(NUMBERS, min_size=1) | SLICES, length=st.integers(1, 8))
def test_in_a_finished_sequence_an_index_selects_what_it_does_in_numpy(index, length):
    try:
        expected = np.atleast_1d(np.arange(length)[index]).tolist()
    except IndexError:
        with pytest.raises(IndexError):
            pick(index, length, length)
    else:
        assert list(pick(index, length, length)) == expected


def test_negative_numbers_count_from_the_end_of_the_prompt():
    assert pick([-1, 6], 4, 8) == [3, 6]
    assert list(pick(slice(-2, None, 2), 4, 8)) == [2, 4, 6]


def test_neighbouring_edits_of_different_prompts_are_grouped():
    first, second, again = (EditOp("add", 0, prompts=(prompt,)) for prompt in (0, 1, 1))
    other, hook = EditOp("set", 0, prompts=(2,)), CallbackOp(0)
    writes = [first, second, again, other, hook, first]
    assert group_writes(writes) == [[first, second], [again, other], hook, [first]]
    by_kind = group_writes(writes, lambda one, edit: one.kind == edit.kind)
    assert by_kind == [[first, second], [again], [other], hook, [first]]
