"""Rows that are written in TransformerLens' interface, so that they run on any bridge."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from transformer_lens_vllm import VLLMBridge

from ..shapes import Shape
from . import Check, Work

# For `generate`.
GREEDY = {"do_sample": False, "stop_at_eos": False, "verbose": False}


@dataclass
class Call:
    """One run of a row."""

    model: Any
    shape: Shape
    tokens: torch.Tensor
    brief: bool

    @property
    def is_ours(self) -> bool:
        return isinstance(self.model, VLLMBridge)

    def steps(self, count: int) -> int:
        """How often a loop goes round."""
        return 3 if self.brief else count

    def names(self, kind: str) -> list[str]:
        return [f"blocks.{layer}.{kind}" for layer in range(self.shape.n_layers)]

    def middle(self, kind: str) -> str:
        return self.names(kind)[self.shape.n_layers // 2]

    def with_gradients(self, tokens: torch.Tensor, names: list[str]) -> tuple[torch.Tensor, Any]:
        """The loss, and a cache of these hooks with its gradients."""
        # With its weights frozen, TransformerLens has a graph only if an activation starts one.
        start = [] if self.is_ours else [("hook_embed", lambda x, hook: x.detach().requires_grad_())]
        with torch.enable_grad(), self.model.hooks(fwd_hooks=start):
            return self.model.run_with_cache(tokens, return_type="loss", incl_bwd=True, names_filter=names)

    def expect(self, x: torch.Tensor, *size: int) -> None:
        assert x.shape == size, f"the shape is {tuple(x.shape)}, not {size}"
        assert x.device == self.tokens.device, f"the result is on {x.device}"
        assert x.isfinite().all(), "a value is not finite"
        assert (x.flatten(1).any(dim=1) if x.dim() > 1 else x).all(), "a row is all zeros"

    def expect_hidden(self, hooks: list[tuple[str, Any]], keys: slice, hidden: list[bool]) -> None:
        """Huge values at these keys of the middle layer must reach later queries in the prompts that hide none."""
        reached = []

        def poison(v: torch.Tensor, hook: Any) -> torch.Tensor:
            v[:, keys] = 1e9
            return v

        def look(z: torch.Tensor, hook: Any) -> None:
            reached.extend((z[:, keys.stop :].flatten(1).abs().amax(dim=1) > 1e4).tolist())

        own = [(self.middle("attn.hook_v"), poison), (self.middle("attn.hook_z"), look)]
        self.model.run_with_hooks(self.tokens[:1].expand(len(hidden), -1), fwd_hooks=[*hooks, *own], return_type=None)
        assert reached == [not each for each in hidden], f"the masked keys reached these prompts: {reached}"


@dataclass(frozen=True)
class BridgeRow:
    """`work` does a call, and gives its check. Results stay on the bridge's device."""

    title: str
    n_prompts: int
    length: int
    work: Callable[[Call], Check]

    def prepare(self, contender: Any, brief: bool) -> Work:
        size = (min(self.n_prompts, 4), 8) if brief else (self.n_prompts, self.length)
        tokens = torch.randint(1, contender.shape.d_vocab, size).to(contender.bridge.cfg.device)
        return partial(self.work, Call(contender.bridge, contender.shape, tokens, brief))


def masked_keys(length: int) -> slice:
    """Those that a knockout hides from all later queries: a quarter of the prompt."""
    return slice(1, 1 + length // 4)
