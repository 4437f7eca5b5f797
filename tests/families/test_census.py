"""`tl-vllm census`, and its table in the manual."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

from transformer_lens_vllm.authoring.census_configs import census_types
from transformer_lens_vllm.cli import main

from ..support import HAS_GPU, ROOT


@pytest.mark.slow
@pytest.mark.skipif(HAS_GPU, reason="the manual's table is of the CPU build")
def test_a_seeded_sample_of_the_census_is_as_the_manual_says():
    page = (ROOT / "docs" / "families.md").read_text()
    table = dict(re.findall(r"^\| `([\w-]+)` \| ((?:right|wrong|refused|stock)[^|]*) \|", page, re.MULTILINE))
    assert list(table) == census_types()
    runnable = [result for result in table.values() if not result.startswith("stock")]
    assert "wrong" not in runnable and runnable.count("right") >= 0.9 * len(runnable)
    command = [Path(sys.executable).with_name("tl-vllm"), "census", "--sample", "6", "--seed", "0"]
    output = subprocess.run(command, capture_output=True, text=True, check=True, timeout=1800).stdout
    found = dict(re.findall(r"^([\w-]+): (.*?) \(", output, re.MULTILINE))
    assert len(found) == 6 and found.items() <= table.items()


def test_the_census_names_a_mistake_at_once(tmp_path, capsys):
    (tmp_path / "page.md").write_text("No table")
    for arguments, message in [
        (["falcn"], "Nearest: 'falcon'"),
        (["--sample", "0"], "at least 1"),
        (["--page", str(tmp_path / "page.md")], "no place for the table"),
    ]:
        assert main(["census", *arguments]) == 1
        assert message in capsys.readouterr().err
