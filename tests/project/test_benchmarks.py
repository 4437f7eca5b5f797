"""The benchmarks' rows run, and their checks refuse work that was not done."""

import json
import select
import subprocess
import sys
from contextlib import closing
from dataclasses import replace
from subprocess import PIPE

import psutil
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from benchmarks import alternate, sharing
from benchmarks.contenders.ours import Contender
from benchmarks.measure import measure
from benchmarks.notebook import rows as notebook
from benchmarks.notebook.__main__ import main
from benchmarks.notebook.measure import Session
from benchmarks.notebook.report import summarise
from benchmarks.notebook.rows import OURS, THEIRS
from benchmarks.profile import covered
from benchmarks.server.load import measure_streams
from benchmarks.server.servers import Ours
from benchmarks.server.sharing import measure_sharing
from benchmarks.shapes import SHAPES
from benchmarks.work import ROWS, check

from ..support import ROOT

SHAPE = SHAPES["tiny"]
# The family and dtype of the 8B shape. The command's own tiny shape has those of gpt2.
NOTEBOOK_SHAPE = replace(SHAPE, d_vocab=512, kv_cache_bytes=None)


def shortened(row):
    row = replace(row, n_scored=min(row.n_scored, 3))
    return replace(row, n_prompts=min(row.n_prompts, 3), length=8, new_tokens=min(row.new_tokens, 3), repeats=1)


@pytest.fixture(scope="module")
def contender(tmp_path_factory):
    SHAPE.save(folder := tmp_path_factory.mktemp("benchmark"))
    contender = Contender(str(folder), SHAPE)
    with contender.bridge:
        yield contender


@pytest.mark.parametrize("name", ROWS)
def test_each_row_runs_and_passes_its_check(contender, name):
    row = shortened(ROWS[name])
    assert measure(row, SHAPE, contender.prepare(row))["tokens_per_second"] > 0


@pytest.mark.parametrize(
    ("asked", "done", "message"),
    [("steer", "decode", "not added"), ("project", "decode", "layers"), ("decode", "one-layer", "Size")],
)
def test_other_work_than_the_rows_fails_the_check(contender, asked, done, message):
    row, other = (replace(shortened(ROWS[name]), n_prompts=3) for name in (asked, done))
    work = contender.prepare(other)
    with pytest.raises(AssertionError, match=message):
        check(row, SHAPE, work, work.run(torch.arange(1, 25).view(3, 8)))


@pytest.mark.parametrize(
    ("name", "message"), [("probes", "at some tokens only"), ("clamp", "not clamped"), ("sae", "no top features")]
)
def test_a_readout_row_of_zeros_fails_the_check(contender, name, message):
    row = shortened(ROWS[name])
    work = contender.prepare(row)
    with pytest.raises(AssertionError, match=message):
        check(row, SHAPE, work, [0 * x for x in work.run(row.fresh_prompts(SHAPE))])


def test_the_score_row_shares_prompts_and_refuses_what_is_no_log_probability(contender):
    row = replace(shortened(ROWS["score"]), n_prompts=8)
    tokens, work = row.fresh_prompts(SHAPE), contender.prepare(row)
    assert len(tokens[:, :-3].unique(dim=0)) == 2 and len(tokens.unique(dim=0)) == 8
    scores = work.run(tokens)
    scores[5, 1] = 0
    with pytest.raises(AssertionError, match="not log-probabilities"):
        check(row, SHAPE, work, scores)


@given(st.lists(st.tuples(st.integers(0, 40), st.integers(0, 40)).map(sorted)))
def test_the_profile_counts_overlapping_work_once(spans):
    assert covered(spans) == len({tick for start, end in spans for tick in range(start, end)})


@pytest.fixture(scope="module", params=[THEIRS, OURS])
def session(request, tmp_path_factory):
    session = Session(request.param, NOTEBOOK_SHAPE, tmp_path_factory.mktemp("notebook"))
    yield session
    if session.is_ours:
        session.model.close()


def small(name):
    """With no ballast, which would starve other tests on the same card."""
    return replace(notebook.ROWS[name], n_prompts=3, length=8, within_80_gb=False)


@pytest.mark.parametrize("name", notebook.ROWS)
def test_each_notebook_row_runs_and_passes_its_check(session, name):
    session.measure(small(name), result := {}, row_seconds=0)
    assert result["times"] == [result["seconds"]]
    if session.on_gpu:
        assert 0 <= result["peak_extra_bytes"] <= result["peak_reserved_bytes"] - result["before_bytes"]


@pytest.mark.parametrize(
    ("name", "spoil", "message"),
    [
        ("logits", lambda x, hook: x * torch.nan, "not finite"),
        ("last-token", lambda x, hook: x * 0, "all zeros"),
        ("grid", lambda x, hook: torch.ones_like(x), "changed nothing"),
    ],
)
def test_spoilt_notebook_work_fails_the_check(session, name, spoil, message):
    with session.model.hooks(fwd_hooks=[("blocks.1.hook_resid_post", spoil)]):
        _, check = session.run(small(name))
    with pytest.raises(AssertionError, match=message):
        check()


@pytest.mark.parametrize("name", sharing.ROWS)
def test_each_row_of_shared_work_runs_and_passes_its_check(contender, name):
    row = sharing.ROWS[name]
    assert sharing.seconds_of(contender.bridge, replace(row, n_prompts=min(row.n_prompts, 2), length=9)) > 0


def test_the_summary_is_of_forward_rows_and_names_those_that_failed():
    rows = ["logits", "loss", "cache", "grid", "grad"]
    ours = {row: {"seconds": 1.0} for row in rows} | {"cache": {"seconds": 1.0, "error": "wrong"}}
    theirs = {row: {"seconds": each} for row, each in {"logits": 8, "loss": 0.5, "cache": 9, "grad": 0.1}.items()}
    assert summarise({OURS: ours, THEIRS: theirs}, "8b", rows) == {
        "ratios": {"logits": 8, "loss": 0.5, "grad": 0.1},
        "missing": ["cache"],
        "worst_row": "loss",
        "geometric_mean": pytest.approx(2),
    }


@pytest.mark.slow
def test_the_notebook_command_measures_both_libraries_and_profiles_ours(tmp_path, capsys):
    file = tmp_path / "notebook.json"
    assert main(["--shapes", "tiny", "--rows", "cache-small", "--profile", "hook-head", "--out", str(file)]) == 0
    saved = json.loads(file.read_text())
    ours, theirs = (saved["results"]["tiny"][name] for name in (OURS, THEIRS))
    assert saved["summaries"]["tiny"]["ratios"] == {
        row: theirs[row]["seconds"] / ours[row]["seconds"] for row in ("cache-small", "hook-head")
    }
    printed = capsys.readouterr().out
    assert "geometric mean" in printed and ours["host profile of hook-head"]["text"] in printed


@pytest.mark.slow
def test_the_alternating_command_gives_medians_and_leaves_no_process(tmp_path, capsys, monkeypatch):
    # Stock vLLM then boots in a third of the time.
    monkeypatch.setenv("TORCH_COMPILE_DISABLE", "1")
    monkeypatch.setenv("VLLM_ENABLE_V1_MULTIPROCESSING", "0")
    peer_python = tmp_path / "python"
    peer_python.write_text(f'#!/bin/sh\necho started >> {tmp_path}/starts\nexec {sys.executable} "$@"\n')
    peer_python.chmod(0o700)
    monkeypatch.setenv("BENCHMARK_PEER_PYTHON", str(peer_python))
    file, before = tmp_path / "results.json", set(psutil.Process().children())
    alternate.main(["--shape", "tiny", "--rows", "short", "patching", "--calls", "3", "--out", str(file)])
    results = json.loads(file.read_text())["results"]["tiny"]
    assert {name: list(rows) for name, rows in results.items()} == {"stock": ["short"], "ours": ["short", "patching"]}
    assert (tmp_path / "starts").read_text() == "started\n"
    ours, stock = results["ours"]["short"], results["stock"]["short"]
    assert len(ours["times"]) == len(stock["times"]) == 3 and ours["seconds"] == sorted(ours["times"])[1]
    assert f"share {stock['seconds'] / ours['seconds']:.3f}" in capsys.readouterr().out
    assert set(psutil.Process().children()) <= before


HOLD_A_PROCESS = """
import os
from benchmarks.engine_process import EngineProcess
process = EngineProcess("ours")
process.begin(os.system, "sleep 60 &")
print(process.result(60), flush=True)
input()
"""


@pytest.mark.slow
def test_a_contenders_processes_end_when_the_alternating_command_is_killed():
    root = ROOT
    with subprocess.Popen([sys.executable, "-c", HOLD_A_PROCESS], stdin=PIPE, stdout=PIPE, cwd=root) as command:
        assert command.stdout.readline() == b"0\n"
        command.kill()
        # The contender and its child hold the pipe open while they live.
        assert select.select([command.stdout], [], [], 20)[0] and not command.stdout.read()


@pytest.mark.slow
def test_the_servers_load_passes_its_check_only_with_the_vectors_added(tmp_path, monkeypatch):
    SHAPE.save(model := tmp_path / "model")
    row = shortened(ROWS["steer"])
    with closing(Ours(model, SHAPE)) as server:
        server.wait_for_boot()
        result = measure_streams(server, row, SHAPE)
        assert 0 < result["first_token_seconds"] < result["seconds"]
        assert measure_sharing(server.url, n_flooding=4, repeats=2)["flood_running"] > 0
        monkeypatch.setattr(server, "extras", lambda vector, probe: Ours.extras(server, 0 * vector, probe))
        with pytest.raises(AssertionError, match="not added"):
            measure_streams(server, row, SHAPE)
