"""Mistral's own tokenizer, as its package ships it."""

import shutil
from pathlib import Path

import pytest


def add_tekken(folder):
    package = Path(pytest.importorskip("mistral_common").__file__).parent
    shutil.copy(package / "data" / "tekken_240911.json", folder / "tekken.json")
