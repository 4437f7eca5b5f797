"""How the engine's weights differ from the checkpoint's."""

from collections.abc import Set

from torch import Tensor

from ...protocol.backend import Backend, WeightUpdate
from ...protocol.logits import Unembeddings


class EditLog:
    """The edits since the last reset, as raw weights. It outlasts a change of compatibility mode."""

    def __init__(self, backend: Backend) -> None:
        self.unembeddings = Unembeddings(backend)
        self._backend = backend
        # Counts every change, resets included.
        self.revision = 0
        self._clear()

    def _clear(self) -> None:
        self.edited: set[str] = set()
        # Modules whose processed weights the engine now holds, so that nothing centres what they write.
        self.uncentred: set[str] = set()
        # Biases that the model lacks. Built-in edits add them.
        self.added: dict[str, Tensor] = {}
        self.has_processed_edits = False
        # The revision that last changed a call's built-in edits or its unembedding.
        self.epoch = 0
        # Kept until the backend has taken it, so that the next call makes up for an interrupted one.
        self.unsent: WeightUpdate | None = None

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
            self.epoch = self.revision
        earlier = self.unsent.values if self.unsent else {}
        own = {name: value for name, value in values.items() if name in weights}
        self.unsent = WeightUpdate(earlier | own, tied=not processed, epoch=self.epoch)
        self.added = {name: value for name, value in (self.added | lacking).items() if value.any()}
        self.uncentred = self.uncentred | uncentred
        self.edited = self.edited | values.keys()
        self.has_processed_edits |= processed

    def begin_epoch(self) -> None:
        """Built-in edits are about to be computed from edited weights, and would be wrong after a reset."""
        self.epoch = max(self.epoch, self.revision)
        self.unsent = WeightUpdate({}, tied=True, epoch=self.epoch)
        self.send()

    def send(self) -> None:
        if self.unsent is not None:
            self._backend.set_weights(self.unsent)
            self.unsent = None

    def reset(self) -> None:
        if self.edited:
            self.revision += 1
            self._spare_earlier_logits(self.edited)
            self._backend.reset_weights()
            self._clear()

    def _spare_earlier_logits(self, names: Set[str]) -> bool:
        """Whether changing these weights reaches the unembedding."""
        reaches = not names.isdisjoint(self._backend.info.vocabulary_weights())
        if reaches:
            self.unembeddings.renew()()
        return reaches
