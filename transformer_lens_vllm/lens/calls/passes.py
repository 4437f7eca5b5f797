"""A forward pass: from its arguments to a job, and from the job's result to what the user gets."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto
from functools import partial
from typing import Any, Self

import torch
from jaxtyping import Float
from torch import Tensor
from transformer_lens import ActivationCache
from transformer_lens.utilities import SliceInput, lm_cross_entropy_loss

from ..._utils.checks import token_ids
from ...edits import Edit, PerPrompt
from ...protocol.backend import JobResult
from ...protocol.images import PROCESSOR_KEYS
from ...protocol.pooling import PoolKind, RunningPool, check_pool
from ...protocol.sites import LOGITS
from ...protocol.spec import Capture
from ...protocol.validation import raise_first
from ...spans.kinds import Span, as_span, is_mask
from ..adapters import Lora
from ..context import BridgeContext, Device
from ..hooks.backward import GradientCallback, run_backward_hook, with_backward_hooks
from ..hooks.frozen import EditCopier
from ..hooks.names import GRADIENT, Activations, NamesFilter, usable_sites
from ..hooks.padded_rows import PaddedRows
from ..hooks.python_hooks import run_hook
from ..hooks.registry import AttachedHook, HookList
from ..interface.refusals import refuse_keyword
from ..jobs.builder import JobBuilder
from ..jobs.call import Call
from ..jobs.captures import NamedCapture, OwnCapture, Selection
from ..jobs.extent import Extent, position_rows
from ..jobs.pooling import from_totals, poolable_readouts, poolable_sites, ranks_can_pool
from ..jobs.readouts import Readouts, bind_readouts
from ..saes.attached import AttachedSAE
from ..text.codec import Batch
from ..text.prompts import Prompts, TemplateKwargs

# The logits, the loss, both or nothing; with `stop_at_layer`, the residual stream.
ModelOutput = Float[Tensor, "..."] | tuple[Float[Tensor, "batch pos d_vocab"], Float[Tensor, "..."]] | None
CacheOutput = tuple[ModelOutput, ActivationCache]
# An entry for each prompt, a span, or a boolean mask.
OutputPositions = Sequence[int | Sequence[int]] | Span | Tensor | None
_RETURN_TYPES = ("logits", "loss", "both", None)


class _Output(Enum):
    """What the backend is asked for, to make the call's output from."""

    NOTHING = auto()
    STREAM = auto()
    LOSSES = auto()
    LOGITS = auto()


@dataclass(frozen=True)
class CacheOptions:
    """The arguments that `run_with_cache` has and `forward` has not."""

    names_filter: NamesFilter = None
    pos_slice: SliceInput | Span = None
    device: Device = None
    remove_batch_dim: bool = False
    return_cache_object: bool = True
    incl_bwd: bool = False
    readouts: Readouts = None
    pool: PoolKind | None = None


class ForwardPass:
    """Checks the arguments of one pass, and makes its output and its cache from the job's result."""

    @classmethod
    def of(
        cls,
        context: BridgeContext,
        batch: Batch,
        extent: Extent,
        cache: CacheOptions | None,
        /,
        fwd_hooks: HookList = (),
        bwd_hooks: HookList = (),
        **options: Any,
    ) -> Self:
        """With the hooks that are attached now, and in grad mode with gradients if anything calls for them."""
        in_grad_mode = torch.is_grad_enabled()
        hooks = context.hooks.snapshot(fwd_hooks, in_grad_mode)
        backward = context.hooks.backward_hooks(bwd_hooks)
        return cls(context, batch, hooks, cache, extent, backward if in_grad_mode else None, **options)

    def __init__(
        self,
        context: BridgeContext,
        batch: Batch,
        hooks: list[AttachedHook],
        cache: CacheOptions | None,
        extent: Extent = Extent(),  # noqa: B008
        backward_hooks: list[AttachedHook] | None = None,
        /,
        *,
        return_type: str | None = "logits",
        loss_per_token: bool = False,
        positions: OutputPositions = None,
        logit_tokens: Sequence[int] | None = None,
        position_ids: Any = None,
        lora: Lora = None,
        **unsupported: Any,
    ) -> None:
        """`backward_hooks` is None for a pass that can have no gradients."""
        for name, value in unsupported.items():
            refuse_keyword(name, value)
        self._allows_gradients = backward_hooks is not None
        self.builder = JobBuilder(context, batch, allows_gradients=self._allows_gradients)
        self._context = context
        self._batch = batch
        self._extent = extent
        self._return_type = return_type
        self._loss_per_token = loss_per_token
        self._options = cache
        self._lora = lora
        self._position_ids = None
        if position_ids is not None:
            self._position_ids = position_rows(context, batch, position_ids)
        self._logit_tokens = None
        if logit_tokens is not None:
            self._logit_tokens = token_ids("logit_tokens", logit_tokens, context.cfg.d_vocab)
        hooks = self._reached(hooks)
        self._hooks = [hook for hook in hooks if hook.site != LOGITS]
        self._logit_hooks = [hook for hook in hooks if hook.site == LOGITS]
        self._backward_hooks = self._reached(backward_hooks or [])
        self._readouts = []
        if cache and cache.readouts is not None:
            self._readouts = bind_readouts(context, cache.readouts)
        self._cached_sites = self._select(cache, positions) if cache else {}
        self._pool = cache.pool if cache else None
        if cache and cache.pool is not None:
            check_pool(cache.pool)
            self._cached_sites = poolable_sites(context, self._cached_sites, cache.names_filter, cache.pool)
            self._readouts = poolable_readouts(self._readouts, cache.pool)
        self._check_combination(positions)
        self._chosen = self._choose(positions)
        self._output = self._choose_output()
        # Where the output is all of the logits, a cache shares them.
        self._shares_logits = self._output is _Output.LOGITS and self._logit_tokens is None
        # `fill_builder` sets these.
        self._output_number: int | None = None
        self._cached: NamedCapture | None = None
        self._gradients: OwnCapture | None = None
        self._gradient_sites: dict[str, str] = {}
        self._backward_at_logits: list[GradientCallback] = []

    def call(self) -> Call[Any]:
        self.fill_builder()
        return self.builder.build(self.finish, first_layer=self._extent.start or 0, position_ids=self._position_ids)

    def fill_builder(self) -> None:
        """Give the builder this pass's captures and writes."""
        builder = self.builder
        backward = self._backward_callbacks()
        if self._output is not _Output.NOTHING:
            self._output_number = builder.add_output(self._output_capture())
        if self._options is not None:
            self._cached = self._add_cache(self._options)
            if self._options.incl_bwd:
                self._keep_gradients(self._cached, backward)
        builder.add_recorders(with_logits=not self._logit_hooks)
        # The logits are made after the job, and their hooks run then.
        self._backward_at_logits = backward.pop(LOGITS, [])
        inputs = self._extent.edits(self._context, self._batch)
        if inputs:
            copier = EditCopier(self._allows_gradients)
            inputs = {site: copier.hook(edit) for site, edit in inputs.items()}
        builder.add_writes(self._hooks, self._lora, inputs=inputs, backward=backward)

    def finish(self, result: JobResult) -> ModelOutput | tuple[ModelOutput, ActivationCache]:
        with torch.set_grad_enabled(self._allows_gradients):
            output, uncapped = self._finish_output(result)
            self.builder.deliver_recordings(result, uncapped if self._logit_hooks else None)
            if self._cached is None or self._options is None:
                return output
            entries = self._cached_tensors(self._cached, result, uncapped if self._shares_logits else None)
        entries |= self._gradients_of(output)
        return output, self._cache(self._options, self._cached, entries)

    def _choose(self, positions: Any) -> Selection:
        if positions is None:
            return Selection.whole(self._batch.padding)
        if isinstance(positions, Span | str) or is_mask(positions):
            return self.builder.selection(as_span(positions))
        return Selection.per_prompt(self._batch, positions)

    def _add_cache(self, options: CacheOptions) -> NamedCapture:
        selection = self._chosen
        if options.pos_slice is not None:
            selection = self.builder.selection(options.pos_slice)
        device = self._context.device(options.device)
        like = self._pooled(selection, options.pool, device) if options.pool else selection.capture(device)
        return self.builder.add_named(
            self._cached_sites, self._readouts, like, with_logits=not self._shares_logits, is_cache=True
        )

    def _pooled(self, selection: Selection, kind: PoolKind, device: torch.device) -> Capture:
        """If they can, the ranks keep totals. Else the chosen rows are kept, and reduced at the end."""
        capture = selection.pooled(kind, device)
        needs_rows = kind == "last" or self.builder.attaches_cache or self._batch.gapped_mask is not None
        if needs_rows or not ranks_can_pool(self._cached_sites, self._readouts, kind):
            return capture
        return Capture([], capture.positions, None, capture.device, running=RunningPool(kind))

    def _keep_gradients(self, cached: NamedCapture, backward: dict[str, list[GradientCallback]]) -> None:
        """For `incl_bwd`: at the cache's hooks and positions, after the user's backward hooks."""
        names = self._context.names.with_gradients(self._cached_sites)
        self._gradient_sites = {name + GRADIENT: cached.sites[name] for name in names}
        self._gradients = OwnCapture(cached.capture, self._batch)
        for site in dict.fromkeys(self._gradient_sites.values()):
            backward.setdefault(site, []).append(partial(self._gradients.take_gradient, site))

    def _gradients_of(self, loss: Any) -> dict[str, Tensor]:
        """Run the backward pass, if any. A hook that it does not reach, because a later one detached, has no entry."""
        if self._gradients is None:
            return {}
        loss.backward()
        kept = self._gradients.hand_over()
        return {name: kept[site] for name, site in self._gradient_sites.items() if site in kept}

    def _backward_callbacks(self) -> dict[str, list[GradientCallback]]:
        callbacks: dict[str, list[GradientCallback]] = {}
        layout = PaddedRows.of(self._batch, self._context.device()) if self._backward_hooks else None
        for hook in self._backward_hooks:
            site = self._context.actual_site(hook.site)
            callbacks.setdefault(site, []).append(partial(run_backward_hook, hook, None if site == LOGITS else layout))
        return callbacks

    def _choose_output(self) -> _Output:
        if self._needs_all_logits():
            return _Output.LOGITS
        if self._return_type is None:
            return _Output.NOTHING
        if self._extent.output_site():
            return _Output.STREAM
        return _Output.LOSSES if self._return_type == "loss" else _Output.LOGITS

    def _needs_all_logits(self) -> bool:
        """Whether a hook is to see them, or a gradient to pass through those of the cache."""
        has_gradients = self._options is not None and (self._options.incl_bwd or self.builder.attaches_cache)
        is_cached = has_gradients and LOGITS in self._cached_sites.values() and self._return_type == "loss"
        return is_cached or self._has_logit_hooks()

    def _has_logit_hooks(self) -> bool:
        return bool(self._logit_hooks) or any(hook.site == LOGITS for hook in self._backward_hooks)

    def _output_capture(self) -> Capture:
        return Capture(
            [self._extent.output_site() or LOGITS],
            self._chosen.positions,
            self._chosen.padding,
            self._context.info.device,
            reduction="loss" if self._output is _Output.LOSSES else None,
            logit_tokens=self._logit_tokens,
        )

    def _finish_output(self, result: JobResult) -> tuple[ModelOutput, Tensor | None]:
        """What `return_type` asks for, and the value of `unembed.hook_out` if that is what it was made from."""
        if self._output_number is None:
            return None, None
        (value,) = result.captures[self._output_number].values()
        if self._output is _Output.STREAM:
            return value, None
        if self._output is _Output.LOSSES:
            real = self._extent.scored(self._batch)
            counted = real[:, :-1] & real[:, 1:]
            if self._extent.score_mask is not None:
                value = value.masked_fill(~counted.to(value.device), 0.0)
            if not self._loss_per_token:
                value = value.sum() / int(counted.sum())
            return value, None
        if self._logit_hooks or self._backward_at_logits:
            value = with_backward_hooks(value, self._run_logit_hooks, self._backward_at_logits)
        if not self._allows_gradients:
            value = value.detach()
        logits = self._context.unembedding.apply_output_logits_transform(value)
        if self._return_type is None:
            return None, value
        if self._return_type == "logits":
            return logits, value
        real = self._extent.scored(self._batch).to(logits.device)
        # A masked place may hold any id.
        tokens = self._batch.tokens.to(logits.device) * real
        loss = lm_cross_entropy_loss(logits, tokens, real, self._loss_per_token)
        if self._return_type == "loss":
            return loss, value
        return (logits, loss), value

    def _run_logit_hooks(self, logits: Tensor) -> Tensor:
        for hook in self._logit_hooks:
            logits = run_hook(hook, logits.clone() if logits.requires_grad else logits)
        return logits

    def _cached_tensors(self, cached: NamedCapture, result: JobResult, logits: Tensor | None) -> dict[str, Tensor]:
        selection = Selection.of(cached.capture)
        if cached.capture.running:
            return from_totals(cached, result, selection.padding.lengths)
        batch = self._batch
        if logits is not None and LOGITS in cached.sites.values():
            if not self.builder.attaches_cache:
                logits = logits.detach()
            if selection.positions is not self._chosen.positions:
                logits = selection.take(batch.gaps_closed(logits), batch.padding)
            elif self._logit_hooks and not batch.padding.is_full:
                # A hook may have written to the padding, where a cache holds zeros.
                logits = logits.masked_fill(~batch.mask()[..., None].to(logits.device), 0.0)
        readouts = cached.readout_tensors(result)
        if readouts and batch.gapped_mask is not None and selection.padding is batch.padding:
            layout = PaddedRows.of(batch, cached.device)
            readouts = {name: layout.pad(name, x[batch.padding.mask()]) for name, x in readouts.items()}
        return cached.hook_tensors(result, logits) | readouts

    def _cache(
        self, options: CacheOptions, cached: NamedCapture, entries: dict[str, Tensor]
    ) -> ActivationCache | Activations:
        padding = Selection.of(cached.capture).padding
        cache = self.builder.cache(entries, padding, self._batch.tokens, cached.device)
        if options.remove_batch_dim:
            cache.remove_batch_dim(batch_size=1)
            cache.attention_mask = cache.attention_mask[0]
        return cache if options.return_cache_object else Activations(cache.cache_dict, self._context.names.spellings)

    def _select(self, options: CacheOptions, positions: OutputPositions) -> dict[str, str]:
        names_filter = options.names_filter
        is_whole = positions is None and options.pos_slice is None and not (options.pool or options.incl_bwd)
        # A module's own input has the value of an earlier hook, and a gradient that no other hook has.
        sites = self.builder.select_cached(self._readouts, names_filter, is_whole, every_point=options.incl_bwd)
        if not self._extent.inputs and self._extent.stop is None:
            return sites
        return usable_sites(sites, names_filter, self._extent.why_not_reached, "Change that, or leave it out")

    def _reached(self, hooks: list[AttachedHook]) -> list[AttachedHook]:
        reasons = [self._extent.why_not_reached(hook.site) for hook in hooks]
        missed = [f"{hook.point.name} {why}" for hook, why in zip(hooks, reasons, strict=True) if why]
        # Whoever calls a module expects no hook of another to run.
        if missed and not self._extent.output:
            warnings.warn(f"The hook on {missed[0]}, and does not run.", stacklevel=1)
        return [hook for hook, why in zip(hooks, reasons, strict=True) if not why]

    def _check_combination(self, positions: object) -> None:
        wants_loss = self._return_type in ("loss", "both")
        narrowed = positions is not None or self._logit_tokens
        stops = self._extent.stop is not None
        options = self._options
        incl_bwd = options is not None and options.incl_bwd
        recorded: list[str] = []
        for recorder in self._context.recorders.copy():
            recorded += recorder._request.sites.values()
            recorded += [readout.site for readout in recorder._request.readouts]
        for readout in self._readouts:
            why = self._extent.why_not_reached(readout.site)
            if why:
                raise ValueError(f"Readout {readout.name!r} reads {readout.site}, which {why}.")
        read = (hook.function.source for hook in self._hooks if isinstance(hook.function, AttachedSAE))
        edits_logits = any(isinstance(hook.function, Edit | PerPrompt) for hook in self._logit_hooks)
        problems = [
            (edits_logits and not self._batch.padding.is_full, f"An edit on {LOGITS} needs prompts of one length."),
            (self._logit_tokens == [], "logit_tokens is empty. Name at least one token, or leave it out."),
            (self._return_type not in _RETURN_TYPES, f"return_type must be one of {_RETURN_TYPES}."),
            (self._loss_per_token and not wants_loss, "loss_per_token needs return_type='loss' or 'both'."),
            (wants_loss and stops, "stop_at_layer returns the residual stream, so there is no loss."),
            (wants_loss and narrowed, "A loss needs all logits. Leave out `positions` and `logit_tokens`."),
            (
                self._has_logit_hooks() and narrowed,
                f"A hook on {LOGITS} needs all logits. Leave out `positions` and `logit_tokens`.",
            ),
            (
                self._logit_tokens and (self._return_type is None or stops),
                "logit_tokens needs logits to be returned.",
            ),
            (
                options and options.pos_slice is not None and positions is not None,
                "Pass pos_slice or positions, not both.",
            ),
            (
                options and options.remove_batch_dim and len(self._batch) > 1,
                f"remove_batch_dim needs one prompt, not {len(self._batch)}.",
            ),
            (wants_loss and not self._batch.has_ids, "A loss needs token ids. Pass the logits to `bridge.loss_fn`."),
            (incl_bwd and self._pool, "incl_bwd keeps a gradient for each position. Leave out `pool`."),
            (incl_bwd and not self._cached_sites, "Readouts have no gradient. For incl_bwd, pass a names_filter too."),
            (
                incl_bwd and not self._allows_gradients,
                "incl_bwd needs gradients, which are off. Leave torch.no_grad().",
            ),
            (
                incl_bwd and (self._return_type != "loss" or self._loss_per_token),
                "incl_bwd takes the gradient of one number. Pass return_type='loss', or use backward hooks.",
            ),
            (
                not all(map(self._extent.has_value, recorded)),
                "A recorder wants a hook that this call skips. Close the recorder first.",
            ),
            (not all(map(self._extent.has_value, read)), "A transcoder reads a hook that this call skips. Detach it."),
        ]
        raise_first(problems)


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
    if not options.keys().isdisjoint(PROCESSOR_KEYS):
        batch, options = context.text.with_pixels(batch, options)
    return ForwardPass.of(context, batch, extent, cache, **options).call()


def cache_call(
    context: BridgeContext,
    *,
    input: Prompts,
    stop_at_layer: int | None,
    start_at_layer: int | None,
    reset_hooks_end: bool,
    clear_contexts: bool,
    kwargs: dict[str, Any],
    **cache_options: Any,
) -> Call[CacheOutput]:
    """The keywords are the parameters of `run_with_cache`."""
    if not reset_hooks_end:
        raise NotImplementedError(
            "To keep caching after this call, use `bridge.record` in place of reset_hooks_end=False."
        )
    cache = CacheOptions(**cache_options)
    call = forward_call(context, input, cache, stop_at_layer=stop_at_layer, start_at_layer=start_at_layer, **kwargs)
    if clear_contexts:
        return replace(call, on_end=context.hooks.clear_contexts)
    return call
