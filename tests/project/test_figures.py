"""The figures of the README and of the manual are those that the benchmarks measured."""

import json

import pytest
from PIL import Image

from benchmarks import chart, report
from benchmarks.comparisons import COMPARISONS
from benchmarks.results import RESULTS_FILE, Results
from transformer_lens_vllm import __version__

each_page = pytest.mark.parametrize("page", report.PAGES, ids=lambda page: page.name)


def bars_in(file):
    with Image.open(file) as picture:
        return json.loads(picture.text["Description"])


def edited_results(folder, edit):
    runs = json.loads(RESULTS_FILE.read_text())
    edit(runs)
    file = folder / "results.json"
    file.write_text(json.dumps(runs))
    return Results(file)


def make_us_four_times_as_fast(runs):
    """In every comparison, with figures that are made up."""
    others = {"first_seconds": 9, "peak_bytes": 1, "from_drafts": 1, "tokens_per_second": 1, "first_token_seconds": 1}
    others |= {"idle_seconds": 1, "busy_seconds": 1}
    for name, (_, contenders, rows) in COMPARISONS.items():
        figures = {each: others | {"seconds": 1 if each.startswith("our") else 4} for each in contenders}
        runs[name] = runs["streams"] | {"rows": dict.fromkeys(rows, figures)}


@each_page
def test_the_tables_are_those_of_the_results(page):
    assert page.read_text() == report.renewed(page, Results()), "Run `python -m benchmarks.report`."


def test_the_chart_is_that_of_the_results():
    assert bars_in(report.CHART) == chart.bars_of(Results())


def test_the_results_are_of_this_release():
    versions = {each["version"] for run in Results().runs.values() for each in run["contenders"].values()}
    assert {each.split()[1] for each in versions if each.startswith("transformer-lens-vllm")} == {__version__}


@each_page
def test_each_page_shows_the_times_and_their_ratio(page, tmp_path):
    text = report.renewed(page, edited_results(tmp_path, make_us_four_times_as_fast))
    assert "| Patch every head, 8 x 15 | 4 s | 1 s | 4.00 | 9 s |" in text


def test_a_chart_holds_its_figures(tmp_path):
    results = edited_results(tmp_path, make_us_four_times_as_fast)
    chart.draw(chart.bars_of(results), tmp_path / "chart.png")
    assert [set(panel.values()) for panel in bars_in(tmp_path / "chart.png").values()] == [{4}, {4}]


@each_page
def test_a_row_that_gets_slower_shows_on_each_page(page, tmp_path):
    results = edited_results(
        tmp_path, lambda runs: runs["streams"]["rows"]["streams"]["our_server"].update(seconds=999)
    )
    assert "| 0.00 |" in report.renewed(page, results)
    assert "| 0.00 |" not in page.read_text()


@pytest.mark.parametrize(
    "spoil",
    [
        lambda runs: runs.pop("connect"),
        lambda runs: runs["connect"].update(tiny=True),
        lambda runs: runs["connect"]["failures"].append("steer, ours"),
        lambda runs: runs["connect"]["rows"].pop("steer"),
    ],
    ids=["missing", "tiny", "failed", "cut-short"],
)
def test_results_that_are_not_whole_are_refused(spoil, tmp_path):
    with pytest.raises(ValueError, match="python -m benchmarks connect --out"):
        edited_results(tmp_path, spoil)
