"""A notebook's single calls. The very same code drives both libraries."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from transformer_lens_vllm import edits

from . import Check
from .calls import GREEDY, BridgeRow, Call, masked_keys

NEW_TOKENS = 32
N_BATCHED = 64


class Hook:
    """A Python hook that zeroes a head of `hook_z`, or adds to the stream, and notes the batches that it saw."""

    def __init__(self) -> None:
        self.seen: list[tuple[int, ...]] = []

    def __call__(self, x: torch.Tensor, hook: Any) -> torch.Tensor:
        self.seen.append(tuple(x.shape[:2]))
        if x.dim() == 3:
            return x + 0.01
        x[:, :, 1] = 0
        return x

    def expect(self, batches: list[tuple[int, ...]]) -> None:
        assert self.seen == batches, f"the hook saw {len(self.seen)} batches, not {len(batches)}: {self.seen[:3]}"


def expect_logits(call: Call, logits: torch.Tensor) -> None:
    call.expect(logits, *call.tokens.shape, call.shape.d_vocab)


def expect_cached(call: Call, cache: Any, kinds: list[str]) -> None:
    batch, pos = call.tokens.shape
    shape = call.shape
    heads = (batch, pos, shape.n_heads, shape.d_model // shape.n_heads)
    sizes = {
        **dict.fromkeys(("attn.hook_q", "attn.hook_z", "attn.hook_z_grad"), heads),
        "attn.hook_pattern": (batch, shape.n_heads, pos, pos),
        "ln2.hook_scale": (batch, pos, 1),
        "mlp.hook_post": (batch, pos, shape.d_mlp),
        "hook_resid_post": (batch, pos, shape.d_model),
    }
    for kind in kinds:
        for name in call.names(kind):
            call.expect(cache[name], *sizes[kind])


def logits(call: Call) -> Check:
    return partial(expect_logits, call, call.model(call.tokens))


def loss(call: Call) -> Check:
    return partial(call.expect, call.model(call.tokens, return_type="loss"))


def whole_cache(call: Call) -> Check:
    _, cache = call.model.run_with_cache(call.tokens)
    kinds = ["attn.hook_q", "attn.hook_pattern", "attn.hook_z", "ln2.hook_scale", "mlp.hook_post", "hook_resid_post"]
    return partial(expect_cached, call, cache, kinds)


def patterns(call: Call) -> Check:
    names = call.names("attn.hook_pattern")
    _, cache = call.model.run_with_cache(call.tokens, names_filter=names)

    def check() -> None:
        expect_cached(call, cache, ["attn.hook_pattern"])
        for name in names:
            assert (cache[name].float().sum(dim=-1) - 1).abs().max() < 0.02, "a pattern's row does not sum to 1"

    return check


def zero_head(call: Call) -> Check:
    hook = Hook()
    output = call.model.run_with_hooks(call.tokens, fwd_hooks=[(call.middle("attn.hook_z"), hook)])

    def check() -> None:
        expect_logits(call, output)
        hook.expect([tuple(call.tokens.shape)])

    return check


def hooks_on_scores(call: Call) -> list[tuple[str, Any]]:
    keys = masked_keys(call.tokens.shape[1])

    def mask(scores: torch.Tensor, hook: Any) -> torch.Tensor:
        # A step of decoding has one query, which is a later one.
        first = keys.stop if scores.shape[2] > 1 else 0
        scores[:, :, first:, keys] = -torch.inf
        return scores

    return [(name, mask) for name in call.names("attn.hook_attn_scores")]


def mask_scores(work: Callable[[Call], Check], call: Call) -> Check:
    hooks = hooks_on_scores(call)
    with call.model.hooks(fwd_hooks=hooks):
        check_output = work(call)

    def check() -> None:
        check_output()
        call.expect_hidden(hooks, masked_keys(call.tokens.shape[1]), [True])

    return check


def generate(call: Call, hooked_kind: str | None = None) -> Check:
    hooks = {name: Hook() for name in call.names(hooked_kind)} if hooked_kind else {}
    n_new = call.steps(NEW_TOKENS)
    with call.model.hooks(fwd_hooks=list(hooks.items())):
        output = call.model.generate(call.tokens, n_new, **GREEDY)

    def check() -> None:
        batch, pos = call.tokens.shape
        call.expect(output, batch, pos + n_new)
        assert torch.equal(output[:, :pos], call.tokens), "the output does not start with the prompt"
        for hook in hooks.values():
            hook.expect([(batch, pos)] + [(batch, 1)] * (n_new - 1))

    return check


def gradients(call: Call) -> Check:
    _, cache = call.with_gradients(call.tokens, call.names("attn.hook_z"))
    return partial(expect_cached, call, cache, ["attn.hook_z", "attn.hook_z_grad"])


@torch.enable_grad()
def batched_backward(call: Call) -> Check:
    vector = torch.zeros(call.shape.d_model, device=call.tokens.device, requires_grad=True)
    hooks = [("blocks.0.hook_resid_pre", edits.Add(vector))]
    chosen = call.model.run_with_hooks(call.tokens, fwd_hooks=hooks)[0, -1, :N_BATCHED]
    (rows,) = torch.autograd.grad(chosen, vector, torch.eye(N_BATCHED).to(chosen), is_grads_batched=True)

    @torch.enable_grad()
    def check() -> None:
        call.expect(rows, N_BATCHED, call.shape.d_model)
        last = call.model.run_with_hooks(call.tokens, fwd_hooks=hooks)[0, -1, N_BATCHED - 1]
        (alone,) = torch.autograd.grad(last, vector)
        assert (rows[-1] - alone).norm() < 0.2 * alone.norm(), "the last row is not its logit's gradient"

    return check


def edit_weights(call: Call) -> Check:
    direction = torch.randn(call.shape.d_model, device=call.tokens.device)
    direction = (direction / direction.norm()).to(call.model.cfg.dtype)
    for block in call.model.blocks:
        for weight in (block.attn.W_O, block.mlp.W_out):
            weight.data -= (weight @ direction)[..., None] * direction
    name = call.middle("hook_mlp_out")
    _, cache = call.model.run_with_cache(call.tokens, names_filter=name)

    def check() -> None:
        written = cache[name].float()
        # A direction that is left alone has a whole root mean square.
        left = (written @ direction.float()).square().mean().sqrt()
        assert left < 0.2 * written.square().mean().sqrt(), "the MLP still writes the direction"

    return check


ROWS = {
    "logits-small": BridgeRow("Logits, 8 x 15", 8, 15, logits),
    "logits": BridgeRow("Logits, 32 x 128", 32, 128, logits),
    "loss": BridgeRow("The loss, 32 x 512", 32, 512, loss),
    "cache-small": BridgeRow("A cache of every hook, 1 x 16", 1, 16, whole_cache),
    "cache": BridgeRow("A cache of every hook, 32 x 32", 32, 32, whole_cache),
    "patterns": BridgeRow("Every attention pattern, 128 x 32", 128, 32, patterns),
    "zero-head": BridgeRow("A Python hook zeroes a head, 8 x 15", 8, 15, zero_head),
    "scores": BridgeRow("Python hooks on all attention scores, 8 x 32", 8, 32, partial(mask_scores, loss)),
    "generate": BridgeRow("32 new tokens, 1 x 16", 1, 16, generate),
    "generate-stream": BridgeRow(
        "32 new tokens, Python hooks on every layer's stream, 8 x 16",
        8,
        16,
        partial(generate, hooked_kind="hook_resid_post"),
    ),
    "generate-scores": BridgeRow(
        "32 new tokens, Python hooks on all attention scores, 8 x 256", 8, 256, partial(mask_scores, generate)
    ),
    "gradients": BridgeRow("Every head's output with its gradient, 8 x 512", 8, 512, gradients),
    "batched": BridgeRow(f"{N_BATCHED} batched backward passes, 1 x 32", 1, 32, batched_backward),
    # Last, since it leaves the weights edited.
    "edit-weights": BridgeRow("An edit of every `W_O` and `W_out`, and one call", 8, 15, edit_weights),
}
