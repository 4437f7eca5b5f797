"""`lora` for the work of many calls: a corpus, and a patching grid. The oracle is the adapter merged by PEFT."""

import shutil

import pytest
import torch
from transformer_lens import patching as reference

from transformer_lens_vllm import VLLMBridge, patching, readouts
from transformer_lens_vllm.cli import main
from transformer_lens_vllm.harvest import Harvest

from ..support import assert_close, boot_oracle, random_tokens, random_vector
from ..support.adapters import DTYPE, TOLERANCE, make_adapter, save_merged
from ..support.serving import running_server

MID = "blocks.2.hook_resid_pre"
TOKENS, CLEAN = random_tokens(2, 3), random_tokens(2, 3, seed=1)
ROWS = TOKENS.tolist()


@pytest.fixture(scope="module")
def bridge(tiny):
    with VLLMBridge.from_pretrained(tiny("llama"), dtype=DTYPE, enable_lora=True) as bridge:
        yield bridge


@pytest.fixture(scope="module")
def adapter(tmp_path_factory):
    return tmp_path_factory.mktemp("adapters") / "polite"


@pytest.fixture(scope="module")
def merged(tiny, adapter):
    return boot_oracle(save_merged(make_adapter(tiny("llama"), adapter, 0), adapter.with_name("merged")))


@pytest.fixture(scope="module")
def expected(merged):
    return merged.run_with_cache(TOKENS)[1][MID].flatten(0, 1)


def test_a_corpus_runs_with_the_adapter(bridge, adapter, expected):
    (batch,) = bridge.iter_activations(ROWS, MID, lora=adapter)
    assert_close(batch[MID], expected, TOLERANCE)
    assert (next(bridge.iter_activations(ROWS, MID))[MID] - expected).norm() > 0.1 * expected.norm()
    probe = random_vector(128)
    top = bridge.top_activations(ROWS, readouts.Linear(MID, probe), k=3, lora=adapter)
    assert_close(top.values[0], (expected @ probe).topk(3).values, TOLERANCE)
    with pytest.raises(ValueError, match="one adapter"):
        bridge.iter_activations(ROWS, MID, lora=[adapter, None])


def test_a_harvest_records_its_adapter_and_resumes_with_no_other(bridge, tiny, adapter, expected, tmp_path):
    def harvest(lora):
        return bridge.harvest(ROWS, tmp_path / "out", MID, lora=lora, verbose=False)

    assert_close(harvest(adapter)[:][MID], expected, TOLERANCE)
    moved = shutil.copytree(adapter, tmp_path / "polite")
    assert harvest(moved).manifest.settings.engine["lora"] == "polite"
    with pytest.raises(ValueError, match="'lora': 'polite'"):
        harvest(None)
    batches = bridge.iter_activations(ROWS * 4, MID, lora=moved, batch_tokens=3)
    next(batches)
    make_adapter(tiny("llama"), moved, 1)
    with pytest.raises(RuntimeError, match="saved again"):
        list(batches)
    with pytest.raises(ValueError, match="the lora changed"):
        harvest(moved)


@pytest.mark.slow
def test_the_command_and_a_connected_bridge_record_the_same_adapter(tiny, adapter, expected, tmp_path):
    (tmp_path / "rows.jsonl").write_text("".join(f'{{"text": {row}}}\n' for row in ROWS))
    flags = ["--dtype", DTYPE, "--hook", MID, "--lora", str(adapter), "--quiet"]
    assert main(["harvest", tiny("llama"), str(tmp_path / "rows.jsonl"), str(tmp_path / "local"), *flags]) == 0
    local = Harvest(tmp_path / "local")
    with (
        running_server(tiny("llama"), "--dtype", DTYPE, "--lora", f"polite={adapter}") as server,
        VLLMBridge.connect(server.url) as connected,
    ):
        with pytest.raises(ValueError, match="no LoRA adapter 'rude'"):
            connected.harvest(ROWS, tmp_path / "remote", MID, lora="rude")
        remote = connected.harvest(ROWS, tmp_path / "remote", MID, lora="polite", verbose=False)
    for harvest in (local, remote):
        assert_close(harvest[:][MID], expected, TOLERANCE)
    assert remote.manifest.settings.digests["lora"] == local.manifest.settings.digests["lora"]


def metric(logits):
    return logits[:, -1, 9]


def test_a_grid_runs_with_the_adapter(bridge, llama_oracle, adapter, merged):
    def sweep(library, name, model, **options):
        result = getattr(library, name)(model, TOKENS, cache, metric, reduce="none", baseline=True, **options)
        return torch.cat([result.values.flatten(0, -2), result.baseline[None]]).cpu()

    cache = merged.run_with_cache(CLEAN)[1]
    with torch.no_grad():
        expected, plain = (sweep(reference, "get_act_patch_mlp_out", model) for model in (merged, llama_oracle))
        stacked = sweep(reference, "get_act_patch_block_every", merged)
    assert_close(sweep(patching, "get_act_patch_block_every", bridge, lora=adapter), stacked, TOLERANCE)
    mixed = torch.stack([plain[:, 0], expected[:, 1]], dim=1)
    assert_close(sweep(patching, "get_act_patch_mlp_out", bridge, lora=[None, adapter]), mixed, TOLERANCE)
    # A Python hook makes it run one cell at a time.
    with bridge.hooks([(MID, lambda x, hook: None)]):
        assert_close(sweep(patching, "get_act_patch_mlp_out", bridge, lora=adapter), expected, TOLERANCE)
    with pytest.raises(NotImplementedError, match="base weights"):
        patching.get_act_patch_direct_path(bridge, TOKENS, cache, cache, metric, 0, 0, lora=adapter)


def test_an_adapters_cache_does_not_decompose_by_the_base_weights(bridge, adapter, merged):
    cache = bridge.run_with_cache(TOKENS, lora=adapter)[1]
    assert_close(cache.decompose_resid(), merged.run_with_cache(TOKENS)[1].decompose_resid(), TOLERANCE)
    for each in (cache, cache.apply_slice_to_batch_dim((0, 1))):
        for method in (each.stack_head_results, each.stack_neuron_results, each.get_full_resid_decomposition):
            with pytest.raises(NotImplementedError, match="base weights"):
                method(2)
