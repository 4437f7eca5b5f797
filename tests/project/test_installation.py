"""The package as users install it."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from ..support import ROOT, python_path
from ..support.manual import samples


@pytest.mark.slow
@pytest.mark.download
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_installed_outside_the_checkout_it_runs_the_readmes_example(source, tmp_path):
    uv, site = Path(sys.executable).with_name("uv"), tmp_path / "site"
    if source == "wheel":
        subprocess.run([uv, "build", "--quiet", "--wheel", "--out-dir", tmp_path, ROOT], check=True)
        (package,) = tmp_path.glob("*.whl")
    elif (ROOT / ".git").exists():
        package = f"transformer-lens-vllm @ git+file://{ROOT}"
    else:
        pytest.skip("this is not a git clone")
    # The dependencies are this environment's.
    subprocess.run(
        [uv, "pip", "install", "--quiet", "--python", sys.executable, "--no-deps", "--target", site, package],
        check=True,
    )
    assert (site / "transformer_lens_vllm" / "py.typed").exists()
    script = samples(ROOT / "README.md") + "import transformer_lens_vllm\nprint(transformer_lens_vllm.__file__)"
    environment = {**os.environ, "PYTHONPATH": python_path(site)}
    done = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    assert done.stdout.startswith("I went to") and str(site) in done.stdout
