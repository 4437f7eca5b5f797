"""A notebook's daily work. The same code drives both libraries, and gives back the check that the work was done."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import pandas
import torch

from transformer_lens_vllm import edits

from ..shapes import SHAPES as SIZED_SHAPES
from ..shapes import GPT2Shape, Shape
from ..work import METRIC_TOKENS

OURS, THEIRS = "ours", "transformer_lens_hf"
_FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
SHAPES = {
    "gpt2": GPT2Shape(12, 768, 3072, 12, d_vocab=50257, dtype="float32"),
    "8b": replace(SIZED_SHAPES["8b"], kv_cache_bytes=None),
    "8b-fp8": replace(SIZED_SHAPES["8b"], kv_cache_bytes=None, family={"quantization_config": _FP8}),
    "qwen3-moe": replace(SIZED_SHAPES["qwen3-moe"], kv_cache_bytes=None),
    "tiny": GPT2Shape(2, 128, 256, 4, d_vocab=512, dtype="float32"),
}
NEW_TOKENS, WARM_UP_TOKENS = 32, 3
N_BATCHED = 64
Check = Callable[[], None]


@dataclass
class Call:
    """One run of a row."""

    model: Any
    shape: Shape
    tokens: torch.Tensor
    is_ours: bool
    # Generation and the grid repeat one step many times, so a few of those warm them up.
    warm_up: bool = False

    def names(self, kind: str) -> list[str]:
        return [f"blocks.{layer}.{kind}" for layer in range(self.shape.n_layers)]

    def middle(self, kind: str) -> str:
        return self.names(kind)[self.shape.n_layers // 2]

    def expect(self, x: torch.Tensor, *size: int) -> None:
        assert x.shape == size, f"the shape is {tuple(x.shape)}, not {size}"
        assert x.device == self.tokens.device, f"the result is on {x.device}"
        assert x.isfinite().all(), "a value is not finite"
        assert (x.flatten(1).any(dim=1) if x.dim() > 1 else x).all(), "a row is all zeros"

    def expect_output(self, output: torch.Tensor | None, return_type: str | None) -> None:
        if return_type is None:
            assert output is None, "there is an output"
        else:
            self.expect(output, *((*self.tokens.shape, self.shape.d_vocab) if return_type == "logits" else ()))

    def expect_cached(self, cache: Any, *kinds: str) -> None:
        (batch, pos), shape = self.tokens.shape, self.shape
        heads = (batch, pos, shape.n_heads, shape.d_model // shape.n_heads)
        sizes = {
            **dict.fromkeys(("attn.hook_q", "attn.hook_z", "attn.hook_z_grad"), heads),
            "attn.hook_pattern": (batch, shape.n_heads, pos, pos),
            "ln2.hook_scale": (batch, pos, 1),
            "mlp.hook_post": (batch, pos, shape.d_mlp),
            "hook_resid_post": (batch, pos, shape.d_model),
        }
        for kind in kinds:
            for name in self.names(kind):
                self.expect(cache[name], *sizes[kind])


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


def forward(return_type: str, call: Call) -> Check:
    return partial(call.expect_output, call.model(call.tokens, return_type=return_type), return_type)


def whole_cache(call: Call) -> Check:
    logits, cache = call.model.run_with_cache(call.tokens)

    def check() -> None:
        call.expect_output(logits, "logits")
        call.expect_cached(cache, "attn.hook_q", "attn.hook_pattern", "attn.hook_z")
        call.expect_cached(cache, "ln2.hook_scale", "mlp.hook_post", "hook_resid_post")

    return check


def patterns(call: Call) -> Check:
    logits, cache = call.model.run_with_cache(call.tokens, names_filter=lambda name: name.endswith("hook_pattern"))

    def check() -> None:
        call.expect_output(logits, "logits")
        call.expect_cached(cache, "attn.hook_pattern")
        for name in call.names("attn.hook_pattern"):
            assert (cache[name].float().sum(dim=-1) - 1).abs().max() < 0.02, "a pattern's row does not sum to 1"

    return check


def last_token(call: Call) -> Check:
    name, stop = call.middle("hook_resid_post"), call.shape.n_layers // 2 + 1
    _, cache = call.model.run_with_cache(call.tokens, names_filter=name, pos_slice=-1, stop_at_layer=stop)
    return partial(call.expect, cache[name], len(call.tokens), 1, call.shape.d_model)


def hooked(kind: str, return_type: str | None, call: Call) -> Check:
    hook = Hook()
    output = call.model.run_with_hooks(call.tokens, fwd_hooks=[(call.middle(kind), hook)], return_type=return_type)

    def check() -> None:
        call.expect_output(output, return_type)
        hook.expect([tuple(call.tokens.shape)])

    return check


def generate(sites: Callable[[Call], list[str]], call: Call) -> Check:
    hooks, n_new = {name: Hook() for name in sites(call)}, WARM_UP_TOKENS if call.warm_up else NEW_TOKENS
    with call.model.hooks(fwd_hooks=list(hooks.items())):
        output = call.model.generate(call.tokens, n_new, do_sample=False, stop_at_eos=False, verbose=False)

    def check() -> None:
        batch, pos = call.tokens.shape
        call.expect(output, batch, pos + n_new)
        assert torch.equal(output[:, :pos], call.tokens), "the output does not start with the prompt"
        for hook in hooks.values():
            hook.expect([(batch, pos)] + [(batch, 1)] * (n_new - 1))

    return check


def head_grid(call: Call) -> Check:
    if call.is_ours:
        from transformer_lens_vllm import patching
    else:
        from transformer_lens import patching

    def metric(logits: torch.Tensor) -> torch.Tensor:
        first, second = METRIC_TOKENS
        return (logits[:, -1, first].float() - logits[:, -1, second].float()).mean()

    few = pandas.DataFrame({"layer": 0, "head": range(call.shape.n_heads)})
    cells = {"index_axis_names": None, "index_df": few} if call.warm_up else {}
    _, clean = call.model.run_with_cache(call.tokens.flip(1), names_filter=lambda name: name.endswith("hook_z"))
    # With random weights a head writes so little that bfloat16 would round its patch away.
    clean.cache_dict = {name: 1000 * z for name, z in clean.items()}
    grid = patching.get_act_patch_attn_head_out_all_pos(call.model, call.tokens, clean, metric, **cells)

    def check() -> None:
        call.expect(grid, call.shape.n_layers, call.shape.n_heads)
        assert len(grid.unique()) > 1, "the patches changed nothing"

    return check


def gradients(call: Call) -> Check:
    # With its weights frozen, TransformerLens has a graph only if an activation starts one.
    start = [] if call.is_ours else [("hook_embed", lambda x, hook: x.detach().requires_grad_())]
    with call.model.hooks(fwd_hooks=start):
        loss, cache = call.model.run_with_cache(
            call.tokens, return_type="loss", incl_bwd=True, names_filter=lambda name: name.endswith("hook_z")
        )

    def check() -> None:
        call.expect_output(loss, "loss")
        call.expect_cached(cache, "attn.hook_z", "attn.hook_z_grad")

    return check


def learn_vector(call: Call) -> Check:
    vector = torch.zeros(call.shape.d_model, device=call.tokens.device, requires_grad=True)
    optimizer = torch.optim.SGD([vector], lr=1.0)
    hooks = [(call.middle("hook_resid_pre"), edits.Add(vector))]
    call.model.run_with_hooks(call.tokens, fwd_hooks=hooks, return_type="loss").backward()
    optimizer.step()
    return partial(call.expect, vector[None], 1, call.shape.d_model)


def batched_backward(call: Call) -> Check:
    vector = torch.zeros(call.shape.d_model, device=call.tokens.device, requires_grad=True)
    hooks = [("blocks.0.hook_resid_pre", edits.Add(vector))]
    logits = call.model.run_with_hooks(call.tokens, fwd_hooks=hooks)[0, -1, :N_BATCHED]
    picks = torch.eye(N_BATCHED).to(logits)
    (rows,) = torch.autograd.grad(logits, vector, picks, is_grads_batched=True)

    def check() -> None:
        call.expect(rows, N_BATCHED, call.shape.d_model)
        last = call.model.run_with_hooks(call.tokens, fwd_hooks=hooks)[0, -1, N_BATCHED - 1]
        (alone,) = torch.autograd.grad(last, vector)
        assert (rows[-1] - alone).norm() < 0.2 * alone.norm(), "the last row is not its logit's gradient"

    return check


def first_edit(call: Call) -> Check:
    direction = torch.randn(call.shape.d_model, device=call.tokens.device)
    direction = (direction / direction.norm()).to(call.model.cfg.dtype)
    for block in call.model.blocks:
        for weight in (block.attn.W_O, block.mlp.W_out):
            weight.data -= (weight @ direction)[..., None] * direction
    name = call.middle("hook_mlp_out")
    logits, cache = call.model.run_with_cache(call.tokens, names_filter=name)

    def check() -> None:
        call.expect_output(logits, "logits")
        written = cache[name].float()
        # A direction that is left alone has a whole root mean square.
        left = (written @ direction.float()).square().mean().sqrt()
        assert left < 0.2 * written.square().mean().sqrt(), "the MLP still writes the direction"

    return check


@dataclass(frozen=True)
class Row:
    """One line of the table."""

    title: str
    n_prompts: int
    length: int
    work: Callable[[Call], Check]
    # The shapes on which TransformerLens is not measured.
    ours_alone: tuple[str, ...] = ()
    within_80_gb: bool = False
    # Whether only its first call counts.
    once: bool = False

    @property
    def has_gradients(self) -> bool:
        return self.work in (gradients, learn_vector, batched_backward)

    def is_for(self, contender: str, shape_name: str) -> bool:
        # These shapes are here for their gradients.
        if shape_name in ("8b-fp8", "qwen3-moe") and not self.has_gradients:
            return False
        return contender == OURS or shape_name not in (*self.ours_alone, "8b-fp8")


ROWS = {
    "logits-small": Row("Logits, 8 x 15", 8, 15, partial(forward, "logits")),
    "logits": Row("Logits, 32 x 128", 32, 128, partial(forward, "logits")),
    "loss": Row("Loss, 32 x 512", 32, 512, partial(forward, "loss")),
    "cache-small": Row("Unfiltered cache, 1 x 16", 1, 16, whole_cache),
    "cache": Row("Unfiltered cache, 32 x 32", 32, 32, whole_cache),
    "patterns": Row("Every pattern, 128 x 32", 128, 32, patterns),
    "patterns-long": Row("Every pattern, 1 x 1024", 1, 1024, patterns),
    "last-token": Row("Last token at the middle layer, 2048 x 16, with `stop_at_layer`", 2048, 16, last_token),
    "hook-head": Row("A Python hook zeroes a head's `hook_z`, 8 x 15", 8, 15, partial(hooked, "attn.hook_z", "logits")),
    "hook-loss": Row("A Python hook on the stream, loss, 64 x 128", 64, 128, partial(hooked, "hook_resid_pre", "loss")),
    "hook-large": Row("The same with no output, 256 x 128", 256, 128, partial(hooked, "hook_resid_pre", None)),
    "generate": Row("32 new tokens, one prompt", 1, 16, partial(generate, lambda call: [])),
    "generate-layers": Row(
        "32 new tokens, 8 prompts, a Python hook on every layer",
        8,
        16,
        partial(generate, lambda call: call.names("hook_resid_post")),
    ),
    "generate-head": Row(
        "32 new tokens, 8 prompts, a Python hook on one `hook_z`",
        8,
        16,
        partial(generate, lambda call: [call.middle("attn.hook_z")]),
    ),
    "grid": Row("The grid of all heads, 8 x 15", 8, 15, head_grid, ours_alone=("8b",)),
    "grad-small": Row("Every `hook_z` with its gradient, 32 x 16", 32, 16, gradients),
    "grad": Row("The same, 8 x 512", 8, 512, gradients),
    "grad-large": Row("The same, 64 x 512, within 80 GB", 64, 512, gradients, tuple(SHAPES), within_80_gb=True),
    "vector": Row("A step of learning a vector at the middle layer, 8 x 64", 8, 64, learn_vector),
    "batched": Row(f"{N_BATCHED} batched backward passes, 1 x 32", 1, 32, batched_backward),
    # Last, since it leaves the weights edited.
    "first-edit": Row("The first edit of every `W_O` and `W_out`, and one call", 8, 15, first_edit, once=True),
}
