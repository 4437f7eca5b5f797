"""Harvests as earlier releases wrote them."""

import hashlib
import json
import shutil
from pathlib import Path

from . import FIXTURES


def early_harvest(name, checkpoint, folder):
    """A fixture that 0.1.0 wrote, with the name and samples of this run's checkpoint, whose bytes vary by release."""
    shutil.copytree(FIXTURES / name, folder)
    samples = hashlib.sha256()
    for file in ("config.json", "model.safetensors"):
        data = (Path(checkpoint) / file).read_bytes()
        for start in range(0, len(data), max(len(data) // 64, 4096)):
            samples.update(data[start : start + 4096])
    manifest = json.loads((folder / "manifest.json").read_text())
    manifest["settings"] |= {"model": Path(checkpoint).name, "revision": f"files-{samples.hexdigest()[:32]}"}
    (folder / "manifest.json").write_text(json.dumps(manifest))
    return folder
