"""Running batches of prompts, with each hook's rows landing end to end."""

from collections.abc import Generator, Iterable
from dataclasses import replace
from math import prod
from pathlib import Path

from .._utils.checks import check_int
from .._utils.tensors import dtype_named
from ..edits import PerPrompt
from ..lens.calls.passes import ForwardPass
from ..lens.calls.prefetch import prefetch
from ..lens.context import BridgeContext, Device
from ..lens.hooks.names import NamesFilter, is_sae_hook
from ..lens.hooks.registry import AttachedHook
from ..lens.jobs.call import Call
from ..lens.jobs.captures import Selection
from ..lens.jobs.pooling import poolable_readouts, why_no_pool
from ..lens.jobs.readouts import BoundReadout, Readouts, bind_readouts
from ..protocol.backend import JobResult
from ..protocol.ops import Positions
from ..protocol.pooling import PoolKind, check_pool, pooled_dtype
from ..protocol.readouts import ReadoutOp
from ..protocol.sites import FINAL, LOGITS, has_key_axis
from ..protocol.spec import Capture
from .batches import ActivationBatch
from .corpus.prompts import Batching, RowPrompt
from .storage.manifest import Hook

Pool = PoolKind | None
_BATCH_BYTES = 256 * 2**20


class ActivationStream:
    """Runs batches with the hooks, processing and weights that the bridge had when this was made."""

    def __init__(
        self,
        context: BridgeContext,
        names_filter: NamesFilter,
        readouts: Readouts,
        pool: Pool,
        batch_tokens: int | None,
        device: Device,
        lora: str | Path | None = None,
        as_in_0_2: bool = False,
    ) -> None:
        """With `as_in_0_2`, SAEs' readouts have the values that they had in that release."""
        if isinstance(lora, list | tuple):
            raise ValueError("A corpus takes one adapter as `lora`, because you do not choose its batches.")
        if names_filter is None and readouts is None:
            raise ValueError("Say what to keep, such as names_filter='blocks.0.hook_resid_post', or `readouts`.")
        check_pool(pool)
        self.context = context.with_fixed_weights(lora)
        self.pool = pool
        self.device = self.context.device(device)
        self.readouts = bind_readouts(self.context, readouts, as_in_0_2)
        if not as_in_0_2:
            self.readouts = poolable_readouts(self.readouts, pool)
        self.differs_from_0_2 = not as_in_0_2 and _may_differ(
            self.readouts, bind_readouts(self.context, readouts, True)
        )
        self.sites = self.context.names.select_beside(self.readouts, names_filter)
        # Of every tensor of a batch, the readouts' too.
        self.hooks = {name: self._describe(name, site) for name, site in self.sites.items()}
        for readout in self.readouts:
            self.hooks |= self._describe_readout(readout)
        self.attached: list[AttachedHook] = context.hooks.snapshot()
        if any(isinstance(hook.function, PerPrompt) for hook in self.attached):
            raise ValueError("PerPrompt needs a batch that you chose. Detach it, or use run_with_cache.")
        entry_bytes = sum(prod(hook.shape) * dtype_named(hook.dtype).itemsize for hook in self.hooks.values())
        limits = context.info.limits
        fitting = limits.step_tokens if pool == "last" else min(limits.step_tokens, _BATCH_BYTES // entry_bytes)
        n_tokens = fitting if batch_tokens is None else check_int("batch_tokens", batch_tokens, 1)
        self.batching = Batching(n_tokens, limits.step_prompts, entry_bytes)

    def run(self, batches: Iterable[list[RowPrompt]]) -> Generator[ActivationBatch, None, None]:
        return prefetch(map(self._call, batches))

    def _call(self, prompts: list[RowPrompt]) -> Call[ActivationBatch]:
        batch = self.context.text.batch([prompt.ids for prompt in prompts], check=False)
        batch = replace(batch, sources=[prompt.source for prompt in prompts])
        forward = ForwardPass(self.context, batch, self.attached, None, return_type=None)
        # Packed, so that the buffer has no padding and nothing is copied again.
        like = Capture([], [Positions.of(prompt.kept()) for prompt in prompts], None, str(self.device))
        if self.pool:
            like = Selection.of(like).pooled(self.pool, self.device)
        named = forward.builder.add_named(self.sites, self.readouts, like)
        forward.fill_builder()

        def finish(result: JobResult) -> ActivationBatch:
            self.context.sync_weights()
            # This serves any recorders, and any hooks on the logits.
            forward.finish(result)
            return ActivationBatch.of(prompts, named.hook_tensors(result) | named.readout_tensors(result))

        return forward.builder.build(finish)

    def _describe(self, name: str, site: str) -> Hook:
        if has_key_axis(site):
            raise ValueError(f"{name} has a different shape for each prompt. Use run_with_cache for it.")
        if is_sae_hook(site):
            raise ValueError(f"{name} is inside an SAE. Keep the hook that it reads, and pass that to `sae.encode`.")
        if site == LOGITS:
            raise ValueError(f"{name} holds the logits. Keep {FINAL!r}, and pass that to `bridge.unembed`.")
        info = self.context.info.sites[self.context.actual_site(site)]
        problem = self.pool and why_no_pool(self.context, site, self.pool)
        if problem:
            raise ValueError(f"{name} {problem}.")
        return Hook(list(info.shape), pooled_dtype(self.pool, info.dtype))

    def _describe_readout(self, readout: BoundReadout) -> dict[str, Hook]:
        op = readout.outline(self.context.info)
        shape = self.context.info.sites[readout.site].shape
        return {readout.names[part]: Hook(list(own), dtype) for part, (own, dtype) in op.parts(shape).items()}


def _may_differ(readouts: list[BoundReadout], others: list[BoundReadout]) -> bool:
    """Only where the engine runs the same weights is a result known to be the same."""
    for readout, other in zip(readouts, others, strict=True):
        if not (isinstance(readout.op, ReadoutOp) and isinstance(other.op, ReadoutOp)):
            return True
        if readout.op.weights is not other.op.weights:
            return True
    return False
