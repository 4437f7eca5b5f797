"""Caches that answer to each name of a hook."""

from collections import OrderedDict
from typing import Any

from ..._utils.hints import nearest
from ..saes.names import PREFIX
from .names import GRADIENT, HookNameError


class Activations(dict[str, Any]):
    """A cache's entries. Looking one up under another name of the same site finds it too."""

    def __init__(self, entries: Any = (), spellings: dict[str, list[str]] | None = None) -> None:
        """`spellings` has, for each name of a hook, all the names of its site."""
        super().__init__(entries)
        self.spellings = spellings or {}

    def __reduce__(self) -> Any:
        # Saved as a type that `torch.load` accepts by default, and that needs none of this package.
        return OrderedDict, (), None, None, iter(self.items())

    def __contains__(self, name: object) -> bool:
        return super().__contains__(name) or self._stored_name(name) is not None

    def __missing__(self, name: str) -> Any:
        stored = self._stored_name(name)
        if stored is not None:
            return self[stored]
        hint = "To keep it, name it in the filter." if name in self.spellings else nearest(str(name), self)
        raise HookNameError(f"{name!r} is not in this cache. {hint}")

    def get(self, name: str, default: Any = None) -> Any:
        return self[name] if name in self else default  # noqa: SIM401

    def _stored_name(self, name: object) -> str | None:
        if not isinstance(name, str):
            return None
        base = name.removesuffix(GRADIENT).partition(f".{PREFIX}")[0]
        others = (spelling + name.removeprefix(base) for spelling in self.spellings.get(base, ()))
        return next(filter(super().__contains__, others), None)
