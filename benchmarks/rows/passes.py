"""Single passes and generations. Each contender runs them with its own code, and stock vLLM captures nothing."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from typing import Any, Literal, NamedTuple

import torch

from ..shapes import Shape
from . import Check, Work

ZEROED_HEAD = 1
N_PROBES = 8
# For vLLM's `SamplingParams`.
GREEDY = {"temperature": 0.0, "ignore_eos": True, "detokenize": False}
# `[layer][prompt]` tensors of `[tokens, width]`.
Activations = Sequence[Sequence[torch.Tensor]]


class Runner(NamedTuple):
    """How a contender does a pass."""

    # Timed. It takes `[prompts, length]` ids on the CPU.
    run: Callable[[torch.Tensor], Any]
    # Not timed. It takes `run`'s result. Stock vLLM has none.
    activations: Callable[[Any], Activations] | None


@dataclass(frozen=True)
class Pass:
    """It delivers the residual stream after each captured block, at every position, to host memory.

    `extra` is one of:
    - "steer": add `vectors[i]` to prompt i's stream after the captured block, before it is read.
    - "hook": a Python function adds `vectors[0]` there.
    - "probes": at the first of four layers, add `vectors[i]` to prompt i's tokens that lie along `direction`. It
      delivers the values of `probes` in place of the stream.
    - "head": zero `ZEROED_HEAD` at the middle layer. It delivers that layer's neurons.
    """

    title: str
    n_prompts: int
    length: int
    new_tokens: int = 0
    all_layers: bool = False
    extra: Literal["steer", "hook", "probes", "head"] | None = None

    def prepare(self, contender: Any, brief: bool) -> Work | None:
        row = self.shortened() if brief else self
        runner = _runner(contender, row)
        if runner is None:
            return None
        tokens = row.fresh_prompts(contender.shape)
        drafts_before = contender.accepted_drafts() if row._has_drafts(contender) else 0

        def check(result: Any) -> dict[str, float] | None:
            if runner.activations:
                row.check(contender.shape, runner.activations(result))
            if not row._has_drafts(contender):
                return None
            return {"from_drafts": (contender.accepted_drafts() - drafts_before) / (row.n_prompts * row.new_tokens)}

        def work() -> Check:
            return partial(check, runner.run(tokens))

        return work

    def shortened(self) -> "Pass":
        return replace(self, n_prompts=min(self.n_prompts, 3), length=8, new_tokens=min(self.new_tokens, 3))

    def layers(self, shape: Shape) -> list[int]:
        if self.all_layers:
            return list(range(shape.n_layers))
        if self.extra == "probes":
            return list(range(0, shape.n_layers, max(shape.n_layers // 4, 1)))
        return [shape.n_layers // 2]

    def fresh_prompts(self, shape: Shape) -> torch.Tensor:
        return torch.randint(1, shape.d_vocab, (self.n_prompts, self.length))

    def vectors(self, shape: Shape) -> torch.Tensor:
        """Far longer than the stream, so that their effect is plain to see."""
        return 100 * torch.randn(self.n_prompts, shape.d_model, generator=torch.Generator().manual_seed(0))

    def direction(self, shape: Shape) -> torch.Tensor:
        return torch.nn.functional.normalize(self.vectors(shape)[0], dim=0)

    def probes(self, shape: Shape) -> torch.Tensor:
        return torch.randn(shape.d_model, N_PROBES, generator=torch.Generator().manual_seed(1))

    def check(self, shape: Shape, layers: Activations) -> None:
        assert len(layers) == len(self.layers(shape)), f"{len(layers)} layers came back"
        # The last sampled token has a row only in some tools.
        lengths = {self.length + self.new_tokens, self.length + max(self.new_tokens - 1, 0)}
        width = {"probes": N_PROBES, "head": shape.d_mlp}.get(self.extra, shape.d_model)
        for prompts in layers:
            assert len(prompts) == self.n_prompts, f"{len(prompts)} prompts came back"
            assert len(prompts) < 2 or not torch.equal(prompts[0], prompts[-1]), "two prompts share one buffer"
            assert all(x.is_cpu and len(x) in lengths and x.shape[1:] == (width,) for x in prompts), prompts[0].shape
            ends = torch.stack([x[[0, -1]] for x in prompts]).float()
            assert ends.isfinite().all() and ends.any(dim=2).all(), "a row was never written"
            if self.extra in ("steer", "hook"):
                alignment = torch.cosine_similarity(ends, self.vectors(shape)[:, None], dim=2)
                assert (alignment > 0.5).all(), "the vector was not added"
            elif self.extra == "probes":
                self._check_gates(shape, torch.stack(list(prompts)))

    def _check_gates(self, shape: Shape, probed: torch.Tensor) -> None:
        added = (self.vectors(shape) @ self.probes(shape))[:, None]
        # The stream is next to nothing beside a vector.
        near = 0.1 * added.norm(dim=-1)
        fired = (probed - added).norm(dim=-1) < near
        idle = probed.norm(dim=-1) < near
        assert (fired | idle).all() and fired.any() and idle.any(), "the vectors were not added at some tokens only"

    def _has_drafts(self, contender: Any) -> bool:
        return "speculative_config" in contender.shape.options


@lru_cache(maxsize=1)
def _runner(contender: Any, row: Pass) -> Runner | None:
    """What a contender sets up for a row serves all its calls."""
    return contender.runner(row)


ROWS = {
    "one-layer": Pass("128 x 512 tokens, one layer", 128, 512),
    "all-layers": Pass("128 x 512 tokens, all layers", 128, 512, all_layers=True),
    "many-short": Pass("1,024 x 16 tokens, one layer", 1024, 16),
    "short": Pass("1 x 16 tokens, all layers", 1, 16, all_layers=True),
    "python-hook": Pass("1 x 16 tokens, a Python hook", 1, 16, extra="hook"),
    "decode": Pass("One reply, one layer", 1, 16, 128),
    "steer": Pass("64 replies, a vector for each", 64, 16, 128, extra="steer"),
    "steer-256": Pass("256 replies, a vector for each", 256, 16, 128, extra="steer"),
    "probes": Pass("64 replies, 32 probes, a `When` for each", 64, 16, 128, extra="probes"),
    "head": Pass("64 replies, a head zeroed, one layer's neurons", 64, 16, 128, extra="head"),
    "long-reply": Pass("One reply of 512 tokens, all layers", 1, 16, 512, all_layers=True),
    "long-replies": Pass("32 replies of 256 tokens, all layers", 32, 16, 256, all_layers=True),
}
