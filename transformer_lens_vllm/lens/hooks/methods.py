"""The bridge's hook methods."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Literal, Self

import torch
from transformer_lens.hook_points import HookIntrospectionMixin, HookPoint
from transformer_lens.utilities import SliceInput

from ..context import HasContext
from .activations import Activations
from .names import GRADIENT, NamesFilter
from .registry import HookFunction, HookList, HookTarget


class HookMethods(HasContext, HookIntrospectionMixin):
    """Attaching and removing hooks."""

    @property
    def hook_dict(self) -> dict[str, HookPoint]:
        """Every hook point of this model, under each of its names."""
        return self._context.hooks.hook_dict()

    def hook_points(self) -> list[HookPoint]:
        """The values of `hook_dict`.

        Examples:
            >>> names = {point.name for point in bridge.hook_points()}
        """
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
        """Attach a hook to every later call, until `reset_hooks`.

        Args:
            name: A hook's name, or a function that chooses among the names.
            hook_fn: An edit, or a function that is called as `hook_fn(activation, hook=point)`.
            dir: "bwd" gives it the gradient in place of the activation.
            is_permanent: Keep it through `reset_hooks`, unless that has `including_permanent=True`.
            level: A number by which `reset_hooks` can choose it.
            prepend: Run it before the hooks that are already there.

        Raises:
            KeyError: The model has no such hook.

        Examples:
            >>> bridge.add_hook("blocks.6.hook_resid_pre", edits.Add(vector))
        """
        for hook in self._context.hooks.resolve([(name, hook_fn)], dir):
            hook.point.add_hook(hook.function, dir, is_permanent=is_permanent, level=level, prepend=prepend)

    def add_perma_hook(self, name: HookTarget, hook_fn: HookFunction, dir: Literal["fwd", "bwd"] = "fwd") -> None:
        """`add_hook` with `is_permanent=True`.

        Examples:
            >>> bridge.add_perma_hook("blocks.0.hook_mlp_out", edits.Scale(0.0))
        """
        self.add_hook(name, hook_fn, dir, is_permanent=True)

    def reset_hooks(
        self,
        clear_contexts: bool = True,
        direction: Literal["fwd", "bwd", "both"] = "both",
        including_permanent: bool = False,
        level: int | None = None,
    ) -> None:
        """Remove hooks. The `with bridge.hooks(...)` blocks of other threads and tasks keep theirs.

        Args:
            clear_contexts: Also empty each hook point's `ctx`.
            direction: "fwd", "bwd" or "both".
            including_permanent: Remove permanent hooks too.
            level: Remove only the hooks that were added with this level.

        Examples:
            >>> bridge.reset_hooks(including_permanent=True)
        """
        self.remove_all_hook_fns(direction, including_permanent, level)
        if clear_contexts:
            self.clear_contexts()

    def remove_all_hook_fns(
        self,
        direction: Literal["fwd", "bwd", "both"] = "both",
        including_permanent: bool = False,
        level: int | None = None,
    ) -> None:
        """`reset_hooks`, without clearing any `ctx`.

        Examples:
            >>> bridge.remove_all_hook_fns("bwd")
        """
        for point in self._all_points():
            if point.fwd_hooks or point.bwd_hooks:
                point.remove_hooks(direction, including_permanent=including_permanent, level=level)

    def get_caching_hooks(
        self,
        names_filter: NamesFilter = None,
        incl_bwd: bool = False,
        device: str | torch.device | None = None,
        remove_batch_dim: bool = False,
        cache: dict[str, torch.Tensor] | None = None,
        pos_slice: SliceInput = None,
    ) -> tuple[dict[str, torch.Tensor], HookList, HookList]:
        """Make Python hooks that fill a dict at each pass. `run_with_cache` is faster.

        Args:
            names_filter: The hooks to keep, as in `run_with_cache`. By default all are, those around modules too.
            incl_bwd: Also keep each gradient, under the hook's name and "_grad".
            device: Where the tensors land.
            remove_batch_dim: Drop the batch axis of one prompt.
            cache: A dict of your own to fill.
            pos_slice: Must be None. `record` takes one.

        Returns:
            The dict, the forward hooks and the backward hooks.

        Examples:
            >>> cache, fwd_hooks, _ = bridge.get_caching_hooks("hook_embed")
            >>> logits = bridge.run_with_hooks("Hello", fwd_hooks=fwd_hooks)
            >>> list(cache)
            ['hook_embed']
        """
        if pos_slice is not None:
            raise NotImplementedError("A hook cannot tell where each prompt ends. Pass pos_slice to `bridge.record`.")
        spellings = self._context.names.spellings
        kept = Activations(spellings=spellings) if cache is None else cache
        # A plain dict finds only the names that it holds.
        needs_each_name = names_filter is None and not isinstance(kept, Activations)

        def keep(activation: torch.Tensor, hook: HookPoint, suffix: str = "") -> None:
            if remove_batch_dim and len(activation) > 1:
                raise ValueError(f"remove_batch_dim needs one prompt, not {len(activation)}.")
            value = (activation[0] if remove_batch_dim else activation).detach().to(device)
            names = spellings[hook.name] if needs_each_name and hook.name in spellings else [hook.name]
            for name in names:
                kept[name + suffix] = value

        sites = self._context.names.select(names_filter, every_point=True)
        backward = self._context.names.with_gradients(sites) if incl_bwd else {}
        return kept, [(name, keep) for name in sites], [(name, partial(keep, suffix=GRADIENT)) for name in backward]

    def add_caching_hooks(
        self,
        names_filter: NamesFilter = None,
        incl_bwd: bool = False,
        device: str | torch.device | None = None,
        remove_batch_dim: bool = False,
        cache: dict[str, torch.Tensor] | None = None,
    ) -> dict[str, torch.Tensor]:
        """Attach the hooks of `get_caching_hooks` until `reset_hooks`, and return their dict.

        Examples:
            >>> cache = bridge.add_caching_hooks("hook_embed")
        """
        kept, forward, backward = self.get_caching_hooks(names_filter, incl_bwd, device, remove_batch_dim, cache)
        for name, hook in forward:
            self.add_hook(name, hook)
        for name, hook in backward:
            self.add_hook(name, hook, "bwd")
        return kept

    def clear_contexts(self) -> None:
        """Empty the dict `ctx` that each hook point keeps for your hooks.

        Examples:
            >>> bridge.clear_contexts()
        """
        for point in self._all_points():
            if point.ctx:
                point.clear_context()

    def _all_points(self) -> list[HookPoint]:
        return [*self._context.hooks.points.values(), *self._context.hooks.saes.all_points()]

    @contextmanager
    def hooks(
        self,
        fwd_hooks: HookList = (),
        bwd_hooks: HookList = (),
        reset_hooks_end: bool = True,
        clear_contexts: bool = False,
    ) -> Iterator[Self]:
        """Attach hooks for the length of a `with` block, for this thread or task and the tasks made inside it.

        Args:
            fwd_hooks: Pairs of a hook's name, or a function that chooses names, and a function or an edit.
            bwd_hooks: The same, for gradients.
            reset_hooks_end: False leaves the hooks attached until `reset_hooks`.
            clear_contexts: Empty each hook point's `ctx` at the end.

        Raises:
            KeyError: The model has no such hook.

        Examples:
            >>> with bridge.hooks(fwd_hooks=[("blocks.0.hook_mlp_out", edits.Scale(0.0))]):
            ...     loss = bridge("Hello there", return_type="loss")
        """
        with self._context.hooks.block(
            {"fwd": fwd_hooks, "bwd": bwd_hooks},
            reset_hooks_end,
            self.clear_contexts if clear_contexts else lambda: None,
        ):
            yield self

    def set_use_attn_result(self, use_attn_result: bool) -> None:
        """Turn `attn.hook_result` on or off. It is each head's own addition to the stream.

        Examples:
            >>> bridge.set_use_attn_result(True)
        """
        self.cfg.use_attn_result = use_attn_result

    def set_use_hook_mlp_in(self, use_hook_mlp_in: bool) -> None:
        """Turn `hook_mlp_in` on or off. It is the MLP's own copy of the stream.

        Examples:
            >>> bridge.set_use_hook_mlp_in(True)
        """
        self.cfg.use_hook_mlp_in = use_hook_mlp_in

    def set_use_attn_in(self, use_attn_in: bool) -> None:
        """Turn `hook_attn_in` on or off. It is each head's own copy of the stream.

        Raises:
            ValueError: `use_split_qkv_input` is on.

        Examples:
            >>> bridge.set_use_attn_in(True)
        """
        if use_attn_in and self.cfg.use_split_qkv_input:
            raise ValueError("use_attn_in excludes use_split_qkv_input. Call set_use_split_qkv_input(False) first.")
        self.cfg.use_attn_in = use_attn_in

    def set_use_split_qkv_input(self, use_split_qkv_input: bool) -> None:
        """Turn `hook_q_input`, `hook_k_input` and `hook_v_input` on or off.

        Raises:
            ValueError: `use_attn_in` is on.

        Examples:
            >>> bridge.set_use_split_qkv_input(True)
        """
        if use_split_qkv_input and self.cfg.use_attn_in:
            raise ValueError("use_split_qkv_input excludes use_attn_in. Call set_use_attn_in(False) first.")
        self.cfg.use_split_qkv_input = use_split_qkv_input
