"""Calling a block, an attention layer or an MLP by itself: a pass over one block, with that module's input set."""

from typing import Any

from torch import Tensor

from ...protocol.sites import block_site
from ..context import BridgeContext
from ..jobs.extent import Extent, checked_vectors
from .passes import CacheOptions, ForwardPass


def run_block(context: BridgeContext, path: str, x: Tensor, **options: Any) -> Tensor:
    layer = int(path.split(".")[1])
    whole = Extent.of(context, x, layer, layer + 1)
    extent = Extent(layer, layer + 1, whole.inputs, (f"{path}.",), whole.output_site())
    return _run(context, extent, None, **options).reshape(x.shape)


def run_attention(context: BridgeContext, path: str, x: Tensor, **options: Any) -> tuple[Tensor, Tensor | None]:
    extent, scale = _branch(context, path, x, ("ln1",), "hook_resid_pre", "ln1_post", "hook_attn_out")
    pattern = f"{path}.hook_pattern"
    if pattern not in context.info.sites:
        return _run(context, extent, None, **options).reshape(x.shape) / scale, None
    output, cache = _run(context, extent, CacheOptions(pattern), **options)
    return output.reshape(x.shape) / scale, cache[pattern]


def run_mlp(context: BridgeContext, path: str, x: Tensor, **options: Any) -> Tensor:
    conventions = context.info.overlay.conventions
    if conventions.scales_stream and f"{path}.hook_router_logits" in context.info.sites:
        raise NotImplementedError("This model's experts read the stream beside its MLP. Call the whole block.")
    # An MLP reads one token at a time, so a row may be a prompt of its own, and no context limit applies.
    is_batch = not isinstance(x, Tensor) or (x.dim() == 3 and x.shape[1] <= context.cfg.n_ctx)
    norms = ("ln2", "ln1") if conventions.residual == "parallel" else ("ln2",)
    vectors = x if is_batch else x.reshape(-1, 1, x.shape[-1])
    extent, scale = _branch(context, path, vectors, norms, "hook_resid_mid", "ln2_post", "hook_mlp_out")
    return _run(context, extent, None, **options).reshape(x.shape) / scale


def _branch(
    context: BridgeContext, path: str, x: Tensor, norms: tuple[str, ...], stream: str, post_norm: str, added: str
) -> tuple[Extent, float]:
    """The pass, and the factor that the model puts on this module's output before the site that shows it."""
    layer = int(path.split(".")[1])
    info = context.info
    problem = info.overlay.why_incomplete()
    if problem:
        raise NotImplementedError(f"{path} cannot be called alone, since {problem}. Call the whole block.")
    sources = [] if info.overlay.conventions.residual == "post_ln" else [f"{norm}.hook_out" for norm in norms]
    candidates = [block_site(layer, role) for role in (*sources, stream)]
    source = next(site for site in candidates if site in info.sites)
    inputs = {source: checked_vectors(context, x)}
    added = block_site(layer, added)
    before_norm = block_site(layer, f"{post_norm}.hook_in")
    if before_norm in info.sites:
        return Extent(layer, layer + 1, inputs, (f"{path}.", before_norm), before_norm), 1.0
    return Extent(layer, layer + 1, inputs, (f"{path}.", added), added), info.branch_scale


def _run(
    context: BridgeContext,
    extent: Extent,
    cache: CacheOptions | None,
    attention_mask: Any = None,
    position_ids: Any = None,
    lora: Any = None,
) -> Any:
    extent, mask = extent.with_mask(attention_mask)
    batch = extent.batch(context, None, None, None, mask)
    return ForwardPass.of(context, batch, extent, cache, position_ids=position_ids, lora=lora).call().run()
