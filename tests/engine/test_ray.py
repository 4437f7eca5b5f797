"""Pipelines and harvests on Ray, inside a network namespace that has nothing but loopback."""

import os
import shutil
import subprocess
import sys
import tempfile
from importlib.util import find_spec

import pytest
import torch

from transformer_lens_vllm.harvest import Harvest

from ..support import HAS_GPU, ROOT, assert_caches_close, python_path, random_tokens

# The PID namespace ends every Ray process with the test.
NAMESPACES = ["unshare", "--map-root-user", "--net", "--pid", "--fork", "--kill-child", "--mount-proc"]


HOOKS = ["blocks.1.hook_resid_post", "blocks.2.attn.hook_z"]

pytestmark = [
    pytest.mark.skipif(HAS_GPU, reason="the nodes are made up for the CPU build"),
    pytest.mark.skipif(find_spec("ray") is None, reason="needs the `ray` extra"),
]


def run_isolated(program, *arguments):
    if not shutil.which("unshare"):
        pytest.skip("no `unshare` command, so no network namespace can be made")
    trial = subprocess.run([*NAMESPACES, "true"], capture_output=True, text=True)
    if trial.returncode:
        pytest.skip(f"no network namespace can be made: {trial.stderr.strip()}")
    root = ROOT
    # Ray's socket paths must be short.
    with tempfile.TemporaryDirectory(prefix="ray") as folder:
        environment = dict(os.environ, PYTHONPATH=python_path(root), RAY_TMPDIR=folder, RAY_USAGE_STATS_ENABLED="0")
        command = [*NAMESPACES, sys.executable, "-m", f"tests.support.{program}", *map(str, arguments)]
        done = subprocess.run(command, env=environment, cwd=root, capture_output=True, text=True, timeout=800)
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-5000:]
    return done.stdout


@pytest.fixture
def harvest_arguments(tiny, llama, tmp_path):
    """The command's arguments, and the check that it wrote what one engine writes."""
    words = random_tokens(1200, 40).tolist()
    texts = [" ".join(f"w{token}" for token in row[: 1 + number % 40]) for number, row in enumerate(words)]
    (tmp_path / "corpus.txt").write_text("\n".join(texts))
    single = llama.harvest(texts, tmp_path / "single", HOOKS, shard_tokens=256, verbose=False)

    def check():
        found = Harvest(tmp_path / "out")
        assert sorted(os.listdir(found.folder)) == sorted(os.listdir(single.folder))
        assert found.manifest.settings == single.manifest.settings
        assert_caches_close(found[:], single[:])
        assert all(torch.equal(found[:][name], single[:][name]) for name in ("row", "token_id", "position"))

    options = [f"--hook={hook}" for hook in HOOKS]
    return [tiny("llama"), tmp_path / "corpus.txt", tmp_path / "out", *options, "--shard-tokens=256"], check


@pytest.mark.slow
def test_a_pipeline_and_a_harvest_across_two_nodes_equal_one_rank(harvest_arguments):
    arguments, check = harvest_arguments
    assert "two nodes agree with one rank" in run_isolated("two_ray_nodes", *arguments)
    check()


@pytest.mark.slow
def test_killed_replicas_lose_nothing(harvest_arguments):
    arguments, check = harvest_arguments
    run_isolated("harvest_replicas", *arguments)
    check()


def test_replicas_that_do_not_fit_are_refused_and_not_waited_for():
    from transformer_lens_vllm.harvest.replicas import gpus_each

    assert (gpus_each([0], 0, 4, 2), gpus_each([8, 0], 8, 4, 2)) == (0, 2)
    for of_machine, n_free in (([3, 3], 6), ([8], 5)):
        with pytest.raises(ValueError, match="room for 2 replicas of 2 GPUs each, not for 3"):
            gpus_each(of_machine, n_free, 3, 2)
