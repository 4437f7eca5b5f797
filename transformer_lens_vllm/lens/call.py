"""What every call does, whether it generates or not, and whether it blocks or is awaited."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import torch
from transformer_lens import ActivationCache

from ..engine.engine import Engine
from ..engine.job import Job, Request
from ..plan.job import SAMPLER, Callback, JobPlan
from ..plan.sites import FLAGS, depth_of, split_site
from .batch import Batch, Padding
from .hooks import Attached
from .logits import Unembedding
from .names import Activations, Names
from .processing import Processing
from .readings import Reading, Selection
from .recorder import Recorder
from .weights import WeightStore
from .writes import Writes

Lora = str | Path | Sequence[str | Path | None] | None
Device = str | torch.device | None
_FROM_WEIGHTS = set(FLAGS) - {"hook_mlp_in"}


@dataclass
class Lens:
    """What a call needs of its bridge."""

    engine: Engine
    cfg: Any
    names: Names
    processing: Processing
    weights: WeightStore
    unembedding: Unembedding
    early_exit: bool = True
    recorders: list[Recorder] = field(default_factory=list)

    def device(self, device: Device) -> torch.device:
        chosen = self.engine.device if device is None else torch.device(device)
        if chosen.type == "cuda" and not torch.cuda.is_available():
            raise ValueError(f"device={device!r} was asked for, and this process sees no GPU.")
        return torch.device("cuda", torch.cuda.current_device()) if chosen == torch.device("cuda") else chosen


class Call(ABC):
    """Checks its arguments and builds its job when it is made. After the job, `finish` gives the user's result."""

    job: Job
    show_progress = True

    def __init__(self, lens: Lens, model: Any, batch: Batch, n_new: int = 0) -> None:
        """`model` is the bridge, which caches refer to."""
        lens.engine.refuse_reentry()
        lens.weights.refuse_changes()
        self.lens = lens
        self.batch = batch
        self.writes = Writes(batch, n_new, lens.engine.catalogue.sites, lens.engine.device)
        self._model = model
        self._n_new = n_new
        self._readings: list[Reading] = []
        self._recorded: list[tuple[Recorder, Reading, int]] = []

    def run(self) -> Any:
        self.lens.engine.run(self.job, self.show_progress)
        return self.result()

    async def run_async(self) -> Any:
        self.lens.engine.submit(self.job, blocking=False)
        await self.job.finished()
        return self.result()

    def result(self) -> Any:
        for reading, buffers in zip(self._readings, self.lens.engine.results(self.job), strict=True):
            reading.buffers = buffers
        # The job refers back to this call, and a cycle would keep the user's memory until a collection.
        del self.job
        return self.finish()

    @abstractmethod
    def finish(self) -> Any: ...

    def read(self, sites: dict[str, str], selection: Selection, device: torch.device, raw: bool = False) -> Reading:
        """With `raw`, sites are taken as they are, even where compatibility mode gives their names another meaning."""
        actual = sites if raw else {name: self._actual(site) for name, site in sites.items()}
        self._readings.append(Reading(actual, selection, device))
        return self._readings[-1]

    def read_for_recorders(self, select: Callable[[Any], Selection]) -> None:
        for recorder in self.lens.recorders.copy():
            reading = self.read(recorder._names, select(recorder._pos_slice), recorder._device)
            self._recorded.append((recorder, reading, recorder._reserve(len(self.batch))))

    def make_job(
        self,
        hooks: list[Attached],
        requests: list[Request],
        lora: Lora,
        on_token: Callable[[int, int], bool] | None = None,
    ) -> None:
        lens, padding = self.lens, self.batch.padding
        hooks = [Attached(self._actual(hook.site), hook.point, hook.function) for hook in hooks]
        written = {hook.site for hook in hooks}
        read = {site for reading in self._readings for site in reading.capture.sites}
        built_in = lens.processing.edits(lens.engine.catalogue, written | read, written, lens.weights.bias_shift)
        for site, edit in built_in:
            self.writes.add_edit(site, edit)
        for hook in hooks:
            self.writes.add_hook(hook)
        from_weights = [site for site in written | read if split_site(site)[1] in _FROM_WEIGHTS]
        self._give_adapters(requests, lora, from_weights + [site for site, _ in built_in if site.endswith("hook_v")])
        plan = JobPlan(
            prompt_lengths=padding.lengths,
            writes=self.writes.at,
            captures=[reading.capture for reading in self._readings],
            columns=padding.columns,
            width=padding.width + self._n_new,
            finite_mask=not lens.processing.compatibility_mode,
            depth=self._depth(read),
        )
        outputs = [reading.output for reading in self._readings]
        self.job = Job(plan, requests, outputs, self.writes.tensors, self.writes.callbacks, on_token)

    def cache(
        self, tensors: dict[str, torch.Tensor], padding: Padding, tokens: torch.Tensor, device: torch.device
    ) -> ActivationCache:
        cache = ActivationCache(Activations(tensors, self.lens.names.aliases), self._model)
        cache.attention_mask = padding.mask().to(device, torch.long)
        cache.input_ids = tokens.to(device)
        return cache

    def deliver_recordings(
        self,
        rows: list[list[int]],
        keys: Padding,
        places: Callable[[Recorder, Reading], list[Any]],
        reached: Padding | None = None,
        edited_logits: torch.Tensor | None = None,
    ) -> None:
        def to_logits(selection: Selection, hidden: torch.Tensor) -> torch.Tensor:
            if edited_logits is None:
                return self.lens.unembedding.uncapped(hidden)
            return selection.take(edited_logits, self.batch.padding)

        for recorder, reading, first in self._recorded:
            tensors = reading.tensors(partial(to_logits, reading.selection), reached)
            recorder._keep(first, rows, tensors, places(recorder, reading), keys)

    def _actual(self, site: str) -> str:
        return self.lens.processing.actual_site(site, self.lens.engine.catalogue)

    def _depth(self, read: set[str]) -> int | None:
        """How many blocks must run for what the user can see."""
        if self._n_new or not self.lens.early_exit:
            return None
        watched = {site for site, writes in self.writes.at.items() if any(isinstance(w, Callback) for w in writes)}
        depths = [depth_of(site, self.lens.cfg.n_layers) for site in (read | watched) - {SAMPLER}]
        return None if None in depths else max(filter(None, depths), default=0)

    def _give_adapters(self, requests: list[Request], lora: Lora, from_weights: list[str]) -> None:
        if lora is None:
            return
        sources = list(lora) if isinstance(lora, list | tuple) else [lora] * self.batch.n_prompts
        if len(sources) != self.batch.n_prompts:
            raise ValueError(
                f"`lora` has {len(sources)} entries for {self.batch.n_prompts} prompts. Use None for the base model."
            )
        if from_weights and any(sources):
            raise NotImplementedError(
                f"{min(from_weights)} is here computed from the base weights, so it cannot be used with `lora`."
            )
        adapters = {source: self.lens.engine.adapters.get(source) for source in set(sources) if source is not None}
        for row, request in enumerate(requests):
            request.adapter = adapters.get(sources[row // self.batch.n_samples])
