"""Attention knockout in every layer, by `MaskAttention` and by Python hooks, beside a plain pass and TransformerLens.

python -m benchmarks.attention
"""

import argparse
import tempfile
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch

from .notebook.measure import Session
from .notebook.rows import OURS, THEIRS, Call, Check, Row
from .shapes import Shape

# TransformerLens has only the Python hook.
OURS_ALONE = ("edit", "decode-edit")


@dataclass(frozen=True)
class LongShape(Shape):
    """With room for one long prompt."""

    def engine_options(self) -> dict[str, Any]:
        return super().engine_options() | {"max_model_len": 4200}


SHAPES = {"8b": LongShape(32, 4096, 14336, 32, 2**30), "tiny": LongShape(2, 128, 256, 4, 2**25, d_vocab=512)}


def masked_keys(length: int) -> slice:
    """40 of a long prompt's."""
    first = length // 40 + 1
    return slice(first, first + min(40, length // 4))


def knockout(kind: str | None, call: Call) -> list[tuple[str, Any]]:
    keys = masked_keys(call.tokens.shape[1])

    def fill(value: float, x: torch.Tensor, hook: Any) -> torch.Tensor:
        # A decode step has one query, which is a later one.
        first = keys.stop if x.shape[2] > 1 else 0
        x[:, :, first:, keys] = value
        return x

    if kind is None:
        return []
    if kind == "pattern":
        return [(name, partial(fill, 0.0)) for name in call.names("attn.hook_pattern")]
    hook: Any = partial(fill, -torch.inf)
    if kind == "edit":
        from transformer_lens_vllm import edits

        hook = edits.MaskAttention(keys, queries=slice(keys.stop, None))
    return [(name, hook) for name in call.names("attn.hook_attn_scores")]


def check_hidden(call: Call, hooks: list[tuple[str, Any]]) -> None:
    """Huge values at the masked keys must reach the later queries if there is no knockout, and only then."""
    keys = masked_keys(call.tokens.shape[1])
    largest = []

    def poison(v: torch.Tensor, hook: Any) -> torch.Tensor:
        v[:, keys] = 1e9
        return v

    def look(z: torch.Tensor, hook: Any) -> None:
        largest.append(float(z[:, keys.stop :].abs().max()))

    own = [(call.middle("attn.hook_v"), poison), (call.middle("attn.hook_z"), look)]
    with torch.no_grad():
        call.model.run_with_hooks(call.tokens, fwd_hooks=[*hooks, *own], return_type=None)
    assert (largest[0] < 1e4) == bool(hooks), f"the later queries' largest value is {largest[0]:g}"


def forward(kind: str | None, call: Call) -> Check:
    hooks = knockout(kind, call)
    loss = call.model.run_with_hooks(call.tokens, fwd_hooks=hooks, return_type="loss")

    def check() -> None:
        call.expect_output(loss, "loss")
        check_hidden(call, hooks)

    return check


def decode(kind: str | None, call: Call) -> Check:
    hooks = knockout(kind, call)
    n_new = 4 if call.warm_up else 32
    with call.model.hooks(fwd_hooks=hooks):
        output = call.model.generate(call.tokens, n_new, do_sample=False, stop_at_eos=False, verbose=False)

    def check() -> None:
        call.expect(output, len(call.tokens), call.tokens.shape[1] + n_new)
        check_hidden(call, hooks)

    return check


ROWS = {
    "plain": Row("No knockout, 1 x 4096", 1, 4096, partial(forward, None)),
    "edit": Row("`MaskAttention`, 1 x 4096", 1, 4096, partial(forward, "edit")),
    "scores": Row("A Python hook on the scores, 1 x 4096", 1, 4096, partial(forward, "scores")),
    "pattern": Row("A Python hook on the pattern, 1 x 4096", 1, 4096, partial(forward, "pattern")),
    "scores-batch": Row("A Python hook on the scores, 16 x 512", 16, 512, partial(forward, "scores")),
    "scores-small": Row("A Python hook on the scores, 8 x 32", 8, 32, partial(forward, "scores")),
    "decode": Row("32 new tokens, 8 x 256, no knockout", 8, 256, partial(decode, None)),
    "decode-edit": Row("The same with `MaskAttention`", 8, 256, partial(decode, "edit")),
    "decode-scores": Row("The same with a Python hook on the scores", 8, 256, partial(decode, "scores")),
}


def measure(session: Session, rows: dict[str, Row], row_seconds: float) -> None:
    for name, row in rows.items():
        if session.is_ours or name not in OURS_ALONE:
            result: dict[str, Any] = {}
            session.measure(row, result, row_seconds)
            print(f"{row.title}: {result['seconds'] * 1e3:.1f} ms (of {len(result['times'])})", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--shape", choices=SHAPES, default="8b")
    parser.add_argument("--row-seconds", type=float, default=0.6, help="a row repeats until this much is spent")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        for contender in (OURS, THEIRS):
            print(contender, flush=True)
            measure(Session(contender, SHAPES[options.shape], Path(folder, contender)), ROWS, options.row_seconds)


if __name__ == "__main__":
    main()
