"""Experiments whose prompts have most of their work in common: patching grids, steering sweeps and scores.

python -m benchmarks.sharing
"""

import argparse
import statistics
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import pandas
import torch

from transformer_lens_vllm import VLLMBridge, edits, patching

from .shapes import Shape
from .work import METRIC_TOKENS

SHAPES = {"8b": Shape(32, 4096, 14336, 32, 2**31), "tiny": Shape(2, 128, 256, 4, 2**26, d_vocab=512)}
N_VECTORS, NEW_TOKENS = 64, 16
# The work, which is timed, and the check of its result.
Work = tuple[Callable[[], Any], Callable[[Any], None]]


def metric(logits: torch.Tensor) -> torch.Tensor:
    first, second = METRIC_TOKENS
    return (logits[:, -1, first] - logits[:, -1, second]).mean()


def grid(name: str, last: int | None, bridge: VLLMBridge, tokens: torch.Tensor) -> Work:
    """Of every cell, or of those at the `last` positions."""
    sweep = getattr(patching, f"get_act_patch_{name}")
    suffix = f"hook_{sweep.keywords['activation_name']}"
    _, clean = bridge.run_with_cache(tokens.flip(1), names_filter=lambda each: each.endswith(suffix), return_type=None)
    # With random weights a patch does so little that bfloat16 would round it away.
    clean.cache_dict = {each: x / x.abs().mean() for each, x in clean.items()}
    run = partial(sweep, bridge, tokens, clean, metric, return_index_df=True)
    if last:
        positions = range(tokens.shape[1])[-last:]
        cells = [(layer, position) for layer in range(bridge.cfg.n_layers) for position in positions]
        run = partial(run, index_axis_names=None, index_df=pandas.DataFrame(cells, columns=["layer", "pos"]))

    def check(result: tuple[torch.Tensor, pandas.DataFrame]) -> None:
        values, cells = result[0].flatten(), result[1]
        chosen = [0, len(cells) // 2 - 1, len(cells) - 1, int(values.argmin()), int(values.argmax())]
        # With a setter of one's own, each cell is a call with a Python hook.
        setter = partial(sweep.keywords["patch_setter"])
        alone, _ = run(index_axis_names=None, index_df=cells.iloc[chosen], patch_setter=setter)
        assert (values[chosen] - alone).norm() < 0.1 * (alone - alone.mean()).norm(), f"{values[chosen]}, not {alone}"

    return run, check


def vectors_for(bridge: VLLMBridge) -> torch.Tensor:
    return torch.randn(N_VECTORS, bridge.cfg.d_model, generator=torch.Generator().manual_seed(0))


def middle(bridge: VLLMBridge) -> str:
    return f"blocks.{bridge.cfg.n_layers // 2}.hook_resid_pre"


def generation(steers: bool, is_warm: bool, bridge: VLLMBridge, tokens: torch.Tensor) -> Work:
    per_prompt = edits.PerPrompt([edits.Add(vector, positions="generated") for vector in vectors_for(bridge)])
    options = {"do_sample": False, "stop_at_eos": False, "verbose": False}
    if is_warm:
        bridge.generate(tokens, 1, **options)
    hooks = [(middle(bridge), per_prompt)] * steers
    run = partial(bridge.generate, tokens.expand(N_VECTORS, -1), NEW_TOKENS, fwd_hooks=hooks, **options)

    def check(output: torch.Tensor) -> None:
        assert output.shape == (N_VECTORS, tokens.shape[1] + NEW_TOKENS)
        assert not steers or len(output[:, -1].unique()) > N_VECTORS // 2, "the vectors changed nothing"

    return run, check


def steered_passes(positions: int | None, bridge: VLLMBridge, tokens: torch.Tensor) -> Work:
    own = [edits.Add(vector, positions=positions) for vector in vectors_for(bridge)]
    run = partial(bridge.run_with_hooks, positions=[-1] * N_VECTORS)
    hooks = [(middle(bridge), edits.PerPrompt(own))]

    def check(logits: torch.Tensor) -> None:
        alone = bridge.run_with_hooks(tokens, fwd_hooks=[(middle(bridge), own[-1])], positions=[-1])
        assert (logits[-1:] - alone).norm() < 0.1 * (logits[:1] - alone).norm(), "a row lacks its own vector"

    return partial(run, tokens.expand(N_VECTORS, -1), fwd_hooks=hooks), check


def scores(bridge: VLLMBridge, tokens: torch.Tensor) -> Work:
    prompts = tokens.repeat_interleave(4, dim=0)
    completions = torch.randint(1, bridge.cfg.d_vocab, (len(prompts), 4))

    def check(log_probs: torch.Tensor) -> None:
        alone = bridge.score(prompts[-1:], completions[-1:])
        assert (log_probs[-1:] - alone).abs().max() < 0.05, "a row has other scores by itself"

    return partial(bridge.score, prompts, completions), check


@dataclass(frozen=True)
class Row:
    """One line of the table."""

    title: str
    n_prompts: int
    length: int
    prepare: Callable[[VLLMBridge, torch.Tensor], Work]


ROWS = {
    "grid": Row("The `resid_pre` grid, 1 x 64", 1, 64, partial(grid, "resid_pre", None)),
    "grid-long": Row("The same at the last 8 of 1,024 positions", 1, 1024, partial(grid, "resid_pre", 8)),
    "heads": Row("The grid of all heads, 8 x 15", 8, 15, partial(grid, "attn_head_out_all_pos", None)),
    "control": Row("64 x 16 tokens after one prompt of 2,048", 1, 2048, partial(generation, False, False)),
    "sweep": Row("The same with 64 vectors on the generated tokens", 1, 2048, partial(generation, True, False)),
    "control-warm": Row("No vectors, and the prompt is cached", 1, 2048, partial(generation, False, True)),
    "sweep-warm": Row("64 vectors, and the prompt is cached", 1, 2048, partial(generation, True, True)),
    "passes": Row("64 vectors at the middle layer of one prompt of 128", 1, 128, partial(steered_passes, None)),
    "passes-last": Row("The same at its last position", 1, 128, partial(steered_passes, -1)),
    "scores": Row("4 completions of 4 tokens after each of 256 x 40", 256, 40, scores),
}


def boot(shape: Shape, folder: Path) -> VLLMBridge:
    shape.save(folder)
    return VLLMBridge.from_pretrained(str(folder), **shape.engine_options() | {"max_model_len": 2100})


@torch.no_grad()
def seconds_of(bridge: VLLMBridge, row: Row, checks: bool = True) -> float:
    """On prompts that the engine has not seen, until the device is done."""
    run, check = row.prepare(bridge, torch.randint(1, bridge.cfg.d_vocab, (row.n_prompts, row.length)))
    wait = torch.cuda.synchronize if torch.device(bridge.cfg.device).type == "cuda" else lambda: None
    wait()
    started = time.perf_counter()
    result = run()
    wait()
    seconds = time.perf_counter() - started
    if checks:
        check(result)
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--shape", choices=SHAPES, default="8b")
    parser.add_argument("--rows", nargs="+", choices=ROWS, default=list(ROWS))
    parser.add_argument("--calls", type=int, default=3, help="how many are timed, after one that is checked")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, boot(SHAPES[options.shape], Path(folder)) as bridge:
        for row in map(ROWS.__getitem__, options.rows):
            seconds_of(bridge, row)
            times = [seconds_of(bridge, row, checks=False) for _ in range(options.calls)]
            print(f"{row.title}: {statistics.median(times) * 1e3:,.0f} ms", flush=True)


if __name__ == "__main__":
    main()
