"""The manual's samples, and the package as users install it."""

import gc
import inspect
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from transformer_lens_vllm import VLLMBridge, edits, harvest, readouts, spans
from transformer_lens_vllm.lens.interface.module import FixedModule
from transformer_lens_vllm.lens.interface.refusals import Refusals

from ..support import ROOT


def samples(page, kind="python"):
    """Blocks marked `py`, and not `python`, need several GPUs."""
    return "".join(re.findall(rf"^```{kind}\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE))


PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").rglob("*.md"))]


@pytest.mark.slow
@pytest.mark.download
@pytest.mark.parametrize("page", list(filter(samples, PAGES)), ids=lambda page: page.name)
def test_the_samples_run(page, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    namespace = {"__name__": "__sample__"}
    try:
        exec(compile(samples(page), page.name, "exec"), namespace)
    finally:
        for value in namespace.values():
            if isinstance(value, VLLMBridge):
                value.close()
        namespace.clear()
        gc.collect()
    if page.name == "tutorial.md":
        assert capsys.readouterr().out == samples(page, "text")
        assert {each.name for each in tmp_path.glob("*.png")} == set(re.findall(r"\((\w+\.png)\)", page.read_text()))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"^```.*?^```|`[^`\n]*`", "", page.read_text(), flags=re.DOTALL | re.MULTILINE)
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", prose)
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_troubleshooting_quotes_messages_that_exist():
    source = "".join(path.read_text() for path in (ROOT / "transformer_lens_vllm").rglob("*.py"))
    quotes = re.findall(r"^\| `(.+?)` \|", (ROOT / "docs" / "troubleshooting.md").read_text(), re.MULTILINE)
    assert quotes and [quote for quote in quotes if quote not in source] == []


def test_the_reference_has_every_public_member_with_an_example():
    pages = "".join(page.read_text() for page in (ROOT / "docs" / "reference").glob("*.md"))
    members = {name: getattr(module, name) for module in (edits, harvest, readouts, spans) for name in module.__all__}
    for owner in VLLMBridge.__mro__:
        # The page speaks of torch's methods and of the refusals as a whole.
        if owner.__module__.startswith("transformer_lens_vllm") and owner not in (FixedModule, Refusals):
            members |= {name: getattr(VLLMBridge, name) for name in vars(owner) if not name.startswith("_")}
    assert [name for name, member in members.items() if not (re.search(rf"\b{name}\b", pages) and member.__doc__)] == []
    functions = [name for name, member in members.items() if inspect.isfunction(member) or inspect.ismethod(member)]
    assert [name for name in functions if ">>>" not in members[name].__doc__] == []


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
    environment = {**os.environ, "PYTHONPATH": str(site)}
    done = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    assert done.stdout.startswith("I went to") and str(site) in done.stdout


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
