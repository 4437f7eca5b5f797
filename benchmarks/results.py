"""The figures that `make bench` wrote, as the tables and the chart read them."""

import json
from pathlib import Path
from typing import Any

from .comparisons import COMPARISONS, Comparison
from .timing import Figures

RESULTS_FILE = Path(__file__).with_name("results.json")


class NotMeasuredError(Exception):
    """The results lack a comparison. The message is for a reader of the page that would show it."""


class Results:
    """The comparisons that have run, each of them whole and at full size."""

    def __init__(self, file: Path = RESULTS_FILE) -> None:
        self.runs: dict[str, dict[str, Any]] = json.loads(file.read_text())
        unfit = [name for name, run in self.runs.items() if not _is_whole(run, COMPARISONS[name])]
        if unfit:
            command = f"python -m benchmarks {' '.join(unfit)} --out {file}"
            raise ValueError(f"Some comparisons are tiny, cut short or failed. Run them again: {command}")

    def figures(self, comparison: str, row: str, contender: str) -> Figures | None:
        """None where the contender cannot do the row."""
        return self._rows(comparison)[row].get(contender)

    def speeds(self, comparison: str, contender: str = "ours") -> dict[str, float]:
        """By row, as multiples of the baseline's speed."""
        baseline = COMPARISONS[comparison].contenders[0]
        rows = self._rows(comparison)
        return {
            row: own[baseline]["seconds"] / own[contender]["seconds"] for row, own in rows.items() if contender in own
        }

    def _rows(self, comparison: str) -> dict[str, dict[str, Figures]]:
        if comparison not in self.runs:
            raise NotMeasuredError(f"The comparison `{comparison}` has not run on this release.")
        return self.runs[comparison]["rows"]


def _is_whole(run: dict[str, Any], comparison: Comparison) -> bool:
    return not run["tiny"] and not run["failures"] and list(run["rows"]) == comparison.rows
