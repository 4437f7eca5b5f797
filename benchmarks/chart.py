"""The README's chart: the 8B shape beside TransformerLens, and beside stock vLLM."""

import json
from pathlib import Path

from matplotlib.figure import Figure

from .comparisons import ROWS
from .results import Results
from .tables import ratio

# By the panel's title and the bar's label.
Bars = dict[str, dict[str, float]]
_PANELS = {
    "experiments-8b": "Whole experiments: times TransformerLens' speed",
    "passes-8b": "Capturing and steering: share of stock vLLM's speed",
}


def bars_of(results: Results) -> Bars:
    return {
        title: {ROWS[row].title.replace("`", ""): speed for row, speed in results.speeds(name).items()}
        for name, title in _PANELS.items()
    }


def draw(bars: Bars, file: Path) -> None:
    """The picture's description holds its figures, since its pixels vary with matplotlib's release."""
    figure = Figure(figsize=(8.5, 6), layout="constrained")
    panels = figure.subplots(len(bars), height_ratios=[len(own) for own in bars.values()])
    for axes, (title, own) in zip(panels, bars.items(), strict=True):
        drawn = axes.barh(list(own), list(own.values()))
        axes.bar_label(drawn, list(map(ratio, own.values())), padding=3, bbox={"color": "white", "pad": 0})
        # Otherwise the largest ratio would hide those near 1.
        if max(own.values()) > 10:
            axes.set_xscale("log")
            axes.set_xlim(left=min(1, *own.values()) / 2)
            axes.xaxis.set_major_formatter("{x:g}")
        axes.axvline(1, color="black", linewidth=0.8)
        axes.set_title(title, loc="left", fontsize=10, fontweight="bold")
        axes.spines[["top", "right"]].set_visible(False)
        axes.invert_yaxis()
    figure.savefig(file, dpi=90, metadata={"Description": json.dumps(bars), "Software": None})
