"""What `check_vllm` reads out of Python source: ours, and that of a release of vLLM."""

import ast
import re
from collections.abc import Iterator
from functools import cached_property
from importlib.metadata import distributions
from pathlib import Path

from packaging.specifiers import SpecifierSet

# What is imported from these is vLLM's own.
_PASS_VLLM_ON = ("vllm_compat.names", "vllm_compat.server.openai")
# These take an object and then the name of one of its members.
_TAKE_A_MEMBER = ("wrap", "replaced", "always", "for_gradients", "getattr", "hasattr")
_RELEASES = re.compile(r"# vllm([<>=][<>=\d.,]+)")


class Release:
    """An unpacked wheel."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        (wheel,) = distributions(path=[str(folder)])
        self.version = wheel.version
        self._texts = [path.read_text() for path in (folder / "vllm").rglob("*.py")]

    @cached_property
    def words(self) -> set[str]:
        return set().union(*(re.findall(r"\w+", text) for text in self._texts))

    def first_arguments(self, method: str, count: int) -> set[tuple[str, ...]]:
        """Of each function of this name."""
        trees = [ast.parse(text) for text in self._texts if f"def {method}(" in text]
        functions = [function for tree in trees for function in _functions(tree) if function.name == method]
        return {tuple(_positional(function)[:count]) for function in functions}


class Source:
    """One of our files."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._lines = path.read_text().splitlines()
        self.tree = ast.parse(path.read_text())
        self._imported = dict(_imports(self.tree))

    def reaches_into_vllm(self) -> bool:
        return "vllm_compat" in self.path.parts or "vllm" in self._imported.values()

    def own_members(self) -> set[str]:
        """The fields and methods of its classes."""
        members = [each for node in ast.walk(self.tree) if isinstance(node, ast.ClassDef) for each in node.body]
        fields = {ast.unparse(each.target) for each in members if isinstance(each, ast.AnnAssign)}
        return fields | {each.name for each in members if isinstance(each, ast.FunctionDef)}

    def foreign_names(self) -> Iterator[tuple[int, str]]:
        """With their lines: members of anything but another library's module, and the classes that we know by name."""
        own = set(_own_attributes(self.tree))
        for node in ast.walk(self.tree):
            member = member_named_by(node)
            if isinstance(node, ast.Attribute) and node not in own and self._may_be_vllms(node):
                yield node.lineno, node.attr
            elif member and self._may_be_vllms(_parts(node)[0]):
                yield node.lineno, member
            elif isinstance(node, ast.Compare) and "__name__" in ast.unparse(node.left):
                yield from ((line, text) for line, text in _strings(node) if text.isidentifier())
            elif isinstance(node, ast.Assign) and "# vllm's names" in self._lines[node.lineno - 1]:
                yield from ((line, word) for line, text in _strings(node) for word in text.split("."))

    def with_members_spelt_out(self) -> str:
        """With `wrap(runner.step, "step", ...)` for `wrap(runner, "step", ...)`, which mypy can check."""
        lines = [line.encode() for line in self._lines]
        insertions = []
        for node in ast.walk(self.tree):
            member = member_named_by(node)
            is_optional = isinstance(node, ast.Call) and ast.unparse(node.func) in ("getattr", "hasattr")
            if member and not is_optional:
                owner = _parts(node)[0]
                insertions.append((owner.end_lineno - 1, owner.end_col_offset, f".{member}".encode()))
        for row, column, text in sorted(insertions, reverse=True):
            lines[row] = lines[row][:column] + text + lines[row][column:]
        return b"\n".join(lines).decode()

    def wrapped_methods(self) -> Iterator[tuple[int, str, int]]:
        """The line, the method, and how many of its arguments the wrapper takes by position after `original`."""
        wrappers = {function.name: _positional(function) for function in _functions(self.tree)}
        for call in ast.walk(self.tree):
            method = member_named_by(call)
            # Every layer has a `forward`, so its name says nothing.
            if method in (None, "forward") or not isinstance(call, ast.Call):
                continue
            wrapper = call.args[-1]
            is_partial = isinstance(wrapper, ast.Call) and ast.unparse(wrapper.func) == "partial"
            parameters = wrappers.get(ast.unparse(wrapper.args[0] if is_partial else wrapper), [])
            if "original" in parameters[:-1]:
                yield call.lineno, method, len(parameters) - parameters.index("original") - 1

    def serves(self, line: int, version: str) -> bool:
        """Unless a comment on this line, or on the first of a function that holds it, names other releases."""
        holders = [each.lineno for each in _functions(self.tree) if each.lineno <= line <= each.end_lineno]
        specifiers = [found for row in {line, *holders} for found in _RELEASES.findall(self._lines[row - 1])]
        return SpecifierSet(",".join(specifiers)).contains(version, prereleases=True)

    def _may_be_vllms(self, node: ast.expr) -> bool:
        while isinstance(node, ast.Attribute):
            node = node.value
        return not isinstance(node, ast.Name) or self._imported.get(node.id, "vllm") == "vllm"


def member_named_by(node: ast.AST) -> str | None:
    """The name in `wrap(runner, "step", ...)` and its like, or in a key such as `(workspace, "_manager")`."""
    parts = _parts(node)
    if len(parts) < 2 or not isinstance(parts[1], ast.Constant) or not isinstance(parts[1].value, str):
        return None
    if isinstance(node, ast.Call):
        return parts[1].value if ast.unparse(node.func).rpartition(".")[2] in _TAKE_A_MEMBER else None
    return parts[1].value if isinstance(parts[0], ast.Name) and parts[1].value.startswith("_") else None


def _own_attributes(tree: ast.AST) -> Iterator[ast.Attribute]:
    """Each `self.name` in a class that sets it. With a base class, it might be setting one of vLLM's."""
    for node in ast.walk(tree):
        if not isinstance(node, ast.ClassDef) or node.bases:
            continue
        attributes = [each for each in ast.walk(node) if isinstance(each, ast.Attribute)]
        of_self = [each for each in attributes if ast.unparse(each.value) == "self"]
        assigned = {each.attr for each in of_self if isinstance(each.ctx, ast.Store)}
        yield from (each for each in of_self if each.attr in assigned)


def _parts(node: ast.AST) -> list[ast.expr]:
    if isinstance(node, ast.Call):
        return node.args
    return node.elts if isinstance(node, ast.Tuple) else []


def _imports(tree: ast.AST) -> Iterator[tuple[str, str]]:
    """Each imported name, with its top-level package."""
    for node in ast.walk(tree):
        for alias in node.names if isinstance(node, ast.Import | ast.ImportFrom) else ():
            module = alias.name if isinstance(node, ast.Import) else "." * node.level + (node.module or "")
            package = "vllm" if module.endswith(_PASS_VLLM_ON) else module.partition(".")[0]
            yield alias.asname or alias.name.partition(".")[0], package


def _functions(tree: ast.AST) -> list[ast.FunctionDef]:
    return [node for node in ast.walk(tree) if isinstance(node, ast.FunctionDef)]


def _positional(function: ast.FunctionDef) -> list[str]:
    return [each.arg for each in (*function.args.posonlyargs, *function.args.args) if each.arg not in ("self", "cls")]


def _strings(node: ast.AST) -> list[tuple[int, str]]:
    constants = [each for each in ast.walk(node) if isinstance(each, ast.Constant)]
    return [(each.lineno, each.value) for each in constants if isinstance(each.value, str)]
