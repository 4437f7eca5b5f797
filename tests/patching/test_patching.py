"""Batched patching grids against TransformerLens' own."""

import inspect

import pandas as pd
import pytest
import torch
from transformer_lens import patching as reference

from transformer_lens_vllm import VLLMBridge, edits, patching
from transformer_lens_vllm.patching import sweep

from ..support import D_VOCAB, SMOLLM, assert_close, boot_oracle, random_tokens, random_vector

CLEAN, CORRUPTED = random_tokens(2, 3, seed=1), random_tokens(2, 3, seed=2)
GRIDS = [name for name in patching.__all__ if name.startswith("get_act_patch") and "direct_path" not in name]


def each_prompt(logits):
    """It reads every logit, so that an error at any position of any prompt shows."""
    return (logits * random_vector(*logits.shape).to(logits.device)).mean(dim=(1, 2))


def overall(logits):
    return each_prompt(logits).sum()


def both(name, bridge, oracle, metric=overall, clean=CLEAN, corrupted=CORRUPTED, caches=None, **keywords):
    caches = caches or [model.run_with_cache(clean)[1] for model in (bridge, oracle)]
    ours = getattr(patching, name)(bridge, corrupted, caches[0], metric, **keywords)
    # With gradients on, TransformerLens 4.5's patch of resid_mid misses the skip connection.
    with torch.set_grad_enabled(name != "get_act_patch_resid_mid"):
        theirs = getattr(reference, name)(oracle, corrupted, caches[1], metric, **keywords)
    return ours, theirs


def assert_same_effects(ours, theirs, tolerance=1e-4):
    """Around their mean too, which a grid in which no patch took hold would not pass."""
    assert_close(ours, theirs, tolerance)
    assert_close(ours.cpu() - theirs.mean(), theirs - theirs.mean(), 10 * tolerance)


def test_every_grid_of_transformer_lens_is_here_with_its_signature():
    names = {name for name in dir(reference) if name.startswith("get_act_patch") and "direct_path" not in name}
    assert names == set(GRIDS)
    for name in [*names, "generic_activation_patch"]:
        ours, theirs = (inspect.signature(getattr(module, name)).parameters for module in (patching, reference))
        assert [(p.name, p.kind, p.default) for p in ours.values() if p.name != "lora"] == [
            (p.name, p.kind, p.default) for p in theirs.values()
        ]


@pytest.mark.parametrize("name", GRIDS)
def test_grid_matches_transformer_lens(llama, llama_oracle, name):
    assert_same_effects(*both(name, llama, llama_oracle))


@pytest.mark.parametrize("name", ["get_act_patch_resid_pre", "get_act_patch_attn_head_all_pos_every"])
@pytest.mark.parametrize(
    ("metric", "keywords"),
    [
        (overall, {"baseline": True}),
        (each_prompt, {"reduce": "none"}),
        ({"all": each_prompt, "last": lambda logits: logits[:, -1, 7]}, {"reduce": "mean", "baseline": True}),
    ],
)
def test_results_with_statistics_match(llama, llama_oracle, name, metric, keywords):
    ours, theirs = both(name, llama, llama_oracle, metric, **keywords)
    for field, expected in vars(theirs).items():
        actual = getattr(ours, field)
        if isinstance(expected, torch.Tensor):
            assert_close(actual, expected, what=field)
        else:
            assert actual.equals(expected) if field == "index_df" else actual == expected, field


@pytest.mark.parametrize("component", "qkv")
@pytest.mark.parametrize("hook", [None, edits.Scale(0.5, positions=1), lambda x, hook: x.flip(0)])
def test_direct_paths_match_transformer_lens(llama, llama_oracle, component, hook):
    hooks = [(name, hook) for name in ("blocks.2.hook_resid_pre", f"blocks.2.attn.hook_{component}") if hook]
    grids = []
    for module, model in ((patching, llama), (reference, llama_oracle)):
        caches = [model.run_with_cache(tokens)[1] for tokens in (CLEAN, CORRUPTED)]
        with model.hooks(hooks):
            grids.append(module.get_act_patch_direct_path(model, CORRUPTED, *caches, overall, 0, 3, component, False))
    assert_same_effects(grids[0][1:], grids[1][1:])
    assert not grids[0][0].any() and not llama.cfg.use_split_qkv_input


def test_direct_paths_from_all_sources_run_many_cells_in_a_pass(llama, llama_oracle):
    grids, before = [], llama.step_counts
    for module, model in ((patching, llama), (reference, llama_oracle)):
        caches = [model.run_with_cache(tokens)[1] for tokens in (CLEAN, CORRUPTED)]
        grids.append(module.get_act_patch_direct_path_all_sources(model, CORRUPTED, *caches, overall, verbose=False))
    after, measured = llama.step_counts, grids[1] != 0
    assert torch.equal(grids[0].cpu() != 0, measured)
    assert_same_effects(grids[0][measured], grids[1][measured])
    assert after.eager + after.graph_replays - before.eager - before.graph_replays < 0.7 * measured.sum()


def test_chosen_cells_in_any_order(llama, llama_oracle):
    cells = pd.DataFrame({"layer": [3, 0, 3, 1], "pos": [-1, 0, 1, 2], "head": [0, 3, -2, 1]})
    keywords = {"index_axis_names": None, "index_df": cells, "return_index_df": True}
    ours, theirs = both("get_act_patch_attn_head_out_by_pos", llama, llama_oracle, **keywords)
    assert_same_effects(ours[0], theirs[0])
    assert ours[1] is cells


def test_one_longer_clean_prompt_serves_the_whole_batch(llama, llama_oracle):
    assert_same_effects(*both("get_act_patch_mlp_out", llama, llama_oracle, clean=random_tokens(1, 5)))


def test_cells_share_steps(llama):
    _, cache = llama.run_with_cache(CLEAN)
    before = llama.step_counts
    grid = patching.get_act_patch_resid_pre(llama, CORRUPTED, cache, overall)
    after = llama.step_counts
    n_tokens = after.tokens + after.shared_tokens - before.tokens - before.shared_tokens
    assert n_tokens == (1 + grid.numel()) * CORRUPTED.numel()
    assert after.eager + after.graph_replays - before.eager - before.graph_replays <= llama.cfg.n_layers


def test_a_grid_of_many_calls_holds_few_logits(llama, llama_oracle, monkeypatch):
    clean, corrupted = random_tokens(3, 40, seed=3), random_tokens(3, 40, seed=4)
    monkeypatch.setattr(sweep, "LOGIT_BYTES", 3 * corrupted.numel() * D_VOCAB * 4)
    held = []

    def metric(logits):
        held.append(logits.untyped_storage().nbytes())
        return overall(logits)

    assert_same_effects(*both("get_act_patch_resid_pre", llama, llama_oracle, metric, clean, corrupted))
    assert sweep.LOGIT_BYTES / 2 < max(held) <= sweep.LOGIT_BYTES


@pytest.mark.parametrize(
    "hook",
    [
        edits.Add(random_vector(128)),
        edits.Add(random_vector(2, 1, 128)),
        edits.PerPrompt([None, edits.Scale(2.0)]),
        lambda x, hook: x.flip(0),
    ],
)
def test_attached_hooks_see_what_they_see_in_transformer_lens(llama, llama_oracle, hook):
    hooks = [("blocks.1.hook_resid_pre", hook)]
    with llama.hooks(hooks), llama_oracle.hooks(hooks):
        assert_same_effects(*both("get_act_patch_resid_pre", llama, llama_oracle))


def test_an_attached_edit_may_have_a_mask_for_its_positions(llama, llama_oracle):
    name = "blocks.1.hook_resid_pre"
    mask = torch.eye(2, 3, dtype=torch.bool)
    with (
        llama.hooks([(name, edits.Scale(2.0, positions=mask))]),
        llama_oracle.hooks([(name, edits.Scale(1.0 + mask[..., None]))]),
    ):
        assert_same_effects(*both("get_act_patch_resid_pre", llama, llama_oracle))


def test_large_logits_are_not_copied_for_a_metric_that_only_reads_them(llama, monkeypatch):
    monkeypatch.setattr(sweep, "COPIED_BYTES", 0)
    addresses = []

    def metric(logits):
        # Asking in the usual way would make the copy.
        addresses.append(torch._C._data_address(logits))
        return (logits[:, -1, 5] - logits[:, -1, 6]).mean() + logits.log_softmax(dim=-1)[0, -1, 7]

    cells = pd.DataFrame({"layer": [0, 1, 2, 3], "pos": [2, 1, 1, 2]})
    _, cache = llama.run_with_cache(CLEAN)
    patching.get_act_patch_resid_pre(llama, CORRUPTED, cache, metric, index_axis_names=None, index_df=cells)
    assert len(addresses) == 4 and len(set(addresses)) == 1


def test_a_setter_of_ones_own(llama, llama_oracle):
    def halfway(corrupted, index, clean):
        corrupted[:, index[1]] = (corrupted[:, index[1]] + clean[:, index[1]]) / 2
        return corrupted

    assert_same_effects(*both("get_act_patch_attn_out", llama, llama_oracle, patch_setter=halfway))


def test_bad_arguments_are_refused(llama):
    _, cache = llama.run_with_cache(CLEAN)
    grid, cell = patching.get_act_patch_resid_pre, pd.DataFrame({"layer": [0], "pos": [3]})
    with pytest.raises(TypeError, match="to_tokens"):
        grid(llama, "w1 w2", cache, overall)
    with pytest.raises(ValueError, match="same length"):
        grid(llama, random_tokens(2, 4), cache, overall)
    _, padded = llama.run_with_cache(["w1 w2", "w3"])
    with pytest.raises(ValueError, match="padded"):
        grid(llama, CORRUPTED, padded, overall)
    with pytest.raises(ValueError, match="corrupted_cache holds zeros"):
        patching.get_act_patch_direct_path(llama, CORRUPTED, cache, padded, overall, 0, 0)
    with pytest.raises(KeyError, match=r"blocks\.1\.hook_resid_pre"):
        grid(llama, CORRUPTED, llama.run_with_cache(CLEAN, names_filter="blocks.0.hook_resid_pre")[1], overall)
    with pytest.raises(IndexError, match="pos 3"):
        grid(llama, CORRUPTED, cache, overall, index_axis_names=None, index_df=cell)
    with pytest.raises(ValueError, match="reduce must be"):
        grid(llama, CORRUPTED, cache, overall, reduce="sum")
    with pytest.raises(ValueError, match="reduce='mean'"):
        grid(llama, CORRUPTED, cache, each_prompt)
    assert grid(llama, CORRUPTED, cache, overall).shape == (4, 3)


def test_compatibility_mode_with_prompts_cut_across_steps(tiny):
    oracle = boot_oracle(tiny("gpt2"))
    oracle.enable_compatibility_mode()
    with VLLMBridge.from_pretrained(tiny("gpt2"), max_num_batched_tokens=8, max_num_seqs=4) as bridge:
        bridge.enable_compatibility_mode()
        for name in ("get_act_patch_block_every", "get_act_patch_attn_head_all_pos_every"):
            assert_same_effects(*both(name, bridge, oracle))


@pytest.mark.slow
@pytest.mark.download
@pytest.mark.parametrize("model", ["gpt2", SMOLLM])
def test_real_models_match_transformer_lens(model):
    oracle = boot_oracle(model)
    clean, corrupted = oracle.to_tokens("It is"), oracle.to_tokens("We is")
    answer = oracle.to_single_token(" a")

    def metric(logits):
        return logits[0, -1].log_softmax(dim=-1)[answer]

    with VLLMBridge.from_pretrained(model, max_model_len=64) as bridge:
        caches = [each.run_with_cache(clean)[1] for each in (bridge, oracle)]
        compare = {"metric": metric, "caches": caches, "corrupted": corrupted}
        assert_same_effects(*both("get_act_patch_resid_pre", bridge, oracle, **compare))
        # TransformerLens takes minutes over the other grids, so they are sampled.
        last = corrupted.shape[1] - 1
        at = {"layer": [0, 9], "pos": [1, last], "dest_pos": [last] * 2, "src_pos": [1] * 2}
        at["head"] = at["head_index"] = [1, 2]
        for name in (name for name in GRIDS if not name.endswith("every")):
            cells = pd.DataFrame({axis: at[axis] for axis in getattr(patching, name).keywords["index_axis_names"]})
            assert_close(*both(name, bridge, oracle, index_axis_names=None, index_df=cells, **compare), what=name)


@pytest.mark.gpu
def test_grids_on_a_gpu(llama, llama_oracle):
    for name in ("get_act_patch_block_every", "get_act_patch_attn_head_by_pos_every"):
        ours, theirs = both(name, llama, llama_oracle)
        assert ours.is_cuda
        assert_same_effects(ours, theirs, 1e-3)
