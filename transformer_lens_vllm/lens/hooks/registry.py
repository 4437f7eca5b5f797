"""A bridge's hooks. They live on TransformerLens' own `HookPoint`s, and each call takes a snapshot of them."""

import copy
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, Self

from transformer_lens.hook_points import HookPoint

from .frozen import Freezer
from .names import HookNames
from .points import LOCK, BridgeHookPoint
from .scopes import Scopes

HookFunction = Callable[..., Any]
HookTarget = str | Callable[[str], bool]
HookList = Sequence[tuple[HookTarget, HookFunction]]


@dataclass(frozen=True)
class AttachedHook:
    """A function or an edit, with the site that it acts on and the point that it was given to."""

    site: str
    point: HookPoint
    function: HookFunction


def refuse_backward(argument: str) -> NotImplementedError:
    return NotImplementedError(
        f"`{argument}` needs gradients, and vLLM has no backward pass. Use TransformerLens for that."
    )


class HookRegistry:
    """Holds the hook points, and knows which of their hooks a call gets."""

    def __init__(self, names: HookNames) -> None:
        self._names = names
        self._used_points: dict[str, BridgeHookPoint] = {}
        self._scopes = Scopes()
        self._attached: Callable[[], list[AttachedHook]] = self._find_attached
        self.points: dict[str, HookPoint] = {
            name: BridgeHookPoint(name, self._used_points, self._scopes)
            for of_site in names.of_site.values()
            for name in of_site
        }

    def frozen(self) -> Self:
        """A registry whose snapshots stay what they are now."""
        frozen = copy.copy(self)
        frozen._attached = self.snapshot().copy
        return frozen

    @contextmanager
    def block(self, hooks: HookList, removes: bool, on_end: Callable[[], None]) -> Iterator[None]:
        """Attach hooks for this thread or task. Without `removes`, they become the whole bridge's at the end."""
        resolved, handles = self.resolve(hooks), []
        with self._scopes.entered() as scope:
            try:
                with LOCK:
                    for hook in resolved:
                        handle = hook.point.add_hook(hook.function)
                        self._scopes.of_hook[handle.hook.id] = scope
                        handles.append((hook.point, handle))
                yield
            finally:
                with LOCK:
                    for point, handle in handles:
                        if removes:
                            point.remove_handle(handle)
                        del self._scopes.of_hook[handle.hook.id]
                on_end()

    def resolve(self, hooks: HookList) -> list[AttachedHook]:
        resolved = []
        for hook in hooks:
            if not (isinstance(hook, tuple | list) and len(hook) == 2 and hook[0] is not None and callable(hook[1])):
                raise TypeError(f"fwd_hooks is a list of (name or filter, function) pairs, and holds {hook!r}.")
            selected = self._names.select(hook[0])
            resolved += [AttachedHook(site, self.points[name], hook[1]) for name, site in selected.items()]
        return resolved

    def snapshot(self, extra: HookList = ()) -> list[AttachedHook]:
        """The attached hooks, in the order in which they run at each site, and then a call's own. Edits are copies."""
        freezer = Freezer()
        return [replace(hook, function=freezer.hook(hook.function)) for hook in self._attached() + self.resolve(extra)]

    def _find_attached(self) -> list[AttachedHook]:
        with LOCK:
            own = self._scopes.own()
            # A pool's thread does not inherit the block that gave it its work.
            borrowed = set() if own else self._scopes.of_other_threads()
            attached = [(point, point.handles_for(own or borrowed)) for point in self._used_points.values()]
            borrows = borrowed and any(each.hook.id in self._scopes.of_hook for _, some in attached for each in some)
        if borrows:
            warnings.warn(
                "This call gets the hooks of a `with bridge.hooks(...)` block that another thread has open. Pass them "
                "as fwd_hooks, or open a block in this thread; an empty one keeps the others' hooks out.",
                stacklevel=1,
            )
        ranked = []
        for point, handles in attached:
            if point.bwd_hooks:
                raise refuse_backward(f"the backward hook on {point.name}")
            # Handles are numbered as they are made. One that stands before an older one was prepended.
            for place, handle in enumerate(handles):
                prepended = any(later.hook.id < handle.hook.id for later in handles[place + 1 :])
                hook = AttachedHook(self._names.site_of(point.name), point, handle.user_hook)
                ranked.append((-handle.hook.id if prepended else handle.hook.id, hook))
        return [hook for _, hook in sorted(ranked, key=lambda pair: pair[0])]
