"""The program that test_ray runs inside its namespace: harvests whose replicas are killed."""

import json
import subprocess
import sys
import time
from pathlib import Path

import psutil

from .two_ray_nodes import bring_loopback_up


def n_shards(folder):
    manifest = folder / "manifest.json"
    return len(json.loads(manifest.read_text())["shards"]) if manifest.exists() else 0


def harvest_and_kill(arguments, folder, n_killed):
    """Each kill comes once a few more shards are on disk."""
    command = [Path(sys.executable).with_name("tl-vllm"), "harvest", *arguments, "--replicas", "2"]
    process = subprocess.Popen(command, stderr=subprocess.PIPE, text=True)
    for n_alive in range(2, 2 - n_killed, -1):
        wanted, deadline = n_shards(folder) + 3, time.monotonic() + 300
        while n_shards(folder) < wanted:
            assert process.poll() is None and time.monotonic() < deadline, process.kill() or process.stderr.read()
            time.sleep(0.02)
        children = psutil.Process(process.pid).children(recursive=True)
        replicas = [each for each in children if each.status() != "zombie" and "_Replica" in each.name()]
        assert len(replicas) == n_alive, [each.name() for each in children]
        replicas[0].kill()
    return process.communicate(timeout=300)[1], process.returncode


def main(model, corpus, out, *options):
    bring_loopback_up()
    arguments, folder = [model, corpus, out, *options], Path(out)
    said, status = harvest_and_kill([*arguments, "--vllm", "tensor_parallel_size=2"], folder, 2)
    assert status == 1 and "The last replica failed" in said and "run this again" in said, said
    said, status = harvest_and_kill(arguments, folder, 1)
    assert status == 0 and "Resuming after" in said and "the others take over" in said, said


if __name__ == "__main__":
    main(*sys.argv[1:])
