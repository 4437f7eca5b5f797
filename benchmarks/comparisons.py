"""What is compared: on which shape, by which contenders, and on which rows."""

from typing import NamedTuple

from . import shapes
from .rows import Row, crowd, experiments, images, notebook, passes, streams

ROWS: dict[str, Row] = experiments.ROWS | notebook.ROWS | passes.ROWS | images.ROWS | streams.ROWS | crowd.ROWS


class Comparison(NamedTuple):
    """Its contenders are on the card together, so each figure has its baseline from the same run."""

    shape: shapes.Shape
    # The first is the baseline.
    contenders: list[str]
    rows: list[str]


_LIBRARIES = ["transformer_lens", "ours"]
_ENGINES = ["stock", "ours"]
_PASSES = "one-layer all-layers many-short short python-hook decode steer steer-256 probes head".split()

COMPARISONS = {
    "experiments-8b": Comparison(shapes.LLAMA_8B_AS_IT_BOOTS, _LIBRARIES, list(experiments.ROWS)),
    "experiments-gpt2": Comparison(shapes.GPT2, _LIBRARIES, list(experiments.ROWS)),
    "notebook-8b": Comparison(shapes.LLAMA_8B_AS_IT_BOOTS, _LIBRARIES, list(notebook.ROWS)),
    "notebook-gpt2": Comparison(shapes.GPT2, _LIBRARIES, list(notebook.ROWS)),
    "passes-8b": Comparison(shapes.LLAMA_8B, _ENGINES, _PASSES),
    "passes-1b": Comparison(shapes.LLAMA_1B, _ENGINES, _PASSES),
    "passes-experts": Comparison(shapes.QWEN_EXPERTS, _ENGINES, ["one-layer", "short", "decode", "steer"]),
    "images": Comparison(shapes.QWEN_VISION, _ENGINES, ["images"]),
    "drafts": Comparison(shapes.LLAMA_8B_WITH_DRAFTS, _ENGINES, ["long-reply", "long-replies"]),
    "peers": Comparison(
        shapes.LLAMA_8B,
        ["ours", "nnsight", "vllm_lens", "interp_engine"],
        ["one-layer", "short", "python-hook", "decode", "steer"],
    ),
    "streams": Comparison(shapes.LLAMA_8B, ["stock_server", "our_server", "our_server_of_four"], list(streams.ROWS)),
    "crowd": Comparison(shapes.LLAMA_8B, ["our_server"], ["crowd"]),
    "connect": Comparison(
        shapes.LLAMA_8B, ["ours", "our_server"], ["one-layer", "steer", "zero-head", "learn-vector", "patch-stream"]
    ),
}
