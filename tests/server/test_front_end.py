"""The parts of a front end that need no server."""

import asyncio

import msgspec
import torch
from hypothesis import given
from hypothesis import strategies as st

from transformer_lens_vllm._utils.tensors import dtype_named, raw_bytes
from transformer_lens_vllm.server.openai.rows import _Rows
from transformer_lens_vllm.server.turns import Turns

from ..support.serving import decoded


def test_a_pass_of_the_loop_sets_only_a_few_events_and_none_loses_its_place():
    async def counts():
        turns, events = Turns(at_once=2), [asyncio.Event() for _ in range(5)]
        for event in (*events, events[0]):
            turns.set_in_turn(event)
        for _ in range(3):
            await asyncio.sleep(0)
            yield [event.is_set() for event in events]
        await turns.wait()

    async def run():
        return [each async for each in counts()]

    assert asyncio.run(asyncio.wait_for(run(), 60)) == [[number < n for number in range(5)] for n in (2, 4, 5)]


@given(
    st.sets(st.integers(3, 8), min_size=1), st.sampled_from(["float32", "bfloat16", "int32", "int64"]), st.booleans()
)
def test_rows_are_sent_as_float32_or_int64(positions, dtype, has_keys):
    x = torch.arange(6 * 2 * 9).view(6, 2, 9).to(dtype_named(dtype))
    rows = _Rows(3, (2, 9), dtype, has_keys)
    rows.data += raw_bytes(x)
    sent = decoded(msgspec.json.decode(msgspec.json.encode(rows.encoded(sorted(positions)))))
    expected = x[[each - 3 for each in sorted(positions)], :, : max(positions) + 1 if has_keys else None]
    assert sent.dtype == (torch.float32 if x.is_floating_point() else torch.int64)
    assert sent.tolist() == expected.tolist()
