"""The figures that `make bench` wrote, as the tables and the chart read them."""

import json
from pathlib import Path
from typing import Any

from .comparisons import COMPARISONS
from .timing import Figures

RESULTS_FILE = Path(__file__).with_name("results.json")


class Results:
    """Every comparison, whole and at full size."""

    def __init__(self, file: Path = RESULTS_FILE) -> None:
        self.runs: dict[str, dict[str, Any]] = json.loads(file.read_text())
        unfit = [name for name in COMPARISONS if not self._is_whole(name)]
        if unfit:
            command = f"python -m benchmarks {' '.join(unfit)} --out {file}"
            raise ValueError(f"Some comparisons are missing, tiny, cut short or failed. Run them: {command}")

    def figures(self, comparison: str, row: str, contender: str) -> Figures | None:
        """None where the contender cannot do the row."""
        return self.runs[comparison]["rows"][row].get(contender)

    def speeds(self, comparison: str, contender: str = "ours") -> dict[str, float]:
        """By row, as multiples of the baseline's speed."""
        baseline = COMPARISONS[comparison].contenders[0]
        rows = self.runs[comparison]["rows"]
        return {
            row: own[baseline]["seconds"] / own[contender]["seconds"] for row, own in rows.items() if contender in own
        }

    def _is_whole(self, comparison: str) -> bool:
        run = self.runs.get(comparison)
        if run is None or run["tiny"] or run["failures"]:
            return False
        return list(run["rows"]) == COMPARISONS[comparison].rows
