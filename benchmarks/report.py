"""The manual's table and chart, from one shape's results: `python -m benchmarks.report CHART.png PART.json ...`."""

import json
import sys
from pathlib import Path

from matplotlib.figure import Figure

from .work import ROWS

LABELS = {
    "ours": "This package",
    "ours_mp": "The same, worker in another process",
    "transformer_lens_hf": "TransformerLens",
    "vllm_lens": "vllm-lens",
    "nnsight": "nnsight",
    "interp_engine": "interp-engine",
}


def shares_of(parts: list[dict]) -> dict[str, dict[str, float]]:
    """Contender -> row -> its speed over that of stock vLLM in the same part."""
    shares: dict[str, dict[str, float]] = {}
    for results in parts:
        for name in LABELS.keys() & results.keys():
            for row, result in results[name].items():
                stock = results["stock"].get(row, {})
                if "tokens_per_second" in result and "tokens_per_second" in stock:
                    shares.setdefault(name, {})[row] = result["tokens_per_second"] / stock["tokens_per_second"]
    return {name: shares[name] for name in LABELS if name in shares}


def print_table(shares: dict[str, dict[str, float]], stock: dict[str, dict], rows: list[str]) -> None:
    print(f"| Work | Stock, tokens/s | {' | '.join(LABELS[name] for name in shares)} |\n{'|---' * (len(shares) + 2)}|")
    for row in rows:
        cells = [f"{by_row[row]:.2f}" if row in by_row else "" for by_row in shares.values()]
        print(f"| {ROWS[row].title} | {stock[row]['tokens_per_second']:,.0f} | {' | '.join(cells)} |")


def draw(shares: dict[str, dict[str, float]], rows: list[str], file: str) -> None:
    names = [name for name in shares if name != "ours_mp"]
    figure = Figure(figsize=(8, 1 + len(rows) * (0.2 + 0.1 * len(names))), layout="constrained")
    axes, height = figure.subplots(), 0.8 / len(names)
    for place, name in enumerate(names):
        offsets = [number + (place + 0.5) * height - 0.4 for number in range(len(rows))]
        axes.barh(offsets, [shares[name].get(row, 0) for row in rows], height, label=LABELS[name])
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_yticks(range(len(rows)), [ROWS[row].title for row in rows])
    axes.set_xlabel("Share of stock vLLM's speed when it captures nothing")
    axes.invert_yaxis()
    axes.legend()
    figure.savefig(file, dpi=90)


def main(chart: str, *files: str) -> None:
    parts = [json.loads(Path(file).read_text())["results"] for file in files]
    shares = shares_of(parts)
    rows = [row for row in ROWS if row in shares["ours"]]
    print_table(shares, {row: result for results in reversed(parts) for row, result in results["stock"].items()}, rows)
    draw(shares, rows, chart)


if __name__ == "__main__":
    main(*sys.argv[1:])
