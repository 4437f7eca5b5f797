"""What the engine makes of a spec before it runs: the ranks' plan, and the direct lane's pieces."""

import msgspec
import torch
from hypothesis import given
from hypothesis import strategies as st

from transformer_lens_vllm.engine.scheduling.lanes import Lanes
from transformer_lens_vllm.protocol.model_info import DirectSupport, Limits
from transformer_lens_vllm.protocol.ops import EditOp, Positions
from transformer_lens_vllm.protocol.sites import FINAL, LOGITS
from transformer_lens_vllm.protocol.spec import Capture, GenerationSpec, RankPlan, SamplerSpec, Targets
from transformer_lens_vllm.worker.job import RankJob

from ..support.tap_programs import CPU, SITES, plan_of, spec_of


def plan_bytes(spec, is_direct=False):
    return len(msgspec.msgpack.encode(RankPlan.of(spec, 2, is_direct)))


def test_only_the_direct_lanes_plan_grows_with_the_tokens():
    def scoring(length):
        targets = Targets(list(range(length)), [0] * length)
        capture = Capture([LOGITS], [Positions(0, length)], None, reduction="log_probs", targets=targets)
        return spec_of([length], captures=[capture], tensors=[torch.ones(1, 1, 1)])

    assert RankPlan.of(scoring(300), 2).spec.captures[0].sites == [FINAL]
    assert plan_bytes(scoring(300)) == plan_bytes(scoring(3000))
    assert plan_bytes(scoring(3000), is_direct=True) - plan_bytes(scoring(300), is_direct=True) == 2700


def test_ranks_are_sent_no_sampler_seeds_or_adapters_names():
    plain = GenerationSpec(max_new_tokens=4, sampler=SamplerSpec(), seeds=[None])
    biased = GenerationSpec(max_new_tokens=4, sampler=SamplerSpec(logit_bias={5: 1.0}), seeds=[2**40])
    spec = spec_of([3], generation=biased, loras={0: "folder"})
    assert plan_bytes(spec) == plan_bytes(spec_of([3], generation=plain))
    assert RankPlan.of(spec, 2).spec.n_keys == 7


def test_a_kind_of_edit_that_the_tap_kernels_lack_stays_out_of_their_tables():
    job = RankJob(plan_of([3]), [], None, SITES, frozenset(SITES), CPU)
    assert job.fits_tables(SITES[0], EditOp("project_out", 0))
    assert not job.fits_tables(SITES[0], EditOp("matmul", 0))


@given(st.lists(st.integers(1, 12), min_size=1, max_size=12), st.integers(1, 20))
def test_pieces_hold_each_prompt_once_and_as_many_as_fit_a_step(lengths, step_tokens):
    limits = Limits(n_ctx=16, step_tokens=step_tokens, step_prompts=4, samples=1)
    lanes = Lanes(DirectSupport(), limits, 0, None, False, budget=None)
    pieces = [piece.prompts for piece in lanes.pieces(spec_of(lengths))]
    assert [prompt for piece in pieces for prompt in piece] == list(range(len(lengths)))
    for piece in pieces:
        assert len(piece) == 1 or sum(lengths[piece[0] : piece[-1] + 1]) <= step_tokens
        assert piece[-1] + 1 == len(lengths) or sum(lengths[piece[0] : piece[-1] + 2]) > step_tokens
