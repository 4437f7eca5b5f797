"""A bridge's hooks. They live on TransformerLens' own `HookPoint`s, and each call takes a snapshot of them."""

import copy
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal, Self

from torch import Tensor
from transformer_lens.hook_points import HookPoint

from ..saes.registry import SAERegistry
from .frozen import EditCopier
from .names import HookNames, site_named
from .points import LOCK, BridgeHookPoint, Direction, Scopes, refuse_other_threads_block

HookFunction = Callable[..., Any]
HookTarget = str | Callable[[str], bool]
HookList = Sequence[tuple[HookTarget, HookFunction]]


@dataclass(frozen=True)
class AttachedHook:
    """A function or an edit, with the site that it acts on and the point that it was given to."""

    site: str
    point: HookPoint
    function: HookFunction


class HookRegistry:
    """Holds the hook points, and knows which of their hooks a call gets."""

    def __init__(self, names: HookNames, run_point: Callable[["HookRegistry", str, Tensor], Tensor]) -> None:
        """`run_point` is what a point does when it is called like a function."""
        self._names = names
        self._used_points: dict[str, BridgeHookPoint] = {}
        self._scopes = Scopes()
        self._attached: Callable[[], list[AttachedHook]] = partial(self._find_attached, "fwd")
        run = partial(run_point, self)
        self.saes = SAERegistry(lambda name: BridgeHookPoint(name, {}, self._scopes, run))
        names.of_sae_site = self.saes.names
        self.points: dict[str, HookPoint] = {}
        for of_site in names.of_site.values():
            for name in of_site:
                self.points[name] = BridgeHookPoint(name, self._used_points, self._scopes, run)

        # No call of text alone has a value for these, so `hook_dict` leaves them out.
        self._vision_points = {
            name: BridgeHookPoint(name, self._used_points, self._scopes, run) for name in names.vision
        }

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        """The copy of a module holds the same bridge, so its points need no copy of every other point."""
        return self

    def hook_dict(self) -> dict[str, HookPoint]:
        """With the points inside the SAEs that the caller has attached."""
        of_saes = self.saes.points()
        if not of_saes:
            return self.points
        return self.points | of_saes

    def frozen(self) -> Self:
        """A registry whose snapshots stay what they are now."""
        frozen = copy.copy(self)
        frozen._attached = self.snapshot().copy
        return frozen

    def add(
        self,
        target: HookTarget,
        function: HookFunction,
        dir: Direction,
        is_permanent: bool,
        level: int | None,
        prepend: bool,
    ) -> None:
        """Attach a hook for the whole bridge."""
        for hook in self.resolve([(target, function)], dir):
            hook.point.add_hook(hook.function, dir, is_permanent=is_permanent, level=level, prepend=prepend)

    def remove(self, direction: Direction | Literal["both"], including_permanent: bool, level: int | None) -> None:
        for point in self._all_points():
            if point.fwd_hooks or point.bwd_hooks:
                point.remove_hooks(direction, including_permanent=including_permanent, level=level)

    def clear_contexts(self) -> None:
        for point in self._all_points():
            if point.ctx:
                point.clear_context()

    @contextmanager
    def block(
        self, forward: HookList, backward: HookList, removes: bool, on_end: Callable[[], None] | None
    ) -> Iterator[None]:
        """Attach hooks for this thread or task. Without `removes`, they become the whole bridge's at the end."""
        resolved: list[tuple[Direction, AttachedHook]] = [("fwd", hook) for hook in self.resolve(forward, "fwd")]
        resolved += [("bwd", hook) for hook in self.resolve(backward, "bwd")]
        handles = []
        with self._scopes.entered() as scope:
            try:
                with LOCK:
                    for dir, hook in resolved:
                        handle = hook.point.add_hook(hook.function, dir)
                        self._scopes.of_hook[handle.hook.id] = scope
                        handles.append((hook.point, handle))
                yield
            finally:
                with LOCK:
                    for point, handle in handles:
                        if removes:
                            point.remove_handle(handle)
                        del self._scopes.of_hook[handle.hook.id]
                if on_end is not None:
                    on_end()

    def resolve(self, hooks: HookList, dir: Direction = "fwd") -> list[AttachedHook]:
        points = self.hook_dict() if hooks else {}
        resolved = []
        for hook in hooks:
            if not _is_target_and_function(hook):
                raise TypeError(f"{dir}_hooks is a list of (name or filter, function) pairs, and holds {hook!r}.")
            target, function = hook
            if dir == "fwd" and isinstance(target, str) and target in self._vision_points:
                resolved.append(AttachedHook(self._names.vision[target], self._vision_points[target], function))
                continue
            selected = self._names.select(target)
            if dir == "bwd":
                selected = self._names.with_gradients(selected, strict=not callable(target))
            resolved += [AttachedHook(site, points[name], function) for name, site in selected.items()]
        return resolved

    def snapshot(self, extra: HookList = (), allows_gradients: bool = False) -> list[AttachedHook]:
        """The attached hooks, in the order in which they run at each site, and then a call's own. Edits are copies."""
        hooks = self._attached() + self.resolve(extra)
        if not hooks:
            return []
        copier = EditCopier(allows_gradients)
        return [replace(hook, function=copier.hook(hook.function)) for hook in hooks]

    def backward_hooks(self, extra: HookList = ()) -> list[AttachedHook]:
        hooks = self._find_attached("bwd") + self.resolve(extra, "bwd")
        self._names.with_gradients({hook.point.name: hook.site for hook in hooks}, strict=True)
        return hooks

    def at_point(self, name: str, dir: Direction) -> list[AttachedHook]:
        """The attached hooks of one site, under any of its names."""
        wanted = site_named(name, self._names.aliases)
        return self._find_attached(dir, lambda site: site == wanted)

    def _all_points(self) -> list[HookPoint]:
        return [*self.points.values(), *self._vision_points.values(), *self.saes.all_points()]

    def _find_attached(self, dir: Direction, reaches: Callable[[str], bool] = lambda site: True) -> list[AttachedHook]:
        with LOCK:
            own = self._scopes.own()
            points = [*self._used_points.values(), *self.saes.points().values()]
            points = [point for point in points if reaches(site_named(point.name, self._names.aliases))]
            if not own:
                self._check_other_threads(points, dir)
            attached = [(point, point.handles_for(own, dir)) for point in points]
            saes = []
            if dir == "fwd":
                self.saes.check_other_threads(lambda sae: reaches(sae.site))
                saes = [sae for sae in self.saes.attached() if reaches(sae.site)]
        ranked = []
        for point, handles in attached:
            # Handles are numbered as they are made. One that stands before an older one was prepended.
            for place, handle in enumerate(handles):
                prepended = any(later.hook.id < handle.hook.id for later in handles[place + 1 :])
                site = self._names.vision.get(point.name) or self._names.site_of(point.name)
                hook = AttachedHook(site, point, handle.user_hook)
                rank = -handle.hook.id if prepended else handle.hook.id
                ranked.append((rank, hook))
        ranked.sort(key=lambda pair: pair[0])
        first = [AttachedHook(sae.site, self.points[sae.spellings[0]], sae) for sae in saes]
        return first + [hook for _, hook in ranked]

    def _check_other_threads(self, points: list[BridgeHookPoint], dir: Direction) -> None:
        foreign = self._scopes.of_other_threads()
        if not foreign:
            return
        handles = (handle for point in points for handle in point.handles_for(foreign, dir))
        if any(handle.hook.id in self._scopes.of_hook for handle in handles):
            raise refuse_other_threads_block("hooks", "hooks")


def _is_target_and_function(hook: object) -> bool:
    if not isinstance(hook, tuple | list) or len(hook) != 2:
        return False
    target, function = hook
    return target is not None and callable(function)
