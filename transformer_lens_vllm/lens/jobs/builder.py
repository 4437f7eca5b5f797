"""Putting a job together: what every call does, whether it generates or not."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import cycle, islice
from typing import TYPE_CHECKING, TypeVar

import torch
from msgspec.structs import replace
from torch import Tensor
from transformer_lens import ActivationCache
from transformer_lens.utilities import SliceInput

from ...edits import Edit
from ...protocol.backend import JobResult
from ...protocol.images import is_vision_hook
from ...protocol.logits import Unembedding
from ...protocol.ops import Positions
from ...protocol.readouts import ReadoutOp
from ...protocol.sites import LOGITS
from ...protocol.spec import Capture, GenerationSpec, JobSpec, Prompt, StopRule
from ...protocol.tokens import Padding
from ...spans.kinds import Span
from ..adapters import AdaptedCache, Lora, locations_by_row
from ..context import BridgeContext
from ..hooks.backward import GradientCallback
from ..hooks.names import Activations, NamesFilter, is_sae_hook
from ..hooks.registry import AttachedHook
from ..saes.attached import AttachedSAE
from ..saes.run import SAERun
from ..text.codec import Batch
from .call import Call
from .captures import NamedCapture, OwnCapture, Selection
from .gradients import Answers, differentiable_writes, watched_writes
from .readouts import BoundReadout
from .recording import RecordedCall
from .writes import Patch, Writes

if TYPE_CHECKING:
    from ..images.inputs import ImageInputs

_T = TypeVar("_T")


class JobBuilder:
    """Makes one batch's `Call`, in three steps: add the captures, `add_writes`, and `build`."""

    def __init__(self, context: BridgeContext, batch: Batch, n_new: int = 0, allows_gradients: bool = False) -> None:
        """`n_new` is the most tokens that each prompt may generate."""
        context.sync_weights()
        if context.sources:
            # The batch is the ids of those chats, any number of times over.
            batch = dataclasses.replace(batch, sources=list(islice(cycle(context.sources), batch.n_prompts)))
        self.writes = Writes(context.text, batch, n_new, context.info.sites, context.device(), allows_gradients)
        self.loras: dict[int, str] = {}
        # Whether the cache, and every hook's input, is a part of the autograd graph.
        self.attaches_cache = allows_gradients and context.requires_grad
        self._context = context
        self._batch = batch
        self._n_new = n_new
        self._allows_gradients = allows_gradients
        # Made when an SAE, or a site inside one, is first met.
        self._saes: SAERun | None = None
        self._captures: list[Capture] = []
        # Of the two captures that callbacks may have to take.
        self._cache_number: int | None = None
        self._output_number: int | None = None
        self._recorded: list[RecordedCall] = []
        # Site -> how many writes come before the user's hooks.
        self._first_hooks: dict[str, int] = {}
        self._backward: dict[str, list[GradientCallback]] = {}
        self._answers: Answers = {}
        self._weights_epoch = 0
        self._images: ImageInputs | None = None
        # Name -> site, of the vision hooks in the call's cache.
        self._vision_sites: dict[str, str] = {}
        if context.info.vision is not None:
            from ..images import inputs

            self._images = inputs.ImageInputs(context, context.info.vision, batch)

    @property
    def has_images(self) -> bool:
        return self._images is not None and bool(self._images.places)

    def select_cached(
        self, readouts: Sequence[BoundReadout], names_filter: NamesFilter, is_whole: bool, every_point: bool = False
    ) -> dict[str, str]:
        """The text model's hooks in the call's cache. Any of the tower's are added to that by `cache`."""
        names = self._context.names
        self._vision_sites, others, has_others = names.split_vision(names_filter, self.has_images)
        if self._images is not None and self._vision_sites:
            if not is_whole:
                raise ValueError(
                    f"{next(iter(self._vision_sites))} has rows for images and not for tokens, and no gradient. "
                    "Leave out `positions`, `pos_slice`, `pool` and `incl_bwd`, and use no stream."
                )
            self._images.capture(list(self._vision_sites.values()))
        return names.select_beside(readouts, others, every_point) if has_others else {}

    def add(self, capture: Capture) -> int:
        """Capture sites as they are, and return the number of the result."""
        self._captures.append(capture)
        return len(self._captures) - 1

    def add_output(self, capture: Capture) -> int:
        """As `add`, for what a forward pass returns. It has a mask's gaps, and any gradient."""
        self._output_number = self.add(capture)
        return self._output_number

    def add_readout(self, readout: BoundReadout, like: Capture) -> int:
        """With the positions, padding, device and reduction of `like`."""
        return self.add(readout.capture(like, self._context.info.device))

    def add_named(
        self,
        sites: dict[str, str],
        readouts: Sequence[BoundReadout],
        like: Capture,
        *,
        with_logits: bool = True,
        is_cache: bool = False,
    ) -> NamedCapture:
        """Capture hooks by name, with the meaning that compatibility mode gives them, and readouts beside them.

        Only the call's own cache has a mask's gaps, and any gradient.
        """
        actual = self.actual_sites(sites)
        wanted = [site for site in dict.fromkeys(actual.values()) if with_logits or site != LOGITS]
        inside_saes = list(filter(is_sae_hook, wanted))
        of_saes = self._sae_run().capture(inside_saes, like, is_cache) if inside_saes else None
        capture = replace(like, sites=[site for site in wanted if not is_sae_hook(site)])
        number = self.add(capture)
        if is_cache:
            self._cache_number = number
        by_number = {self.add_readout(readout, like): readout for readout in readouts}
        return NamedCapture(capture, number, actual, by_number, of_saes)

    def add_recorders(self, whole: Selection | None = None, with_logits: bool = True) -> None:
        """A generation gives `whole`, because a `pos_slice` cannot be applied until it has ended."""
        for recorder in self._context.recorders.copy():
            sites, pos_slice, device, readouts = recorder._request
            selection = whole or self.selection(pos_slice)
            named = self.add_named(sites, readouts, selection.capture(device), with_logits=with_logits)
            self._recorded.append(RecordedCall(recorder, named, self._batch, self.writes.locator, whole is not None))

    def selection(self, pos_slice: SliceInput | Span) -> Selection:
        if isinstance(pos_slice, Span):
            return Selection.spanned(self._batch, self.writes.locator, pos_slice)
        return Selection.sliced(self._batch, pos_slice)

    def add_stop_rule(self, readout: BoundReadout, above: float, index: int | None) -> StopRule:
        if not isinstance(readout.op, ReadoutOp):
            raise NotImplementedError(
                f"`stop_when` is judged in the engine, which cannot run {type(readout.op.sae).__name__}.encode. "
                "Give the feature's encoder to a Linear readout."
            )
        generated = [Positions(length, length + self._n_new) for length in self._batch.padding.lengths]
        padding = Padding.on_side([self._n_new] * len(generated), "right")
        number = self.add_readout(readout, Capture([], generated, padding))
        return StopRule(number, above, index)

    def actual_sites(self, sites: dict[str, str]) -> dict[str, str]:
        return {name: self._context.actual_site(site) for name, site in sites.items()}

    def add_writes(
        self,
        hooks: list[AttachedHook],
        lora: Lora = None,
        *,
        inputs: Mapping[str, Edit] | None = None,
        patches: Mapping[str, Patch] | None = None,
        backward: dict[str, list[GradientCallback]] | None = None,
    ) -> None:
        """At each site, in this order: images, built-in edits, `inputs`, an SAE, the hooks, and `patches`.

        The built-in edits depend on which hooks are seen, so all of those must have their captures by now.
        """
        context = self._context
        self._backward = backward or {}
        if self._images is not None:
            of_vision = [hook for hook in hooks if is_vision_hook(hook.site)]
            hooks = [hook for hook in hooks if not is_vision_hook(hook.site)]
            self._images.add_to(self.writes, of_vision, self._allows_gradients)
        read: set[str] = set()
        written: set[str] = set()
        if self._saes or _involve_saes(hooks, self._backward):
            saes = self._sae_run()
            self._backward = saes.take_backward_hooks(self._backward)
            hooks = saes.take_hooks(hooks)
            read, written = saes.sites()
        hooks = [AttachedHook(context.actual_site(hook.site), hook.point, hook.function) for hook in hooks]
        inputs = {context.actual_site(site): edit for site, edit in (inputs or {}).items()}
        patches = {context.actual_site(site): patch for site, patch in (patches or {}).items()}

        written.update((hook.site for hook in hooks), inputs, patches, self._backward)
        seen = written.union(read, *(capture.sites for capture in self._captures))
        if self.attaches_cache:
            # The gradient at a cached tensor is that of an edit there.
            written = seen
        self._weights_epoch = context.weights.edit_log.epoch
        built_in = context.weights.built_in_edits(seen, written)

        for site, edit in (*built_in, *inputs.items()):
            self.writes.add_edit(site, edit)
        if self._saes:
            self._saes.add_to(self.writes)
        self._first_hooks = {site: len(writes) for site, writes in self.writes.at.items()}
        for hook in hooks:
            self.writes.add_hook(hook)
        for site, patch in patches.items():
            self.writes.add_patch(site, patch)

        if lora is None:
            lora = context.lora
        if lora is not None:
            self.loras = locations_by_row(lora, self._batch)
        if self.loras:
            self._check_loras([site for site, _ in built_in], seen)

    def needs_gradients(self) -> bool:
        """Whether anything is known to call for an autograd graph."""
        if not self._allows_gradients:
            return False
        if self._backward or self.attaches_cache or (self._saes and self._saes.needs_gradients()):
            return True
        tensors = [*self.writes.tensors, *self._answers.values()]
        return any(x is not None and x.requires_grad for x in tensors)

    def build(
        self,
        finish: Callable[[JobResult], _T],
        generation: GenerationSpec | None = None,
        first_layer: int = 0,
        position_ids: list[list[int]] | None = None,
    ) -> Call[_T]:
        """Every spec of the bridge is made here. If a hook's answer turns out to need gradients, it is made anew."""
        context = self._context
        has_gradients = self.needs_gradients()
        writes = self.writes
        if has_gradients:
            writes = differentiable_writes(
                writes, self._first_hooks, self._backward, self._answers, self.attaches_cache
            )
        elif self._allows_gradients and writes.callbacks:
            writes = watched_writes(writes, self._answers)

        captures = list(self._captures)
        own_captures = self._own_captures(has_gradients)
        for number, own in own_captures.items():
            self._add_callbacks(own, writes)
            captures[number] = self._left_to_backend(captures[number])
        if self._saes:
            self._saes.add_transcoder_inputs(writes)
            if generation is not None:
                generation = self._saes.with_sampled_tokens(generation, writes)

        spec = JobSpec(
            prompts=list(map(Prompt, self._batch.rows)),
            padding=self._batch.padding,
            writes=writes.at,
            tensors=writes.tensors,
            captures=captures,
            generation=generation,
            loras=self.loras,
            tiles=self._images.places if self._images else {},
            tiles_are_two_way=self.has_images and bool(context.info.vision and context.info.vision.family.is_two_way),
            centre_logits=context.processing.center_unembed,
            finite_mask=not context.processing.compatibility_mode,
            early_exit=context.early_exit,
            weights_epoch=self._weights_epoch,
            first_layer=first_layer,
            position_ids=position_ids,
            gradients=has_gradients,
            recompute=context.recompute if has_gradients else None,
            graph_throughout=self.attaches_cache,
        )
        restart = partial(self.build, finish, generation, first_layer, position_ids)
        for number, capture in enumerate(captures):
            if capture.reduction == "loss" and self._batch.gapped_mask is not None:
                finish = partial(_finish_with_gaps, number, self._batch, finish)
        if own_captures:
            finish = partial(_finish_with, own_captures, context.unembedding, finish)
        return Call(context.backend, spec, writes.callbacks, finish, restart)

    def cache(
        self, tensors: dict[str, Tensor], padding: Padding, tokens: Tensor, device: torch.device
    ) -> ActivationCache:
        if self._images is not None:
            captured = self._images.captured
            tensors = {name: captured[site].to(device) for name, site in self._vision_sites.items()} | tensors
        kind = AdaptedCache if self.loras else ActivationCache
        cache = kind(Activations(tensors, self._context.names.spellings), self._context.bridge)
        cache.attention_mask = self._batch.mask_of(padding).to(device, torch.long)
        cache.input_ids = tokens.to(device) if self._batch.has_ids else None
        return cache

    def deliver_recordings(self, result: JobResult, edited_logits: Tensor | None = None) -> None:
        for recorded in self._recorded:
            recorded.deliver(result, edited_logits)

    def _sae_run(self) -> SAERun:
        if self._saes is None:
            self._saes = SAERun(self._context, self._batch, self._n_new, self._allows_gradients)
        return self._saes

    def _own_captures(self, has_gradients: bool) -> dict[int, OwnCapture]:
        """By number, those that the backend cannot take. At one site they run in this order."""
        has_gaps = self._batch.gapped_mask is not None
        own = {}
        for number, is_attached in ((self._cache_number, self.attaches_cache), (self._output_number, has_gradients)):
            if number is not None and (is_attached or (has_gaps and self._captures[number].reduction != "loss")):
                own[number] = OwnCapture(self._captures[number], self._batch, is_attached, self.attaches_cache)
        return own

    def _left_to_backend(self, capture: Capture) -> Capture:
        """Of one that callbacks take. A server makes its scores, since a client may have no GPU. Else it is empty."""
        if self._context.info.is_served and capture.gives_scores() and self._batch.gapped_mask is None:
            return replace(capture, with_slopes=True)
        return replace(capture, sites=[], reduction=None, logit_tokens=None, targets=None)

    def _add_callbacks(self, own: OwnCapture, writes: Writes) -> None:
        for site in own.sites:
            is_writable = self._context.info.sites[site].writable
            callback = partial(own.take if is_writable else own.watch, site)
            vars(callback)["runs_anywhere"] = True
            writes.add_callback_at(site, callback, keeps_values=True)

    def _check_loras(self, built_in_sites: list[str], seen: set[str]) -> None:
        folded = [site for site in built_in_sites if site.endswith("hook_v")]
        if folded:
            raise NotImplementedError(
                f"{min(folded)} is here computed from the base weights, so it cannot be used with `lora`."
            )
        uncentred = [module for module in self._context.weights.edit_log.uncentred if module.startswith("blocks.")]
        if uncentred and seen - {LOGITS}:
            raise NotImplementedError(
                f"{min(uncentred)} was edited in compatibility mode, so what it writes is no longer centred, and nor "
                "would an adapter's share be. To use hooks with `lora`, edit it before `enable_compatibility_mode`."
            )


def _involve_saes(hooks: list[AttachedHook], backward: dict[str, list[GradientCallback]]) -> bool:
    sites = [*(hook.site for hook in hooks), *backward]
    return any(map(is_sae_hook, sites)) or any(isinstance(hook.function, AttachedSAE) for hook in hooks)


def _finish_with_gaps(number: int, batch: Batch, finish: Callable[[JobResult], _T], result: JobResult) -> _T:
    """The backend's losses are of the prompts with their gaps closed. None counts across a gap."""
    closed = torch.nn.functional.pad(result.captures[number][LOGITS], (0, 1))
    losses = torch.empty_like(closed).scatter_(1, batch.gap_order().to(closed.device), closed)
    real = batch.mask().to(closed.device)
    result.captures[number][LOGITS] = losses[:, :-1].masked_fill(~(real[:, :-1] & real[:, 1:]), 0.0)
    return finish(result)


def _finish_with(
    own_captures: dict[int, OwnCapture], unembedding: Unembedding, finish: Callable[[JobResult], _T], result: JobResult
) -> _T:
    for number, own in own_captures.items():
        result.captures[number] = own.result(unembedding, result.captures[number])
    return finish(result)
