"""Which SAEs a call gets, and the hook points inside them."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from ..hooks.points import LOCK, BridgeHookPoint
from ..hooks.scopes import Scope, Scopes
from .attached import AttachedSAE


class _Entry(NamedTuple):
    """An SAE, and the block that it ends with. One that has none is the whole bridge's."""

    sae: AttachedSAE
    scope: Scope | None


class SAERegistry:
    """As with hooks, a `with` block's SAEs are for its thread or task. They hide the SAEs that they replace."""

    def __init__(self, scopes_of_hooks: Scopes) -> None:
        # Oldest first. The list is replaced and never changed, so it can be read without the lock.
        self._entries: list[_Entry] = []
        self._scopes = Scopes()
        # The blocks that stand around one call. No other thread borrows them.
        self._private: set[Scope] = set()
        self._scopes_of_hooks = scopes_of_hooks
        # As in SAELens, a hook on a feature stays with its SAE, and runs whenever that is attached.
        self._points: WeakKeyDictionary[Any, dict[str, BridgeHookPoint]] = WeakKeyDictionary()

    def attached(self, warns: bool = False) -> list[AttachedSAE]:
        """Those that a call made here and now gets."""
        if not (entries := self._entries):
            return []
        own = self._scopes.own()
        # A pool's thread does not inherit the block that gave it its work.
        borrowed = set() if own - self._private else self._scopes.of_other_threads() - self._private
        if warns and any(entry.scope in borrowed for entry in entries):
            warnings.warn(
                "This call gets the SAEs of a `with bridge.saes(...)` block that another thread has open. "
                "Open a block in this thread; an empty one keeps the others' SAEs out.",
                stacklevel=1,
            )
        seen, saes = {None, *own, *borrowed}, list[AttachedSAE]()
        for sae, scope in entries:
            if scope in seen:
                saes = [*(other for other in saes if not sae.replaces(other)), sae]
        return saes

    def names(self, only_cached: bool = False) -> dict[str, list[str]]:
        """Each site inside an attached SAE, with its names."""
        return {site: names for sae in self.attached() for site, names in sae.names(only_cached).items()}

    def points(self) -> dict[str, BridgeHookPoint]:
        return {
            name: self._points[each.sae][name]
            for each in self.attached()
            for names in each.names().values()
            for name in names
        }

    def all_points(self) -> list[BridgeHookPoint]:
        """Also those of SAEs that are not attached now."""
        with LOCK:
            return [point for points in self._points.values() for point in points.values()]

    def add(self, sae: AttachedSAE) -> None:
        """One that replaces a block's SAE ends with that block."""
        with LOCK:
            replaced = [each for each in self._own_entries() if sae.replaces(each.sae)]
            scope = replaced[-1].scope if replaced else None
            self._drop([each for each in replaced if each.scope is scope])
            self._append(sae, scope)

    def remove(self, saes: list[AttachedSAE]) -> None:
        """With any that they hide."""
        with LOCK:
            self._drop([each for each in self._own_entries() if any(sae.replaces(each.sae) for sae in saes)])

    @contextmanager
    def block(self, saes: list[AttachedSAE], is_private: bool) -> Iterator[None]:
        with self._scopes.entered() as scope:
            try:
                with LOCK:
                    self._private = self._private | {scope} if is_private else self._private
                    for sae in saes:
                        self._append(sae, scope)
                yield
            finally:
                with LOCK:
                    self._drop([each for each in self._entries if each.scope is scope])
                    self._private = self._private - {scope}

    def _own_entries(self) -> list[_Entry]:
        seen = {None, *self._scopes.own()}
        return [each for each in self._entries if each.scope in seen]

    def _append(self, sae: AttachedSAE, scope: Scope | None) -> None:
        points = self._points.setdefault(sae.sae, {})
        for names in sae.names().values():
            points |= {name: BridgeHookPoint(name, {}, self._scopes_of_hooks) for name in names if name not in points}
        self._entries = [*self._entries, _Entry(sae, scope)]

    def _drop(self, entries: list[_Entry]) -> None:
        self._entries = [each for each in self._entries if each not in entries]
