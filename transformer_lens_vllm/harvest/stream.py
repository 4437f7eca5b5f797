"""Running batches of prompts, with each hook's rows landing end to end."""

from collections.abc import Generator, Iterable, Iterator
from math import prod
from typing import Literal

from .._utils.checks import check_int
from .._utils.tensors import dtype_named
from ..edits import PerPrompt
from ..lens.calls.call import Call
from ..lens.calls.forward import ForwardPass
from ..lens.calls.prefetch import prefetch
from ..lens.context import BridgeContext, Device
from ..lens.hooks.names import NamesFilter
from ..lens.hooks.registry import AttachedHook
from ..protocol.backend import JobResult
from ..protocol.ops import Positions
from ..protocol.sites import FINAL, LOGITS, has_key_axis
from ..protocol.spec import Capture
from .batches import ActivationBatch
from .manifest import Hook
from .prompts import Prompt, grouped

Pool = Literal["last", "mean"] | None
_BATCH_BYTES = 256 * 2**20


class ActivationStream:
    """Runs batches with the hooks and processing that the bridge had when this was made."""

    def __init__(
        self, context: BridgeContext, names_filter: NamesFilter, pool: Pool, batch_tokens: int | None, device: Device
    ) -> None:
        if names_filter is None:
            raise ValueError("Say which hooks to keep, such as names_filter='blocks.0.hook_resid_post'.")
        if pool not in (None, "last", "mean"):
            raise ValueError(f"`pool` must be 'last', 'mean' or None, not {pool!r}.")
        self.context = context
        self.pool = pool
        self.device = self.context.device(device)
        self.sites = self.context.names.select(names_filter)
        self.hooks = {name: self._describe(name, site) for name, site in self.sites.items()}
        self.entry_bytes = sum(prod(hook.shape) * dtype_named(hook.dtype).itemsize for hook in self.hooks.values())
        self.attached: list[AttachedHook] = context.hooks.snapshot()
        if any(isinstance(hook.function, PerPrompt) for hook in self.attached):
            raise ValueError("PerPrompt needs a batch that you chose. Detach it, or use run_with_cache.")
        step = context.info.limits.step_tokens
        fitting = step if pool == "last" else min(step, _BATCH_BYTES // self.entry_bytes)
        self.batch_tokens = fitting if batch_tokens is None else check_int("batch_tokens", batch_tokens, 1)

    def batches(self, prompts: Iterable[Prompt]) -> Iterator[list[Prompt]]:
        most_prompts = self.context.info.limits.step_prompts
        return grouped(prompts, lambda prompt: len(prompt.ids), self.batch_tokens, most_prompts)

    def run(self, batches: Iterable[list[Prompt]]) -> Generator[ActivationBatch, None, None]:
        return prefetch(map(self._call, batches))

    def _call(self, prompts: list[Prompt]) -> Call[ActivationBatch]:
        batch = self.context.text.batch([prompt.ids for prompt in prompts], check=False)
        forward = ForwardPass(self.context, batch, self.attached, None, return_type=None)
        builder = forward.builder
        sites = builder.actual_sites(self.sites)
        positions = [Positions(length - 1 if self.pool == "last" else 0, length) for length in batch.padding.lengths]
        # Packed, so that the buffer has no padding and nothing is copied again.
        number = builder.add(
            Capture(
                list(dict.fromkeys(sites.values())),
                positions,
                None,
                str(self.device),
                "mean" if self.pool == "mean" else None,
            )
        )
        call = forward.call()

        def finish(result: JobResult) -> ActivationBatch:
            # This serves any recorders, and any hooks on the logits.
            call.finish(result)
            return ActivationBatch.of(prompts, {name: result.captures[number][site] for name, site in sites.items()})

        return Call(call.backend, call.spec, call.callbacks, finish)

    def _describe(self, name: str, site: str) -> Hook:
        if has_key_axis(site):
            raise ValueError(f"{name} has a different shape for each prompt. Use run_with_cache for it.")
        if site == LOGITS:
            raise ValueError(f"{name} holds the logits. Keep {FINAL!r}, and pass that to `bridge.unembed`.")
        info = self.context.info.sites[self.context.processing.actual_site(site, self.context.info)]
        if self.pool == "mean" and not dtype_named(info.dtype).is_floating_point:
            raise ValueError(f"{name} holds indices, which have no mean.")
        return Hook(list(info.shape), "float32" if self.pool == "mean" else info.dtype)
