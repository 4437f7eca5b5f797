"""The rows of work, and the check that a contender really did one."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from .shapes import Shape

METRIC_TOKENS = (5, 6)
N_COMPLETIONS = 4
ZEROED_HEAD = 1
N_PROBES, TOP_K, CLAMP_LEVEL = 8, 64, 100.0
# For vLLM's `SamplingParams`.
GREEDY = {"temperature": 0.0, "ignore_eos": True, "detokenize": False}
# For `kernel_config`. Model Runner V1 would spend minutes compiling samplers that greedy decoding never uses.
NO_WARM_UP = {"enable_jit_warmup": False}


@dataclass(frozen=True)
class Row:
    """Activations are the residual stream after each captured block, at every position, in host memory.

    `extra` is one of:
    - "steer": add `vectors[i]` to prompt i's stream after the captured block, before it is read.
    - "project": remove the direction `vectors[0]` from the stream after every block.
    - "hook": a Python function adds `vectors[0]` to the stream after the captured block.
    - "early exit": blocks above the captured one need not run.
    - "harvest": the same, and the activations go to disk.
    - "patch": the grid of residual-stream patches, layers by positions. It returns that grid.
    - "score": prompts come in equal fours, and then differ in their last `n_scored` tokens, the completions. It returns
      those tokens' log-probabilities.
    - "probes": at the first of four layers, add `vectors[i]` to prompt i's tokens that lie along `direction`. It
      returns each layer's `[prompts, tokens, probe]`.
    - "clamp": at eight layers, hold the stream along `direction` at `CLAMP_LEVEL` or more. It returns the last level.
    - "head": zero `ZEROED_HEAD` at the middle layer. It returns that layer's neurons.
    - "sae": it returns the values and indices of an SAE's strongest features. Blocks above its layer need not run.
    """

    title: str
    n_prompts: int
    length: int
    all_layers: bool = False
    new_tokens: int = 0
    extra: str = ""
    repeats: int = 3
    n_scored: int = 0

    @property
    def n_tokens(self) -> int:
        """Those that count for its speed: the new ones, if it generates."""
        return self.n_prompts * (self.new_tokens or self.length)

    @property
    def is_large(self) -> bool:
        """The harvest, the scores and the row that shows that speed lasts. Peers skip them."""
        return self.n_prompts * self.length > 128 * 512

    @property
    def is_readout(self) -> bool:
        """It returns something other than the stream. Of the peers, only TransformerLens runs one of these, the SAE."""
        return self.extra in ("probes", "clamp", "sae", "head")

    @property
    def exits_early(self) -> bool:
        return self.extra in ("early exit", "harvest", "sae")

    def layers(self, shape: Shape) -> list[int]:
        if self.all_layers:
            return list(range(shape.n_layers))
        if count := {"probes": 4, "clamp": 8}.get(self.extra):
            return list(range(0, shape.n_layers, max(shape.n_layers // count, 1)))
        return [shape.n_layers // 2 - (self.extra in ("early exit", "harvest"))]

    def fresh_prompts(self, shape: Shape) -> torch.Tensor:
        tokens = torch.randint(1, shape.d_vocab, (self.n_prompts, self.length))
        if self.n_scored:
            firsts = torch.arange(self.n_prompts) // N_COMPLETIONS * N_COMPLETIONS
            tokens[:, : -self.n_scored] = tokens[firsts, : -self.n_scored]
        return tokens

    def vectors(self, shape: Shape) -> torch.Tensor:
        """Far longer than the stream, so that their effect is plain to see."""
        return 100 * torch.randn(self.n_prompts, shape.d_model, generator=torch.Generator().manual_seed(0))

    def direction(self, shape: Shape) -> torch.Tensor:
        return torch.nn.functional.normalize(self.vectors(shape)[0], dim=0)

    def probes(self, shape: Shape) -> torch.Tensor:
        return torch.randn(shape.d_model, N_PROBES, generator=torch.Generator().manual_seed(1))


ROWS = {
    "one-layer": Row("128 x 512 tokens, one layer", 128, 512),
    "all-layers": Row("128 x 512 tokens, all layers", 128, 512, all_layers=True),
    "short": Row("one 16-token prompt, all layers", 1, 16, all_layers=True, repeats=21),
    "many-short": Row("1024 x 16 tokens, one layer", 1024, 16),
    "large": Row("1280 x 512 tokens, one layer", 1280, 512, repeats=1),
    "python-hook": Row("one 16-token prompt, one Python hook", 1, 16, extra="hook", repeats=21),
    "decode": Row("decode, batch 1, one layer", 1, 16, new_tokens=128),
    "steer": Row("decode, batch 64, one layer, a vector for each", 64, 16, new_tokens=128, extra="steer", repeats=5),
    "steer-1": Row("decode, batch 1, one layer, steered", 1, 16, new_tokens=128, extra="steer", repeats=5),
    "steer-256": Row(
        "decode, batch 256, one layer, a vector for each", 256, 16, new_tokens=128, extra="steer", repeats=5
    ),
    "head": Row("decode, batch 64, a head zeroed, one layer's neurons", 64, 16, new_tokens=128, extra="head"),
    "project": Row("decode, batch 64, all layers, projected", 64, 16, True, 128, "project"),
    "early-exit": Row("128 x 512 tokens, early exit halfway", 128, 512, extra="early exit"),
    "harvest": Row("1024 x 512 tokens, early exit, to disk", 1024, 512, extra="harvest", repeats=1),
    "patching": Row("patching grid, all layers x 16 positions", 1, 16, extra="patch"),
    "score": Row("score 4 x 16 tokens after each of 512 x 256", 2048, 272, extra="score", repeats=1, n_scored=16),
    "probes": Row("decode, batch 64, 8 probes on 4 layers, a `When` for each", 64, 16, new_tokens=128, extra="probes"),
    "clamp": Row("decode, batch 64, `Clamp` on 8 layers", 64, 16, new_tokens=128, extra="clamp"),
    "sae": Row("128 x 512 tokens, an SAE's top 64 features", 128, 512, extra="sae"),
}


@dataclass
class Work:
    # Timed. It takes `[prompts, length]` ids on the CPU.
    run: Callable[[torch.Tensor], Any]
    # Not timed. From `run`'s result to `[layer][prompt]` tensors of `[tokens, d_model]`; None for stock vLLM.
    activations: Callable[[Any], Sequence[Sequence[torch.Tensor]]] | None
    # A slow contender may take fewer prompts, new tokens or repeats than the row has.
    n_prompts: int | None = None
    new_tokens: int | None = None
    repeats: int | None = None
    # False where one call takes seconds and the earlier rows have warmed everything that it uses.
    warm_up: bool = True


# The `Work` settings of a row that is slow, and of one that is too slow to run twice.
TWICE = {"repeats": 1}
ONCE = {"repeats": 1, "warm_up": False}


def random_sae(shape: Shape, device: str) -> Any:
    """SAELens' own, with 16 features for each dimension: 65,536 on the 8B shape."""
    from sae_lens import StandardSAE, StandardSAEConfig

    return StandardSAE(StandardSAEConfig(shape.d_model, 16 * shape.d_model, dtype=shape.dtype, device=device))


def logit_difference(logits: torch.Tensor) -> torch.Tensor:
    """The patching row's metric, at the last position of one prompt."""
    return logits[0, -1, METRIC_TOKENS[0]] - logits[0, -1, METRIC_TOKENS[1]]


def with_clean_token(tokens: torch.Tensor, position: int) -> list[int]:
    """The patching row's clean prompt is its corrupted one reversed. To patch layer 0 is to swap the token."""
    ids = tokens[0].tolist()
    ids[position] = ids[-1 - position]
    return ids


def check_readout(row: Row, shape: Shape, result: list[torch.Tensor]) -> None:
    assert all(x.is_cpu and x.shape[:2] == (row.n_prompts, row.length + row.new_tokens) for x in result)
    if row.extra == "sae":
        values, indices = result
        assert values.shape[2] == TOP_K and (values > 0).all() and (values.diff() <= 0).all(), (
            "these are no top features"
        )
        assert (indices.sort().values.diff() > 0).all(), "a feature came twice"
    elif row.extra == "head":
        (neurons,) = result
        assert neurons.shape[2] == shape.d_mlp and neurons.isfinite().all() and neurons.any(dim=2).all(), "no neurons"
    elif row.extra == "clamp":
        assert (result[0] > 0.98 * CLAMP_LEVEL).all(), "the stream was not clamped"
    else:
        assert len(result) == len(row.layers(shape)), f"{len(result)} layers came back"
        # The stream is next to nothing beside a vector.
        added = (row.vectors(shape) @ row.probes(shape))[:, None]
        for x in result:
            fired, idle = ((x - each).norm(dim=-1) < 0.1 * added.norm(dim=-1) for each in (added, 0))
            assert (fired | idle).all() and fired.any() and idle.any(), "the vectors were not added at some tokens only"


def check(row: Row, shape: Shape, work: Work, result: Any) -> None:
    if row.extra == "patch":
        assert result.shape == (shape.n_layers, row.length) and result.isfinite().all()
        # A patch at the last position reaches the logits from any layer; one at the first barely does from the top.
        assert (result[:, -1] != result[-1, 0]).float().mean() > 0.5, "the patches changed nothing"
        return
    if row.extra == "score":
        assert result.shape == (row.n_prompts, row.n_scored) and result.is_cpu, result.shape
        # Under random weights a random token is about as likely as any other.
        assert ((result + math.log(shape.d_vocab)).abs() < 5).all(), "these are not log-probabilities"
        return
    # Stock vLLM returns nothing.
    if row.is_readout and result is not None:
        check_readout(row, shape, result)
    if work.activations is None:
        return
    layers, vectors = work.activations(result), row.vectors(shape)
    assert len(layers) == len(row.layers(shape)), f"{len(layers)} layers came back"
    # The last sampled token has a row only in some tools.
    lengths = {row.length + row.new_tokens, row.length + max(row.new_tokens - 1, 0)}
    for prompts in layers:
        assert len(prompts) < 2 or not torch.equal(prompts[0], prompts[-1]), "two prompts share one buffer"
        assert len(prompts) == row.n_prompts, f"{len(prompts)} prompts came back"
        for number, x in enumerate(prompts):
            assert x.device.type == "cpu" and len(x) in lengths and x.shape[1:] == (shape.d_model,), x.shape
            ends = x[[0, -1]].float()
            assert ends.isfinite().all() and (ends.norm(dim=-1) > 0).all(), "a row was never written"
            alignment = torch.cosine_similarity(ends, vectors[number if row.extra == "steer" else 0], eps=1e-30)
            if row.extra in ("steer", "hook"):
                assert (alignment > 0.5).all(), "the vector was not added"
            elif row.extra == "project":
                assert (alignment.abs() < 2e-3).all(), "the direction was not removed"
