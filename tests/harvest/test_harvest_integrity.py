"""A harvest whose files or model have changed is refused, and one from an earlier release resumes."""

import os
import shutil

import pytest
import torch
from torch.utils.data import DataLoader

from transformer_lens_vllm import VLLMBridge, edits
from transformer_lens_vllm.harvest import Harvest

from ..support import assert_close
from ..support.early_harvests import early_harvest

RESID, Z, SCALE = "blocks.1.hook_resid_post", "blocks.0.attn.hook_z", "blocks.2.ln1.hook_scale"
# Each shard has two of them, so all shards have the same size.
TEXTS = [f"w{number}" for number in range(1, 13)]
SMALL = {"batch_tokens": 4, "shard_tokens": 4, "verbose": False}


def shard(folder, number):
    return folder / f"shard-{number:06d}.safetensors"


def zero_bytes(path, start=-8):
    """Eight of them, counted from the end. The file's size and mtime stay."""
    before = path.stat()
    with path.open("r+b") as file:
        file.seek(start, os.SEEK_END)
        file.write(bytes(8))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def swap(first, second):
    content = first.read_bytes()
    first.write_bytes(second.read_bytes())
    second.write_bytes(content)


def cut_short():
    yield from TEXTS * 50
    raise ConnectionError


@pytest.mark.parametrize("damage", ["zeroed", "swapped", "foreign"])
def test_a_damaged_shard_is_neither_served_nor_resumed(llama, tmp_path, damage):
    out = tmp_path / "out"
    first = llama.harvest(TEXTS, out, RESID, **SMALL)[0][RESID]
    if damage == "zeroed":
        zero_bytes(shard(out, 1))
    elif damage == "swapped":
        swap(shard(out, 1), shard(out, 2))
    else:
        with llama.hooks([(Z, edits.Scale(0.0))]):
            llama.harvest(TEXTS, tmp_path / "other", RESID, **SMALL)
        shutil.copy(shard(tmp_path / "other", 1), out)
    harvest = Harvest(out)
    for read in (
        lambda: harvest[4],
        lambda: harvest.prompt(2),
        lambda: list(harvest.shards()),
        lambda: list(DataLoader(harvest, batch_size=8)),
        lambda: harvest.verify(),
        lambda: llama.harvest(TEXTS, out, RESID, **SMALL),
    ):
        with pytest.raises(ValueError, match=r"shard-000001\.safetensors is damaged"):
            read()
    assert torch.equal(harvest[0][RESID], first)
    assert len(Harvest(out, verify=False)[:][RESID]) == 24


def test_an_unfinished_harvest_is_not_built_on_damage(llama, tmp_path):
    with pytest.raises(ConnectionError):
        llama.harvest(cut_short(), tmp_path, RESID, batch_tokens=64, shard_tokens=64, verbose=False)
    zero_bytes(shard(tmp_path, 0))
    with pytest.raises(ValueError, match="is damaged"):
        llama.harvest(TEXTS * 50, tmp_path, RESID, verbose=False)


def test_a_changed_tensor_overlay_or_config_is_refused(tiny, tmp_path):
    model, overlay, out = shutil.copytree(tiny("llama"), tmp_path / "model"), tmp_path / "mine.toml", tmp_path / "out"
    overlay.write_text('schema = 1\nextends = "llama"\n')

    def boot(epsilon=1e-6):
        def override(config):
            config.rms_norm_eps = epsilon
            return config

        return VLLMBridge.from_pretrained(model, overlay=overlay, hf_overrides=override)

    with boot() as bridge:
        bridge.harvest(TEXTS, out, RESID, **SMALL)
    # Two weights, between the samples that `revision` is made of.
    weights = (model / "model.safetensors").read_bytes()
    zero_bytes(model / "model.safetensors", -8192)
    overlay.write_text('schema = 1\nextends = "llama"\n[block]\nattn = ["self_attn", "attention"]\n')
    with boot(1e-3) as bridge, pytest.raises(ValueError, match="the overlay and the config and the checkpoint changed"):
        bridge.harvest(TEXTS, out, RESID, **SMALL)

    (model / "model.safetensors").write_bytes(weights)
    overlay.write_text('# The same again.\nschema = 1\nextends = "llama"\n')
    with boot() as bridge:
        assert bridge.harvest(TEXTS, out, RESID, **SMALL).n_prompts == 12
        # The files no longer say what this engine holds.
        zero_bytes(model / "model.safetensors", -8192)
        (model / "model.safetensors").touch()
        with pytest.warns(UserWarning, match="saved after this bridge loaded"):
            harvest = bridge.harvest(TEXTS, tmp_path / "stale", RESID, **SMALL)
        assert harvest.manifest.settings.digests["checkpoint"].startswith("unknown")


def test_edits_are_described_whole_or_refused(llama, tmp_path):
    class Doubled(edits.Scale):
        def __call__(self, activation, hook=None):
            return 2 * super().__call__(activation, hook)

    with llama.hooks([(Z, edits.Edit("scale", 0.0, None, part=(0,)))]):
        llama.harvest(TEXTS, tmp_path, RESID, **SMALL)
    with llama.hooks([(Z, edits.Edit("scale", 0.0, None, part=(1,)))]), pytest.raises(ValueError, match="edits was"):
        llama.harvest(TEXTS, tmp_path, RESID, **SMALL)
    with llama.hooks([(Z, Doubled(0.0))]), pytest.raises(ValueError, match="Python hook"):
        llama.harvest(TEXTS, tmp_path, RESID, **SMALL)


def test_an_early_finished_harvest_resumes(llama, tiny, tmp_path):
    out = early_harvest("harvest-format-1", tiny("llama"), tmp_path / "out")
    before = llama.step_counts.tokens
    with pytest.warns(UserWarning, match="without checksums"):
        harvest = llama.harvest(["w5 w6", "w7", "w8 w9"], out, [RESID, SCALE])
    assert harvest[:]["token_id"].tolist() == [0, 5, 6, 0, 7, 0, 8, 9]
    assert llama.step_counts.tokens == before


def test_an_early_unfinished_harvest_resumes(llama, llama_oracle, tiny, tmp_path):
    out = early_harvest("harvest-format-1-unfinished", tiny("llama"), tmp_path / "out")
    kept, hooks = shard(out, 0).read_bytes(), [(Z, edits.Scale(0.5, positions=-1))]
    assert Harvest(out, allow_incomplete=True).n_prompts == 2
    for _ in range(2):
        with llama.hooks(hooks), pytest.warns(UserWarning, match="without checksums"):
            harvest = llama.harvest([*TEXTS, "w5 w6 w7", "w8"], out, SCALE, max_length=3, too_long="skip", **SMALL)
    with llama_oracle.hooks(hooks):
        expected = llama_oracle.run_with_cache([*TEXTS, "w8"])[1][SCALE].flatten(0, 1)
    assert_close(harvest[:][SCALE], expected, 1e-3)
    assert shard(out, 0).read_bytes() == kept

    zero_bytes(shard(out, 1))
    shutil.copy(shard(out, 2), shard(out, 0))
    for number in (0, 1):
        with pytest.raises(ValueError, match=f"{shard(out, number).name} is damaged"):
            Harvest(out).prompt(2 * number)
