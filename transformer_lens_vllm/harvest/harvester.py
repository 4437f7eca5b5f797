"""What turns a harvest's prompts into shards: here a bridge, and in `replicas.py` several."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import closing
from itertools import chain
from pathlib import Path
from typing import Protocol

from .corpus.prompts import Batching, RowPrompt
from .corpus.tokenization import Tokenization
from .storage.manifest import MANIFEST, Manifest, Settings
from .storage.provenance import FEATURES_RULE, checkpoint_digest, settings_of
from .storage.shards import ShardWriter
from .stream import ActivationStream

# The prompts of one shard, batch by batch.
ShardPlan = list[list[RowPrompt]]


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

    def continuing(self, folder: Path, stream_of_0_2: Callable[[], ActivationStream]) -> "BridgeHarvester":
        """Itself, unless release 0.2 began the folder's harvest with other values, which the rest must then share."""
        if not (self.stream.differs_from_0_2 and (folder / MANIFEST).exists()):
            return self
        found = Manifest.load(folder)
        if not found.shards or "readouts" not in found.settings.digests or FEATURES_RULE in found.settings.digests:
            return self
        warnings.warn(
            f"Release 0.2 began {folder}, so all of it has that release's features. Those ignore the processing and "
            "the head in an SAE's config, rank negative features last, and count a feature in a mean only where it "
            "is among a token's `top_k`. If that matters for your SAE, harvest to a new folder.",
            stacklevel=3,
        )
        return BridgeHarvester(stream_of_0_2(), self.tokenization)

    def read_checkpoint(self) -> dict[str, str]:
        return self._read_checkpoint()

    def write(
        self, plans: Iterator[ShardPlan], manifest: Manifest, folder: Path, on_tokens: Callable[[int], object]
    ) -> None:
        def announced() -> Iterator[list[RowPrompt]]:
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
