"""Prompts of one call that agree up to some layer and position are computed once up to there."""

import gc
from functools import partial

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from transformer_lens_vllm import edits, patching, readouts
from transformer_lens_vllm.engine.scheduling.sharing import Budget, shared_plan
from transformer_lens_vllm.protocol.model_info import DirectSupport
from transformer_lens_vllm.protocol.ops import EditOp, Positions
from transformer_lens_vllm.protocol.spec import JobSpec, Prompt
from transformer_lens_vllm.protocol.tokens import Padding
from transformer_lens_vllm.worker.direct.sharing import Lead
from transformer_lens_vllm.worker.direct.step import DirectStep

from ..support import HAS_GPU, assert_close, random_tokens, random_vector
from ..support.families import boot, save_family
from ..support.sharing import always_sharing, assert_a_late_gradient_agrees, assert_sharing_agrees, support_of
from ..support.steps import Counted

N_LAYERS = 4
on_cpu = pytest.mark.skipif(HAS_GPU, reason="on a GPU, passes this small take no less time for fewer tokens")


def counted(bridge, call):
    """The result; the tokens that ran, and those that did not; and the tokens times blocks that ran."""
    with Counted(bridge) as counts:
        result = call()
    return result, counts.tokens, counts.shared_tokens, N_LAYERS * counts.tokens - counts.shared_blocks


def test_shared_and_unshared_runs_agree(llama):
    assert_sharing_agrees(llama, 40)


@pytest.mark.slow
@pytest.mark.usefixtures("ranks")
@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("gemma2", {"pipeline_parallel_size": 2}),
        ("gpt_oss", {"tensor_parallel_size": 2}),
        ("gemma3", {}),
    ],
)
def test_they_agree_with_windows_soft_caps_and_experts_on_several_ranks(tmp_path, family, options):
    with boot(save_family(family, tmp_path), enforce_eager=True, **options) as bridge:
        assert support_of(bridge).shares_layers and support_of(bridge).shares_positions
        assert_sharing_agrees(bridge, 16, 1e-3)
        assert_a_late_gradient_agrees(bridge, 1e-3)


@on_cpu
def test_a_grid_runs_each_cell_from_its_layer_and_position(llama):
    corrupted = random_tokens(1, 16)
    _, cache = llama.run_with_cache(corrupted.flip(1))
    grid = partial(patching.get_act_patch_resid_pre, llama, corrupted, cache, lambda logits: logits[0, -1, 5])
    _, n_run, n_shared, n_blocks = counted(llama, grid)
    of_a_layer = sum(range(17))
    assert (n_run, n_shared) == (16 + N_LAYERS * of_a_layer, N_LAYERS * (16 * 16 - of_a_layer))
    # A few small cells may join a pass that starts a block earlier.
    assert 0 <= n_blocks - (16 * N_LAYERS + of_a_layer * (4 + 3 + 2 + 1)) < 16


@on_cpu
def test_vectors_on_a_repeated_prompt_run_from_their_layer_and_position(llama, llama_oracle):
    tokens, vectors = random_tokens(1, 20).expand(12, -1), random_vector(12, 128)
    site, probe = "blocks.2.hook_resid_pre", random_vector(128)
    hooks = [(site, edits.PerPrompt([edits.Add(vector, positions=slice(-3, None)) for vector in vectors]))]
    options = {"names_filter": site, "readouts": {"probe": readouts.Linear("blocks.1.hook_mlp_out", probe)}}
    call = partial(llama.run_with_cache, tokens, fwd_hooks=hooks, **options)
    (logits, cache), n_run, _, n_blocks = counted(llama, call)
    assert (n_run, n_blocks) == (20 + 11 * 3, 20 * N_LAYERS + 11 * 3 * 2)
    with llama_oracle.hooks(hooks):
        expected, theirs = llama_oracle.run_with_cache(tokens)
    assert_close(logits, expected)
    assert_close(cache[site], theirs[site])
    assert_close(cache["probe"].flatten(1), theirs["blocks.1.hook_mlp_out"] @ probe)
    assert not any(type(each) is Lead for each in gc.get_objects())


@on_cpu
def test_completions_run_their_prompt_once(llama, llama_oracle):
    prompts, completions = random_tokens(3, 25).repeat(4, 1), random_tokens(12, 3, seed=1)
    scores, n_run, _, _ = counted(llama, lambda: llama.score(prompts, completions))
    assert n_run == 3 * 25 + 12 * 3
    log_probs = llama_oracle(torch.cat([prompts, completions], dim=1))[:, 24:-1].log_softmax(dim=-1)
    assert_close(scores, log_probs.gather(2, completions[..., None])[..., 0])


def test_a_control_and_an_idle_edit_of_a_repeated_prompt_have_the_same_bits(llama):
    tokens = random_tokens(1, 20).expand(12, -1)
    idle = [("blocks.2.hook_resid_pre", edits.Scale(1.0, positions=-1))]
    assert torch.equal(llama(tokens), llama.run_with_hooks(tokens, fwd_hooks=idle))


def test_a_failed_pass_leaves_nothing_kept_and_the_next_call_works(llama, llama_oracle):
    tokens = random_tokens(1, 20).expand(4, -1)
    fine = [("blocks.2.hook_resid_pre", edits.PerPrompt([None, edits.Scale(2.0), None, edits.Scale(3.0)]))]
    failing = [("embed.hook_in", edits.PerPrompt([None, None, edits.Add(1000.0, positions=-1), None]))]
    with always_sharing(llama):
        with pytest.raises(RuntimeError, match="a row of the embedding"):
            llama.run_with_hooks(tokens, fwd_hooks=fine + failing)
        gc.collect()
        assert not any(type(each) is Lead for each in gc.get_objects())
        assert_close(llama.run_with_hooks(tokens, fwd_hooks=fine), llama_oracle.run_with_hooks(tokens, fwd_hooks=fine))


@pytest.mark.parametrize("recompute", [False, True])
@pytest.mark.parametrize("site", ["blocks.1.hook_resid_post", "blocks.2.hook_resid_pre", "blocks.2.attn.hook_z"])
def test_blocks_below_the_lowest_hook_run_without_gradients(llama, llama_oracle, monkeypatch, site, recompute):
    tokens, gradients, modes = random_tokens(3, 9), [], []
    scale = edits.Scale(random_vector(128), positions=[0, 4])
    run_block = DirectStep.run_block

    def watched(step, layer, block, /, *args, **kwargs):
        def run(*args, **kwargs):
            modes.append((layer, step.gradients, torch.is_grad_enabled()))
            return block(*args, **kwargs)

        return run_block(step, layer, run, *args, **kwargs)

    # The first call with gradients checks the whole model.
    llama.run_with_cache(tokens, names_filter=site, return_type="loss", incl_bwd=True)
    monkeypatch.setattr(DirectStep, "run_block", watched)
    monkeypatch.setattr(llama, "recompute", recompute)
    for model in (llama, llama_oracle):
        vector = torch.zeros(32 if site.endswith("z") else 128, requires_grad=True)
        hooks = [(site, edits.Add(vector)), ("blocks.0.hook_mlp_out", scale), ("blocks.3.hook_mlp_out", scale)]
        model.run_with_hooks(tokens, fwd_hooks=hooks, return_type="loss").backward()
        gradients.append(vector.grad)
    assert_close(*gradients)
    assert set(modes) == {(layer, layer >= 2, layer >= 2) for layer in range(N_LAYERS)}


an_edit = st.tuples(st.integers(0, N_LAYERS - 1), st.integers(0, 5), st.sets(st.integers(0, 7), min_size=1))


@given(
    st.lists(st.lists(st.integers(0, 1), min_size=4, max_size=6), min_size=1, max_size=3),
    st.lists(an_edit, max_size=8),
    st.booleans(),
    st.booleans(),
    st.integers(6, 20),
    st.integers(30, 400),
)
def test_a_plan_shares_only_what_is_the_same_and_keeps_to_its_budget(kinds, described, layers, positions, step, kept):
    rows = [kinds[number % len(kinds)] for number in range(8)]
    writes = {}
    for layer, position, prompts in described:
        edit = EditOp("add", 0, Positions(position), tuple(sorted(prompts)))
        writes.setdefault(f"blocks.{layer}.hook_resid_pre", []).append(edit)
    padding = Padding.on_side(list(map(len, rows)), "right")
    tensors = [torch.ones(1, 1, 2)]
    spec = JobSpec(prompts=list(map(Prompt, rows)), padding=padding, writes=writes, tensors=tensors, early_exit=False)
    support = DirectSupport(shares_layers=layers, shares_positions=positions, key_bytes=1)
    budget = Budget(N_LAYERS, step, pass_tokens=1, kept_bytes=kept, stream_bytes=4, handicap=0)
    plan = shared_plan(spec, support, budget)
    assert sorted(prompt for piece in plan.pieces for prompt in piece.prompts) == list(range(8))
    for piece in plan.pieces:
        n_rows = sum(len(rows[prompt]) for prompt in piece.prompts) - sum(piece.starts)
        assert 0 < n_rows <= step and (layers or not piece.first_layer)
        if not piece.follows:
            lead, lead_rows, streams, keys = piece, n_rows, set(), False
        else:
            streams, keys = streams | {piece.first_layer} - {0}, keys or any(piece.starts)
            assert lead_rows * (4 * len(streams) + N_LAYERS * keys) <= kept
        for place, (prompt, source, start) in enumerate(zip(piece.prompts, piece.sources, piece.starts, strict=True)):
            assert source in lead.prompts[: None if piece.follows else place + (not start)]
            assert rows[prompt][:start] == rows[source][:start] and (positions or start in (0, len(rows[prompt])))
            assert not piece.follows or rows[prompt] == rows[source]
            for layer, position, prompts in described:
                if (prompt in prompts) != (source in prompts) and position < len(rows[prompt]):
                    assert position >= start and layer >= piece.first_layer
