"""Loading a quantised layer a second time, as it was before its kernel repacked it.

Each kernel has a packing of its own, and vLLM can undo none. So the first load is recorded: which part of which of the
checkpoint's tensors went where, and through which operations. The record holds no weights, and serves every model's
way of fusing, sharding and padding them.
"""

import os
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cache, partial
from typing import Any, Self

import torch
from safetensors import safe_open
from torch import Tensor, nn
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from ..worker.dispatch import tensors_in

# A tensor of the checkpoint, by its name.
_Read = Callable[[str], Tensor]
# Of an operand that does not come from the checkpoint, such as an index. A larger one might be a weight.
_MOST_KEPT_BYTES = 2**16


class CheckpointFiles:
    """The files that were loaded, as long as they stay as they were."""

    def __init__(self) -> None:
        self._stamps: dict[str, tuple[int, int] | None] = {}
        self._holders: dict[str, str] = {}

    def add(self, paths: Iterable[str]) -> None:
        self._stamps |= {os.path.abspath(path): _stamp(path) for path in paths if path.endswith(".safetensors")}

    def __bool__(self) -> bool:
        return bool(self._stamps)

    def reader(self) -> _Read:
        """It keeps its files open."""
        opened = cache(self._open)
        if not self._holders:
            self._holders = {name: path for path in self._stamps for name in list(opened(path).keys())}
        return lambda name: opened(self._holders[name]).get_tensor(name)

    def _open(self, path: str) -> Any:
        if _stamp(path) != self._stamps[path]:
            raise RuntimeError(
                f"{path} has changed or gone since the model was loaded, and quantised weights are read from it. "
                "Boot again."
            )
        return safe_open(path, "pt")


def _stamp(path: str) -> tuple[int, int] | None:
    if not os.path.exists(path):
        return None
    status = os.stat(path)
    return status.st_size, status.st_mtime_ns


@dataclass(slots=True)
class _View:
    """Where a tensor lies in the memory of another, in bytes from that one's first element."""

    dtype: torch.dtype
    start: int
    shape: torch.Size
    strides: tuple[int, ...]

    @classmethod
    def of(cls, x: Tensor, origin: int) -> Self:
        return cls(x.dtype, _start(x) - origin, x.shape, x.stride())

    def within(self, base: Tensor) -> Tensor:
        offset = (_start(base) + self.start) // self.dtype.itemsize
        return base.new_empty(0, dtype=self.dtype).set_(base.untyped_storage(), offset, self.shape, self.strides)


@dataclass(slots=True)
class _Operand:
    """A tensor that can be made again."""

    make: Callable[[_Read], Tensor]
    view: _View


@dataclass(slots=True)
class _Call:
    """An operation, with an `_Operand` for each tensor that came from the checkpoint."""

    operation: Callable[..., Tensor]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def __call__(self, read: _Read, *first: Tensor) -> Tensor:
        def made(operand: _Operand) -> Tensor:
            return operand.view.within(operand.make(read))

        args, kwargs = tree_map_only(_Operand, made, (self.args, self.kwargs))
        return self.operation(*first, *args, **kwargs)


@dataclass
class _Parameter:
    """A parameter as it was made, and what was written to it."""

    like: Tensor
    origin: int
    writes: list[tuple[_View, _Call]]
    is_recorded: bool = True


@dataclass
class SavedLayer:
    """One layer's tensors as the checkpoint filled them."""

    _parameters: dict[str, _Parameter]
    _files: CheckpointFiles

    def shapes(self) -> dict[str, Tensor]:
        """On the meta device."""
        return {name: parameter.like for name, parameter in self._parameters.items()}

    def load(self) -> dict[str, Tensor]:
        """On the host."""
        read = self._files.reader()
        tensors = {name: torch.zeros_like(like, device="cpu") for name, like in self.shapes().items()}
        for name, parameter in self._parameters.items():
            for view, write in parameter.writes:
                write(read, view.within(tensors[name]))
        return tensors


class Recording(TorchDispatchMode):
    """Enter it around the load, which must take its weights through `follow`."""

    def __init__(self, layers: list[nn.Module], files: CheckpointFiles) -> None:
        super().__init__()
        self._files = files
        self._parameters: dict[StorageWeakRef, _Parameter] = {}
        self._layers: dict[nn.Module, dict[str, _Parameter]] = {layer: {} for layer in layers}
        for layer in layers:
            for name, tensor in layer.named_parameters(recurse=False):
                parameter = _Parameter(torch.empty_like(tensor.data, device="meta"), _start(tensor), [])
                self._layers[layer][name] = self._parameters.setdefault(_memory(tensor), parameter)
        # How to make again each tensor that came from the checkpoint, and where it starts in its memory.
        self._made: dict[StorageWeakRef, tuple[Callable[[_Read], Tensor], int]] = {}

    def follow(self, weights: Iterable[tuple[str, Tensor]]) -> Iterator[tuple[str, Tensor]]:
        for name, tensor in weights:
            self._made[_memory(tensor)] = partial(_read_one, name), _start(tensor)
            yield name, tensor

    def saved_layers(self) -> Iterator[tuple[nn.Module, SavedLayer]]:
        """Those whose loading can be repeated."""
        for layer, parameters in self._layers.items():
            filled = {name: each for name, each in parameters.items() if each.writes}
            if self._files and filled and all(each.is_recorded for each in parameters.values()):
                yield layer, SavedLayer(filled, self._files)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        if func.is_view or not args:
            return result
        if func._schema.is_mutable:
            self._note_write(func, args, kwargs)
        elif isinstance(result, Tensor) and any(_memory(x) in self._made for x in tensors_in(args)):
            call = self._call(func, args, kwargs)
            if call is not None:
                self._made.setdefault(_memory(result), (call, _start(result)))
        return result

    def _note_write(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        target = args[0]
        if not isinstance(target, Tensor):
            return
        self._made.pop(_memory(target), None)
        parameter = self._parameters.get(_memory(target))
        if parameter is None:
            return
        call = self._call(func, args[1:], kwargs)
        if call is None:
            parameter.is_recorded = False
        else:
            parameter.writes.append((_View.of(target, parameter.origin), call))

    def _call(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> _Call | None:
        others = [x for x in tensors_in((args, kwargs)) if _memory(x) not in self._made]
        if any(x.nbytes > _MOST_KEPT_BYTES for x in others):
            return None
        return _Call(func, *tree_map_only(Tensor, self._operand, (args, kwargs)))

    def _operand(self, x: Tensor) -> _Operand | Tensor:
        if _memory(x) not in self._made:
            return x.clone()
        make, origin = self._made[_memory(x)]
        return _Operand(make, _View.of(x, origin))


def _read_one(name: str, read: _Read) -> Tensor:
    return read(name)


def _memory(x: Tensor) -> StorageWeakRef:
    """Unlike an address, this is not given to a later tensor."""
    return StorageWeakRef(x.untyped_storage())


def _start(x: Tensor) -> int:
    return int(x.storage_offset()) * x.itemsize
