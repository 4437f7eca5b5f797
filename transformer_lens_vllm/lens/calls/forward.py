"""One forward pass over a batch: `bridge(...)`, `run_with_hooks` and `run_with_cache`."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

from jaxtyping import Float
from torch import Tensor
from transformer_lens import ActivationCache
from transformer_lens.utilities import SliceInput, lm_cross_entropy_loss

from ..._utils.checks import check_int, token_ids
from ...edits import Edit, PerPrompt
from ...protocol.backend import JobResult
from ...protocol.sites import LOGITS, block_site, split_site
from ...protocol.spec import Capture
from ..context import BridgeContext, Device
from ..hooks.names import Activations, NamesFilter
from ..hooks.python_hooks import run_hook
from ..hooks.registry import AttachedHook
from ..text.batch import Batch
from .builder import JobBuilder, Lora, refuse_others
from .call import Call
from .captures import CaptureRequest, Selection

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


class ForwardPass:
    """Checks the arguments of one pass, and makes its output and its cache from the job's result."""

    def __init__(
        self,
        context: BridgeContext,
        batch: Batch,
        hooks: list[AttachedHook],
        cache: CacheOptions | None,
        /,
        *,
        return_type: str | None = "logits",
        loss_per_token: bool = False,
        stop_at_layer: int | None = None,
        positions: Sequence[int | Sequence[int]] | None = None,
        logit_tokens: Sequence[int] | None = None,
        lora: Lora = None,
        **unsupported: Any,
    ) -> None:
        refuse_others(unsupported)
        self.builder = JobBuilder(context, batch)
        self._context = context
        self._batch = batch
        self._return_type = return_type
        self._loss_per_token = loss_per_token
        self._options = cache
        self._lora = lora
        self._stop = None if stop_at_layer is None else _checked_stop(stop_at_layer, context.cfg.n_layers)
        self._logit_tokens = (
            None if logit_tokens is None else token_ids("logit_tokens", logit_tokens, context.cfg.d_vocab)
        )
        hooks = self._before_stop(hooks)
        self._hooks = [hook for hook in hooks if hook.site != LOGITS]
        self._logit_hooks = [hook for hook in hooks if hook.site == LOGITS]
        self._check_combination(positions)
        self._chosen = Selection.whole(batch.padding) if positions is None else Selection.per_prompt(batch, positions)
        self._output = self._choose_output()
        if self._output is not _Output.NOTHING:
            # It is the job's first capture.
            self.builder.add(self._output_capture())

    def call(self) -> Call[Any]:
        builder, options, cached = self.builder, self._options, None
        # Where the output is all of the logits, a cache shares them.
        shares_logits = self._output is _Output.LOGITS and self._logit_tokens is None
        if options is not None:
            selection = self._chosen if options.pos_slice is None else Selection.sliced(self._batch, options.pos_slice)
            sites, device = self._cached_sites(options.names_filter), self._context.device(options.device)
            cached = builder.capture(sites, selection, device, with_logits=not shares_logits)
        builder.capture_for_recorders(with_logits=not self._logit_hooks)

        def finish(result: JobResult) -> ModelOutput | tuple[ModelOutput, ActivationCache]:
            output, uncapped = self._finish_output(result)
            builder.deliver_recordings(result, uncapped if self._logit_hooks else None)
            if cached is None or options is None:
                return output
            return output, self._finish_cache(options, cached, result, uncapped if shares_logits else None)

        return builder.build(self._hooks, finish, self._lora)

    def _choose_output(self) -> _Output:
        if self._logit_hooks:
            return _Output.LOGITS
        if self._return_type is None:
            return _Output.NOTHING
        if self._stop is not None:
            return _Output.STREAM
        return _Output.LOSSES if self._return_type == "loss" else _Output.LOGITS

    def _output_capture(self) -> Capture:
        site = LOGITS
        if self._output is _Output.STREAM:
            site = block_site(self._stop - 1, "hook_resid_post") if self._stop else block_site(0, "hook_resid_pre")
        return Capture(
            [site],
            self._chosen.positions,
            self._chosen.padding,
            self._context.info.device,
            reduction="loss" if self._output is _Output.LOSSES else None,
            logit_tokens=self._logit_tokens,
        )

    def _finish_output(self, result: JobResult) -> tuple[ModelOutput, Tensor | None]:
        """What `return_type` asks for, and the value of `unembed.hook_out` if that is what it was made from."""
        if self._output is _Output.NOTHING:
            return None, None
        (value,) = result.captures[0].values()
        if self._output is _Output.STREAM:
            return value, None
        if self._output is _Output.LOSSES:
            n_predictions = sum(self._batch.padding.lengths) - len(self._batch)
            return value if self._loss_per_token else value.sum() / n_predictions, None
        for hook in self._logit_hooks:
            value = run_hook(hook, value)
        logits = self._context.unembedding.apply_output_logits_transform(value)
        if self._return_type in ("logits", None):
            return logits if self._return_type else None, value
        real = self._batch.padding.mask().to(logits.device)
        # A masked place may hold any id.
        loss = lm_cross_entropy_loss(logits, self._batch.tokens.to(logits.device) * real, real, self._loss_per_token)
        return loss if self._return_type == "loss" else (logits, loss), value

    def _finish_cache(
        self, options: CacheOptions, cached: CaptureRequest, result: JobResult, logits: Tensor | None
    ) -> ActivationCache | Activations:
        selection = cached.selection
        # A hook may have written to the padding, where a cache holds zeros.
        is_as_cached = selection is self._chosen and (selection.padding.is_full or not self._logit_hooks)
        if logits is not None and LOGITS in cached.sites.values() and not is_as_cached:
            logits = selection.take(logits, self._batch.padding)
        cache = self.builder.cache(cached.tensors(result, logits), selection.padding, self._batch.tokens, cached.device)
        if options.remove_batch_dim:
            cache.remove_batch_dim(batch_size=1)
            cache.attention_mask = cache.attention_mask[0]
        return cache if options.return_cache_object else Activations(cache.cache_dict, self._context.names.aliases)

    def _cached_sites(self, names_filter: NamesFilter) -> dict[str, str]:
        sites = self._context.names.select(names_filter)
        reached = {name: site for name, site in sites.items() if self._is_reached(site)}
        named = names_filter is not None and not callable(names_filter)
        if not reached or (named and len(reached) < len(sites)):
            beyond = next(name for name in sites if name not in reached)
            raise ValueError(f"{beyond} comes after stop_at_layer={self._stop}. Raise stop_at_layer, or leave it out.")
        return reached

    def _before_stop(self, hooks: list[AttachedHook]) -> list[AttachedHook]:
        if beyond := [hook.point.name for hook in hooks if not self._is_reached(hook.site)]:
            warnings.warn(
                f"The hook on {beyond[0]} comes after stop_at_layer={self._stop}, and does not run.", stacklevel=1
            )
        return [hook for hook in hooks if self._is_reached(hook.site)]

    def _is_reached(self, site: str) -> bool:
        if self._stop is None:
            return True
        layer = split_site(site)[0]
        return site.startswith("hook_") if layer is None else layer < self._stop

    def _check_combination(self, positions: object) -> None:
        wants_loss, narrowed = self._return_type in ("loss", "both"), positions is not None or self._logit_tokens
        options = self._options
        edits_logits = any(isinstance(hook.function, Edit | PerPrompt) for hook in self._logit_hooks)
        problems = [
            (edits_logits and not self._batch.padding.is_full, f"An edit on {LOGITS} needs prompts of one length."),
            (self._logit_tokens == [], "logit_tokens is empty. Name at least one token, or leave it out."),
            (self._return_type not in _RETURN_TYPES, f"return_type must be one of {_RETURN_TYPES}."),
            (self._loss_per_token and not wants_loss, "loss_per_token needs return_type='loss' or 'both'."),
            (wants_loss and self._stop is not None, "stop_at_layer returns the residual stream, so there is no loss."),
            (wants_loss and narrowed, "A loss needs all logits. Leave out `positions` and `logit_tokens`."),
            (
                self._logit_hooks and narrowed,
                f"A hook on {LOGITS} needs all logits. Leave out `positions` and `logit_tokens`.",
            ),
            (
                self._logit_tokens and (self._return_type is None or self._stop is not None),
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
        ]
        for applies, message in problems:
            if applies:
                raise ValueError(message)


def _checked_stop(stop_at_layer: int, n_layers: int) -> int:
    stop = check_int("stop_at_layer", stop_at_layer, -n_layers, n_layers)
    return stop if stop >= 0 else n_layers + stop
