"""Attaching hooks. They live on TransformerLens' own `HookPoint`s, and each call takes a snapshot of them."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, Literal, Self

import torch
from transformer_lens.hook_points import HookIntrospectionMixin, HookPoint

from .frozen import Freezer
from .names import Activations, Names, NamesFilter
from .points import LOCK, Point
from .scopes import Scopes

HookFunction = Callable[..., Any]
HookTarget = str | Callable[[str], bool]
HookList = Sequence[tuple[HookTarget, HookFunction]]


@dataclass(frozen=True)
class Attached:
    site: str
    point: HookPoint
    function: HookFunction


def refuse_backward(argument: str) -> NotImplementedError:
    return NotImplementedError(
        f"`{argument}` needs gradients, and vLLM has no backward pass. Use TransformerLens for that."
    )


class Hooks(HookIntrospectionMixin):
    """The bridge's hook methods."""

    cfg: Any

    def _init_hooks(self, names: Names) -> None:
        self._names = names
        self._used_points: dict[str, Point] = {}
        self._scopes = Scopes()
        self.hook_dict: dict[str, HookPoint] = {
            name: Point(name, self._used_points, self._scopes) for of_site in names.of_site.values() for name in of_site
        }

    def hook_points(self) -> list[HookPoint]:
        return list(self.hook_dict.values())

    def add_hook(
        self,
        name: HookTarget,
        hook_fn: HookFunction,
        dir: Literal["fwd", "bwd"] = "fwd",
        is_permanent: bool = False,
        level: int | None = None,
        prepend: bool = False,
    ) -> None:
        """Attach a hook, by name or by filter, until `reset_hooks`."""
        if dir != "fwd":
            raise refuse_backward(f"dir={dir!r}")
        for hook in self._resolve([(name, hook_fn)]):
            hook.point.add_hook(hook.function, is_permanent=is_permanent, level=level, prepend=prepend)

    def add_perma_hook(self, name: HookTarget, hook_fn: HookFunction, dir: Literal["fwd", "bwd"] = "fwd") -> None:
        self.add_hook(name, hook_fn, dir, is_permanent=True)

    def reset_hooks(
        self,
        clear_contexts: bool = True,
        direction: Literal["fwd", "bwd", "both"] = "both",
        including_permanent: bool = False,
        level: int | None = None,
    ) -> None:
        self.remove_all_hook_fns(direction, including_permanent, level)
        if clear_contexts:
            self.clear_contexts()

    def remove_all_hook_fns(
        self,
        direction: Literal["fwd", "bwd", "both"] = "both",
        including_permanent: bool = False,
        level: int | None = None,
    ) -> None:
        for point in self.hook_dict.values():
            if point.fwd_hooks or point.bwd_hooks:
                point.remove_hooks(direction, including_permanent=including_permanent, level=level)

    def get_caching_hooks(
        self,
        names_filter: NamesFilter = None,
        incl_bwd: bool = False,
        device: str | torch.device | None = None,
        remove_batch_dim: bool = False,
        cache: dict[str, torch.Tensor] | None = None,
        pos_slice: Any = None,
    ) -> tuple[dict[str, torch.Tensor], HookList, HookList]:
        """A dict, Python hooks that fill it at each pass, and no backward hooks. `run_with_cache` is faster."""
        if incl_bwd:
            raise refuse_backward("incl_bwd")
        if pos_slice is not None:
            raise NotImplementedError("A hook cannot tell where each prompt ends. Pass pos_slice to `bridge.record`.")
        kept = Activations(aliases=self._names.aliases) if cache is None else cache

        def keep(activation: torch.Tensor, hook: HookPoint) -> None:
            if remove_batch_dim and len(activation) > 1:
                raise ValueError(f"remove_batch_dim needs one prompt, not {len(activation)}.")
            kept[hook.name] = (activation[0] if remove_batch_dim else activation).to(device)

        return kept, [(name, keep) for name in self._names.select(names_filter)], []

    def add_caching_hooks(
        self,
        names_filter: NamesFilter = None,
        incl_bwd: bool = False,
        device: str | torch.device | None = None,
        remove_batch_dim: bool = False,
        cache: dict[str, torch.Tensor] | None = None,
    ) -> dict[str, torch.Tensor]:
        """Attach the hooks of `get_caching_hooks` until `reset_hooks`, and return their dict."""
        kept, hooks, _ = self.get_caching_hooks(names_filter, incl_bwd, device, remove_batch_dim, cache)
        for name, hook in hooks:
            self.add_hook(name, hook)
        return kept

    def clear_contexts(self) -> None:
        for point in self.hook_dict.values():
            if point.ctx:
                point.clear_context()

    @contextmanager
    def hooks(
        self,
        fwd_hooks: HookList = (),
        bwd_hooks: HookList = (),
        reset_hooks_end: bool = True,
        clear_contexts: bool = False,
    ) -> Iterator[Self]:
        """Attach hooks for the length of a `with` block, for this thread or task and the tasks made inside it.

        >>> with bridge.hooks(fwd_hooks=[("blocks.0.hook_mlp_out", edits.Scale(0.0))]):
        ...     loss = bridge("Hello there", return_type="loss")
        """
        if bwd_hooks:
            raise refuse_backward("bwd_hooks")
        resolved, handles = self._resolve(fwd_hooks), []
        with self._scopes.entered() as scope:
            try:
                with LOCK:
                    for hook in resolved:
                        handle = hook.point.add_hook(hook.function)
                        self._scopes.of_hook[handle.hook.id] = scope
                        handles.append((hook.point, handle))
                yield self
            finally:
                with LOCK:
                    for point, handle in handles:
                        if reset_hooks_end:
                            point.remove_handle(handle)
                        del self._scopes.of_hook[handle.hook.id]
                if clear_contexts:
                    self.clear_contexts()

    def set_use_attn_result(self, use_attn_result: bool) -> None:
        """Turn on `attn.hook_result`, each head's own addition to the stream."""
        self.cfg.use_attn_result = use_attn_result

    def set_use_hook_mlp_in(self, use_hook_mlp_in: bool) -> None:
        """Turn on `hook_mlp_in`, the MLP's own copy of the stream."""
        self.cfg.use_hook_mlp_in = use_hook_mlp_in

    def set_use_attn_in(self, use_attn_in: bool) -> None:
        """Turn on `hook_attn_in`, each head's own copy of the stream."""
        if use_attn_in and self.cfg.use_split_qkv_input:
            raise ValueError("use_attn_in excludes use_split_qkv_input. Call set_use_split_qkv_input(False) first.")
        self.cfg.use_attn_in = use_attn_in

    def set_use_split_qkv_input(self, use_split_qkv_input: bool) -> None:
        """Turn on `hook_q_input`, `hook_k_input` and `hook_v_input`."""
        if use_split_qkv_input and self.cfg.use_attn_in:
            raise ValueError("use_split_qkv_input excludes use_attn_in. Call set_use_attn_in(False) first.")
        self.cfg.use_split_qkv_input = use_split_qkv_input

    def _resolve(self, hooks: HookList) -> list[Attached]:
        resolved = []
        for hook in hooks:
            if not (isinstance(hook, tuple | list) and len(hook) == 2 and hook[0] is not None and callable(hook[1])):
                raise TypeError(f"fwd_hooks is a list of (name or filter, function) pairs, and holds {hook!r}.")
            selected = self._names.select(hook[0])
            resolved += [Attached(site, self.hook_dict[name], hook[1]) for name, site in selected.items()]
        return resolved

    def _snapshot(self, extra: HookList = ()) -> list[Attached]:
        """The attached hooks, in the order in which they run at each site, and then a call's own. Edits are copies."""
        freezer = Freezer()
        return [replace(hook, function=freezer.hook(hook.function)) for hook in self._attached() + self._resolve(extra)]

    def _attached(self) -> list[Attached]:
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
                hook = Attached(self._names.site_of(point.name), point, handle.user_hook)
                ranked.append((-handle.hook.id if prepended else handle.hook.id, hook))
        return [hook for _, hook in sorted(ranked, key=lambda pair: pair[0])]

    def _with_frozen_hooks(self) -> Self:
        """This bridge for work of many calls, each of which gets the hooks and values that are attached now."""
        attached = self._snapshot()
        frozen: Any = object.__new__(type(self))
        # It holds the original, whose collection would close the engine.
        vars(frozen).update(vars(self), _attached=lambda: attached, _original=self)
        return frozen
