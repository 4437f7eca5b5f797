"""Putting a job together: what every call does, whether it generates or not."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor
from transformer_lens import ActivationCache
from transformer_lens.utilities import Slice

from ...edits import Edit
from ...protocol.backend import JobResult
from ...protocol.ops import Positions
from ...protocol.padding import Padding
from ...protocol.readouts import ReadoutOp
from ...protocol.sites import LOGITS
from ...protocol.spec import Capture, GenerationSpec, JobSpec, StopRule
from ..adapters import AdaptedCache, Lora, location_of
from ..context import BridgeContext
from ..hooks.activations import Activations
from ..hooks.registry import AttachedHook
from ..recorder import Recorder
from ..saes.names import is_sae_hook
from ..saes.run import SAERun
from ..text.batch import Batch
from .call import Call
from .captures import CaptureRequest, Selection, pick
from .readouts import BoundReadout, ReadoutRequest
from .writes import Patch, Writes

_T = TypeVar("_T")
# TransformerLens' arguments that we cannot honour, each with what to do in its place.
_UNSUPPORTED = {
    "start_at_layer": "only a forward pass takes it",
    "readouts": "pass them to run_with_cache, which returns their results",
    "labels": "pass the logits to `bridge.loss_fn`",
    "past_key_values": "vLLM's prefix cache reuses shared prefixes by itself",
    "position_ids": "in generation, positions count from each prompt's first real token",
    "pixel_values": "only a multimodal model's text part is served",
    "input_values": "only text models are served",
    "forced_bos_token_id": "only decoder-only models are served",
}


def refuse_others(arguments: dict[str, Any]) -> None:
    for name, value in arguments.items():
        if name not in _UNSUPPORTED:
            raise TypeError(f"Unexpected argument `{name}`.")
        if value is not None:
            raise NotImplementedError(f"`{name}` is not supported: {_UNSUPPORTED[name]}.")


class JobBuilder:
    """Collects one batch's captures and writes, and makes a `Call` of them."""

    def __init__(self, context: BridgeContext, batch: Batch, n_new: int = 0, keeps_graph: bool = False) -> None:
        """`n_new` is the most tokens that each prompt may generate."""
        context.sync_weights()
        self.writes = Writes(batch, n_new, context.info.sites, context.device(), keeps_graph)
        self.saes = SAERun(context, batch, n_new, keeps_graph)
        # Site -> how many writes come before the user's hooks.
        self.first_hooks: dict[str, int] = {}
        self._context = context
        self._batch = batch
        self._n_new = n_new
        self._keeps_graph = keeps_graph
        self._has_adapter = False
        self._captures: list[Capture] = []
        self._recorded: list[tuple[Recorder, CaptureRequest, int]] = []

    def add(self, capture: Capture) -> int:
        """Capture sites as they are, and return the number of the result."""
        self._captures.append(capture)
        return len(self._captures) - 1

    def capture(
        self,
        sites: dict[str, str],
        selection: Selection,
        device: torch.device,
        *,
        with_logits: bool = True,
        streamed: bool = False,
        with_gaps: bool = True,
        readouts: Sequence[BoundReadout] = (),
    ) -> CaptureRequest:
        """Capture hooks by name, with the meaning that compatibility mode gives them."""
        actual = self.actual_sites(sites)
        wanted = [site for site in dict.fromkeys(actual.values()) if with_logits or site != LOGITS]
        of_saes = self.saes.capture(wanted, selection, device, with_gaps)
        wanted = [site for site in wanted if not is_sae_hook(site)]
        capture = Capture(wanted, selection.positions, selection.padding, str(device), streamed=streamed)
        return CaptureRequest(
            self.add(capture), actual, selection, device, of_saes, self.add_readouts(readouts, capture)
        )

    def add_readouts(self, readouts: Sequence[BoundReadout], like: Capture) -> ReadoutRequest:
        """With the positions, padding, device and reduction of `like`."""
        device = self._context.info.device
        return ReadoutRequest({self.add(each.capture(like, device)): each for each in readouts}, like)

    def add_stop_rule(self, readout: BoundReadout, above: float, index: int | None) -> StopRule:
        if not isinstance(readout.op, ReadoutOp):
            raise NotImplementedError(
                f"`stop_when` is judged in the engine, which cannot run {type(readout.op.sae).__name__}.encode. "
                "Give the feature's encoder to a Linear readout."
            )
        lengths, n_new = self._batch.padding.lengths, self._n_new
        generated = [Positions(length, length + n_new) for length in lengths]
        like = Capture([], generated, Padding.on_side([n_new] * len(lengths), "right"))
        (number,) = self.add_readouts([readout], like).readouts
        return StopRule(number, above, index)

    def actual_sites(self, sites: dict[str, str]) -> dict[str, str]:
        return {name: self._context.actual_site(site) for name, site in sites.items()}

    def capture_for_recorders(self, whole: Selection | None = None, with_logits: bool = True) -> None:
        """A generation gives `whole`, because a `pos_slice` cannot be applied until it has ended."""
        for recorder in self._context.recorders.copy():
            sites, pos_slice, device, readouts = recorder._request
            request = self.capture(
                sites,
                whole or Selection.sliced(self._batch, pos_slice),
                device,
                with_logits=with_logits,
                with_gaps=False,
                readouts=readouts,
            )
            self._recorded.append((recorder, request, recorder._reserve(len(self._batch))))

    def build(
        self,
        hooks: list[AttachedHook],
        finish: Callable[[JobResult], _T],
        lora: Lora = None,
        generation: GenerationSpec | None = None,
        patches: Mapping[str, Patch] | None = None,
        inputs: Mapping[str, Edit] | None = None,
        backward_sites: Iterable[str] = (),
    ) -> Call[_T]:
        """By site, `inputs` come before an SAE, that before the hooks, and `patches` after them."""
        context = self._context
        hooks = [
            AttachedHook(context.actual_site(hook.site), hook.point, hook.function)
            for hook in self.saes.take_hooks(hooks)
        ]
        patches = {context.actual_site(site): patch for site, patch in (patches or {}).items()}
        inputs = {context.actual_site(site): edit for site, edit in (inputs or {}).items()}
        read, written = self.saes.sites()
        written |= {*(hook.site for hook in hooks), *patches, *inputs, *backward_sites}
        seen = written.union(read, *(capture.sites for capture in self._captures))
        if self._keeps_graph and context.requires_grad:
            # The gradient at a cached tensor is that of an edit there.
            written = seen
        weights_epoch = context.weights.edit_log.epoch
        built_in = context.weights.built_in_edits(seen, written)
        for site, edit in (*built_in, *inputs.items()):
            self.writes.add_edit(site, edit)
        self.saes.add_to(self.writes)
        self.first_hooks = {site: len(writes) for site, writes in self.writes.at.items()}
        for hook in hooks:
            self.writes.add_hook(hook)
        for site, patch in patches.items():
            self.writes.add_patch(site, patch)
        loras = self._loras(context.lora if lora is None else lora)
        self._has_adapter = bool(loras)
        folded = [site for site, _ in built_in if site.endswith("hook_v")]
        if loras and folded:
            raise NotImplementedError(
                f"{min(folded)} is here computed from the base weights, so it cannot be used with `lora`."
            )
        uncentred = [module for module in context.weights.edit_log.uncentred if module.startswith("blocks.")]
        if loras and uncentred and seen - {LOGITS}:
            raise NotImplementedError(
                f"{min(uncentred)} was edited in compatibility mode, so what it writes is no longer centred, and nor "
                "would an adapter's share be. To use hooks with `lora`, edit it before `enable_compatibility_mode`."
            )
        spec = JobSpec(
            prompts=self._batch.rows,
            padding=self._batch.padding,
            writes=self.writes.at,
            tensors=self.writes.tensors,
            captures=self._captures,
            generation=self.saes.with_sampled_tokens(generation, self.writes),
            loras=loras,
            centre_logits=context.processing.center_unembed,
            finite_mask=not context.processing.compatibility_mode,
            early_exit=context.early_exit,
            weights_epoch=weights_epoch,
        )
        call = Call(context.backend, spec, self.writes.callbacks, finish)
        # A pass that may have a graph adds callbacks of its own, and these after them.
        return call if self._keeps_graph else self.saes.with_transcoder_inputs(call)

    def cache(
        self, tensors: dict[str, Tensor], padding: Padding, tokens: Tensor, device: torch.device
    ) -> ActivationCache:
        kind = AdaptedCache if self._has_adapter else ActivationCache
        cache = kind(Activations(tensors, self._context.names.spellings), self._context.bridge)
        cache.attention_mask = (self._batch.mask() if padding is self._batch.padding else padding.mask()).to(
            device, torch.long
        )
        cache.input_ids = tokens.to(device) if self._batch.has_ids else None
        return cache

    def deliver_recordings(self, result: JobResult, edited_logits: Tensor | None = None) -> None:
        """`edited_logits` are all of the batch's, where hooks have had them."""
        rows, keys = self._batch.rows if self._batch.has_ids else [[]] * len(self._batch), self._batch.padding
        if result.generated:
            rows = [prompt + tokens for prompt, tokens in zip(rows, result.generated, strict=True)]
            keys = keys.grown(list(map(len, result.generated)))
        for recorder, request, first in self._recorded:
            filled = keys if result.generated else request.selection.padding
            index = Slice.unwrap(recorder._request.pos_slice if result.generated else None).slice
            places = [
                [column + each for each in pick(index, length)]
                for column, length in zip(filled.columns, filled.lengths, strict=True)
            ]
            logits = (
                None
                if edited_logits is None
                else request.selection.take(self._batch.gaps_closed(edited_logits.detach()), keys)
            )
            tensors = request.tensors(result, logits) | request.readouts.tensors(result, filled)
            recorder._keep(first, rows, tensors, places, keys)

    def _loras(self, lora: Lora) -> dict[int, str]:
        if lora is None:
            return {}
        batch = self._batch
        sources = list(lora) if isinstance(lora, list | tuple) else [lora] * batch.n_prompts
        if len(sources) != batch.n_prompts:
            raise ValueError(
                f"`lora` has {len(sources)} entries for {batch.n_prompts} prompts. Use None for the base model."
            )
        return {
            row: location_of(source)
            for prompt, source in enumerate(sources)
            if source is not None
            for row in batch.rows_of(prompt)
        }
