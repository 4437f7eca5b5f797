"""The benchmarks' rows run, and their checks refuse work that was not done."""

import json
import os
import select
import subprocess
import sys
from dataclasses import replace
from subprocess import PIPE

import psutil
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from benchmarks import shapes
from benchmarks.__main__ import main
from benchmarks.comparisons import COMPARISONS, ROWS
from benchmarks.contenders.our_server import OurServer
from benchmarks.contenders.ours import Ours
from benchmarks.contenders.transformer_lens import TransformerLens
from benchmarks.profile import covered
from benchmarks.rows import experiments, notebook, passes
from benchmarks.rows.calls import Call
from benchmarks.timing import time_call

from ..support import ROOT, random_tokens

SHAPE = shapes.LLAMA_8B.tiny()


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("benchmark")
    SHAPE.save(folder)
    return str(folder)


@pytest.fixture(scope="module")
def ours(model):
    contender = Ours(model, SHAPE)
    with contender.bridge:
        yield contender


@pytest.fixture(scope="module")
def transformer_lens(model):
    return TransformerLens(model, SHAPE)


@pytest.fixture(params=["ours", "transformer_lens"])
def library(request):
    return request.getfixturevalue(request.param)


def run(contender, row):
    return time_call(contender, ROWS[row], seed=0, brief=True)


@pytest.mark.parametrize("row", passes.ROWS)
def test_each_pass_runs_and_passes_its_check(ours, row):
    assert run(ours, row)["seconds"] > 0


@pytest.mark.parametrize(
    ("asked", "done", "message"),
    [
        ("steer", "decode", "not added"),
        ("long-reply", "decode", "layers"),
        ("decode", "one-layer", "Size"),
        ("head", "decode", "Size"),
    ],
)
def test_other_work_than_the_rows_fails_the_check(ours, asked, done, message):
    row, other = (replace(ROWS[name].shortened(), n_prompts=3) for name in (asked, done))
    runner = ours.runner(other)
    with pytest.raises(AssertionError, match=message):
        row.check(SHAPE, runner.activations(runner.run(random_tokens(3, 8))))


def test_probes_that_no_vector_reached_fail_the_check():
    row = ROWS["probes"].shortened()
    with pytest.raises(AssertionError, match="at some tokens only"):
        row.check(SHAPE, torch.rand(2, 3, 11, passes.N_PROBES))


@pytest.mark.parametrize(
    ("row", "spoil", "message"),
    [
        ("logits", lambda x, hook: x * torch.nan, "not finite"),
        ("probe-inputs", lambda x, hook: x * 0, "all zeros"),
        ("patch-heads", lambda x, hook: torch.ones_like(x), "changed nothing"),
        ("steering-sweep", lambda x, hook: torch.ones_like(x), "changed nothing"),
    ],
)
def test_spoilt_work_fails_the_check(library, row, spoil, message):
    hooks = [("blocks.1.hook_resid_post", spoil)]
    with library.bridge.hooks(fwd_hooks=hooks), pytest.raises(AssertionError, match=message):
        run(library, row)


def test_a_knockout_that_masks_nothing_fails_the_check(ours):
    idle = [("blocks.1.attn.hook_attn_scores", lambda x, hook: x)]
    call = Call(ours.bridge, SHAPE, random_tokens(2, 16).to(ours.bridge.cfg.device), brief=True)
    with pytest.raises(AssertionError, match="reached"):
        call.expect_hidden(idle, slice(1, 5), [True])


@pytest.mark.parametrize("row", [*experiments.ROWS, *notebook.ROWS])
def test_each_experiment_and_notebook_call_runs_and_passes_its_check(library, row):
    assert run(library, row)["seconds"] > 0


@given(st.lists(st.tuples(st.integers(0, 40), st.integers(0, 40)).map(sorted)))
def test_the_profile_counts_overlapping_work_once(spans):
    assert covered(spans) == len({tick for start, end in spans for tick in range(start, end)})


def test_a_slow_card_is_refused_before_anything_boots():
    with pytest.raises(SystemExit, match="TFLOP/s"):
        main(["passes-1b", "--least-tflops", "1e9"])


@pytest.mark.slow
def test_the_command_keeps_other_results_and_leaves_no_process(tmp_path, capsys, monkeypatch):
    # Stock vLLM then boots in a third of the time.
    monkeypatch.setenv("TORCH_COMPILE_DISABLE", "1")
    monkeypatch.setenv("VLLM_ENABLE_V1_MULTIPROCESSING", "0")
    peer_python = tmp_path / "python"
    peer_python.write_text(f'#!/bin/sh\necho started >> {tmp_path}/starts\nexec {sys.executable} "$@"\n')
    peer_python.chmod(0o700)
    monkeypatch.setenv("BENCHMARK_PEER_PYTHON", str(peer_python))
    file = tmp_path / "results.json"
    file.write_text('{"images": "kept"}')
    before = set(psutil.Process().children())

    assert main(["drafts", "--tiny", "--rows", "long-reply", "--profile", "--out", str(file)]) == 0

    saved = json.loads(file.read_text())
    assert saved["images"] == "kept"
    calls = {name: figures["calls"] for name, figures in saved["drafts"]["rows"]["long-reply"].items()}
    assert calls == {"stock": 3, "ours": 3}
    assert (tmp_path / "starts").read_text() == "started\n"
    assert "own ms" in capsys.readouterr().out
    assert set(psutil.Process().children()) <= before


HOLD_A_PROCESS = """
import os, pathlib, sys
from benchmarks import process, shapes
os.environ[process.PEER_PYTHON] = sys.argv[1]
held = process.ContenderProcess("stock", pathlib.Path(sys.argv[1]), shapes.GPT2)
input()
"""


@pytest.mark.slow
def test_a_contenders_processes_end_when_the_command_is_killed(tmp_path):
    python = tmp_path / "python"
    python.write_text(f'#!/bin/sh\nsleep 90 &\necho $! > /proc/$PPID/fd/1\nexec {sys.executable} "$@"\n')
    python.chmod(0o700)
    with subprocess.Popen([sys.executable, "-c", HOLD_A_PROCESS, python], stdin=PIPE, stdout=PIPE, cwd=ROOT) as command:
        grandchild = os.pidfd_open(int(command.stdout.readline()))
        command.kill()
    with open(grandchild) as ended:
        assert select.select([ended], [], [], 60)[0]


@pytest.mark.slow
def test_the_servers_rows_run_and_streams_pass_only_with_their_vectors(model, monkeypatch):
    server = OurServer(model, SHAPE)
    try:
        streamed = run(server, "streams")
        assert 0 < streamed["first_token_seconds"] < streamed["seconds"]
        assert run(server, "crowd")["busy_seconds"] > 0
        assert all(run(server, row) for row in COMPARISONS["connect"].rows)
        monkeypatch.setattr(server, "fields", lambda vector, probe: OurServer.fields(server, 0 * vector, probe))
        with pytest.raises(AssertionError, match="not added"):
            run(server, "streams")
    finally:
        server.bridge.close()
        server.process.terminate()
        server.process.wait(90)
