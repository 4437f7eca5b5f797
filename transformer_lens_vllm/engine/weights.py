"""Reading whole weights from the ranks, and writing to them while no job runs."""

import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from contextlib import contextmanager
from itertools import accumulate

import torch
from torch import Tensor

from ..protocol.backend import EDITED_MEANWHILE, WeightUpdate
from ..protocol.logits import Unembedding, Unembeddings
from ..protocol.model_info import B_U, W_E, W_U
from ..protocol.readouts import ReadoutWeights
from ..protocol.spec import JobSpec
from ..transport.rank_messages import ReadShard, ResetWeights, WriteShard
from .engine import Engine
from .scheduling.loop import RankTask


class EngineWeights:
    """An engine's weights. A job, its logits included, sees them as they were when it was submitted."""

    def __init__(self, engine: Engine) -> None:
        self.info = engine.runtime.info
        self._engine = engine
        # Most calls need the unembedding, which may have to be gathered from several ranks.
        self._kept: dict[str, Tensor | None] = {}
        self._unembeddings = Unembeddings(self)
        self._moved_logits = False
        self._epoch = 0
        self._n_changes = 0
        self._last_change: Future[None] | None = None
        # Puts jobs and writes in one order. A write waits for jobs that are being submitted, but no job for another.
        self._lock = threading.Condition()
        self._being_submitted: set[object] = set()

    def weight(self, name: str) -> Tensor | None:
        if name not in (W_U, B_U):
            return self._gather(name)
        # `forget` may replace it meanwhile.
        kept = self._kept
        if name not in kept:
            kept[name] = self._gather(name)
        return kept[name]

    def for_logit_lens(self) -> ReadoutWeights:
        """Inside `submitting`."""
        wait([self._last_change] if self._last_change else [])
        names = {"matrix": W_U, "bias": B_U, "gain": "ln_final.w", "shift": "ln_final.b"}
        found = {part: self.weight(name) for part, name in names.items() if name in self.info.weights}
        return ReadoutWeights(f"model {self._n_changes}", {part: x for part, x in found.items() if x is not None})

    def forget(self) -> None:
        self._kept = {}

    @contextmanager
    def submitting(self, spec: JobSpec) -> Iterator[Unembedding]:
        """Around the submission of a job, whose unembedding it gives."""
        own = object()
        try:
            with self._lock:
                if spec.weights_epoch not in (None, self._epoch):
                    raise RuntimeError(EDITED_MEANWHILE)
                self._being_submitted.add(own)
                unembedding = self._unembeddings.get(spec.centre_logits)
            yield unembedding
        finally:
            with self._lock:
                self._being_submitted.discard(own)
                self._lock.notify_all()

    def set(self, update: WeightUpdate) -> None:
        update.validate(self.info)
        for device in {value.device for value in update.values.values() if value.is_cuda}:
            torch.cuda.current_stream(device).synchronize()

        def write() -> None:
            for name in sorted(update.values, key=lambda name: name != W_E):
                self._write(name, update.values[name], update.tied)

        moves_logits = not update.values.keys().isdisjoint(self.info.vocabulary_weights())
        self._moved_logits |= moves_logits
        self._between_jobs(write, update.epoch, moves_logits)

    def reset(self) -> None:
        def restore() -> None:
            for rank in self._engine.runtime.loop.ranks:
                rank.call(ResetWeights())

        self._between_jobs(restore, 0, self._moved_logits)
        self._moved_logits = False

    def _between_jobs(self, change: Callable[[], None], epoch: int, moves_logits: bool) -> None:
        """On the engine's thread, where Ctrl-C cannot leave it half done."""

        def work() -> None:
            spare_earlier_logits()
            self._engine.runtime.loop.forget_prefixes()
            try:
                change()
            finally:
                if moves_logits:
                    self.forget()

        self._engine.require_ready()
        with self._lock:
            self._lock.wait_for(lambda: not self._being_submitted)
            self._epoch = epoch
            self._n_changes += 1
            spare_earlier_logits = self._unembeddings.renew() if moves_logits else lambda: None
            done = self._engine.start(RankTask(work, alone=True))
            self._last_change = done
        done.result()

    def _gather(self, name: str) -> Tensor | None:
        self._engine.raise_if_stopped()
        first, *others = (self._engine.runtime.loop.ranks[rank] for rank in self.info.ranks_of_weight[name])
        tensor, axis, total = first.call(ReadShard(name))
        if tensor is not None and total is not None and tensor.shape[axis] < total:
            shards = [tensor]
            for rank in others:
                shard, _, _ = rank.call(ReadShard(name))
                assert shard is not None
                shards.append(shard)
            tensor = torch.cat(shards, dim=axis)
            # With fewer KV heads than ranks, neighbours hold the same head.
            tensor = tensor[(slice(None),) * axis + (slice(None, None, tensor.shape[axis] // total),)]
        return None if tensor is None else tensor.to(self.info.device)

    def _write(self, name: str, value: Tensor, tied: bool) -> None:
        runtime = self._engine.runtime
        ranks = self.info.ranks_of_weight[name]
        shards = [runtime.reports[rank].shards[name] for rank in ranks]
        axis = shards[0].axis
        sizes = [shard.shape[axis] for shard in shards]
        # Neighbours may hold the same KV head, and some weights are whole on every rank.
        replicas = sum(sizes) // value.shape[axis]
        starts = list(accumulate(sizes[::replicas], initial=0))
        for place, (rank, size) in enumerate(zip(ranks, sizes, strict=True)):
            shard = value.narrow(axis, starts[place // replicas], size)
            runtime.loop.ranks[rank].call(WriteShard(name, shard, tied))
