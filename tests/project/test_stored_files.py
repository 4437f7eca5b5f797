"""Harvests, overlays and edits files that earlier releases wrote. `stored.py` says how those from 0.2 on were made."""

import json
import tomllib
import warnings
from pathlib import Path

import pytest
import torch
from xxhash import xxh3_128

from transformer_lens_vllm import VLLMBridge, edits
from transformer_lens_vllm.harvest import Harvest
from transformer_lens_vllm.harvest.storage.provenance import _overlay_digest
from transformer_lens_vllm.protocol.overlay import load_overlay

from .. import stored
from ..support import assert_caches_close, assert_close, boot_oracle, random_tokens
from ..support.early_harvests import FIXTURES, early_harvest
from ..support.readouts import assert_top

RELEASES = ["0.2", "0.3"]
KEPT = torch.tensor([row for row in stored.ROWS if len(row) == 2])


def stored_harvest(name, checkpoint, folder):
    """With the digest that releases take of this run's checkpoint, whose bytes vary with transformers."""
    early_harvest(name, checkpoint, folder)
    files = ["config.json", "model.safetensors"]
    digests = [xxh3_128((Path(checkpoint) / file).read_bytes()).hexdigest() for file in files]
    manifest = json.loads((folder / "manifest.json").read_text())
    manifest["settings"]["digests"]["checkpoint"] = xxh3_128(json.dumps([files, digests]).encode()).hexdigest()
    (folder / "manifest.json").write_text(json.dumps(manifest))
    assert 0 < Harvest(folder, allow_incomplete=True).n_prompts < len(KEPT)
    return folder


@pytest.fixture(scope="module")
def cache(llama_oracle):
    with llama_oracle.hooks(stored.make_edits()):
        return llama_oracle.run_with_cache(KEPT)[1]


@pytest.mark.parametrize("release", RELEASES)
def test_an_unfinished_harvest_resumes(release, llama, tiny, cache, tmp_path):
    out = stored_harvest(f"{release}/harvest-of-tokens", tiny("llama"), tmp_path / "out")
    first = (out / "shard-000000.safetensors").read_bytes()
    with warnings.catch_warnings(action="error", category=UserWarning):
        items = stored.harvest(llama, out, None, too_long="skip")[:]
    stream = cache[stored.PRE].flatten(0, 1)
    assert_close(items[stored.SCALE], cache[stored.SCALE].flatten(0, 1), 1e-3)
    assert_close(items["probe"], stream @ stored.exact(128, 2), 1e-3)
    assert_close(items["sae.values"], stored.make_sae().encode(stream).topk(3).values, 1e-3)
    assert (out / "shard-000000.safetensors").read_bytes() == first


def test_a_harvest_resumes_under_its_overlays_new_name_and_not_with_a_family_that_was_mended(llama, tiny, tmp_path):
    out = stored_harvest("0.2/harvest-of-tokens", tiny("llama"), tmp_path / "out")
    manifest = json.loads((out / "manifest.json").read_text())
    manifest["settings"]["engine"]["overlay"] = "mistral"
    (out / "manifest.json").write_text(json.dumps(manifest))
    assert stored.harvest(llama, out, None, too_long="skip").n_prompts == len(KEPT)
    vars(llama.cfg)["architecture"] = "Cohere2ForCausalLM"
    with pytest.raises(ValueError, match=r"Release 0\.2\.0 began"):
        stored.harvest(llama, out, None, too_long="skip")


def test_means_of_features_go_on_as_0_2_began_them_and_a_new_folder_has_the_true_ones(llama, tiny, cache, tmp_path):
    out = stored_harvest("0.2/harvest-of-means", tiny("llama"), tmp_path / "out")
    features = stored.make_sae().encode(cache[stored.PRE])
    kept = features.where(features >= features.topk(3).values[..., -1:], 0.0)
    assert (kept.mean(dim=1).topk(3).values - features.mean(dim=1).topk(3).values).abs().max() > 0.01
    for _ in range(2):
        with pytest.warns(UserWarning, match="Release 0.2 began"):
            items = stored.harvest(llama, out, "mean", too_long="skip")[:]
        assert_close(items["sae.values"], kept.mean(dim=1).topk(3).values, 1e-3)
        items = stored.harvest(llama, tmp_path / "new", "mean", too_long="skip")[:]
        assert_top(items["sae.values"], items["sae.indices"], features.mean(dim=1))


def test_means_of_features_that_0_3_began_are_the_true_ones(llama, tiny, cache, tmp_path):
    out = stored_harvest("0.3/harvest-of-means", tiny("llama"), tmp_path / "out")
    items = stored.harvest(llama, out, "mean", too_long="skip")[:]
    assert_top(items["sae.values"], items["sae.indices"], stored.make_sae().encode(cache[stored.PRE]).mean(dim=1))


@pytest.mark.parametrize("release", RELEASES)
def test_an_edits_file_opens(release, llama, llama_oracle):
    loaded = edits.load(FIXTURES / release / "edits.safetensors")
    assert_close(llama(KEPT, fwd_hooks=loaded), llama_oracle.run_with_hooks(KEPT, fwd_hooks=stored.make_edits()))


def overlays_of(release, folder):
    """The files that it shipped. Each extends the others, and not today's."""
    texts = tomllib.loads((FIXTURES / release / "overlays.toml").read_text())
    for name, text in texts.items():
        (folder / name).write_text(text)
    return {name: folder / name for name in texts}


@pytest.mark.parametrize("release", ["0.1", *RELEASES])
def test_the_overlays_of_a_release_open_and_serve(release, tiny, tmp_path):
    files = overlays_of(release, tmp_path)
    assert len(files) > 20
    for name, file in files.items():
        assert load_overlay(file).name == name
    tokens = random_tokens(2, 5)
    with VLLMBridge.from_pretrained(tiny("gpt2"), overlay=files["gpt2"]) as bridge:
        cache = bridge.run_with_cache(tokens, names_filter=lambda name: "resid_post" in name or "hook_z" in name)[1]
    assert_caches_close(cache, boot_oracle(tiny("gpt2")).run_with_cache(tokens)[1])


@pytest.mark.parametrize("release", RELEASES)
def test_each_overlay_has_the_digest_by_which_a_harvest_knows_it(release, tmp_path):
    digests = json.loads((FIXTURES / release / "overlay-digests.json").read_text())
    files = overlays_of(release, tmp_path)
    assert {name: _overlay_digest(load_overlay(file)) for name, file in files.items()} == digests
    assert {name: _overlay_digest(load_overlay(name)) for name in digests} == digests
