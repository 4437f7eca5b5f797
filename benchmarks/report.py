"""The manual's tables, and the first shape's chart: `python -m benchmarks.report CHART.png PART.json ...`."""

import json
import sys
from pathlib import Path

from matplotlib.figure import Figure

from .work import ROWS

LABELS = {
    "ours": "This package",
    "ours_mp": "The same, worker in another process",
    "ours_piecewise": "The same, prompts in piecewise graphs",
    "transformer_lens_hf": "TransformerLens",
    "vllm_lens": "vllm-lens",
    "nnsight": "nnsight",
    "interp_engine": "interp-engine",
    "disk": "The disk alone",
}
# Contender -> row -> figure.
Figures = dict[str, dict[str, float]]


def figures_of(parts: list[dict]) -> tuple[Figures, Figures]:
    """Speeds over stock vLLM's in the same part, and seconds for rows that stock vLLM cannot do. Later parts win."""
    shares: Figures = {name: {} for name in LABELS}
    seconds: Figures = {name: {} for name in LABELS}
    for results in parts:
        for name in LABELS.keys() & results.keys():
            for row, result in results[name].items():
                if "tokens_per_second" not in result:
                    continue
                if row not in results["stock"]:
                    seconds[name][row] = result["seconds"]
                elif stock := results["stock"][row].get("tokens_per_second"):
                    shares[name][row] = result["tokens_per_second"] / stock
    return shares, seconds


def rows_in(figures: Figures) -> list[str]:
    return [row for row in ROWS if any(row in by_row for by_row in figures.values())]


def print_table(figures: Figures, stock: dict[str, dict] | None = None) -> None:
    names = [name for name in figures if figures[name]]
    heads = ["Work", *(["Stock, tokens/s"] if stock else []), *(LABELS[name] for name in names)]
    print(f"| {' | '.join(heads)} |\n{'|---' * len(heads)}|")
    for row in rows_in(figures):
        speed = [f"{stock[row]['tokens_per_second']:,.0f}"] if stock else []
        cells = [f"{figures[name][row]:.2f}" if row in figures[name] else "" for name in names]
        print(f"| {' | '.join([ROWS[row].title, *speed, *cells])} |")
    print()


def draw(shares: Figures, file: str) -> None:
    names, rows = [name for name in shares if shares[name] and not name.startswith("ours_")], rows_in(shares)
    figure = Figure(figsize=(8, 1 + len(rows) * (0.1 + 0.08 * len(names))), layout="constrained")
    axes, height = figure.subplots(), 0.8 / len(names)
    for place, name in enumerate(names):
        offsets = [number + (place + 0.5) * height - 0.4 for number in range(len(rows))]
        axes.barh(offsets, [shares[name].get(row, 0) for row in rows], height, label=LABELS[name])
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_yticks(range(len(rows)), [ROWS[row].title for row in rows])
    axes.set_xlabel("Share of stock vLLM's speed")
    axes.invert_yaxis()
    axes.legend()
    figure.savefig(file, dpi=90)


def main(chart: str, *files: str) -> None:
    parts = [json.loads(Path(file).read_text())["results"] for file in files]
    for number, shape in enumerate(dict.fromkeys(shape for part in parts for shape in part)):
        own = [part[shape] for part in parts if shape in part]
        shares, seconds = figures_of(own)
        print(f"{shape}\n")
        print_table(shares, {row: result for results in own for row, result in results["stock"].items()})
        if rows_in(seconds):
            print_table(seconds)
        if not number:
            draw(shares, chart)


if __name__ == "__main__":
    main(*sys.argv[1:])
