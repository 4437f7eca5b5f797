"""Measure contenders side by side on one card. Each call has its own stock baseline.

python -m benchmarks --shape 8b --contenders ours nnsight --rows one-layer decode --out results.json
"""

import argparse
import json
import sys
import tempfile
from pathlib import Path

import torch

from .turns import take_turns
from .work import ROWS, SHAPES

CONTENDERS = sorted(file.stem for file in (Path(__file__).parent / "contenders").glob("[a-z]*.py"))


def report(results: dict[str, dict], rows: list[str]) -> None:
    print("row          contender          prompts  seconds   first  tokens/s  share host GB")
    for row in rows:
        stock = results["stock"].get(row, {}).get("tokens_per_second")
        for name, result in ((name, by_row[row]) for name, by_row in results.items() if row in by_row):
            if "error" in result:
                print(f"{row:12} {name:18} {result['error']}")
                continue
            speed = result["tokens_per_second"]
            print(
                f"{row:12} {name:18} {result['prompts']:7} {result['seconds']:8.4f} {result['first_seconds']:7.3f} "
                f"{speed:9.0f} {f'{speed / stock:.3f}' if stock else '':>6} {result['peak_host_bytes'] / 1e9:7.2f}"
            )


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--shape", choices=SHAPES, default="8b")
    parser.add_argument("--contenders", nargs="+", choices=CONTENDERS, default=CONTENDERS)
    parser.add_argument("--rows", nargs="+", choices=ROWS, default=list(ROWS))
    parser.add_argument("--peer-rows", nargs="+", choices=ROWS, help="fewer rows for all but stock vLLM and ours")
    parser.add_argument("--at-once", type=int, default=2, help="how many engines fit on the card together")
    parser.add_argument(
        "--seconds-each", type=float, default=600, help="after this, a contender's other rows are skipped"
    )
    parser.add_argument("--out", type=Path, help="a file for the results, as JSON")
    options = parser.parse_args()

    results: dict[str, dict] = {name: {} for name in ("stock", *options.contenders)}
    about = {"card": torch.cuda.get_device_name() if torch.cuda.is_available() else "cpu", "shape": options.shape}
    with tempfile.TemporaryDirectory() as folder:
        SHAPES[options.shape].save(model := Path(folder) / "model")
        commands = {}
        for name in results:
            rows = options.rows if name in ("stock", "ours") else options.peer_rows or options.rows
            commands[name] = ["benchmarks.measure", name, str(model), options.shape, *rows]
        for name, row, result in take_turns(commands, Path(folder), options.at_once, options.seconds_each):
            results[name][row] = result
            # After each row, so that a run that is cut short keeps what it measured.
            if options.out:
                options.out.write_text(json.dumps({**about, "results": results}, indent=1))
    report(results, options.rows)
    return int(any(not by_row or any("error" in result for result in by_row.values()) for by_row in results.values()))


if __name__ == "__main__":
    sys.exit(main())
