"""The copies of weights that users hold, and the way from an edit of one to the engine."""

import threading
from collections.abc import Iterator, Set
from functools import partial
from typing import Self

import torch
from torch import Tensor

from ..._utils.tensors import dtype_named
from ...edits import Edit
from ...protocol.backend import Backend
from ...protocol.model_info import W_U
from .edit_log import EditLog
from .editing import Editor
from .processing import Processing
from .store import WeightStore
from .tensor import Memory, Weight, check_value

_IN_HOOK = "a hook of its own bridge is running, and the rest of that call would not see it. Edit between calls"
_REPLACED = "it was read before `enable_compatibility_mode`, and is no longer the model's. Read it again, or clone it"


class WeightCopies:
    """Names are those of `tl_parameters`. With "*" for the layer, as in "blocks.*.attn.W_Q", it is every block's."""

    def __init__(self, backend: Backend, processing: Processing, edit_log: EditLog) -> None:
        self.edit_log = edit_log
        self._backend = backend
        self._info = backend.info
        self._processing = processing
        self._store = WeightStore(backend, processing, edit_log)
        self._editor = Editor(backend, processing, self._store, edit_log)
        self._given: dict[str, Weight] = {}
        # Name -> its memory, and its layer if that is a stack.
        self._places: dict[str, tuple[Memory, int | None]] = {}
        self._written: set[str] = set()
        # Kept until they are fetched again, in case that is interrupted.
        self._outdated: set[str] = set()
        self._n_writes = 0
        # Whether weights that nobody edited were processed from some that were.
        self._inherits_edits = bool(edit_log.edited)
        self._reset_is_due = False
        # Keeps the copies that were made before compatibility mode able to refuse an edit.
        self._earlier: WeightCopies | None = None
        self._is_replaced = False
        # The first is held while waiting for calls, whose hooks may need the second.
        self._sending = threading.RLock()
        self._loading = threading.RLock()

    def __contains__(self, name: str) -> bool:
        return name in self._store

    def names(self) -> list[str]:
        return list(self._info.ranks_of_weight)

    def get(self, name: str) -> Tensor:
        with self._loading:
            if name not in self._places:
                with torch.inference_mode(False):
                    self._places[name] = self._stack(name) if "*" in name else self._place(name, self._first(name))
            self._places[name][0].read()
            return self._handle(name)

    def assign(self, name: str, value: Tensor) -> None:
        old = self.get(name)
        assert isinstance(old, Weight)
        if value is not old:
            check_value(old, value)
            # As in torch, whoever holds the tensor that is replaced keeps its values.
            self._places[name][0].release(self._given.pop(name))
            self.get(name).data = value

    def named_parameters(
        self, module: str, prefix: str, recurse: bool, remove_duplicate: bool
    ) -> Iterator[tuple[str, Tensor]]:
        """As `nn.Module`'s, for the module at that path. Each weight is fetched when its values are first used."""
        start = f"{module}." if module else ""
        for name in self._info.weights:
            inner = name.removeprefix(start)
            is_duplicate = name == W_U and not module and self._editor.twin(name)
            if name.startswith(start) and (recurse or "." not in inner) and not (remove_duplicate and is_duplicate):
                yield f"{prefix}.{inner}" if prefix else inner, self._unloaded(name)

    def built_in_edits(self, seen: Set[str], written: Set[str]) -> list[tuple[str, Edit]]:
        if not (self._editor.is_processed or self.edit_log.added):
            return []
        return self._editor.built_in_edits(seen, written)

    def apply_edits(self) -> None:
        """Send the engine what was written since the last call. It waits for the calls that are running."""
        if self._info.shares_edits:
            self._follow()
        if not (self._written or self.edit_log.unsent or self._reset_is_due) or self._backend.is_in_hook():
            return
        with self._sending, torch.inference_mode(False):
            if self._reset_is_due:
                self.reset()
            n_writes = self._n_writes
            written = {name: self._values(name) for name in sorted(self._written.copy())}
            broken = [name for name, values in written.items() if not _is_finite(values)]
            if broken:
                self._restore(broken)
                raise ValueError(
                    f"{', '.join(broken)} held NaN or infinity after an edit, and now has the values that the last "
                    "call used. Check the edit, for instance for a direction of length 0."
                )
            changed = {name: values for name, values in written.items() if self._differs(name)}
            if changed:
                self._editor.record(changed, self._current)
            # Another thread may have written again meanwhile.
            if self._n_writes == n_writes:
                self._written -= written.keys()
            self.edit_log.send()

    def reset(self) -> None:
        if self._backend.is_in_hook():
            raise RuntimeError(f"The weights cannot be reset: {_IN_HOOK}.")
        with self._sending:
            self._follow()
            # If this is interrupted, the next call finishes it.
            self._reset_is_due = True
            self._written |= self.edit_log.edited
            if self._inherits_edits:
                self._written.update(self._places)
            self.edit_log.reset()
            self._store.forget_shifts()
            self._restore([name for name in self._written if name in self._places and "*" not in name])
            self._written.clear()
            self._reset_is_due = False
            self._inherits_edits = False

    def with_processing(self, processing: Processing) -> Self:
        """The copies that take the place of these."""
        if processing.steps() == self._processing.steps():
            return self
        if self.edit_log.has_processed_edits or (self._editor.is_processed and any(map(self._differs, self._written))):
            raise RuntimeError(
                "Processed weights were edited, and other flags would give those edits another meaning. "
                "Call `reset_weights()` first."
            )
        self.apply_edits()
        if self.edit_log.edited:
            self.edit_log.begin_epoch()
        successor = type(self)(self._backend, processing, self.edit_log)
        successor._earlier = self
        self._is_replaced = True
        self._given = {}
        self._places = {}
        return successor

    def release(self) -> None:
        """The engine is closed, and what users hold is theirs."""
        self._given = {}
        self._places = {}
        self._written = set()

    def _follow(self) -> None:
        """Give the copies what others have written to a server's weights. One with an edit to send keeps that."""
        if self._backend.is_in_hook():
            return
        with self._sending, torch.inference_mode(False):
            changed = self.edit_log.follow()
            if changed:
                self._store.forget_shifts()
                self._inherits_edits = True
                self._outdated |= set(self._places) if self._editor.is_processed else changed & self._places.keys()
            own = self._written | set(filter(None, map(self._editor.twin, self._written)))
            self._restore([name for name in self._outdated - own if name in self._places and "*" not in name])
            self._outdated = set()

    def _on_write(self, memory: Memory, extent: range) -> None:
        if self._backend.is_closed():
            return
        if self._is_replaced:
            raise RuntimeError(f"This {memory.name} was changed, but {_REPLACED}.")
        names = [memory.name]
        if "*" in memory.name:
            size = memory.values[0].nbytes
            names = self._layers(memory.name)[extent.start // size : -(-extent.stop // size)]
        in_hook = _IN_HOOK if self._backend.is_in_hook() else None
        reasons = {name: in_hook or self._editor.refusal(name) for name in names}
        refused = [name for name in names if reasons[name] and self._differs(name)]
        if refused:
            self._restore(names)
            raise NotImplementedError(f"{refused[0]} cannot be edited: {reasons[refused[0]]}. It has been restored.")
        for name in names:
            if not reasons[name]:
                self._n_writes += 1
                self._written.add(name)
                self._outdate_twin(name)

    def _outdate_twin(self, name: str) -> None:
        twin = self._editor.twin(name)
        if twin and twin in self._places:
            self._written.discard(twin)
            source = self._places[name][0]
            self._places[twin][0].load = lambda: source.values.T

    def _restore(self, names: list[str]) -> None:
        for name in names:
            if not self._is_placeholder(name):
                memory, layer = self._places[name]
                (memory.values if layer is None else memory.values[layer]).copy_(self._store.fetch(name))
                memory.load = None
                self._outdate_twin(name)
            self._written.discard(name)

    def _differs(self, name: str) -> bool:
        return not torch.equal(self._values(name), self._store.fetch(name))

    def _current(self, name: str) -> Tensor:
        return self._values(name) if name in self._places else self._first(name)

    def _first(self, name: str) -> Tensor:
        """The values with which a copy starts. Its twin may have been edited since the last call."""
        twin = self._editor.twin(name)
        if twin and twin in self._written and twin in self._places:
            return self._values(twin).T.contiguous()
        return self._store.fetch(name)

    def _values(self, name: str) -> Tensor:
        memory, layer = self._places[name]
        return memory.read() if layer is None else memory.read()[layer]

    def _is_placeholder(self, name: str) -> bool:
        return not self._places[name][0].values.is_contiguous()

    def _handle(self, name: str) -> Weight:
        if name not in self._given:
            memory, layer = self._places[name]
            with torch.inference_mode(False):
                self._given[name] = memory.track((memory.values if layer is None else memory.values[layer]).detach())
            self._given[name]._is_whole = True
        return self._given[name]

    def _place(self, name: str, values: Tensor) -> tuple[Memory, None]:
        return Memory(name, values, self._on_write), None

    def _unloaded(self, name: str) -> Tensor:
        with self._loading, torch.inference_mode(False):
            if name not in self._places:
                # NaN, so that nothing which reads past `Weight` gets plausible values.
                nothing = torch.full((), torch.nan, dtype=dtype_named(self._info.dtype), device=self._info.device)
                self._places[name] = self._place(name, nothing.expand(self._info.weights[name].shape))
                self._places[name][0].load = partial(self._first, name)
            return self._handle(name)

    def _layers(self, pattern: str) -> list[str]:
        return [pattern.replace("*", str(layer)) for layer in range(self._info.n_layers)]

    def _stack(self, pattern: str) -> tuple[Memory, None]:
        """Each block's weight becomes a view of the stack, so that the two cannot disagree."""
        names = self._layers(pattern)
        values = torch.stack([self._current(name) for name in names])
        stack, _ = self._place(pattern, values)
        for layer, name in enumerate(names):
            if name in self._places:
                self._places[name][0].move_into(stack, layer)
            self._places[name] = stack, layer
        return stack, None


def _is_finite(values: Tensor) -> bool:
    return all(bound.isfinite() for bound in torch.aminmax(values))
