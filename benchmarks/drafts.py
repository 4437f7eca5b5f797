"""Decoding with n-gram drafts: ours steered and captured at every layer, beside stock vLLM with the same drafts.

python -m benchmarks.drafts ours
python -m benchmarks.drafts stock
"""

import argparse
import statistics
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import torch

from .shapes import SHAPES, Shape
from .work import NO_WARM_UP

DRAFTS = {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_min": 2, "prompt_lookup_max": 4}
PROMPT_TOKENS = 16
REPEATS = 3


class Row(NamedTuple):
    n_prompts: int
    n_new: int
    temperature: float


# With random weights a greedy reply repeats itself, and a sampled one never does. Real text lies between.
ROWS = {"greedy": Row(1, 512, 0.0), "sampled": Row(1, 128, 1.0), "32 greedy": Row(32, 256, 0.0)}


class Ours:
    def __init__(self, model: str, shape: Shape, **options) -> None:
        from transformer_lens_vllm import VLLMBridge, edits

        self.bridge = VLLMBridge.from_pretrained(model, speculative_config=DRAFTS, **shape.engine_options() | options)
        self.names = [f"blocks.{layer}.hook_resid_post" for layer in range(shape.n_layers)]
        self.hooks = [(self.names[shape.n_layers // 2], edits.Add(torch.randn(shape.d_model) / 100))]

    def generate(self, tokens: torch.Tensor, row: Row) -> None:
        sampling = {"do_sample": bool(row.temperature), "stop_at_eos": False, "seed": 0, "verbose": False}
        kept = {"return_cache": True, "names_filter": self.names, "device": "cpu"}
        _, cache = self.bridge.generate(tokens, row.n_new, fwd_hooks=self.hooks, **kept, **sampling)
        assert cache[self.names[-1]].shape[:2] == (row.n_prompts, PROMPT_TOKENS + row.n_new)

    def drafts(self) -> tuple[int, int]:
        counts = self.bridge.step_counts
        return counts.accepted_tokens, counts.drafted_tokens


class Stock:
    def __init__(self, model: str, shape: Shape, **options) -> None:
        from vllm import LLM

        options = shape.engine_options() | {"kernel_config": NO_WARM_UP, "disable_log_stats": False} | options
        self.llm = LLM(model, speculative_config=DRAFTS, **options)

    def generate(self, tokens: torch.Tensor, row: Row) -> None:
        from vllm import SamplingParams

        params = SamplingParams(max_tokens=row.n_new, temperature=row.temperature, seed=0, ignore_eos=True)
        outputs = self.llm.generate([{"prompt_token_ids": ids} for ids in tokens.tolist()], params, use_tqdm=False)
        assert all(len(output.outputs[0].token_ids) == row.n_new for output in outputs)

    def drafts(self) -> tuple[int, int]:
        metrics = {each.name: each for each in self.llm.get_metrics()}
        accepted, drafted = (metrics[f"vllm:spec_decode_num_{kind}_tokens"] for kind in ("accepted", "draft"))
        return accepted.value, drafted.value


def measure(contender: Ours | Stock, shape: Shape, row: Row, repeats: int = REPEATS) -> str:
    """The two accept different shares, since steering changes the reply. So the time of a step is given too."""
    speeds, steps = [], []
    first = contender.drafts()
    for seed in range(repeats):
        generator = torch.Generator().manual_seed(seed)
        tokens = torch.randint(1, shape.d_vocab, (row.n_prompts, PROMPT_TOKENS), generator=generator)
        before = contender.drafts()[0]
        started = time.perf_counter()
        contender.generate(tokens, row)
        seconds = time.perf_counter() - started
        speeds.append(row.n_prompts * row.n_new / seconds)
        steps.append(seconds / (row.n_new - (contender.drafts()[0] - before) / row.n_prompts))
    accepted, drafted = (now - then for now, then in zip(contender.drafts(), first, strict=True))
    return (
        f"{statistics.median(speeds):.0f} tokens/s, {statistics.median(steps) * 1e3:.2f} ms a step, "
        f"{accepted} of {drafted} drafts accepted"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("contender", choices=("ours", "stock"))
    parser.add_argument("--shape", choices=SHAPES, default="8b")
    parser.add_argument("--uncompiled", action="store_true", help="CUDA graphs without torch.compile, for stock vLLM")
    arguments = parser.parse_args()
    shape = SHAPES[arguments.shape]
    options = {"compilation_config": {"mode": 0, "cudagraph_mode": "FULL_DECODE_ONLY"}} if arguments.uncompiled else {}
    with tempfile.TemporaryDirectory() as folder:
        shape.save(Path(folder))
        contender = {"ours": Ours, "stock": Stock}[arguments.contender](folder, shape, **options)
        for name, row in ROWS.items():
            measure(contender, shape, row, repeats=1)
            print(f"{name}: {measure(contender, shape, row)}", flush=True)


if __name__ == "__main__":
    main()
