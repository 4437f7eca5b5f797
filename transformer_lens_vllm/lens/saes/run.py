"""Running one call's SAEs. Each is a callback, and so are the hooks, edits and captures inside it."""

from dataclasses import replace
from functools import cached_property, partial
from itertools import count
from typing import cast

import msgspec
import numpy as np
import torch
from torch import Tensor

from ...protocol.backend import HookCallback, Spans, StopCallback
from ...protocol.spec import Capture, GenerationSpec
from ...protocol.tokens import TokenTable
from ...readouts.training import Training
from ..context import BridgeContext
from ..hooks.backward import GradientCallback, with_backward_hooks
from ..hooks.names import is_sae_hook
from ..hooks.padded_rows import PaddedRows
from ..hooks.registry import AttachedHook
from ..jobs.captures import OwnCapture, StepCapture
from ..jobs.gradients import run_writes
from ..jobs.writes import Writes
from ..text.codec import Batch
from .attached import AttachedSAE
from .training import refuse_unmet, unmet_steps


class SAERun:
    """The part of a call that lies inside its SAEs. The job knows only of their callbacks."""

    def __init__(self, context: BridgeContext, batch: Batch, n_new: int, allows_gradients: bool) -> None:
        self.saes: list[AttachedSAE] = []
        self._context = context
        self._batch = batch
        self._n_new = n_new
        self._allows_gradients = allows_gradients
        self._starts_autograd = allows_gradients and context.requires_grad
        self._captures: list[OwnCapture | StepCapture] = []
        self._backward: dict[str, list[GradientCallback]] = {}
        # What each transcoder has read, until it runs.
        self._inputs: dict[AttachedSAE, Tensor] = {}
        # Each step's sampled tokens, where an SAE excludes some.
        self._sampled: list[list[int | None]] = []

    def capture(self, sites: list[str], like: Capture, is_cache: bool) -> OwnCapture | StepCapture:
        """Only the call's own cache has a mask's gaps, and any gradient."""
        capture = msgspec.structs.replace(like, sites=sites)
        own: OwnCapture | StepCapture
        if self._n_new:
            own = StepCapture(capture, self._batch)
        elif is_cache:
            own = OwnCapture(capture, self._batch, is_attached=self._starts_autograd)
        else:
            own = OwnCapture(capture, replace(self._batch, gapped_mask=None))
        self._captures.append(own)
        return own

    def take_backward_hooks(self, backward: dict[str, list[GradientCallback]]) -> dict[str, list[GradientCallback]]:
        """Keep those inside the SAEs, and return the others."""
        self._backward = {site: hooks for site, hooks in backward.items() if is_sae_hook(site)}
        return {site: hooks for site, hooks in backward.items() if not is_sae_hook(site)}

    def take_hooks(self, hooks: list[AttachedHook]) -> list[AttachedHook]:
        """Keep the SAEs and the hooks inside them, and return the others."""
        self.saes = [hook.function for hook in hooks if isinstance(hook.function, AttachedSAE)]
        inner = [hook for hook in hooks if is_sae_hook(hook.site)]
        wanted = {*(hook.site for hook in inner), *self._backward}.union(*(each.sites for each in self._captures))
        missing = wanted.difference(*(sae.inner for sae in self.saes))
        if missing:
            raise ValueError(
                f"{min(missing)} is wanted, and this call runs no SAE that has it. "
                "Attach the SAE, or close the recorder that names it."
            )
        for sae in self.saes:
            self._check(sae)
        for hook in inner:
            self._writes.add_hook(hook)
        return [hook for hook in hooks if not (isinstance(hook.function, AttachedSAE) or is_sae_hook(hook.site))]

    def sites(self) -> tuple[set[str], set[str]]:
        """The model's sites that are read, and those that are written."""
        read = {self._context.actual_site(sae.source) for sae in self.saes}
        written = {self._context.actual_site(sae.site) for sae in self.saes}
        return read, written

    def needs_gradients(self) -> bool:
        learns = any(parameter.requires_grad for each in self.saes for parameter in each.sae.parameters())
        return learns or bool(self._backward)

    def add_to(self, writes: Writes) -> None:
        for sae in self.saes:
            writes.add_callback_at(self._context.actual_site(sae.site), partial(self._run, sae, count()))

    def add_transcoder_inputs(self, writes: Writes) -> None:
        """A transcoder reads last at its site, as the module that it replaces does."""
        for sae in filter(self._is_transcoder, self.saes):
            writes.add_callback_at(self._context.actual_site(sae.source), partial(self._read, sae))

    def with_sampled_tokens(self, generation: GenerationSpec, writes: Writes) -> GenerationSpec:
        """A hook is not told which token it is run on, and a stopping criterion is."""
        if not any(sae.excluded for sae in self.saes):
            return generation
        criteria = None if generation.stop_callback is None else writes.callbacks[generation.stop_callback]
        number = writes.add_callback(partial(self._note, criteria))
        return msgspec.structs.replace(generation, stop_callback=number)

    @cached_property
    def _writes(self) -> Writes:
        sites = {site: info for sae in self.saes for site, info in sae.inner.items()}
        return Writes(
            self._context.text, self._batch, self._n_new, sites, self._context.device(), self._allows_gradients
        )

    def _is_transcoder(self, sae: AttachedSAE) -> bool:
        return self._context.actual_site(sae.source) != self._context.actual_site(sae.site)

    def _check(self, sae: AttachedSAE) -> None:
        batch = self._batch
        for site in (sae.source, sae.site):
            unmet = unmet_steps(self._context, site, Training.of(sae.sae).steps)
            if unmet:
                raise refuse_unmet(unmet, site)
        if sae.excluded and not batch.has_ids:
            raise ValueError("exclude_special_tokens needs token ids, and this call's input is vectors. Leave it out.")
        if sae.reads_context and (self._n_new or any(batch.padding.columns) or batch.gapped_mask is not None):
            raise NotImplementedError(
                f"The SAE on {sae.hook_name} reads each prompt whole, and knows of no mask. "
                "Use it in forward passes, with padding on the right."
            )

    def _note(self, criteria: StopCallback | None, tokens: list[int | None], scores: Tensor) -> list[bool]:
        self._sampled.append(tokens)
        return [False] * len(tokens) if criteria is None else criteria(tokens, scores)

    def _read(self, sae: AttachedSAE, spans: Spans, rows: Tensor) -> None:
        with torch.set_grad_enabled(self._allows_gradients):
            self._inputs[sae] = rows.to(self._context.device(), copy=True)

    def _run(self, sae: AttachedSAE, steps: "count[int]", spans: Spans, rows: Tensor) -> Tensor:
        from .internals import run_sae

        step = next(steps)
        layouts = self._writes.layouts
        layout = layouts.of(step, spans)
        if layout is None:
            raise RuntimeError(
                f"vLLM split the batch that the SAE on {sae.hook_name} must see whole. "
                "Boot with enable_prefix_caching=False."
            )
        device = next(sae.sae.parameters()).device
        visit = partial(self._visit, sae.site, layout, spans)
        with torch.set_grad_enabled(self._allows_gradients):
            given = [self._inputs.pop(sae), rows] if self._is_transcoder(sae) else [rows]
            padded = [layout.pad(sae.site, x.to(layouts.device).flatten(1)).to(device) for x in given]
            bypassed = self._bypassed(sae, step).to(device) if sae.excluded else None
            output = run_sae(sae.sae, padded[0], padded[-1], visit, sae.use_error_term, bypassed)
            return layout.unpad(sae.site, output.to(layouts.device, rows.dtype)).reshape(rows.shape)

    def _bypassed(self, sae: AttachedSAE, step: int) -> Tensor:
        from .internals import compute_exclusion_mask

        tokens = self._batch.tokens
        if step:
            tokens = torch.tensor([[-1 if token is None else token] for token in self._sampled[step - 1]], device="cpu")
        return compute_exclusion_mask(tokens, sae.excluded, None)

    def _visit(self, base: str, layout: PaddedRows, spans: Spans, leaf: str, x: Tensor) -> Tensor:
        """One of an SAE's hook points, where everything means what it does at the model's."""
        site = f"{base}.{leaf}"
        backward = self._backward.get(site, [])
        captures = [each for each in self._captures if site in each.sites]
        if not (backward or captures or site in self._writes.at):
            return x
        # SAELens makes the error term with gradients off.
        with torch.set_grad_enabled(self._allows_gradients):
            rows = layout.unpad(site, x.to_dense().to(self._writes.layouts.device))
            if self._starts_autograd and not rows.requires_grad:
                rows = rows.detach().requires_grad_().clone()
            rows = with_backward_hooks(rows, partial(self._write, site, spans), backward)
            for capture in captures:
                if isinstance(capture, StepCapture):
                    capture.add_step(site, layout.pad(site, rows))
                    continue
                answer = capture.take(site, spans, rows)
                if answer is not None:
                    rows = answer
            return layout.pad(site, rows).to(x.device)

    def _write(self, site: str, spans: Spans, rows: Tensor) -> Tensor:
        writes = self._writes

        def table() -> TokenTable:
            return TokenTable.of_spans(*np.array(spans).T)

        def run_hook(number: int, x: Tensor) -> Tensor | None:
            return cast(HookCallback, writes.callbacks[number])(spans, x)

        return run_writes(rows, writes.at.get(site, []), writes.tensors, table, run_hook)
