"""How the engine's weights differ from the checkpoint's."""

import warnings
from collections.abc import Set
from typing import cast

from torch import Tensor

from ...protocol.backend import Backend, SharedBackend, SharedEdits, WeightUpdate
from ...protocol.logits import Unembeddings


class EditLog:
    """The edits since the last reset, as raw weights. It outlasts a change of compatibility mode."""

    def __init__(self, backend: Backend) -> None:
        self.unembeddings = Unembeddings(backend)
        self._backend = backend
        # Counts every change, resets included.
        self.revision = 0
        self._clear()
        # On a server whose other users may edit too, the log holds their edits as well, up to the epoch that it knows.
        self._shared = cast(SharedBackend, backend) if backend.info.shares_edits else None
        self._shared_epoch = 0
        if self.follow():
            warnings.warn(
                f"This server's weights have been edited: {len(self.edited)} of them, such as {min(self.edited)}. "
                "For the checkpoint's, call reset_weights(), which restores them for all users.",
                stacklevel=5,
            )

    def _clear(self) -> None:
        self.edited: set[str] = set()
        # Modules whose processed weights the engine now holds, so that nothing centres what they write.
        self.uncentred: set[str] = set()
        # Biases that the model lacks. Built-in edits add them.
        self.added: dict[str, Tensor] = {}
        self.has_processed_edits = False
        # The revision that last changed a call's built-in edits or its unembedding.
        self._epoch = 0
        # Kept until the backend has taken it, so that the next call makes up for an interrupted one.
        self.unsent: WeightUpdate | None = None

    @property
    def epoch(self) -> int:
        """What a job that is made now gives as its `weights_epoch`."""
        if self._shared is None:
            return self._epoch
        return self._shared_epoch + (self.unsent is not None)

    def follow(self) -> set[str]:
        """Take in what others have done to a server's weights. Returns those that they may have changed."""
        if self._shared is None or self.unsent is not None:
            return set()
        edits = self._shared.edits_after(self._shared_epoch)
        if edits is None:
            return set()
        changed = self.edited | edits.edited
        self.revision += 1
        if self._spare_earlier_logits(changed):
            self._shared.forget_weights()
        self.edited = set(edits.edited)
        self.uncentred = set(edits.uncentred)
        self.added = {name: bias.to(self._backend.info.device) for name, bias in edits.added.items()}
        self.has_processed_edits = edits.has_processed_edits
        self._shared_epoch = edits.epoch
        return changed

    def raw(self, name: str) -> Tensor | None:
        if name in self.added:
            return self.added[name]
        unsent = self.unsent
        if unsent is not None and name in unsent.values:
            return unsent.values[name]
        return self._backend.weight(name)

    def record(self, values: dict[str, Tensor], uncentred: Set[str], processed: bool) -> None:
        weights = self._backend.info.weights
        lacking = {name: value.clone() for name, value in values.items() if name not in weights}
        self.revision += 1
        if self._spare_earlier_logits(values.keys()) or processed or lacking:
            self._epoch = self.revision
        earlier = self.unsent.values if self.unsent else {}
        own = {name: value for name, value in values.items() if name in weights}
        self.unsent = WeightUpdate(earlier | own, tied=not (processed or self.has_processed_edits), epoch=self._epoch)
        self.added = {name: value for name, value in (self.added | lacking).items() if value.any()}
        self.uncentred = self.uncentred | uncentred
        self.edited = self.edited | values.keys()
        self.has_processed_edits |= processed

    def begin_epoch(self) -> None:
        """Built-in edits are about to be computed from edited weights, and would be wrong after a reset."""
        if self._shared is None:
            self._epoch = max(self._epoch, self.revision)
            self.unsent = WeightUpdate({}, tied=True, epoch=self._epoch)
            self.send()

    def send(self) -> None:
        if self.unsent is None:
            return
        if self._shared is None:
            self._backend.set_weights(self.unsent)
        else:
            edits = SharedEdits(
                0, frozenset(self.edited), frozenset(self.uncentred), self.added, self.has_processed_edits
            )
            self._shared.share_weights(self.unsent, edits)
            # If another's change came first, this falls short, and the next call follows both.
            self._shared_epoch += 1
        self.unsent = None

    def reset(self) -> None:
        if self.edited:
            self.revision += 1
            self._spare_earlier_logits(self.edited)
            self._backend.reset_weights()
            self._shared_epoch += 1
            self._clear()

    def _spare_earlier_logits(self, names: Set[str]) -> bool:
        """Whether changing these weights reaches the unembedding."""
        reaches = not names.isdisjoint(self._backend.info.vocabulary_weights())
        if reaches:
            self.unembeddings.renew()()
        return reaches
