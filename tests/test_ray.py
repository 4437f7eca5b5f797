"""A pipeline across two Ray nodes, inside a network namespace that has nothing but loopback."""

import os
import shutil
import subprocess
import sys
import tempfile
from importlib.util import find_spec
from pathlib import Path

import pytest

from .support import HAS_GPU

# The PID namespace ends every Ray process with the test.
NAMESPACES = ["unshare", "--map-root-user", "--net", "--pid", "--fork", "--kill-child", "--mount-proc"]


@pytest.mark.slow
@pytest.mark.skipif(HAS_GPU, reason="the two nodes are made up for the CPU build")
@pytest.mark.skipif(find_spec("ray") is None, reason="needs the `ray` extra")
def test_a_pipeline_across_two_nodes_equals_one_rank(tiny):
    if not shutil.which("unshare"):
        pytest.skip("no `unshare` command, so no network namespace can be made")
    trial = subprocess.run([*NAMESPACES, "true"], capture_output=True, text=True)
    if trial.returncode:
        pytest.skip(f"no network namespace can be made: {trial.stderr.strip()}")
    root = Path(__file__).parents[1]
    # Ray's socket paths must be short.
    with tempfile.TemporaryDirectory(prefix="ray") as folder:
        environment = {**os.environ, "PYTHONPATH": str(root), "RAY_TMPDIR": folder, "RAY_USAGE_STATS_ENABLED": "0"}
        command = [*NAMESPACES, sys.executable, "-m", "tests.two_ray_nodes", tiny("llama")]
        done = subprocess.run(command, env=environment, cwd=root, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-5000:]
    assert "two nodes agree with one rank" in done.stdout
