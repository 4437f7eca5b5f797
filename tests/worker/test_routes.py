"""The probes of a graph's steps against float64. With no GPU, Triton interprets their kernel."""

from types import SimpleNamespace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from transformer_lens_vllm.protocol.ops import Positions
from transformer_lens_vllm.protocol.readouts import VALUES, ReadoutOp
from transformer_lens_vllm.protocol.spec import Capture
from transformer_lens_vllm.worker.cuda_graphs.program import TapProgram
from transformer_lens_vllm.worker.cuda_graphs.routes import Routes
from transformer_lens_vllm.worker.job import BufferSink, RankJob
from transformer_lens_vllm.worker.job_slice import JobSlice, Span

from ..support import HAS_GPU, assert_close, random_vector
from ..support.tap_programs import SITES, part_of, plan_of

pytestmark = pytest.mark.triton
DEVICE = torch.device("cuda" if HAS_GPU else "cpu")
N_PROMPTS, LENGTH, FIRST_READ, N_STEPS = 2, 9, 2, 3
# Each job's number of outputs, its site, and the position at which each of its prompts goes on.
jobs = st.tuples(
    st.sampled_from([1, 3, 8, 19]),
    st.sampled_from(SITES),
    st.lists(st.integers(FIRST_READ, LENGTH - N_STEPS), min_size=N_PROMPTS, max_size=N_PROMPTS),
)


def probing_slice(number, width, n_tokens, d_out, site, starts):
    """Odd jobs have their buffers on the device, and even ones on the host."""
    capture = Capture(
        [site], [Positions(FIRST_READ, LENGTH)] * N_PROMPTS, None, readout=ReadoutOp("linear", width, d_out)
    )
    buffer = torch.zeros(N_PROMPTS * (LENGTH - FIRST_READ), d_out, pin_memory=HAS_GPU)
    sink = BufferSink([{VALUES: buffer.to(DEVICE) if number % 2 else buffer}], None)
    job = RankJob(plan_of([LENGTH] * N_PROMPTS, captures=[capture]), [], sink, SITES, frozenset(SITES), DEVICE)
    weights = {"matrix": random_vector(width, d_out, seed=number), "bias": random_vector(d_out, seed=9 + number)}
    job.readout_weights[0] = {name: x.to(DEVICE) for name, x in weights.items()}
    spans = [Span(prompt, start, n_tokens, f"{number}.{prompt}") for prompt, start in enumerate(starts)]
    return JobSlice.of_spans(job, spans)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16 if HAS_GPU else torch.float16], ids=str)
@pytest.mark.parametrize("n_tokens", [1, N_STEPS], ids=["decoding", "prompts"])
@settings(max_examples=8)
@given(st.lists(jobs, min_size=1, max_size=3), st.sampled_from([48, 1100]))
def test_each_probe_writes_its_own_rows_and_no_others(dtype, n_tokens, jobs, width):
    slices = [probing_slice(number, width, n_tokens, *each) for number, each in enumerate(jobs)]
    program = TapProgram(list(map(part_of, slices)), len(SITES))
    # By job, prompt and position from its start.
    rows = random_vector(len(jobs), N_PROMPTS, N_STEPS, width).to(dtype)
    arena = torch.zeros(program.n_slots + 1, width, dtype=dtype, device=DEVICE)
    routes = Routes(program, arena, SimpleNamespace(checkpoint=lambda: "arrival"))
    for age, step_rows in enumerate(rows.split(n_tokens, dim=2)):
        program.age = age
        # As the taps would. Each row has a slot at one site.
        arena[program.cells[..., 1].max(axis=1)] = step_rows.reshape(-1, width).to(DEVICE)
        assert routes.take_step() == "arrival"
    if HAS_GPU:
        torch.cuda.synchronize()

    for job_slice, own, (d_out, _, starts) in zip(slices, rows.double(), jobs, strict=True):
        matrix, bias = (x.cpu().double() for x in job_slice.job.readout_weights[0].values())
        expected = torch.zeros(N_PROMPTS, LENGTH, d_out, dtype=torch.float64)
        for prompt, start in enumerate(starts):
            expected[prompt, start : start + N_STEPS] = own[prompt] @ matrix + bias
        assert_close(job_slice.job.sink.buffers[0][VALUES], expected[:, FIRST_READ:].flatten(0, 1), 1e-5)
