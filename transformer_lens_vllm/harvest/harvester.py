"""What turns a harvest's prompts into shards: here a bridge, and in `replicas.py` several."""

from collections.abc import Callable, Iterator
from contextlib import closing
from itertools import chain
from pathlib import Path
from typing import Protocol

from .manifest import Manifest, Settings
from .prompts import Batching, Prompt
from .provenance import checkpoint_digest, settings_of
from .shards import ShardWriter
from .stream import ActivationStream
from .tokenization import Tokenization

# The prompts of one shard, batch by batch.
ShardPlan = list[list[Prompt]]


class Harvester(Protocol):
    """A model that is ready to run, and all that decides the values that it gives."""

    tokenization: Tokenization
    settings: Settings
    batching: Batching

    def read_checkpoint(self) -> dict[str, str]:
        """The checkpoint's entry of the settings' `digests`. It can take minutes."""
        ...

    def write(
        self, plans: Iterator[ShardPlan], manifest: Manifest, folder: Path, on_tokens: Callable[[int], object]
    ) -> None:
        """Add these shards to the manifest, in order."""
        ...


class BridgeHarvester:
    """One bridge, in this process."""

    def __init__(self, stream: ActivationStream, tokenization: Tokenization) -> None:
        self.stream = stream
        self.tokenization = tokenization
        self.settings = settings_of(stream, tokenization)
        self.batching = stream.batching
        self._read_checkpoint = checkpoint_digest(stream.context.info)

    def read_checkpoint(self) -> dict[str, str]:
        return self._read_checkpoint()

    def write(
        self, plans: Iterator[ShardPlan], manifest: Manifest, folder: Path, on_tokens: Callable[[int], object]
    ) -> None:
        def announced() -> Iterator[list[Prompt]]:
            for batches in plans:
                writer.begin(list(chain.from_iterable(batches)))
                yield from batches

        def note_checkpoint() -> None:
            if not manifest.shards:
                manifest.settings.digests |= self.read_checkpoint()

        with ShardWriter(folder, manifest, note_checkpoint) as writer, closing(self.stream.run(announced())) as results:
            for batch in results:
                writer.add(batch)
                on_tokens(len(batch.token_ids))
