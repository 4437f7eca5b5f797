"""From the arguments of `forward` and `run_with_cache` to a call, which then blocks or is awaited."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from jaxtyping import Float, Int
from torch import Tensor
from transformer_lens import ActivationCache
from transformer_lens.utilities import SliceInput, lm_cross_entropy_loss

from ..context import BridgeContext, Device
from ..hooks.names import NamesFilter
from ..jobs.call import Call
from ..jobs.extent import Extent, ScoreMask
from ..jobs.readouts import Readouts
from ..text.prompts import Prompts, TemplateKwargs
from .forward import CacheOptions, ForwardPass, ModelOutput

CacheOutput = tuple[ModelOutput, ActivationCache]


def forward_call(
    context: BridgeContext,
    input: Prompts,
    cache: CacheOptions | None,
    /,
    *,
    prepend_bos: bool | None = None,
    padding_side: str | None = None,
    attention_mask: Tensor | None = None,
    stop_at_layer: int | None = None,
    start_at_layer: int | None = None,
    chat_template_kwargs: TemplateKwargs = None,
    **options: Any,
) -> Call[Any]:
    """The named arguments decide which tokens and layers run. `ForwardPass` takes the others."""
    extent = Extent.of(context, input, start_at_layer, stop_at_layer)
    extent, padding_mask = extent.with_mask(attention_mask)
    batch = extent.batch(context, input, prepend_bos, padding_side, padding_mask, chat_template_kwargs)
    return ForwardPass.of(context, batch, extent, cache, **options).call()


def cache_call(
    context: BridgeContext,
    clear: Callable[[], None],
    *,
    input: Prompts,
    return_cache_object: bool,
    remove_batch_dim: bool,
    names_filter: NamesFilter,
    stop_at_layer: int | None,
    start_at_layer: int | None,
    pos_slice: SliceInput,
    incl_bwd: bool,
    reset_hooks_end: bool,
    clear_contexts: bool,
    device: Device,
    readouts: Readouts,
    kwargs: dict[str, Any],
) -> Call[CacheOutput]:
    """The keywords are the parameters of `run_with_cache`. `clear` is what `clear_contexts` asks for."""
    if not reset_hooks_end:
        raise NotImplementedError(
            "To keep caching after this call, use `bridge.record` in place of reset_hooks_end=False."
        )
    cache = CacheOptions(
        names_filter=names_filter,
        pos_slice=pos_slice,
        device=device,
        remove_batch_dim=remove_batch_dim,
        return_cache_object=return_cache_object,
        incl_bwd=incl_bwd,
        readouts=readouts,
    )
    call = forward_call(context, input, cache, stop_at_layer=stop_at_layer, start_at_layer=start_at_layer, **kwargs)
    if clear_contexts:
        return replace(call, on_end=clear)
    return call


def next_token_loss(
    logits: Float[Tensor, "batch pos d_vocab"],
    tokens: Int[Tensor, "batch pos"],
    attention_mask: Tensor | None,
    per_token: bool,
) -> Float[Tensor, "..."]:
    mask = attention_mask
    score_mask = ScoreMask.of(attention_mask)
    if score_mask is not None:
        mask = score_mask.scored(tokens)
    if mask is not None:
        mask = mask.to(logits.device)
    return lm_cross_entropy_loss(logits, tokens.to(logits.device), mask, per_token)
