"""Random steps with edits and captures, and the check that their tables do what the eager lane does."""

import numpy as np
import torch
from hypothesis import strategies as st
from msgspec.structs import replace

from transformer_lens_vllm.protocol.ops import Bounds, Condition, EditOp, Positions
from transformer_lens_vllm.protocol.spec import Capture, JobSpec, Prompt, RankPlan
from transformer_lens_vllm.protocol.tokens import Padding
from transformer_lens_vllm.worker.cuda_graphs.program import EDIT_CODES, SliceProgram, TapProgram, demand_of
from transformer_lens_vllm.worker.job import BufferSink, RankJob
from transformer_lens_vllm.worker.job_slice import JobSlice, Span
from transformer_lens_vllm.worker.step import Step

from . import random_vector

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
    st.sampled_from([kind for kind in KINDS if kind != "when"]),
    st.booleans(),
    st.builds(Bounds, st.sampled_from([None, 0, 2]), st.sampled_from([-np.inf, -0.5]), st.sampled_from([np.inf, 0.25])),
    st.lists(st.builds(Condition, st.sampled_from([0, 2]), st.sampled_from([-1.0, 0.5])), max_size=2),
    st.sampled_from([0, 0, 1]),
    positions | ranges,
    st.none() | some_prompts.map(tuple),
    st.sampled_from([1.0, -0.5]),
)


def spec_of(lengths, **fields):
    prompts = [Prompt([0] * length) for length in lengths]
    return JobSpec(prompts=prompts, padding=Padding.on_side(lengths, "right"), **fields)


def plan_of(lengths, **fields):
    return RankPlan.of(spec_of(lengths, early_exit=False, **fields), n_layers=1)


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
        capture = Capture(SITES[number:], chosen, Padding(list(map(len, chosen)), [0] * N_PROMPTS, LENGTH))
        writes = {site: draw(st.lists(edits, max_size=3) | alike_edits()) for site in SITES}
        plan = plan_of([LENGTH] * N_PROMPTS, writes=writes, captures=[capture])
        plan.id = number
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


def part_of(job_slice):
    return SliceProgram(job_slice, {site: column for column, site in enumerate(SITES)}, WIDTH, demand_of(job_slice))


def assert_does_what_the_eager_lane_does(run_tables, parts, step):
    """`run_tables` visits one site's column of a program, and returns the edited rows."""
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
