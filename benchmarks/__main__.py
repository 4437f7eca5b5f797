"""Run comparisons. All their contenders boot side by side on one card, and then take turns.

    python -m benchmarks passes-1b images --out results.json
    python -m benchmarks notebook-gpt2 --rows patterns --profile

Set BENCHMARK_PEER_PYTHON to another environment's Python to run stock vLLM and the peers from there.
"""

import argparse
import json
import sys
import tempfile
from contextlib import ExitStack, closing
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from .comparisons import COMPARISONS, ROWS, Comparison
from .machine import describe_machine
from .process import ContenderError, ContenderProcess
from .profile import profile_row
from .shapes import Shape
from .turns import take_turns

# By shape and contender. Comparisons that name the same pair share its process.
Processes = dict[tuple[Shape, str], ContenderProcess]


def parse(arguments: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("comparisons", nargs="+", choices=COMPARISONS)
    parser.add_argument("--rows", nargs="+", choices=ROWS, help="only these")
    parser.add_argument("--out", type=Path, help="a JSON file, in which each comparison replaces its earlier results")
    parser.add_argument("--profile", action="store_true", help="afterwards, print where this package's time goes")
    parser.add_argument("--tiny", action="store_true", help="tiny models and jobs, only to show that it all runs")
    parser.add_argument("--least-tflops", type=float, default=500, help="refuse a card that is slower in bfloat16")
    options = parser.parse_args(arguments)
    offered = {row for name in options.comparisons for row in COMPARISONS[name].rows}
    if not offered.issuperset(options.rows or ()):
        parser.error(f"These comparisons have only the rows {', '.join(sorted(offered))}.")
    if options.profile and not any("ours" in COMPARISONS[name].contenders for name in options.comparisons):
        parser.error("--profile is of a local bridge, which these comparisons do not have.")
    return options


def narrowed(comparison: Comparison, options: argparse.Namespace) -> Comparison:
    shape = comparison.shape.tiny() if options.tiny else comparison.shape
    rows = [row for row in comparison.rows if row in (options.rows or ROWS)]
    return Comparison(shape, comparison.contenders, rows)


def start(comparisons: list[Comparison], cleanup: ExitStack) -> Processes:
    folder = Path(cleanup.enter_context(tempfile.TemporaryDirectory()))
    processes = {}
    for number, shape in enumerate(dict.fromkeys(each.shape for each in comparisons)):
        model = folder / f"model{number}"
        shape.save(model)
        for name in dict.fromkeys(name for each in comparisons if each.shape == shape for name in each.contenders):
            processes[shape, name] = cleanup.enter_context(closing(ContenderProcess(name, model, shape)))
    return processes


def save(file: Path, name: str, results: dict[str, Any]) -> None:
    earlier = json.loads(file.read_text()) if file.exists() else {}
    file.write_text(json.dumps(earlier | {name: results}, indent=1) + "\n")


class Run:
    """One use of the command. A contender that fails is reported, and the others go on."""

    def __init__(self, options: argparse.Namespace, cleanup: ExitStack) -> None:
        self.options = options
        self.started = datetime.now(UTC)
        self.failed = False
        self.machine = describe_machine(0 if options.tiny else options.least_tflops)
        print(self.machine, flush=True)
        self.comparisons = {name: narrowed(COMPARISONS[name], options) for name in options.comparisons}
        self.processes = start(list(self.comparisons.values()), cleanup)
        self.boots = {}
        for (shape, contender), process in self.processes.items():
            try:
                self.boots[shape, contender] = process.wait_for_boot()
                print(f"{shape.title}, {contender}: {self.boots[shape, contender]}", flush=True)
            except ContenderError as error:
                self._report(f"{shape.title}, {contender}", error)

    def compare(self, name: str) -> None:
        shape, contenders, rows = self.comparisons[name]
        booted = [each for each in contenders if (shape, each) in self.boots]
        results = {
            "started": self.started.isoformat(timespec="seconds"),
            "machine": self.machine,
            "tiny": self.options.tiny,
            "contenders": {each: self.boots[shape, each] for each in booted},
            "rows": {},
            "failures": [each for each in contenders if each not in booted],
        }
        for row in rows:
            figures, errors = take_turns(
                {each: self.processes[shape, each] for each in booted}, ROWS[row], self.options.tiny
            )
            results["rows"][row] = figures
            for contender, own in figures.items():
                print(f"{name}, {row}, {contender}: {own}", flush=True)
            for contender, error in errors.items():
                results["failures"].append(f"{row}, {contender}")
                self._report(f"{name}, {row}, {contender}", error)
            results["seconds_into_run"] = (datetime.now(UTC) - self.started).seconds
            # After each row, so that a run that is cut short keeps what it measured.
            if self.options.out:
                save(self.options.out, name, results)

    def profile(self, name: str) -> None:
        shape, contenders, rows = self.comparisons[name]
        for row in rows if "ours" in contenders else ():
            profile = self.processes[shape, "ours"].call(profile_row, ROWS[row], self.options.tiny)
            print(f"{name}, {row}\n{profile}", flush=True)

    def _report(self, place: str, error: ContenderError) -> None:
        self.failed = True
        print(f"{place} FAILED: {error}", file=sys.stderr, flush=True)


def main(arguments: list[str] | None = None) -> int:
    options = parse(arguments)
    with ExitStack() as cleanup:
        run = Run(options, cleanup)
        for name in options.comparisons:
            run.compare(name)
        # Last, since the GPU's profiler leaves later launches slower.
        for name in options.comparisons if options.profile else ():
            run.profile(name)
    return int(run.failed)


if __name__ == "__main__":
    sys.exit(main())
