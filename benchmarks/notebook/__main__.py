"""Notebook work with default settings, beside TransformerLens on the same card.

python -m benchmarks.notebook --shapes gpt2 --rows patterns grad --profile patterns --out notebook.json
"""

import argparse
import json
import sys
import tempfile
from pathlib import Path

from ..turns import take_turns
from .report import Results, line, print_table, succeeded, summarise
from .rows import OURS, ROWS, SHAPES, THEIRS


def parse(arguments: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=["gpt2", "8b"])
    parser.add_argument("--rows", nargs="+", choices=ROWS, default=list(ROWS))
    parser.add_argument("--contenders", nargs="+", choices=(THEIRS, OURS), default=[THEIRS, OURS])
    parser.add_argument("--profile", nargs="+", choices=ROWS, default=[], help="rows of ours to profile afterwards")
    parser.add_argument("--row-seconds", type=float, default=0.3, help="a row repeats until this much is spent")
    parser.add_argument("--at-once", type=int, default=4, help="how many models fit on the card together")
    parser.add_argument("--seconds-each", type=float, default=120, help="after this, a model's other rows are skipped")
    parser.add_argument("--out", type=Path, help="a file for the results, as JSON")
    options = parser.parse_args(arguments)
    if options.profile and OURS not in options.contenders:
        parser.error(f"--profile is of this package. Add {OURS} to --contenders.")
    options.rows = [row for row in ROWS if row in (*options.rows, *options.profile)]
    return options


def main(arguments: list[str] | None = None) -> int:
    options = parse(arguments)
    results: dict[str, Results] = {shape: {name: {} for name in options.contenders} for shape in options.shapes}
    plans = {
        f"{shape} {name}": {"shape": shape, "contender": name, "rows": rows}
        for shape in options.shapes
        for name in options.contenders
        if (rows := [row for row in options.rows if ROWS[row].is_for(name, shape)])
    }
    by_label = {label: results[plan["shape"]][plan["contender"]] for label, plan in plans.items()}
    with tempfile.TemporaryDirectory() as folder:
        settings, commands = {"profile": options.profile, "row_seconds": options.row_seconds}, {}
        for number, (label, plan) in enumerate(plans.items()):
            model = {"folder": f"{folder}/model{number}"}
            commands[label] = [f"{__package__}.measure", json.dumps(plan | settings | model)]
        for label, row, result in take_turns(commands, Path(folder), options.at_once, options.seconds_each):
            by_label[label][row] = result
            print(label, line(row, result), flush=True)
            # After each row, so that a run that is cut short keeps what it measured.
            if options.out:
                summaries = {shape: summarise(results[shape], shape, options.rows) for shape in results}
                options.out.write_text(json.dumps({"summaries": summaries, "results": results}, indent=1))
    for shape in results:
        print_table(results[shape], shape, options.rows)
    return int(not all(succeeded(by_label[label].get(row)) for label, plan in plans.items() for row in plan["rows"]))


if __name__ == "__main__":
    sys.exit(main())
