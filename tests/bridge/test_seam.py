"""The backend interface: which specs it refuses, and what passes through it as bytes."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from transformer_lens_vllm import patching
from transformer_lens_vllm.protocol.ops import CallbackOp, EditOp, Positions
from transformer_lens_vllm.protocol.spec import Capture, GenerationSpec, JobSpec, Prompt, SamplerSpec
from transformer_lens_vllm.protocol.tokens import Padding

from ..support import D_VOCAB, assert_close, random_tokens
from ..support.encoding import through_bytes, through_the_wire
from ..support.generation import streamed

PRE, PATTERN, LOGITS = "blocks.1.hook_resid_pre", "blocks.0.attn.hook_pattern", "unembed.hook_out"
PADDING, WHOLE = Padding.on_side([3, 2], "left"), [Positions(0, 3), Positions(0, 2)]
CAPTURE = Capture([PRE], WHOLE, PADDING)
PROMPTS = [Prompt([5, 6, 7]), Prompt([8, 9])]
SPEC = JobSpec(prompts=PROMPTS, padding=PADDING, tensors=[torch.ones(1, 1, 1)], captures=[CAPTURE])
GENERATION = GenerationSpec(max_new_tokens=2, sampler=SamplerSpec(), seeds=[1, 2])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"prompts": []}, "at least one prompt"),
        ({"prompts": [Prompt([5, 6, D_VOCAB]), PROMPTS[1]]}, "id outside"),
        ({"padding": Padding([3, 2], [0, 2], 3)}, "padding does not fit"),
        ({"loras": {2: "folder"}}, "LoRA"),
        ({"tensors": [torch.ones(3)]}, "tensors must be"),
        ({"writes": {"sampler": []}}, "no site"),
        ({"writes": {PRE: [CallbackOp(0)]}}, "no callback 0"),
        ({"writes": {PRE: [EditOp("rotate", 0)]}}, "unknown kind 'rotate'"),
        ({"writes": {PRE: [EditOp("add", 1)]}}, "not there"),
        ({"writes": {PRE: [EditOp("add", 0, row=1)]}}, "not there"),
        ({"writes": {PRE: [EditOp("add", 0, prompts=(2,))]}}, "not there"),
        ({"writes": {PRE: [EditOp("add", 0)]}, "tensors": [torch.ones(1, 2, 1)]}, "not there"),
        ({"writes": {PRE: [EditOp("add", 0)]}, "tensors": [torch.ones(1, 1, 3)]}, "not there"),
        ({"captures": [replace(CAPTURE, positions=[Positions(0, 4), Positions(0, 2)])]}, "positions that exist"),
        ({"captures": [replace(CAPTURE, padding=Padding([3, 2], [0, 10**9], 3))]}, "padding does not fit"),
        ({"captures": [replace(CAPTURE, positions=[Positions(0, 3, (0, 2**40)), WHOLE[1]])]}, "positions that exist"),
        ({"captures": [Capture([PATTERN], WHOLE, None)]}, "capture with padding"),
        ({"captures": [replace(CAPTURE, reduction="loss")]}, "loss needs"),
        ({"captures": [replace(CAPTURE, sites=[LOGITS], logit_tokens=[-1])]}, "logit_tokens"),
        ({"generation": replace(GENERATION, max_new_tokens=10**6)}, "context limit"),
        ({"generation": replace(GENERATION, seeds=[1])}, "seed"),
        ({"generation": replace(GENERATION, stop_callback=0)}, "callback"),
        ({"generation": replace(GENERATION, sampler=SamplerSpec(temperature=float("nan")))}, "finite"),
        ({"generation": replace(GENERATION, sampler=SamplerSpec(allowed_token_ids=[1] * 1025))}, "can hold 1024"),
    ],
)
def test_a_spec_that_ranks_could_not_trust_is_refused_and_the_next_one_runs(llama, change, message):
    backend = llama._context.backend
    with pytest.raises(ValueError, match=message):
        backend.submit(replace(SPEC, **change))
    assert backend.submit(SPEC).result().captures[0][PRE].shape == (2, 3, llama.cfg.d_model)


edges = st.integers(-1, 4)
any_positions = st.builds(Positions, edges, edges) | st.lists(edges, max_size=3).map(Positions.of)


@given(st.lists(any_positions, min_size=2, max_size=2), st.booleans())
def test_any_capture_is_refused_or_has_the_right_rows(_llama, positions, packed):
    backend, lengths = _llama._context.backend, list(map(len, positions))
    capture = Capture([PRE], positions, None if packed else Padding.on_side(lengths, "right"))
    spec = through_bytes(replace(SPEC, captures=[CAPTURE, capture]), JobSpec)
    picks = [list(each.within(-9, 9)[0]) for each in positions]
    if any(each.start < 0 for each in positions) or any(
        max(own, default=0) >= n for own, n in zip(picks, [3, 2], strict=True)
    ):
        with pytest.raises(ValueError, match="positions that exist"):
            backend.submit(spec)
        return
    whole, some = (tensors[PRE] for tensors in backend.submit(spec).result().captures)
    expected = torch.cat([whole[row, PADDING.columns[row] :][own] for row, own in enumerate(picks)])
    assert torch.equal(some if packed else some[capture.padding.mask()], expected)


def test_streams_sweeps_and_pooling_are_the_same_through_bytes(llama):
    def results(bridge):
        clean, corrupted = random_tokens(2, 4), random_tokens(2, 4).flip(1)
        grid = patching.get_act_patch_resid_pre(bridge, corrupted, bridge.run_with_cache(clean)[1], torch.std)
        (means,) = bridge.iter_activations([[5, 6, 7], [8, 9]], PRE, pool="mean")
        steps = streamed(bridge, [5, 6, 7], LOGITS, do_sample=False)
        return torch.stack([step.activations[LOGITS] for step in steps]), grid, means[PRE]

    for ours, expected in zip(results(through_the_wire(llama)), results(llama), strict=True):
        assert_close(ours, expected)
