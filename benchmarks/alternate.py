"""Time stock vLLM and this package in alternate calls, so that changes in the host's speed affect both alike.

python -m benchmarks.alternate --shape 1b --rows decode steer --calls 50 --out results.json
"""

import argparse
import json
import statistics
import tempfile
from contextlib import ExitStack, closing
from pathlib import Path

import torch

from .engine_process import Engine, EngineProcess
from .shapes import SHAPES
from .turns import BOOT_SECONDS, Result
from .work import ROWS

CALL_SECONDS = 300
# The second call of a kind may record a CUDA graph.
N_WARM_UPS = 2
CONTENDERS = ["ours", "ours_mp", "ours_piecewise", "transformer_lens_hf"]


def alternate(engines: dict[str, EngineProcess], row: str, n_calls: int) -> dict[str, Result]:
    times: dict[str, list[float]] = {}
    for turn in range(N_WARM_UPS + n_calls):
        for name in reversed(engines) if turn % 2 else engines:
            engines[name].begin(Engine.time_call, row)
            seconds = engines[name].result(CALL_SECONDS)
            if seconds and turn >= N_WARM_UPS:
                times.setdefault(name, []).append(seconds)
    medians = {name: statistics.median(own) for name, own in times.items()}
    return {
        name: {"seconds": seconds, "tokens_per_second": ROWS[row].n_tokens / seconds, "times": times[name]}
        for name, seconds in medians.items()
    }


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--shape", choices=SHAPES, default="1b")
    parser.add_argument("--contenders", nargs="+", choices=CONTENDERS, default=["ours"])
    parser.add_argument("--rows", nargs="+", choices=ROWS, required=True)
    parser.add_argument("--calls", type=int, default=50, help="for each row and contender")
    parser.add_argument("--out", type=Path, help="a file for the results, as JSON")
    options = parser.parse_args(arguments)
    if options.calls < 1:
        parser.error("--calls must be at least 1")

    results: dict[str, dict[str, Result]] = {name: {} for name in ("stock", *options.contenders)}
    card = torch.cuda.get_device_name() if torch.cuda.is_available() else "cpu"
    with tempfile.TemporaryDirectory() as model, ExitStack() as processes:
        SHAPES[options.shape].save(Path(model))
        engines = {name: processes.enter_context(closing(EngineProcess(name))) for name in results}
        for name, engine in engines.items():
            engine.begin(Engine.boot, name, model, options.shape)
        for engine in engines.values():
            engine.result(BOOT_SECONDS)
        for row in dict.fromkeys(options.rows):
            measured = alternate(engines, row, options.calls)
            for name, result in measured.items():
                results[name][row], seconds, times = result, result["seconds"], result["times"]
                share = f", share {measured['stock']['seconds'] / seconds:.3f}" if "stock" in measured else ""
                speed = f"{result['tokens_per_second']:.0f} tokens/s{share}"
                print(f"{name} {row}: {seconds:.4f} s ({min(times):.4f} to {max(times):.4f}), {speed}", flush=True)
            if options.out:
                options.out.write_text(json.dumps({"card": card, "results": {options.shape: results}}, indent=1))


if __name__ == "__main__":
    main()
