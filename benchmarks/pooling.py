"""The mean activation of generated replies: pooled as they grow, beside a plain generation and a cache of every token.

python -m benchmarks.pooling
"""

import argparse
import tempfile
from functools import partial
from pathlib import Path

from .attention import SHAPES, measure
from .notebook.measure import Session
from .notebook.rows import OURS, Call, Check, Row

NEW_TOKENS = 48


def replies(every_layer: bool | None, pool: str | None, call: Call) -> Check:
    """With `every_layer` None, nothing is kept."""
    n_new = 4 if call.warm_up else NEW_TOKENS
    greedy = {"do_sample": False, "stop_at_eos": False, "verbose": False}
    n_prompts, length = call.tokens.shape
    if every_layer is None:
        return partial(call.expect, call.model.generate(call.tokens, n_new, **greedy), n_prompts, length + n_new)
    names = call.names("hook_resid_post") if every_layer else [call.middle("hook_resid_post")]
    kept = {"return_cache": True, "names_filter": names, "positions": "generated", "pool": pool}
    _, cache = call.model.generate(call.tokens, n_new, **kept, **greedy)
    positions = () if pool else (n_new,)
    return partial(call.expect, cache[names[-1]], n_prompts, *positions, call.shape.d_model)


ROWS = {
    "plain": Row(f"{NEW_TOKENS} new tokens, 64 x 16", 64, 16, partial(replies, None, None)),
    "mean": Row("Their mean at one layer", 64, 16, partial(replies, False, "mean")),
    "means": Row("Their mean at every layer", 64, 16, partial(replies, True, "mean")),
    "tokens": Row("Each of them at every layer", 64, 16, partial(replies, True, None)),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--shape", choices=SHAPES, default="8b")
    with tempfile.TemporaryDirectory() as folder:
        measure(Session(OURS, SHAPES[parser.parse_args().shape], Path(folder)), ROWS, row_seconds=1.0)


if __name__ == "__main__":
    main()
