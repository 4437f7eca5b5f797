"""What the package imports, and what it does where vLLM is missing."""

import re
import subprocess
import sys

import pytest

from ..support import ROOT

WITHOUT_VLLM = """
import sys
sys.modules["vllm"] = None
from transformer_lens_vllm import VLLMBridge, edits, harvest, patching, readouts, spans
from transformer_lens_vllm.bridge import VLLMBridge
from transformer_lens_vllm.harvest import ActivationBatch, Harvest, Texts
print([name for name in sys.modules if name.startswith(("transformer_lens_vllm.engine", "sae_lens"))])
VLLMBridge.from_pretrained("gpt2")
"""


@pytest.fixture(scope="module")
def without_vllm():
    return subprocess.run([sys.executable, "-c", WITHOUT_VLLM], cwd=ROOT, capture_output=True, text=True)


def test_the_public_modules_import_neither_the_engine_nor_saelens(without_vllm):
    assert without_vllm.stdout == "[]\n", without_vllm.stderr[-2000:]


def test_without_vllm_a_boot_gives_the_readmes_commands(without_vllm):
    commands = re.findall(r"(?:GPU|one): +(.*)", without_vllm.stderr)
    assert len(commands) == 2
    assert all(command in (ROOT / "README.md").read_text() for command in commands)


def test_help_imports_nothing_heavy():
    script = """
import sys
from transformer_lens_vllm.cli import main
try:
    main(["--help"])
except SystemExit:
    print(sorted({"torch", "vllm", "transformers", "numpy", "pyarrow"} & sys.modules.keys()))
"""
    output = subprocess.run([sys.executable, "-c", script], cwd=ROOT, capture_output=True, text=True).stdout
    assert "harvest" in output and "new-overlay" in output and output.endswith("[]\n")
