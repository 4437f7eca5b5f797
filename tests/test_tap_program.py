"""The tables that the host makes for the tap kernels, read in Python and held against the eager lane."""

import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from transformer_lens_vllm.protocol.ops import Bounds, CallbackOp, Condition, EditOp, Positions, apply_edit
from transformer_lens_vllm.protocol.ranks import RankCapture, RankPlan
from transformer_lens_vllm.worker.graph.program import EDIT_CODES, HIGH, NUMBER, SliceProgram, TapProgram, demand_of
from transformer_lens_vllm.worker.job import RankJob
from transformer_lens_vllm.worker.job_slice import JobSlice, Span
from transformer_lens_vllm.worker.step import Step
from transformer_lens_vllm.worker.transfer.sink import BufferSink

from .support import random_vector

SITES = ["blocks.0.hook_resid_pre", "blocks.0.hook_resid_post"]
N_PROMPTS, LENGTH, WIDTH, CPU = 3, 8, 4, torch.device("cpu")
KINDS = list(EDIT_CODES)

positions = st.lists(st.integers(0, LENGTH - 1), unique=True).map(Positions.of)
ranges = st.builds(Positions, st.integers(0, 3), st.integers(4, LENGTH))
some_prompts = st.lists(st.integers(0, N_PROMPTS - 1), unique=True, min_size=1)
edits = st.builds(
    lambda kind, by_prompt, bounds, conditions, *fields: EditOp(
        kind, *fields, by_prompt=by_prompt, bounds=bounds if kind == "clamp" else None, conditions=tuple(conditions)
    ),
    st.sampled_from([kind for kind in KINDS if kind not in ("matmul", "when")]),
    st.booleans(),
    st.builds(Bounds, st.sampled_from([None, 0, 2]), st.sampled_from([-np.inf, -0.5]), st.sampled_from([np.inf, 0.25])),
    st.lists(st.builds(Condition, st.sampled_from([0, 2]), st.sampled_from([-1.0, 0.5])), max_size=2),
    st.sampled_from([0, 0, 1]),
    positions | ranges,
    st.none() | some_prompts.map(tuple),
    st.sampled_from([1.0, -0.5]),
)


@st.composite
def alike_edits(draw):
    """The same arithmetic at other positions and with other parts of its value, as a patching grid makes."""
    edit, alike = draw(edits), []
    for prompt in draw(st.permutations(range(N_PROMPTS))) + draw(st.lists(st.integers(0, N_PROMPTS - 1), max_size=2)):
        where, row = draw(positions | ranges), draw(st.integers(0, N_PROMPTS - 1)) - prompt * edit.by_prompt
        offset = draw(st.integers(0, LENGTH - max(len(where), 1))) if edit.value == 1 else 0
        alike.append(replace(edit, positions=where, prompts=(prompt,), row=row, offset=offset))
    return alike


@st.composite
def steps(draw, decoding=False):
    """Two jobs' chunks of prompts, in any order of rows."""
    slices, lengths = [], {}
    for number in range(2):
        chosen = draw(st.lists(positions | ranges, min_size=N_PROMPTS, max_size=N_PROMPTS))
        capture = RankCapture(SITES[number:], chosen, [prompt * LENGTH for prompt in range(N_PROMPTS)])
        writes = {site: draw(st.lists(edits, max_size=3) | alike_edits()) for site in SITES}
        plan = RankPlan(id=number, prompt_lengths=[LENGTH] * N_PROMPTS, writes=writes, captures=[capture])
        sink = BufferSink([{site: torch.zeros(N_PROMPTS * LENGTH, WIDTH) for site in SITES}], None)
        tensors = [
            random_vector(N_PROMPTS, places, WIDTH, seed=3 * number + n) for n, places in enumerate((1, LENGTH, 1))
        ]
        spans = []
        for prompt in draw(some_prompts):
            start = draw(st.integers(0, LENGTH - 1 - 2 * decoding))
            length = 1 if decoding else draw(st.integers(1, LENGTH - start))
            spans.append(Span(prompt, start, length, f"{number}.{prompt}"))
            lengths[spans[-1].request_id] = spans[-1].length
        slices.append(JobSlice.of_spans(RankJob(plan, tensors, sink, SITES, frozenset(SITES), CPU), spans))
    step = Step(slices, lengths, None, None)
    step.place(draw(st.permutations(list(lengths))))
    return step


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


def part_of(job_slice):
    return SliceProgram(job_slice, {site: column for column, site in enumerate(SITES)}, WIDTH, demand_of(job_slice))


def assert_does_what_the_eager_lane_does(parts, step):
    program = TapProgram(parts, len(SITES))
    rows = np.concatenate([job_slice.rows.array for job_slice in step.slices])
    arena = torch.zeros(program.n_slots + 1, WIDTH)
    for column, site in enumerate(SITES):
        x = random_vector(step.n_tokens, WIDTH, seed=column)
        torch.testing.assert_close(run_tables(program, rows, x, column, arena), step.visit(site, x))
    for job in (job_slice.job for job_slice in step.slices):
        delivered = {site: torch.zeros(N_PROMPTS * LENGTH, WIDTH) for site in SITES}
        for captured in (each for each in program.capture_slots if each.job is job):
            for site, slots in zip(captured.sites, captured.slots, strict=True):
                delivered[site][captured.targets] = arena[slots]
        torch.testing.assert_close(delivered, job.sink.buffers[0])
    demand = np.sum([part.demand for part in parts], axis=0).tolist()
    assert demand == [len(program.entries) - 1, sum(map(len, program.vectors)), program.n_slots]


@given(steps())
def test_the_tables_edit_and_capture_what_the_eager_lane_does(step):
    assert_does_what_the_eager_lane_does(list(map(part_of, step.slices)), step)


@given(steps(decoding=True), st.integers(1, 2))
def test_a_jobs_part_serves_its_later_steps_for_as_long_as_it_says(step, n_moves):
    parts = list(map(part_of, step.slices))
    for job_slice in step.slices * n_moves:
        job_slice.move_on()
    parts = [part if part.age < part.lifetime else part_of(each) for part, each in zip(parts, step.slices, strict=True)]
    assert_does_what_the_eager_lane_does(parts, step)


def test_alike_edits_of_different_prompts_run_as_one_but_never_pass_another_write():
    first, second, third = (EditOp("set", 0, Positions(n, n + 1), (n,), row=n) for n in range(N_PROMPTS))
    hook, scaled, everywhere = CallbackOp(0), replace(second, kind="scale"), replace(first, prompts=None)
    expected = [[first, second, third], [first], hook, [second], [everywhere], [third], [scaled], [first, second]]
    writes = [write for group in expected for write in (group if isinstance(group, list) else [group])]
    plan = RankPlan(id=0, prompt_lengths=[LENGTH] * N_PROMPTS, writes={SITES[0]: writes}, captures=[])
    job = RankJob(plan, [random_vector(N_PROMPTS, 1, WIDTH)], None, SITES, frozenset(SITES), CPU)
    job_slice = JobSlice.of_spans(job, [Span(prompt, 0, LENGTH, str(prompt)) for prompt in range(N_PROMPTS)])
    assert job_slice.grouped_writes == {SITES[0]: expected}
