"""The backend interface, and the public API above it."""

import ast
import asyncio
import inspect
import re
import subprocess
import sys

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from transformer_lens_vllm import VLLMBridge
from transformer_lens_vllm.protocol.ops import CallbackOp, EditOp, Positions
from transformer_lens_vllm.protocol.spec import Capture, GenerationSpec, JobSpec, Prompt, SamplerSpec
from transformer_lens_vllm.protocol.tokens import Padding

from ..public_api import public_api
from ..support import D_VOCAB, ROOT, assert_close, random_tokens
from ..support.encoding import through_bytes, through_the_wire

PRE, PATTERN, LOGITS = "blocks.1.hook_resid_pre", "blocks.0.attn.hook_pattern", "unembed.hook_out"
PADDING, WHOLE = Padding.on_side([3, 2], "left"), [Positions(0, 3), Positions(0, 2)]
CAPTURE = Capture([PRE], WHOLE, PADDING)
PROMPTS = [Prompt([5, 6, 7]), Prompt([8, 9])]
SPEC = JobSpec(prompts=PROMPTS, padding=PADDING, tensors=[torch.ones(1, 1, 1)], captures=[CAPTURE])
GENERATION = GenerationSpec(max_new_tokens=2, sampler=SamplerSpec(), seeds=[1, 2])


def test_every_released_signature_is_kept():
    released = (ROOT / "tests/fixtures/public_api.txt").read_text().splitlines()
    assert len(released) > 100
    current = public_api()

    def is_kept(line):
        # Arguments with defaults may follow the released ones, and any of those may gain a default.
        named, rest = re.fullmatch(r"(.*?)((?:, \*\*\w+)?.)", line).groups()
        kept = "(=None)?, ".join(map(re.escape, named.split(", ")))
        longer = re.compile(kept + r"(=None)?(, (\*|\w+=[^,]+))*" + re.escape(rest))
        return any(each == line or longer.fullmatch(each) for each in current)

    assert [line for line in released if not is_kept(line)] == []


def test_the_public_modules_import_with_vllm_blocked():
    script = """
import sys
sys.modules["vllm"] = None
from transformer_lens_vllm import VLLMBridge, edits, harvest, patching
from transformer_lens_vllm.bridge import VLLMBridge
from transformer_lens_vllm.harvest import ActivationBatch, Harvest, Texts
print([name for name in sys.modules if name.startswith("transformer_lens_vllm.engine")])
"""
    done = subprocess.run([sys.executable, "-c", script], cwd=ROOT, capture_output=True, text=True)
    assert done.stdout == "[]\n", done.stderr[-2000:]


@pytest.mark.parametrize("name", ["forward", "run_with_cache", "generate", "arun_with_cache", "agenerate"])
def test_help_shows_a_methods_own_name_arguments_and_return_type(name):
    method = getattr(VLLMBridge, name)
    signature = inspect.signature(method)
    assert method.__name__ == name and method.__doc__
    assert "input" in signature.parameters and "Tensor" in str(signature.return_annotation)


def test_every_class_says_what_it_is_for():
    nodes = [
        node
        for file in (ROOT / "transformer_lens_vllm").rglob("*.py")
        for node in ast.walk(ast.parse(file.read_text()))
    ]
    assert [node.name for node in nodes if isinstance(node, ast.ClassDef) and not ast.get_docstring(node)] == []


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
    from transformer_lens_vllm import patching

    async def streamed(bridge):
        return [step.activations[LOGITS] async for step in bridge.astream([5, 6, 7], LOGITS, do_sample=False)]

    def results(bridge):
        clean, corrupted = random_tokens(2, 4), random_tokens(2, 4).flip(1)
        grid = patching.get_act_patch_resid_pre(bridge, corrupted, bridge.run_with_cache(clean)[1], torch.std)
        (means,) = bridge.iter_activations([[5, 6, 7], [8, 9]], PRE, pool="mean")
        return torch.stack(asyncio.run(streamed(bridge))), grid, means[PRE]

    for ours, expected in zip(results(through_the_wire(llama)), results(llama), strict=True):
        assert_close(ours, expected)
