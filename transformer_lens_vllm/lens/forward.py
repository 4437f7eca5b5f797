"""One forward pass over a batch: `bridge(...)`, `run_with_hooks` and `run_with_cache`."""

import warnings
from dataclasses import dataclass
from typing import Any

import torch
from transformer_lens.utilities import lm_cross_entropy_loss

from ..edits import Edit, PerPrompt
from ..engine.buffers import require_memory
from ..engine.job import Request
from ..plan.numbers import token_ids, whole
from ..plan.sites import FINAL, LOGITS, block_site, split_site
from .batch import Batch
from .call import Call, Device, Lens, Lora
from .hooks import Attached
from .names import Activations, NamesFilter
from .python_hooks import run_hook
from .readings import Reading, Selection
from .recorder import Recorder

_RETURN_TYPES = ("logits", "loss", "both", None)


@dataclass(frozen=True)
class CacheOptions:
    names_filter: NamesFilter = None
    pos_slice: Any = None
    device: Device = None
    remove_batch_dim: bool = False
    return_cache_object: bool = True


class Forward(Call):
    def __init__(
        self,
        lens: Lens,
        model: Any,
        batch: Batch,
        hooks: list[Attached],
        cache: CacheOptions | None = None,
        *,
        return_type: str | None = "logits",
        loss_per_token: bool = False,
        stop_at_layer: int | None = None,
        positions: Any = None,
        logit_tokens: Any = None,
        lora: Lora = None,
    ) -> None:
        super().__init__(lens, model, batch)
        self._return_type = return_type
        self._loss_per_token = loss_per_token
        self._options = cache
        self._stop = None if stop_at_layer is None else _checked_stop(stop_at_layer, lens.cfg.n_layers)
        self._logit_tokens = None if logit_tokens is None else token_ids("logit_tokens", logit_tokens, lens.cfg.d_vocab)
        hooks = self._before_stop(hooks)
        self._logit_hooks = [hook for hook in hooks if hook.site == LOGITS]
        self._check_combination(positions)

        chosen = Selection.whole(batch.padding) if positions is None else Selection.per_prompt(batch, positions)
        self._output = self._read_output(chosen)
        self._cached: Reading | None = None
        if cache is not None:
            selection = chosen if cache.pos_slice is None else Selection.sliced(batch, cache.pos_slice)
            self._cached = self.read(self._cached_sites(cache.names_filter), selection, lens.device(cache.device))
        self._check_room_for_logits()
        self.read_for_recorders(lambda pos_slice: Selection.sliced(batch, pos_slice))
        self.make_job([hook for hook in hooks if hook.site != LOGITS], [Request(row) for row in batch.rows], lora)

    def finish(self) -> Any:
        output, uncapped = self._finish_output()
        edited = uncapped if self._logit_hooks else None
        self.deliver_recordings(self.batch.rows, self.batch.padding, _own_places, edited_logits=edited)
        if self._cached is None or self._options is None:
            return output
        selection, device = self._cached.selection, self._cached.device

        def to_logits(hidden: torch.Tensor) -> torch.Tensor:
            if uncapped is None or self._output is None:
                return self.lens.unembedding.uncapped(hidden)
            return uncapped if selection is self._output.selection else selection.take(uncapped, self.batch.padding)

        cache = self.cache(self._cached.tensors(to_logits), selection.padding, self.batch.tokens, device)
        if self._options.remove_batch_dim:
            cache.remove_batch_dim(batch_size=1)
            cache.attention_mask = cache.attention_mask[0]
        return output, cache if self._options.return_cache_object else Activations(
            cache.cache_dict, self.lens.names.aliases
        )

    def _finish_output(self) -> tuple[Any, torch.Tensor | None]:
        """What `return_type` asks for, and the value of `unembed.hook_out` if that was computed whole."""
        if self._output is None:
            return None, None
        unembedding = self.lens.unembedding
        (hidden,) = self._output.tensors(unembedding.uncapped).values()
        if self._stop is not None:
            return hidden, None
        padding = self._output.selection.padding
        real = padding.mask().to(hidden.device)
        if self._return_type == "loss" and not self._logit_hooks:
            counted = real[:, :-1] & real[:, 1:]
            losses = unembedding.token_losses(hidden, self._real_tokens(real)).masked_fill(~counted, 0.0)
            return losses if self._loss_per_token else losses.sum() / counted.sum(), None
        uncapped = unembedding.uncapped(hidden, self._logit_tokens)
        if not padding.is_full:
            uncapped[~real] = 0.0
        for hook in self._logit_hooks:
            uncapped = run_hook(hook, uncapped)
        logits = unembedding.apply_output_logits_transform(uncapped)
        complete = uncapped if self._logit_tokens is None else None
        if self._return_type in ("logits", None):
            return logits if self._return_type else None, complete
        loss = lm_cross_entropy_loss(logits, self._real_tokens(real), real, self._loss_per_token)
        return loss if self._return_type == "loss" else (logits, loss), complete

    def _real_tokens(self, real: torch.Tensor) -> torch.Tensor:
        # A masked place may hold any id.
        return self.batch.tokens.to(real.device) * real

    def _read_output(self, selection: Selection) -> Reading | None:
        if self._return_type is None and not self._logit_hooks:
            return None
        if self._stop is None:
            site = FINAL
        else:
            site = block_site(self._stop - 1, "hook_resid_post") if self._stop else block_site(0, "hook_resid_pre")
        return self.read({site: site}, selection, self.lens.engine.device, raw=True)

    def _cached_sites(self, names_filter: NamesFilter) -> dict[str, str]:
        sites = self.lens.names.select(names_filter)
        reached = {name: site for name, site in sites.items() if self._is_reached(site)}
        named = names_filter is not None and not callable(names_filter)
        if not reached or (named and len(reached) < len(sites)):
            beyond = next(name for name in sites if name not in reached)
            raise ValueError(f"{beyond} comes after stop_at_layer={self._stop}. Raise stop_at_layer, or leave it out.")
        return reached

    def _before_stop(self, hooks: list[Attached]) -> list[Attached]:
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

    def _check_combination(self, positions: Any) -> None:
        wants_loss, narrowed = self._return_type in ("loss", "both"), positions is not None or self._logit_tokens
        options = self._options
        edits_logits = any(isinstance(hook.function, Edit | PerPrompt) for hook in self._logit_hooks)
        problems = [
            (edits_logits and not self.batch.padding.is_full, f"An edit on {LOGITS} needs prompts of one length."),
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
                options and options.remove_batch_dim and len(self.batch) > 1,
                f"remove_batch_dim needs one prompt, not {len(self.batch)}.",
            ),
        ]
        for applies, message in problems:
            if applies:
                raise ValueError(message)

    def _check_room_for_logits(self) -> None:
        n_rows = 0
        if self._output and self._stop is None and self._return_type != "loss" and not self._logit_tokens:
            n_rows = self._output.output.n_rows
        elif self._cached and LOGITS in self._cached.sites.values():
            n_rows = self._cached.output.n_rows
        remedy = "Pass a names_filter and return_type=None or 'loss', use positions or logit_tokens, or fewer prompts"
        require_memory(n_rows * self.lens.cfg.d_vocab * 4, self.lens.engine.device, "Holding the logits", remedy)


def _own_places(recorder: Recorder, reading: Reading) -> list[slice]:
    padding = reading.selection.padding
    return [slice(column, column + length) for column, length in zip(padding.columns, padding.lengths, strict=True)]


def _checked_stop(stop_at_layer: int, n_layers: int) -> int:
    stop = whole("stop_at_layer", stop_at_layer, -n_layers, n_layers)
    return stop if stop >= 0 else n_layers + stop
