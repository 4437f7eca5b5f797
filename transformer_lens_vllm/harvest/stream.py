"""Running batches of prompts, with each hook's rows landing end to end."""

from collections.abc import Generator, Iterable, Iterator
from itertools import accumulate
from math import prod
from typing import Any, Literal

import torch

from ..edits import PerPrompt
from ..lens.batch import Padding
from ..lens.call import Device, Lens
from ..lens.forward import Forward
from ..lens.hooks import Attached
from ..lens.names import NamesFilter
from ..lens.pipeline import in_order
from ..lens.readings import Selection
from ..plan.job import Capture, Positions
from ..plan.numbers import whole
from ..plan.sites import FINAL, LOGITS, has_key_axis
from ..plan.wire import dtype_named
from .batches import ActivationBatch
from .manifest import Hook
from .prompts import Prompt, grouped

Pool = Literal["last", "mean"] | None
_BATCH_BYTES = 256 * 2**20


class Stream:
    """The bridge's hooks and processing are those of the moment at which this is made."""

    def __init__(
        self, bridge: Any, names_filter: NamesFilter, pool: Pool, batch_tokens: int | None, device: Device
    ) -> None:
        if names_filter is None:
            raise ValueError("Say which hooks to keep, such as names_filter='blocks.0.hook_resid_post'.")
        if pool not in (None, "last", "mean"):
            raise ValueError(f"`pool` must be 'last', 'mean' or None, not {pool!r}.")
        self.bridge = bridge
        self.lens: Lens = bridge._lens
        self.pool = pool
        self.device = self.lens.device(device)
        self.sites = self.lens.names.select(names_filter)
        self.hooks = {name: self._describe(name, site) for name, site in self.sites.items()}
        self.entry_bytes = sum(prod(hook.shape) * dtype_named(hook.dtype).itemsize for hook in self.hooks.values())
        self.attached: list[Attached] = bridge._snapshot()
        if any(isinstance(hook.function, PerPrompt) for hook in self.attached):
            raise ValueError("PerPrompt needs a batch that you chose. Detach it, or use run_with_cache.")
        step = self.lens.engine.step_tokens
        fitting = step if pool == "last" else min(step, _BATCH_BYTES // self.entry_bytes)
        self.batch_tokens = fitting if batch_tokens is None else whole("batch_tokens", batch_tokens, 1)

    def batches(self, prompts: Iterable[Prompt]) -> Iterator[list[Prompt]]:
        most_prompts = self.lens.engine.config.scheduler_config.max_num_seqs
        return grouped(prompts, lambda prompt: len(prompt.ids), self.batch_tokens, most_prompts)

    def run(self, batches: Iterable[list[Prompt]]) -> Generator[ActivationBatch, None, None]:
        return in_order(_EndToEnd(self, prompts) for prompts in batches)

    def _describe(self, name: str, site: str) -> Hook:
        if has_key_axis(site):
            raise ValueError(f"{name} has a different shape for each prompt. Use run_with_cache for it.")
        if site == LOGITS:
            raise ValueError(f"{name} holds the logits. Keep {FINAL!r}, and pass that to `bridge.unembed`.")
        catalogue = self.lens.engine.catalogue
        info = catalogue.sites[self.lens.processing.actual_site(site, catalogue)]
        if self.pool == "mean" and not dtype_named(info.dtype).is_floating_point:
            raise ValueError(f"{name} holds indices, which have no mean.")
        return Hook(list(info.shape), "float32" if self.pool == "mean" else info.dtype)


class _EndToEnd(Forward):
    def __init__(self, stream: Stream, prompts: list[Prompt]) -> None:
        self._stream = stream
        self._prompts = prompts
        batch = stream.bridge._batch([prompt.ids for prompt in prompts], check=False)
        super().__init__(stream.lens, stream.bridge, batch, stream.attached, return_type=None)

    def make_job(self, *args: Any, **kwargs: Any) -> None:
        stream, lengths = self._stream, self.batch.padding.lengths
        positions = [Positions(length - 1 if stream.pool == "last" else 0, length) for length in lengths]
        *first_rows, total = 0, *accumulate(map(len, positions))
        device = self.lens.engine.device if stream.pool == "mean" else stream.device
        # Read as one long prompt, so that the buffer has no padding and nothing is copied again.
        self._flat = self.read(stream.sites, Selection.whole(Padding([total], [0], total)), device)
        self._flat.capture = Capture(self._flat.capture.sites, positions, first_rows)
        super().make_job(*args, **kwargs)

    def finish(self) -> ActivationBatch:
        # It hands any recorders their share.
        super().finish()
        tensors = {name: x[0] for name, x in self._flat.tensors(self.lens.unembedding.uncapped).items()}
        if self._stream.pool == "mean":
            lengths = torch.tensor(self.batch.padding.lengths, device=self.lens.engine.device)
            means = {name: torch.segment_reduce(x.float(), "mean", lengths=lengths) for name, x in tensors.items()}
            tensors = {name: mean.to(self._stream.device) for name, mean in means.items()}
        return ActivationBatch.of(self._prompts, tensors)
