"""Which SAEs a call gets, and the hook points inside them."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from ..hooks.points import LOCK, BridgeHookPoint, Scope, Scopes, refuse_other_threads_block
from .attached import AttachedSAE


class _Entry(NamedTuple):
    """An SAE, and the block that it ends with. One that has none is the whole bridge's."""

    sae: AttachedSAE
    scope: Scope | None


class SAERegistry:
    """As with hooks, a `with` block's SAEs are for its thread or task. They hide the SAEs that they replace."""

    def __init__(self, make_point: Callable[[str], BridgeHookPoint]) -> None:
        # Oldest first. The list is replaced and never changed, so it can be read without the lock.
        self._entries: list[_Entry] = []
        self._scopes = Scopes()
        # The blocks that stand around one call. No other thread's call can be meant to get them.
        self._private: set[Scope] = set()
        self._make_point = make_point
        # As in SAELens, a hook on a feature stays with its SAE, and runs whenever that is attached.
        self._points: WeakKeyDictionary[Any, dict[str, BridgeHookPoint]] = WeakKeyDictionary()

    def attached(self) -> list[AttachedSAE]:
        """Those that a call made here and now gets."""
        if not self._entries:
            return []
        saes: list[AttachedSAE] = []
        for sae, _ in self._own_entries():
            saes = [*(other for other in saes if not sae.replaces(other)), sae]
        return saes

    def check_other_threads(self, matters: Callable[[AttachedSAE], bool]) -> None:
        """Raise if the caller is in no block, and another thread's has an SAE that matters to it."""
        if not self._entries or self._scopes.own() - self._private:
            return
        foreign = self._scopes.of_other_threads() - self._private
        if any(scope in foreign and matters(sae) for sae, scope in self._entries):
            raise refuse_other_threads_block("saes", "SAEs")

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
                    if is_private:
                        self._private = self._private | {scope}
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
            points |= {name: self._make_point(name) for name in names if name not in points}
        self._entries = [*self._entries, _Entry(sae, scope)]

    def _drop(self, entries: list[_Entry]) -> None:
        self._entries = [each for each in self._entries if each not in entries]
