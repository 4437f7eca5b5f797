"""The public API keeps what was released, and describes itself."""

import ast
import inspect
import re

import pytest

from transformer_lens_vllm import VLLMBridge

from ..public_api import public_api
from ..support import ROOT


def test_every_released_signature_is_kept():
    released = (ROOT / "tests/fixtures/public_api.txt").read_text().splitlines()
    assert len(released) > 100
    current = public_api()

    def is_kept(line):
        # Arguments with defaults may follow the released ones, and any of those may gain a default.
        named, rest = re.fullmatch(r"(.*?)((?:, \*\*\w+)?.)", line).groups()
        kept = "(=None)?, ".join(map(re.escape, named.split(", ")))
        longer = re.compile(kept + r"(=None)?(, (\*|\w+=[^,]+))*" + re.escape(rest))
        return any(each == line or longer.fullmatch(each) for each in current)

    assert [line for line in released if not is_kept(line)] == []


@pytest.mark.parametrize("name", ["forward", "run_with_cache", "generate", "arun_with_cache", "agenerate"])
def test_help_shows_a_methods_own_name_arguments_and_return_type(name):
    method = getattr(VLLMBridge, name)
    signature = inspect.signature(method)
    assert method.__name__ == name and method.__doc__
    assert "input" in signature.parameters and "Tensor" in str(signature.return_annotation)


def test_every_class_says_what_it_is_for():
    nodes = [
        node
        for file in (ROOT / "transformer_lens_vllm").rglob("*.py")
        for node in ast.walk(ast.parse(file.read_text()))
    ]
    assert [node.name for node in nodes if isinstance(node, ast.ClassDef) and not ast.get_docstring(node)] == []
