"""The tensors that stand for weights. They and their views report each write, so no call has to look for edits."""

import weakref
from collections.abc import Callable, Iterator
from typing import Any, Self, cast

import numpy as np
import torch
from torch import Tensor
from torch._C import DisableTorchFunctionSubclass as untracked

# These need no values, so they copy nothing from the engine.
_METADATA = frozenset(
    "shape size dim ndim numel nelement __len__ dtype element_size itemsize nbytes is_floating_point is_complex device "
    "is_cuda is_cpu is_meta is_sparse layout requires_grad is_leaf grad grad_fn _base".split()
)
_RESHAPING = frozenset(
    "set_ resize_ resize_as_ as_strided_ t_ transpose_ swapaxes_ swapdims_ squeeze_ unsqueeze_".split()
)
_set_data = Tensor.data.__set__  # type: ignore[attr-defined]


def refuse_gradient(what: str) -> NotImplementedError:
    return NotImplementedError(
        f"{what} cannot have a gradient: the engine's weights stay frozen. Learn a tensor of your own in a hook, "
        "or take `.detach().clone()` of the weight. For activations, call `bridge.requires_grad_(True)`."
    )


class Memory:
    """The copy of one weight, or of one of every block's, and the tensors that view it."""

    def __init__(self, name: str, values: Tensor, on_write: Callable[["Memory", range], None]) -> None:
        self.name = name
        self.values = values
        # Gives the right values, while `values` are a placeholder or out of date.
        self.load: Callable[[], Tensor] | None = None
        # It is told which elements may have changed. Weak, so that one row does not keep every other weight alive.
        self.on_write = weakref.WeakMethod(on_write)
        self._views: weakref.WeakValueDictionary[int, Weight] = weakref.WeakValueDictionary()

    def read(self) -> Tensor:
        if self.load is not None:
            with torch.inference_mode(False), untracked():
                values = self.load()
                if self.values.is_contiguous():
                    self.values.copy_(values)
                else:
                    self.values = values.contiguous()
                    for view in list(self._views.values()):
                        _set_data(view, self.values)
            self.load = None
        return self.values

    def track(self, tensor: Tensor, detached: bool = False) -> "Weight":
        view = _as_weight(tensor)
        view._memory = self
        view._detached = detached
        self._views[id(view)] = view
        return view

    def move_into(self, stack: "Memory", index: int) -> None:
        """Have every view look at one layer of a stack, which has the same values."""
        layer = stack.values[index]
        with untracked():
            for view in list(self._views.values()):
                start = layer.storage_offset() * layer.itemsize // view.itemsize + view.storage_offset()
                _set_data(view, view.new_empty(0).set_(layer.untyped_storage(), start, view.shape, view.stride()))
                view._memory = stack
                stack._views[id(view)] = view

    def release(self, view: "Weight") -> None:
        """It keeps its values, and becomes the user's own tensor."""
        with torch.inference_mode(False), untracked():
            _set_data(view, view.detach().clone())
        view._memory = None
        view._is_whole = False
        del self._views[id(view)]

    def release_detached(self, within: range) -> None:
        for view in [view for view in self._views.values() if view._detached]:
            extent = _extent(view)
            if within.start <= extent.start and extent.stop <= within.stop:
                self.release(view)

    def report(self, view: Tensor) -> None:
        on_write = self.on_write()
        if on_write:
            on_write(self, _extent(view))


class Weight(Tensor):
    """A weight, or a view of one. Whatever is computed from it is a plain tensor."""

    _memory: Memory | None = None
    # Whether it came through `.data` or `.detach()`, after which autograd may treat it as the user's own.
    _detached = False
    # Whether it is the very tensor that an attribute gives.
    _is_whole = False

    @classmethod
    def __torch_function__(
        cls, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        name = getattr(func, "__name__", "")
        with untracked():
            if name in _METADATA or (name == "__get__" and getattr(func.__self__, "__name__", "") in _METADATA):
                return func(*args, **kwargs)
            tensors = list(_tensors((args, kwargs)))
            views = [(each, each._memory) for each in tensors if isinstance(each, Weight) and each._memory]
            for _, memory in views:
                memory.read()
            with_grad = torch.is_grad_enabled()
            if views and views[0][0] is tensors[0] and _is_in_place(name):
                if name in _RESHAPING and views[0][0]._is_whole:
                    raise NotImplementedError(f"{views[0][1].name} keeps its shape and memory, so `{name}` is refused.")
                with_grad = with_grad and _check_in_place(name, *views[0], tensors[1:])
            versions = [_version(view) for view, _ in views]
            with torch.set_grad_enabled(with_grad):
                result = func(*args, **kwargs)
            for (view, memory), version in zip(views, versions, strict=True):
                if (version is None and _is_in_place(name)) or _version(view) != version:
                    # The value that is assigned may be a view too, and the index is not about it.
                    is_target = name == "__setitem__" and view is args[0]
                    memory.report(_written(view, args[1]) if is_target else view)
            return _tracked(result, views, name == "detach")

    @property
    def data(self) -> Tensor:
        # torch's own has a separate version counter.
        return self.detach()

    @data.setter
    def data(self, value: Tensor) -> None:
        memory = self._memory
        if memory is not None and not _is_same_view(self, value):
            if self._detached:
                memory.release(self)
            else:
                check_value(self, value)
                memory.read()
                # As in torch, an earlier `old = weight.data` keeps the old values.
                memory.release_detached(_extent(self))
                overlaps = isinstance(value, Weight) and value._memory is memory
                self.copy_(value.detach().clone() if overlaps else value.detach())
        if self._memory is None:
            with untracked():
                _set_data(self, value)

    @property
    def requires_grad(self) -> bool:
        with untracked():
            return super().requires_grad

    @requires_grad.setter
    def requires_grad(self, wanted: bool) -> None:
        self.requires_grad_(wanted)

    def requires_grad_(self, requires_grad: bool = True) -> Self:
        if requires_grad and self._memory is not None and not self._detached:
            raise refuse_gradient(self._memory.name)
        with untracked():
            super().requires_grad_(requires_grad)
        return self

    def _plain(self) -> Tensor:
        return self.detach().clone().requires_grad_(self.requires_grad)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return self._plain()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._plain().__reduce_ex__(protocol)


def check_value(weight: Weight, value: object) -> None:
    name = weight._memory and weight._memory.name
    if not isinstance(value, Tensor):
        raise AttributeError(f"The engine's {name} can be set only to a tensor, not to a {type(value).__name__}.")
    if value.shape != weight.shape or not value.is_floating_point():
        raise ValueError(
            f"{name} takes floating-point values of shape {tuple(weight.shape)} here, "
            f"and was given {value.dtype} of shape {tuple(value.shape)}."
        )


def _as_weight(tensor: Tensor) -> Weight:
    # `as_subclass` would make a view, which holds on to its base's memory and which autograd treats otherwise.
    tensor.__class__ = Weight
    return cast(Weight, tensor)


def _tensors(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, tuple | list | dict):
        for each in value.values() if isinstance(value, dict) else value:
            yield from _tensors(each)


def _is_in_place(name: str) -> bool:
    return name.endswith("_") and (not name.startswith("__") or name.startswith(("__i", "__setitem")))


def _check_in_place(name: str, view: Weight, memory: Memory, operands: list[Tensor]) -> bool:
    """Whether autograd may see the operation. It must not put the weight in an autograd graph."""
    if view.requires_grad or not any(each.requires_grad for each in operands):
        return True
    if not view._detached:
        raise NotImplementedError(
            f"{memory.name} stays frozen, so `{name}` could pass no gradient to its operand. "
            "Edit through `.data` or under `torch.no_grad()`, or use a hook to learn the operand."
        )
    return False


def _version(view: Tensor) -> int | None:
    return None if view.is_inference() else view._version


def _written(view: Tensor, index: Any) -> Tensor:
    """Assigning to one layer of a stack leaves the others alone."""
    first = index[0] if isinstance(index, tuple) and index else index
    return view[first] if type(first) is int else view


def _extent(view: Tensor) -> range:
    """The bytes of its storage from its first element to its last."""
    with untracked():
        reach = sum((size - 1) * stride for size, stride in zip(view.shape, view.stride(), strict=True))
        start = int(view.storage_offset())
        return range(start * view.itemsize, (start + reach + 1 if view.numel() else start) * view.itemsize)


def _is_same_view(one: Tensor, other: object) -> bool:
    with untracked():
        return isinstance(other, Weight) and one.device == other.device and one.is_set_to(other)


def _tracked(result: Any, views: list[tuple[Weight, Memory]], detached: bool) -> Any:
    """`result`, with whatever in it is the memory of one of `views` made to report writes, or to refuse them."""
    if type(result) in (tuple, list) and result and isinstance(result[0], Tensor):
        return type(result)(_tracked(each, views, detached) for each in result)
    for view, memory in views:
        if isinstance(result, np.ndarray) and result.ctypes.data == view.data_ptr():
            result.flags.writeable = False
        elif type(result) is Tensor and result.layout == torch.strided and torch._C._is_alias_of(result, view):  # type: ignore[attr-defined]
            return memory.track(result, detached or view._detached)
    if detached and type(result) is Tensor:
        # `nn.Parameter` wants the class to stay, also of a view that was released.
        return _as_weight(result)
    return result
