"""A job's slice that moves on from step to step, held against a plain record of the positions that have run."""

import torch
from hypothesis import given
from hypothesis import strategies as st

from transformer_lens_vllm.worker.job import RankJob
from transformer_lens_vllm.worker.job_slice import JobSlice, Span

from ..support.tap_programs import plan_of

N_PROMPTS = 2
# For each prompt of a step: whether it was preempted and starts again, and how many positions it runs.
decoding = st.just(dict.fromkeys(range(N_PROMPTS), (False, 1)))
any_step = st.dictionaries(st.integers(0, N_PROMPTS - 1), st.tuples(st.booleans(), st.integers(1, 3)), min_size=1)


@given(st.lists(st.tuples(decoding | any_step, st.integers(1, 3), st.booleans()), min_size=2))
def test_a_slice_moves_on_only_to_new_positions_and_the_job_counts_the_others(steps):
    plan = plan_of([1] * N_PROMPTS)
    job = RankJob(plan, [], None, (), frozenset(), torch.device("cpu"))
    job_slice, ends, seen, last = None, [0] * N_PROMPTS, set(), []
    for step, reads_tokens in ((step, reads) for step, n_times, reads in steps for _ in range(n_times)):
        spans = [Span(p, 0 if again else ends[p], length, str(p)) for p, (again, length) in sorted(step.items())]
        tokens = [(span.prompt, span.start + place) for span in spans for place in range(span.length)]
        is_next = len(tokens) == len(spans) and tokens == [(prompt, position + 1) for prompt, position in last]
        goes_on = job_slice is not None and job_slice.goes_on_as(spans, {span.request_id: span.start for span in spans})
        assert goes_on == (is_next and seen.isdisjoint(tokens))
        if goes_on:
            job_slice.move_on()
        else:
            job_slice = JobSlice.of_spans(job, spans)
            assert job.advance(job_slice.tokens.spans) == len(seen.intersection(tokens))
        if reads_tokens:
            assert list(zip(job_slice.tokens.prompts, job_slice.tokens.positions, strict=True)) == tokens
        seen, last = seen.union(tokens), tokens
        for span in spans:
            ends[span.prompt] = span.start + span.length
    assert job.error is None
