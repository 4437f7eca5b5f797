"""What the fixtures of earlier releases hold. Run under such a release, `python -m tests.stored OUT` writes its own."""

import json
import sys
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory

import torch

import transformer_lens_vllm
from transformer_lens_vllm import VLLMBridge, edits, readouts
from transformer_lens_vllm.harvest.storage.provenance import _overlay_digest
from transformer_lens_vllm.protocol.overlay import load_overlay

from .support import TINY_CONFIGS, save_tiny_model
from .support.saes import random_sae

PRE, SCALE = "blocks.1.hook_resid_pre", "blocks.2.ln1.hook_scale"
# The row of three tokens stops a harvest that refuses long ones.
ROWS = [*([first, first + 1] for first in range(5, 19, 2)), [20, 21, 22], [23, 24]]
OPTIONS = {"max_length": 2, "batch_tokens": 2, "shard_tokens": 2, "verbose": False}


def exact(*shape):
    """Numbers that have the same bits on every machine."""
    places = torch.arange(torch.Size(shape).numel())
    return ((places * places % 251 - 125) / 1024).view(shape)


def make_sae():
    sae = random_sae(PRE)
    for parameter in sae.parameters():
        parameter.data = exact(*parameter.shape)
    return sae


def make_edits():
    clamp = edits.Clamp(exact(128), min=0.5, positions=slice(1, None))
    return [("blocks.0.hook_resid_post", edits.When(exact(128).flip(0), -9.0, clamp))]


def make_readouts():
    return {"probe": readouts.Linear(PRE, exact(128, 2)), "sae": readouts.Features(PRE, make_sae(), 3)}


def harvest(bridge, folder, pool, **options):
    with bridge.hooks(make_edits()):
        return bridge.harvest(ROWS, folder, SCALE, readouts=make_readouts(), pool=pool, **OPTIONS, **options)


def main(out):
    with TemporaryDirectory() as folder:
        checkpoint = save_tiny_model(TINY_CONFIGS["llama"](), Path(folder) / "tiny-llama")
        with VLLMBridge.from_pretrained(checkpoint) as bridge:
            for name, pool in [("tokens", None), ("means", "mean")]:
                with suppress(ValueError):
                    harvest(bridge, out / f"harvest-of-{name}", pool)
                (out / f"harvest-of-{name}" / ".lock").unlink()
    edits.save(out / "edits.safetensors", make_edits())
    files = sorted((Path(transformer_lens_vllm.__file__).resolve().parents[1] / "overlays").glob("*.toml"))
    digests = {file.stem: _overlay_digest(load_overlay(file)) for file in files}
    (out / "overlay-digests.json").write_text(json.dumps(digests, indent=1) + "\n")
    texts = [f"{file.stem} = '''\n{file.read_text()}'''\n" for file in files]
    (out / "overlays.toml").write_text("\n".join(texts))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
