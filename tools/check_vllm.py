"""Show whether a release of vLLM still has every name, field and signature that this package uses. It needs no GPU.

python -m tools.check_vllm 0.37.0

mypy checks each use whose type it knows against that release's source. The other uses are checked by name: whatever we
name, and a supported release names too, must still be there. A line or a function that serves only other releases says
so in a comment such as `# vllm<0.36`.
"""

import argparse
import re
import subprocess
import sys
import tempfile
import tomllib
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from .sources import Release, Source

CHECKOUT = Path(__file__).parents[1]
PACKAGE = "transformer_lens_vllm"
# Only vLLM's types matter here, and those of the libraries that its records are made with.
MYPY_SETTINGS = """
[mypy]
mypy_path = {release}
follow_imports = skip
ignore_missing_imports = True
incremental = False
[mypy-vllm.*,msgspec.*,pydantic.*]
follow_imports = silent
ignore_missing_imports = False
"""
_MYPY_ERROR = re.compile(r"(.+?):(\d+): error: (.*)  \[(attr-defined|union-attr|call-arg|import-not-found|misc)\]")
_SIGNS_OF_A_BREAK = ("has no attribute", "argument", "Cannot find", "undefined in superclass", "Missing")
# A value that may be None, a type that mypy was told to skip, and members that we add to vLLM's objects.
_NOT_A_BREAK = re.compile(r'"None"|\? has no attribute|attribute "_?lens|variadic|not iterable')


class Finding(NamedTuple):
    path: Path
    line: int
    problem: str


def download(requirement: str, folder: Path, resolution: str = "highest") -> Release:
    """The CUDA wheel, without its dependencies. None of it is run."""
    options = ["--quiet", "--no-deps", "--resolution", resolution, "--target", str(folder), "--python", sys.executable]
    subprocess.run([sys.executable, "-m", "uv", "pip", "install", *options, requirement], check=True)
    return Release(folder)


def typed_findings(sources: list[Source], package: Path, release: Release) -> Iterator[Finding]:
    with tempfile.TemporaryDirectory() as folder:
        copy = Path(folder) / package.name
        for source in sources:
            file = copy / source.path.relative_to(package)
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_text(source.with_members_spelt_out())
        Path(folder, "mypy.ini").write_text(MYPY_SETTINGS.format(release=release.folder))
        mypy = subprocess.run([sys.executable, "-m", "mypy", package.name], cwd=folder, capture_output=True, text=True)
    if mypy.returncode > 1:
        raise RuntimeError(f"mypy could not run:\n{mypy.stdout}{mypy.stderr}")
    for path, line, problem, _ in _MYPY_ERROR.findall(mypy.stdout):
        if any(sign in problem for sign in _SIGNS_OF_A_BREAK) and not _NOT_A_BREAK.search(problem):
            yield Finding(package.parent / path, int(line), problem)


def lost_names(source: Source, own: set[str], release: Release, supported: list[Release]) -> Iterator[Finding]:
    for line, name in source.foreign_names():
        if name not in own and name not in release.words and any(name in each.words for each in supported):
            yield Finding(source.path, line, f'"{name}" is nowhere in this release')


def changed_arguments(source: Source, release: Release, supported: list[Release]) -> Iterator[Finding]:
    """A wrapper passes most arguments on unseen. Those that it takes itself must still come first."""
    for line, method, n_arguments in source.wrapped_methods():
        known = set().union(*(each.first_arguments(method, n_arguments) for each in supported))
        if known and known.isdisjoint(release.first_arguments(method, n_arguments)):
            yield Finding(source.path, line, f'no "{method}" begins with the arguments {min(known)}')


def check(package: Path, release: Release, supported: list[Release]) -> list[Finding]:
    everything = [Source(path) for path in sorted(package.rglob("*.py"))]
    sources = {source.path: source for source in everything if source.reaches_into_vllm()}
    findings = {each for each in typed_findings(everything, package, release) if each.path in sources}
    own = set().union(*(source.own_members() for source in everything))
    for source in sources.values():
        findings.update(lost_names(source, own, release, supported))
        findings.update(changed_arguments(source, release, supported))
    return sorted(each for each in findings if sources[each.path].serves(each.line, release.version))


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("version", nargs="?", help="by default, the newest release that the package supports")
    parser.add_argument("--checkout", type=Path, default=CHECKOUT, help="check the package of another checkout")
    options = parser.parse_args(arguments)
    checkout = options.checkout.resolve()
    project = tomllib.loads((checkout / "pyproject.toml").read_text())["project"]
    (requirement,) = project["optional-dependencies"]["cuda"]
    with tempfile.TemporaryDirectory() as folder:
        oldest, newest = (download(requirement, Path(folder, end), end) for end in ("lowest", "highest"))
        release = download(f"vllm=={options.version}", Path(folder, "asked")) if options.version else newest
        findings = check(checkout / PACKAGE, release, [oldest, newest])
    for path, line, problem in findings:
        print(f"{path.relative_to(checkout)}:{line}: {problem}")
    print(f"vLLM {release.version}: {len(findings) or 'none'} of our uses would break.")
    return int(bool(findings))


if __name__ == "__main__":
    sys.exit(main())
