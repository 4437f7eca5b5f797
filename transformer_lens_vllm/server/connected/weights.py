"""Edits of the weights that all of a server's users share."""

import threading
from collections.abc import Callable
from functools import partial

from msgspec.structs import replace

from ...protocol.backend import Backend, SharedEdits, WeightUpdate
from ...protocol.sites import split_site
from ..errors import RequestError

_BIASES = ("attn.b_O", "mlp.b_out")


class SharedWeights:
    """Every change begins an epoch, so a job that was made for earlier weights is refused."""

    def __init__(self, backend: Backend) -> None:
        self.edits = SharedEdits()
        self._backend = backend
        self._lock = threading.Lock()

    def edits_after(self, epoch: int) -> SharedEdits | None:
        """It waits for a change that is under way."""
        with self._lock:
            return None if epoch == self.edits.epoch else self.edits

    def require_plain_edits(self) -> None:
        """For a job that no bridge has made."""
        if self.edits.added:
            raise RequestError(
                f"A bridge has set {min(self.edits.added)}, which this model lacks, so only connected bridges can run "
                "it. Serve that bias as a preset's edit, or call reset_weights()."
            )

    def set(self, update: WeightUpdate, edits: SharedEdits) -> None:
        """`edits` are all that the client knows of, with these."""
        self._validate(update, edits)
        with self._lock:
            before = self.edits
            joined = replace(
                edits,
                edited=before.edited | edits.edited | update.values.keys(),
                uncentred=before.uncentred | edits.uncentred,
                has_processed_edits=before.has_processed_edits or edits.has_processed_edits,
            )
            self._change(joined, partial(self._write, update))

    def reset(self) -> None:
        def restore() -> None:
            self._backend.reset_weights()
            self._write(WeightUpdate({}, tied=True, epoch=0))

        with self._lock:
            self._change(SharedEdits(), restore)

    def _change(self, edits: SharedEdits, change: Callable[[], None]) -> None:
        self.edits = replace(edits, epoch=self.edits.epoch + 1)
        change()

    def _write(self, update: WeightUpdate) -> None:
        self._backend.set_weights(replace(update, epoch=self.edits.epoch))

    def _validate(self, update: WeightUpdate, edits: SharedEdits) -> None:
        info = self._backend.info
        update.validate(info)
        if not all(x.is_floating_point() for x in (*update.values.values(), *edits.added.values())):
            raise ValueError("Weights must be floating-point tensors.")
        modules = {name.rpartition(".")[0] for name in info.ranks_of_weight}
        if not (edits.edited | edits.added.keys() <= info.ranks_of_weight.keys() and edits.uncentred <= modules):
            raise ValueError("This edit names a weight that the model does not have.")
        for name, bias in edits.added.items():
            if split_site(name)[1] not in _BIASES or bias.shape != (info.d_model,):
                raise ValueError(f"{name} is no bias that can be added to this model.")
