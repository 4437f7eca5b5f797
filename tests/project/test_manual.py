"""The manual's samples run, and its links, quotes and reference are true."""

import gc
import inspect
import re

import pytest

from transformer_lens_vllm import VLLMBridge, edits, harvest, readouts, spans
from transformer_lens_vllm.lens.interface.module import FixedModule
from transformer_lens_vllm.lens.interface.refusals import Refusals

from ..support import ROOT
from ..support.manual import samples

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
