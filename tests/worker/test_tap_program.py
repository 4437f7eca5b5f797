"""The tables that the host makes for the tap kernels, read in Python and held against the eager lane."""

import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from transformer_lens_vllm.protocol.ops import Bounds, CallbackOp, EditOp, Positions, apply_edit
from transformer_lens_vllm.worker.cuda_graphs.program import HIGH, NUMBER
from transformer_lens_vllm.worker.job import RankJob
from transformer_lens_vllm.worker.job_slice import JobSlice, Span

from ..support import random_vector
from ..support.tap_programs import (
    CPU,
    KINDS,
    LENGTH,
    N_PROMPTS,
    SITES,
    WIDTH,
    assert_does_what_the_eager_lane_does,
    part_of,
    plan_of,
    steps,
)


def run_tables(program, rows, x, column, arena):
    """What the kernel does at one site."""
    entries, x = program.entries, x.clone()
    for row, (entry, slot) in zip(rows, program.cells[:, column], strict=True):
        while entry:
            (kind, vector, _, following, other, *_), vectors = entries[entry], torch.cat(program.vectors)
            number, high = entries[entry].view(np.float32)[[NUMBER, HIGH]].tolist()
            if KINDS[kind] == "when":
                entry = following if x[row] @ vectors[vector] > number else other
            else:
                bounds = Bounds(vectors[other], number, high)
                x[row], entry = apply_edit(KINDS[kind], x[row], vectors[vector], number, bounds), following
        arena[slot] = x[row]
    return x


@given(steps())
def test_the_tables_edit_and_capture_what_the_eager_lane_does(step):
    assert_does_what_the_eager_lane_does(run_tables, list(map(part_of, step.slices)), step)


@given(steps(decoding=True), st.integers(1, 2))
def test_a_jobs_part_serves_its_later_steps_for_as_long_as_it_says(step, n_moves):
    parts = list(map(part_of, step.slices))
    for job_slice in step.slices * n_moves:
        job_slice.move_on()
    parts = [part if part.age < part.lifetime else part_of(each) for part, each in zip(parts, step.slices, strict=True)]
    assert_does_what_the_eager_lane_does(run_tables, parts, step)


def test_alike_edits_of_different_prompts_run_as_one_but_never_pass_another_write():
    first, second, third = (EditOp("set", 0, Positions(n, n + 1), (n,), row=n) for n in range(N_PROMPTS))
    hook, scaled, everywhere = CallbackOp(0), replace(second, kind="scale"), replace(first, prompts=None)
    expected = [[first, second, third], [first], hook, [second], [everywhere], [third], [scaled], [first, second]]
    writes = [write for group in expected for write in (group if isinstance(group, list) else [group])]
    plan = plan_of([LENGTH] * N_PROMPTS, writes={SITES[0]: writes})
    job = RankJob(plan, [random_vector(N_PROMPTS, 1, WIDTH)], None, SITES, frozenset(SITES), CPU)
    job_slice = JobSlice.of_spans(job, [Span(prompt, 0, LENGTH, str(prompt)) for prompt in range(N_PROMPTS)])
    assert job_slice.grouped_writes == {SITES[0]: expected}
