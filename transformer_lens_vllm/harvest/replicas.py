"""A harvest by several engines, each a Ray actor.

This process reads the input, plans the shards as one engine would, and alone writes the manifest. A replica writes
whole shards under temporary names, so whatever it leaves unfinished can be done again by another.
"""

import logging
import os
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import replace
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple

import ray
from ray.exceptions import RayError, RayTaskError

from .corpus.prompts import Batching
from .corpus.tokenization import Tokenization
from .harvester import BridgeHarvester, ShardPlan
from .storage.manifest import MANIFEST, Manifest, Settings, Shard, remove_partial_shards, shard_name
from .storage.shards import OpenShard

# One runs while the other is synced and hashed.
_SHARDS_EACH = 2
# For each replica: how many shards may be begun beyond the first that the manifest lacks. A kill loses their work.
_SHARDS_AHEAD = 4


class _Description(NamedTuple):
    """What a replica says of its model. The settings have the checkpoint's digest."""

    tokenization: Tokenization
    settings: Settings
    batching: Batching


class _Replica:
    """The actor."""

    def boot(self, make: Callable[[], BridgeHarvester]) -> _Description:
        own = self._harvester = make()
        own.settings.digests |= own.read_checkpoint()
        return _Description(
            replace(own.tokenization, text=own.tokenization.text.detached()), own.settings, own.batching
        )

    def write(self, folder: Path, number: int, plan: ShardPlan) -> tuple[Shard, Path]:
        if not (folder / MANIFEST).exists():
            raise FileNotFoundError(f"A replica does not see {folder}. Choose a folder that all machines share.")
        shard = OpenShard(folder / shard_name(number), list(chain.from_iterable(plan)), self._harvester.settings)
        with closing(self._harvester.stream.run(plan)) as batches:
            for batch in batches:
                shard.write(shard.place(batch.activations))
        shard.add_checksum()
        return shard.record, shard.partial


class Replicas:
    """A `Harvester` of engines that have booted, and that agree on their model."""

    def __init__(self, actors: list[Any], make: Callable[[], BridgeHarvester]) -> None:
        self._actors = actors
        booting = [actor.boot.remote(make) for actor in actors]
        try:
            described: list[_Description] = ray.get(booting)
        except RayTaskError as error:
            raise error.cause from None
        except RayError as error:
            raise RuntimeError(f"A replica died while it booted: {error}") from None
        self.tokenization, self.settings, _ = described[0]
        self.batching = min(each.batching for each in described)
        if any(each.settings != self.settings for each in described):
            raise ValueError(
                "The replicas loaded different models. Give every machine the same checkpoint and overlay."
            )

    def read_checkpoint(self) -> dict[str, str]:
        return {}

    def write(
        self, plans: Iterator[ShardPlan], manifest: Manifest, folder: Path, on_tokens: Callable[[int], object]
    ) -> None:
        numbered = enumerate(plans, start=len(manifest.shards))
        n_planned = len(manifest.shards)
        waiting: dict[int, ShardPlan] = {}
        running: dict[ray.ObjectRef[Any], tuple[Any, int, ShardPlan]] = {}
        written: dict[int, tuple[Shard, Path]] = {}
        try:
            while True:
                loads = Counter(actor for actor, _, _ in running.values())
                actor = min(self._actors, key=loads.__getitem__)
                if not waiting and n_planned < len(manifest.shards) + _SHARDS_AHEAD * len(self._actors):
                    waiting.update(islice(numbered, 1))
                    n_planned += len(waiting)
                if waiting and loads[actor] < _SHARDS_EACH:
                    number = min(waiting)
                    plan = waiting.pop(number)
                    running[actor.write.remote(folder.absolute(), number, plan)] = actor, number, plan
                    continue
                if not running:
                    return
                (done,), _ = ray.wait(list(running))
                actor, number, plan = running.pop(done)
                result = self._result(actor, done)
                if result is None:
                    waiting[number] = plan
                    continue
                written[number] = result
                on_tokens(result[0].n_tokens)
                while len(manifest.shards) in written:
                    manifest.add(*written.pop(len(manifest.shards)))
        finally:
            for actor in self._actors:
                ray.kill(actor)
            remove_partial_shards(folder)

    def _result(self, actor: Any, done: "ray.ObjectRef[Any]") -> tuple[Shard, Path] | None:
        """None if the replica or its engine failed. It then gets no more work."""
        try:
            return ray.get(done)
        except RayTaskError as error:
            # Any other replica would meet these too.
            if isinstance(error.cause, OSError | ValueError | MemoryError):
                raise error.cause from None
            cause = str(error.cause)
        except RayError:
            cause = "Its process or its engine died."
        if actor in self._actors:
            self._actors.remove(actor)
            ray.kill(actor)
            if not self._actors:
                raise RuntimeError(f"The last replica failed. {cause} Finished shards are safe: run this again.")
            warnings.warn(f"A replica failed, and the others take over its work. {cause}", stacklevel=1)
        return None


@contextmanager
def replicas(make: Callable[[], BridgeHarvester], count: int, n_ranks: int) -> Iterator[Replicas]:
    """On the Ray cluster that this machine belongs to, or else on one that lasts as long as the harvest."""
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    with ray.init(include_dashboard=False, logging_level=logging.ERROR):
        gpus = [int(node["Resources"].get("GPU", 0)) for node in ray.nodes() if node["Alive"]]
        n_gpus = gpus_each(gpus, int(ray.available_resources().get("GPU", 0)), count, n_ranks)
        actor: Any = ray.remote(_Replica)
        actor = actor.options(num_gpus=n_gpus, num_cpus=0, max_concurrency=_SHARDS_EACH, scheduling_strategy="SPREAD")
        yield Replicas([actor.remote() for _ in range(count)], make)


def gpus_each(of_machine: list[int], n_free: int, count: int, n_ranks: int) -> int:
    """What a replica reserves. Ray would wait for ever for GPUs that it does not have."""
    if not any(of_machine):
        return 0
    most = min(sum(each // n_ranks for each in of_machine), n_free // n_ranks)
    if most < count:
        raise ValueError(
            f"There is room for {most} replicas of {n_ranks} GPUs each, not for {count}: the machines have "
            f"{of_machine} GPUs, {n_free} are free, and a replica stays on one machine. Lower --replicas."
        )
    return n_ranks
