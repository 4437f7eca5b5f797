"""Putting a job together: what every call does, whether it generates or not."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import Tensor
from transformer_lens import ActivationCache
from transformer_lens.utilities import Slice

from ...protocol.backend import JobResult
from ...protocol.padding import Padding
from ...protocol.sites import FLAGS, LOGITS, split_site
from ...protocol.spec import Capture, GenerationSpec, JobSpec
from ..context import BridgeContext
from ..hooks.names import Activations
from ..hooks.registry import AttachedHook
from ..recorder import Recorder
from ..text.batch import Batch
from .call import Call
from .captures import CaptureRequest, Selection, pick
from .writes import Patch, Writes

Lora = str | Path | Sequence[str | Path | None] | None
_T = TypeVar("_T")
_FROM_WEIGHTS = set(FLAGS) - {"hook_mlp_in"}
# TransformerLens' arguments that we cannot honour, each with what to do in its place.
_UNSUPPORTED = {
    "start_at_layer": "put an `edits.Set` on that layer's hook_resid_pre",
    "labels": "pass the logits to `bridge.loss_fn`",
    "past_key_values": "vLLM's prefix cache reuses shared prefixes by itself",
    "position_ids": "positions count from each prompt's first real token",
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

    def __init__(self, context: BridgeContext, batch: Batch, n_new: int = 0) -> None:
        """`n_new` is the most tokens that each prompt may generate."""
        context.weights.refuse_changes()
        self.writes = Writes(batch, n_new, context.info.sites, context.device())
        self._context = context
        self._batch = batch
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
    ) -> CaptureRequest:
        """Capture hooks by name, with the meaning that compatibility mode gives them."""
        actual = self.actual_sites(sites)
        wanted = [site for site in dict.fromkeys(actual.values()) if with_logits or site != LOGITS]
        number = self.add(Capture(wanted, selection.positions, selection.padding, str(device), streamed=streamed))
        return CaptureRequest(number, actual, selection, device)

    def actual_sites(self, sites: dict[str, str]) -> dict[str, str]:
        return {name: self._actual(site) for name, site in sites.items()}

    def capture_for_recorders(self, whole: Selection | None = None, with_logits: bool = True) -> None:
        """A generation gives `whole`, because a `pos_slice` cannot be applied until it has ended."""
        for recorder in self._context.recorders.copy():
            sites, pos_slice, device = recorder._request
            request = self.capture(
                sites, whole or Selection.sliced(self._batch, pos_slice), device, with_logits=with_logits
            )
            self._recorded.append((recorder, request, recorder._reserve(len(self._batch))))

    def build(
        self,
        hooks: list[AttachedHook],
        finish: Callable[[JobResult], _T],
        lora: Lora = None,
        generation: GenerationSpec | None = None,
        patches: Mapping[str, Patch] | None = None,
    ) -> Call[_T]:
        """`patches` are by site, and follow the hooks."""
        context = self._context
        hooks = [AttachedHook(self._actual(hook.site), hook.point, hook.function) for hook in hooks]
        patches = {self._actual(site): patch for site, patch in (patches or {}).items()}
        written = {*(hook.site for hook in hooks), *patches}
        seen = written.union(*(capture.sites for capture in self._captures))
        built_in = context.processing.edits(context.info, seen, written, context.weights.bias_shift)
        for site, edit in built_in:
            self.writes.add_edit(site, edit)
        for hook in hooks:
            self.writes.add_hook(hook)
        for site, patch in patches.items():
            self.writes.add_patch(site, patch)
        loras = self._loras(lora)
        if loras:
            from_weights = [site for site in seen if split_site(site)[1] in _FROM_WEIGHTS]
            if from_weights := from_weights + [site for site, _ in built_in if site.endswith("hook_v")]:
                raise NotImplementedError(
                    f"{min(from_weights)} is here computed from the base weights, so it cannot be used with `lora`."
                )
        spec = JobSpec(
            prompts=self._batch.rows,
            padding=self._batch.padding,
            writes=self.writes.at,
            tensors=self.writes.tensors,
            captures=self._captures,
            generation=generation,
            loras=loras,
            centre_logits=context.processing.center_unembed,
            finite_mask=not context.processing.compatibility_mode,
            early_exit=context.early_exit,
        )
        return Call(context.backend, spec, self.writes.callbacks, finish)

    def cache(
        self, tensors: dict[str, Tensor], padding: Padding, tokens: Tensor, device: torch.device
    ) -> ActivationCache:
        cache = ActivationCache(Activations(tensors, self._context.names.aliases), self._context.bridge)
        cache.attention_mask = padding.mask().to(device, torch.long)
        cache.input_ids = tokens.to(device)
        return cache

    def deliver_recordings(self, result: JobResult, edited_logits: Tensor | None = None) -> None:
        """`edited_logits` are all of the batch's, where hooks have had them."""
        rows, keys = self._batch.rows, self._batch.padding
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
            logits = None if edited_logits is None else request.selection.take(edited_logits, keys)
            recorder._keep(first, rows, request.tensors(result, logits), places, keys)

    def _actual(self, site: str) -> str:
        return self._context.processing.actual_site(site, self._context.info)

    def _loras(self, lora: Lora) -> dict[int, str]:
        if lora is None:
            return {}
        batch = self._batch
        sources = list(lora) if isinstance(lora, list | tuple) else [lora] * batch.n_prompts
        if len(sources) != batch.n_prompts:
            raise ValueError(
                f"`lora` has {len(sources)} entries for {batch.n_prompts} prompts. Use None for the base model."
            )
        # One of vLLM's requests names its folder.
        return {
            row: str(getattr(source, "lora_path", source))
            for prompt, source in enumerate(sources)
            if source is not None
            for row in batch.rows_of(prompt)
        }
