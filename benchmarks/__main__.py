"""Measure contenders side by side on one card. Each call has its own stock baseline.

python -m benchmarks --shape 8b --contenders ours nnsight --rows one-layer decode --out results.json

Set BENCHMARK_PEER_PYTHON to another environment's Python to run stock vLLM and the peers from there.
"""

import argparse
import json
import sys
import tempfile
from pathlib import Path

import torch

from .shapes import SHAPES
from .turns import Result, take_turns
from .work import ROWS

CONTENDERS = sorted(file.stem for file in (Path(__file__).parent / "contenders").glob("[a-z]*.py"))


def line(row: str, result: Result, stock: Result) -> str:
    if result.get("vllm"):
        return f"{row}: {result['seconds']:.0f} s, on vLLM {result['vllm']}"
    if "tokens_per_second" not in result:
        return f"{row}: {result.get('error') or result.get('text') or format(result['seconds'], '.0f') + ' s'}"
    speed, baseline = result["tokens_per_second"], stock.get("tokens_per_second")
    share = f", share {speed / baseline:.3f}" if baseline else ""
    times = f"{result['seconds']:.4f} s (first {result['first_seconds']:.3f})"
    return f"{row}: {times}, {speed:.0f} tokens/s{share}, {result['peak_host_bytes'] / 1e9:.2f} GB of host memory"


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--shape", nargs="+", choices=SHAPES, default=["8b"])
    parser.add_argument("--contenders", nargs="+", choices=CONTENDERS, default=CONTENDERS)
    parser.add_argument("--rows", nargs="+", choices=ROWS, default=list(ROWS))
    parser.add_argument("--peer-rows", nargs="+", choices=ROWS, help="fewer rows for all but stock vLLM and ours")
    parser.add_argument("--profile", nargs="+", choices=ROWS, default=[], help="rows of ours to profile afterwards")
    parser.add_argument("--at-once", type=int, default=2, help="how many engines fit on the card together")
    parser.add_argument(
        "--seconds-each", type=float, default=600, help="after this, a contender's other rows are skipped"
    )
    parser.add_argument("--out", type=Path, help="a file for the results, as JSON")
    options = parser.parse_args(arguments)

    names, card = ("stock", *options.contenders), torch.cuda.get_device_name() if torch.cuda.is_available() else "cpu"
    results: dict[str, dict[str, dict[str, Result]]] = {shape: {name: {} for name in names} for shape in options.shape}
    with tempfile.TemporaryDirectory() as folder:
        commands = {}
        for shape in results:
            SHAPES[shape].save(model := Path(folder) / shape)
            for name in names:
                rows = options.rows if name in ("stock", "ours") else options.peer_rows or options.rows
                plan = {"name": name, "model": str(model), "shape": shape, "rows": rows}
                plan["profile"] = options.profile if name == "ours" else []
                commands[f"{shape} {name}"] = ["benchmarks.measure", json.dumps(plan)]
        for label, row, result in take_turns(commands, Path(folder), options.at_once, options.seconds_each):
            shape, name = label.split()
            results[shape][name][row] = result
            print(label, line(row, result, results[shape]["stock"].get(row, {})), flush=True)
            # After each row, so that a run that is cut short keeps what it measured.
            if options.out:
                options.out.write_text(json.dumps({"card": card, "results": results}, indent=1))
    by_contender = [by_row for own in results.values() for by_row in own.values()]
    return int(any(not by_row or any("error" in each for each in by_row.values()) for by_row in by_contender))


if __name__ == "__main__":
    sys.exit(main())
