"""Modules that stand for parts of the engine's model. A change to one would not reach the engine, so it raises."""

from typing import Any, NoReturn

from torch import nn

# Where torch keeps what is assigned to a module or registered on it.
_TABLES = "_modules _parameters _buffers _forward_hooks _forward_pre_hooks _backward_hooks _backward_pre_hooks".split()


def refuse_change(what: str) -> AttributeError:
    return AttributeError(
        f"{what} cannot be replaced, removed or given torch's hooks, because the model runs inside the engine. "
        "Use `bridge.add_hook` or `bridge.hooks` with a name from `bridge.hook_dict`."
    )


class SealedTable(dict[str, Any]):
    """One of a module's dicts, which can be read and not changed."""

    def __init__(self, entries: dict[str, Any], path: str) -> None:
        super().__init__(entries)
        self._path = path

    def _refuse(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise refuse_change(f"{self._path} and its parts")

    __setitem__ = __delitem__ = pop = popitem = clear = update = setdefault = _refuse

    def __reduce__(self) -> Any:
        return type(self), (dict(self), self._path)


class Sealed(nn.Module):
    """After `seal`, only attributes that the user adds, and those in `_changeable`, may change."""

    _changeable: tuple[str, ...] = ("training",)
    _sealed_names: frozenset[str] = frozenset()
    _sealed_path = ""

    def seal(self, path: str) -> None:
        state = vars(self)
        state.update({name: SealedTable(state[name], path) for name in _TABLES if name not in self._changeable})
        state.update(_sealed_names=frozenset({*state, *self._modules}), _sealed_path=path)

    def __setattr__(self, name: str, value: Any) -> None:
        self._refuse_if_sealed(name, value)
        super().__setattr__(name, value)

    def __delattr__(self, name: str) -> None:
        self._refuse_if_sealed(name, None)
        super().__delattr__(name)

    def _refuse_if_sealed(self, name: str, value: Any) -> None:
        if not self._sealed_path or name in self._changeable:
            return
        if name in self._sealed_names or hasattr(type(self), name) or isinstance(value, nn.Module):
            raise refuse_change(f"{self._sealed_path}.{name}")
