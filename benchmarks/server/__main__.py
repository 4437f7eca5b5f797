"""Measure `tl-vllm serve` beside other servers, and a connected bridge beside a local one, over loopback.

python -m benchmarks.server --shape 8b --out server.json
"""

import argparse
import json
import os
import tempfile
from contextlib import ExitStack, closing
from dataclasses import replace
from pathlib import Path

from ..measure import measure
from ..shapes import SHAPES, Shape
from ..work import ROWS, Row
from .load import measure_streams
from .servers import KEYS, SERVERS
from .sharing import measure_sharing


def measure_connected(url: str, model: Path, shape: Shape, row: Row) -> dict[str, dict[str, float]]:
    from ..contenders.ours import Contender

    results = {}
    for name, source, options in [("connected", url, {"api_key": KEYS[0]}), ("local", str(model), {})]:
        contender = Contender(source, shape, **options)
        with contender.bridge:
            results[name] = measure(row, shape, contender.prepare(row))
    return results


def report(results: dict[str, dict[str, float]]) -> None:
    for name, result in results.items():
        if name == "sharing":
            idle, busy = result["idle_seconds"], result["busy_seconds"]
            print(
                f"A short request takes {1000 * busy:.1f} ms beside a hook and a flood, {busy / idle:.2f} times as long"
            )
            continue
        baseline = results["local" if name in ("connected", "local") else f"stock {name.split()[-1]}"]
        speed = result["tokens_per_second"]
        line = f"{name:14} {speed:9.0f} tokens/s, share {speed / baseline['tokens_per_second']:.3f}"
        if first := result.get("first_token_seconds"):
            line += f"; first token after {1000 * first:.1f} ms, {first / baseline['first_token_seconds']:.2f} times"
        print(line)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--shape", choices=SHAPES, default="8b")
    parser.add_argument("--peers", nargs="*", choices=["vllm_lens"], default=[], help="they must be installed")
    parser.add_argument("--clients", type=int, nargs="+", default=[64, 256], help="peers are measured with the first")
    parser.add_argument("--front-ends", type=int, default=1, help="our --api-server-count")
    parser.add_argument("--stock-flags", nargs=argparse.REMAINDER, default=[], help="all that follow, for vllm serve")
    parser.add_argument("--new-tokens", type=int, default=128)
    parser.add_argument("--requests", type=int, default=4, help="of each client; a peer's clients send one")
    parser.add_argument("--connected-prompts", type=int, default=128, help="0 leaves that row out")
    parser.add_argument("--out", type=Path, help="a file for the results, as JSON")
    options = parser.parse_args(argv)

    # vllm-lens patches every engine in its environment, and one boots in this process.
    os.environ.update(VLLM_LENS_DISABLE="1", VLLM_NO_USAGE_STATS="1", VLLM_HOST_IP="127.0.0.1")
    shape, results = SHAPES[options.shape], {}
    row = replace(ROWS["steer"], new_tokens=options.new_tokens, repeats=options.requests)

    def keep(measured: dict[str, dict[str, float]]) -> None:
        results.update(measured)
        if options.out:
            options.out.write_text(json.dumps({"shape": options.shape, "results": results}, indent=1))

    with tempfile.TemporaryDirectory() as folder, ExitStack() as cleanup:
        shape.save(model := Path(folder) / "model")
        names = ["stock", "ours", *options.peers]
        flags = {"stock": options.stock_flags, "ours": [f"--api-server-count={options.front_ends}"]}
        servers = {
            name: cleanup.enter_context(closing(SERVERS[name](model, shape, flags.get(name, [])))) for name in names
        }
        for server in servers.values():
            server.wait_for_boot()
        for name, server in servers.items():
            is_peer = name in options.peers
            for n_clients in options.clients[:1] if is_peer else options.clients:
                own = replace(row, n_prompts=n_clients, repeats=1 if is_peer else row.repeats)
                keep({f"{name} {n_clients}": measure_streams(server, own, shape)})
            if name != "ours":
                server.close()
        keep({"sharing": measure_sharing(servers["ours"].url)})
        if options.connected_prompts:
            one_layer = replace(ROWS["one-layer"], n_prompts=options.connected_prompts)
            keep(measure_connected(servers["ours"].url, model, shape, one_layer))
    report(results)


if __name__ == "__main__":
    main()
