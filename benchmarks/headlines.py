"""What the README says of speed."""

import statistics

from .comparisons import COMPARISONS, ROWS
from .results import Results
from .tables import beside_baseline, ratio, table

_BESIDE_LENS = {
    "experiments-gpt2": "The same experiments on gpt2",
    "notebook-8b": "Single notebook calls, 8B",
    "notebook-gpt2": "Single notebook calls, gpt2",
}
_BESIDE_STOCK = {
    "passes-8b": "Passes and replies, 8B",
    "passes-1b": "Passes and replies, 1B",
    "passes-experts": "A mixture of experts",
    "drafts": "Speculative decoding, 8B",
    "images": "Images, 4B",
    "streams": "A server's streams, 8B",
}
_PICTURE = "![The speed ratio of each experiment and of each pass](docs/speed.png)"


def ranges(results: Results, titles: dict[str, str]) -> str:
    """Of each comparison's speed ratios, with its worst row by name."""
    lines = []
    for name, title in titles.items():
        speeds = results.speeds(name, COMPARISONS[name].contenders[1])
        worst = min(speeds, key=speeds.__getitem__)
        figures = [speeds[worst], statistics.median(speeds.values()), max(speeds.values())]
        lines.append([title, str(len(speeds)), *map(ratio, figures), ROWS[worst].title])
    return table(["Work", "Rows", "Lowest ratio", "Median", "Highest", "The lowest row"], lines)


def readme_sections(results: Results) -> dict[str, str]:
    paragraphs = [
        "Whole experiments (prompts x tokens). TransformerLens gets large batches, except in the first two rows. "
        "Those call its `patching` functions, which run one pass for each cell.",
        beside_baseline(results, "experiments-8b"),
        "Other work beside TransformerLens. A single call is the same code in both libraries.",
        ranges(results, _BESIDE_LENS),
        "Beside compiled stock vLLM, which captures and steers nothing while we do:",
        ranges(results, _BESIDE_STOCK),
        "A notebook that uses a server's model, beside one that loads it. With no GPU of its own, logits are slow.",
        ranges(results, {"connect": "A connected notebook, 8B"}),
        _PICTURE,
    ]
    return {"speed": "\n\n".join(paragraphs)}
