"""Measure contenders side by side on one card. Each call has its own stock baseline.

python -m benchmarks --shape 8b --contenders ours nnsight --rows one-layer decode --out results.json
"""

import argparse
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import torch

from .measure import READY
from .work import ROWS, SHAPES

CONTENDERS = sorted(file.stem for file in (Path(__file__).parent / "contenders").glob("[a-z]*.py"))
BOOT_SECONDS = 400


def start(name: str, folder: Path, shape: str, rows: list[str]) -> subprocess.Popen[bytes]:
    environment = {
        **os.environ,
        "VLLM_NO_USAGE_STATS": "1",
        "VLLM_HOST_IP": "127.0.0.1",
        # vllm-lens patches every engine in its environment.
        **({} if name == "vllm_lens" else {"VLLM_LENS_DISABLE": "1"}),
    }
    command = [
        sys.executable,
        "-m",
        "benchmarks.measure",
        name,
        str(folder / "model"),
        shape,
        str(folder / f"{name}.json"),
    ]
    with (folder / f"{name}.log").open("w") as log:
        return subprocess.Popen(
            [*command, *rows], stdin=subprocess.PIPE, stdout=log, stderr=log, env=environment, start_new_session=True
        )


def stop(process: subprocess.Popen[bytes]) -> None:
    """With the engine processes that it started."""
    with suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()


def run_group(names: list[str], folder: Path, options: argparse.Namespace) -> Iterator[tuple[str, dict]]:
    """Boot side by side, which saves minutes, and measure one at a time while the others are idle."""
    processes = {name: start(name, folder, options.shape, options.rows) for name in names}
    try:
        deadline = time.monotonic() + BOOT_SECONDS
        for name, process in processes.items():
            while READY not in (folder / f"{name}.log").read_text() and process.poll() is None:
                if time.monotonic() > deadline:
                    stop(process)
                time.sleep(0.5)
        for name, process in processes.items():
            with suppress(subprocess.TimeoutExpired, BrokenPipeError):
                process.communicate(b"\n", timeout=options.seconds_each)
            stop(process)
            file, log = folder / f"{name}.json", (folder / f"{name}.log").read_text()
            by_row = json.loads(file.read_text()) if file.exists() else {}
            if not by_row or any("error" in result for result in by_row.values()):
                print(f"--- {name}\n{log[-2500:]}", file=sys.stderr, flush=True)
            yield name, by_row
    finally:
        for process in processes.values():
            stop(process)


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
    parser.add_argument("--at-once", type=int, default=2, help="how many engines fit on the card together")
    parser.add_argument(
        "--seconds-each", type=float, default=600, help="after this, a contender's other rows are skipped"
    )
    parser.add_argument("--out", type=Path, help="a file for the results, as JSON")
    options = parser.parse_args()

    names, results = list(dict.fromkeys(["stock", *options.contenders])), {}
    about = {"card": torch.cuda.get_device_name() if torch.cuda.is_available() else "cpu", "shape": options.shape}
    with tempfile.TemporaryDirectory() as folder:
        SHAPES[options.shape].save(Path(folder) / "model")
        for first in range(0, len(names), options.at_once):
            for name, by_row in run_group(names[first : first + options.at_once], Path(folder), options):
                results[name] = by_row
                # After each contender, so that a run that is cut short keeps what it measured.
                if options.out:
                    options.out.write_text(json.dumps({**about, "results": results}, indent=1))
    report(results, options.rows)
    return int(any(not by_row or any("error" in result for result in by_row.values()) for by_row in results.values()))


if __name__ == "__main__":
    sys.exit(main())
