"""One forward pass over a batch: `bridge(...)`, `run_with_hooks` and `run_with_cache`."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto
from functools import partial
from typing import Any, Self

import msgspec
import torch
from jaxtyping import Float
from torch import Tensor
from transformer_lens import ActivationCache
from transformer_lens.utilities import SliceInput, lm_cross_entropy_loss

from ..._utils.checks import raise_first, token_ids
from ...edits import Edit, PerPrompt
from ...protocol.backend import JobResult
from ...protocol.sites import LOGITS
from ...protocol.spec import Capture
from ..context import BridgeContext, Device
from ..hooks.activations import Activations
from ..hooks.backward import GradientCallback, run_backward_hook, with_backward_hooks
from ..hooks.frozen import EditCopier
from ..hooks.names import NamesFilter
from ..hooks.padded_rows import PaddedRows
from ..hooks.python_hooks import run_hook
from ..hooks.registry import AttachedHook, HookList
from ..saes.attached import AttachedSAE
from ..text.batch import Batch
from .builder import JobBuilder, Lora, refuse_others
from .call import Call
from .captures import CaptureRequest, Selection
from .extent import Extent, position_rows
from .gradient_cache import GradientCache
from .gradients import Answers, until_graph_is_needed, with_graph
from .own_captures import with_own_captures
from .readouts import Readouts, bind_readouts, select_beside

# The logits, the loss, both or nothing; with `stop_at_layer`, the residual stream.
ModelOutput = Float[Tensor, "..."] | tuple[Float[Tensor, "batch pos d_vocab"], Float[Tensor, "..."]] | None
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
    pos_slice: SliceInput = None
    device: Device = None
    remove_batch_dim: bool = False
    return_cache_object: bool = True
    incl_bwd: bool = False
    readouts: Readouts = None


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
        """With the hooks that are attached now, and in grad mode with a graph if anything calls for one."""
        in_grad_mode = torch.is_grad_enabled()
        hooks, backward = context.hooks.snapshot(fwd_hooks, in_grad_mode), context.hooks.backward_hooks(bwd_hooks)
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
        positions: Sequence[int | Sequence[int]] | None = None,
        logit_tokens: Sequence[int] | None = None,
        position_ids: Any = None,
        lora: Lora = None,
        **unsupported: Any,
    ) -> None:
        """`backward_hooks` is None for a pass that can have no graph."""
        refuse_others(unsupported)
        self._keeps_graph = backward_hooks is not None
        self._attaches_cache = self._keeps_graph and context.requires_grad
        self.builder = JobBuilder(context, batch, keeps_graph=self._keeps_graph)
        self._context = context
        self._batch = batch
        self._extent = extent
        self._return_type = return_type
        self._loss_per_token = loss_per_token
        self._options = cache
        self._lora = lora
        self._position_ids = None if position_ids is None else position_rows(context, batch, position_ids)
        self._logit_tokens = (
            None if logit_tokens is None else token_ids("logit_tokens", logit_tokens, context.cfg.d_vocab)
        )
        hooks, self._backward_hooks = self._reached(hooks), self._reached(backward_hooks or [])
        self._hooks = [hook for hook in hooks if hook.site != LOGITS]
        self._logit_hooks = [hook for hook in hooks if hook.site == LOGITS]
        self._readouts = bind_readouts(context, cache.readouts) if cache else []
        self._cached_sites = {} if cache is None else self._select(cache.names_filter, cache.incl_bwd)
        self._check_combination(positions)
        self._chosen = Selection.whole(batch.padding) if positions is None else Selection.per_prompt(batch, positions)
        self._output = self._choose_output()
        self._output_number = None if self._output is _Output.NOTHING else self.builder.add(self._output_capture())

    def call(self) -> Call[Any]:
        builder, options, cached, gradients = self.builder, self._options, None, None
        # Where the output is all of the logits, a cache shares them.
        shares_logits = self._output is _Output.LOGITS and self._logit_tokens is None
        backward = self._backward_callbacks()
        if options is not None:
            selection = self._chosen if options.pos_slice is None else Selection.sliced(self._batch, options.pos_slice)
            device = self._context.device(options.device)
            cached = builder.capture(
                self._cached_sites, selection, device, with_logits=not shares_logits, readouts=self._readouts
            )
            if cached.of_saes:
                cached.of_saes.is_attached = self._attaches_cache
            if options.incl_bwd:
                gradients = GradientCache(self._batch, cached, self._context.names.with_gradients(self._cached_sites))
                gradients.listen(backward)
        builder.capture_for_recorders(with_logits=not self._logit_hooks)
        at_logits = backward.pop(LOGITS, [])
        builder.saes.take_backward_hooks(backward)

        def finish(result: JobResult) -> ModelOutput | tuple[ModelOutput, ActivationCache]:
            with torch.set_grad_enabled(self._keeps_graph):
                output, uncapped = self._finish_output(result, at_logits)
                builder.deliver_recordings(result, uncapped if self._logit_hooks else None)
                if cached is None or options is None:
                    return output
                entries = self._cached_tensors(cached, result, uncapped if shares_logits else None)
            return output, self._cache(options, cached, entries | (gradients.of(output) if gradients else {}))

        copier = EditCopier(self._keeps_graph)
        inputs = {site: copier.hook(edit) for site, edit in self._extent.edits(self._context, self._batch).items()}
        call = builder.build(self._hooks, finish, self._lora, inputs=inputs, backward_sites=backward)
        spec = msgspec.structs.replace(call.spec, first_layer=self._extent.start or 0, position_ids=self._position_ids)
        return self._with_any_graph(replace(call, spec=spec), cached, backward)

    def _with_any_graph(
        self, call: Call[Any], cached: CaptureRequest | None, backward: dict[str, list[GradientCallback]]
    ) -> Call[Any]:
        context, batch, has_gaps = self._context, self._batch, self._batch.gapped_mask is not None
        saes = self.builder.saes

        def with_captures(call: Call[Any], has_graph: bool) -> Call[Any]:
            attached = {}
            if cached and (has_gaps or self._attaches_cache):
                attached[cached.number] = self._attaches_cache
            if self._output_number is not None and (has_gaps or has_graph):
                attached[self._output_number] = has_graph
            if attached:
                call = with_own_captures(call, attached, batch, context.unembedding, self._attaches_cache)
            return saes.with_transcoder_inputs(call) if self._keeps_graph else call

        def graph_call(answers: Answers) -> Call[Any]:
            first_hooks = self.builder.first_hooks
            return with_captures(
                with_graph(call, first_hooks, backward, answers, self._attaches_cache, context.recompute), True
            )

        if backward or self._attaches_cache or saes.needs_graph() or any(x.requires_grad for x in call.spec.tensors):
            return graph_call({})
        may_need_one = self._keeps_graph and call.callbacks
        return with_captures(until_graph_is_needed(call, graph_call) if may_need_one else call, False)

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
        has_gradients = self._options is not None and (self._options.incl_bwd or self._attaches_cache)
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

    def _finish_output(self, result: JobResult, backward: list[GradientCallback]) -> tuple[ModelOutput, Tensor | None]:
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
            return value if self._loss_per_token else value.sum() / int(counted.sum()), None
        value = with_backward_hooks(value, self._run_logit_hooks, backward)
        logits = self._context.unembedding.apply_output_logits_transform(value)
        if self._return_type in ("logits", None):
            return logits if self._return_type else None, value
        real = self._extent.scored(self._batch).to(logits.device)
        # A masked place may hold any id.
        loss = lm_cross_entropy_loss(logits, self._batch.tokens.to(logits.device) * real, real, self._loss_per_token)
        return loss if self._return_type == "loss" else (logits, loss), value

    def _run_logit_hooks(self, logits: Tensor) -> Tensor:
        for hook in self._logit_hooks:
            logits = run_hook(hook, logits.clone() if logits.requires_grad else logits)
        return logits if self._keeps_graph else logits.detach()

    def _cached_tensors(self, cached: CaptureRequest, result: JobResult, logits: Tensor | None) -> dict[str, Tensor]:
        selection, batch = cached.selection, self._batch
        if logits is not None and LOGITS in cached.sites.values():
            logits = logits if self._attaches_cache else logits.detach()
            if selection is not self._chosen:
                logits = selection.take(batch.gaps_closed(logits), batch.padding)
            elif self._logit_hooks and not batch.padding.is_full:
                # A hook may have written to the padding, where a cache holds zeros.
                logits = logits.masked_fill(~batch.mask()[..., None].to(logits.device), 0.0)
        readouts = cached.readouts.tensors(result)
        if readouts and batch.gapped_mask is not None and selection.padding is batch.padding:
            layout = PaddedRows.of(batch, cached.device)
            readouts = {name: layout.pad(name, x[batch.padding.mask()]) for name, x in readouts.items()}
        return cached.tensors(result, logits) | readouts

    def _cache(
        self, options: CacheOptions, cached: CaptureRequest, entries: dict[str, Tensor]
    ) -> ActivationCache | Activations:
        cache = self.builder.cache(entries, cached.selection.padding, self._batch.tokens, cached.device)
        if options.remove_batch_dim:
            cache.remove_batch_dim(batch_size=1)
            cache.attention_mask = cache.attention_mask[0]
        return cache if options.return_cache_object else Activations(cache.cache_dict, self._context.names.spellings)

    def _select(self, names_filter: NamesFilter, with_gradients: bool) -> dict[str, str]:
        # A module's own input has the value of an earlier hook, and a gradient that no other hook has.
        sites = select_beside(self._context, names_filter, self._readouts, every_point=with_gradients)
        if not sites or (not self._extent.inputs and self._extent.stop is None):
            return sites
        missed = {name: why for name, site in sites.items() if (why := self._extent.why_not_reached(site))}
        named = names_filter is not None and not callable(names_filter)
        if len(missed) == len(sites) or (named and missed):
            name, why = next(iter(missed.items()))
            raise ValueError(f"{name} {why}. Change that, or leave it out.")
        return {name: site for name, site in sites.items() if name not in missed}

    def _reached(self, hooks: list[AttachedHook]) -> list[AttachedHook]:
        reasons = [self._extent.why_not_reached(hook.site) for hook in hooks]
        missed = [f"{hook.point.name} {why}" for hook, why in zip(hooks, reasons, strict=True) if why]
        # Whoever calls a module expects no hook of another to run.
        if missed and not self._extent.output:
            warnings.warn(f"The hook on {missed[0]}, and does not run.", stacklevel=1)
        return [hook for hook, why in zip(hooks, reasons, strict=True) if not why]

    def _check_combination(self, positions: object) -> None:
        wants_loss, narrowed = self._return_type in ("loss", "both"), positions is not None or self._logit_tokens
        options, stops = self._options, self._extent.stop is not None
        incl_bwd = options is not None and options.incl_bwd
        requests = [each._request for each in self._context.recorders]
        recorded = [site for each in requests for site in (*each.sites.values(), *(one.site for one in each.readouts))]
        for readout in self._readouts:
            if why := self._extent.why_not_reached(readout.site):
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
            (incl_bwd and not self._cached_sites, "Readouts have no gradient. For incl_bwd, pass a names_filter too."),
            (incl_bwd and not self._keeps_graph, "incl_bwd needs gradients, which are off. Leave torch.no_grad()."),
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
