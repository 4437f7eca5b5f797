"""The classes of the edits, and what tells one of ours from a subclass that does more."""

import math
from collections.abc import Sequence
from numbers import Real
from typing import TYPE_CHECKING, Any

import torch
from einops import rearrange
from jaxtyping import Bool, Float
from torch import Tensor

from .._utils.checks import check_int, finite
from ..protocol.ops import Bounds, Condition, EditKind, Positions, apply_edit, directions_of
from ..protocol.sites import has_key_axis
from ..spans.kinds import Span
from .positions import CheckedWhere, Where, checked_positions, refuse_outside_bridge, resolve_positions

if TYPE_CHECKING:
    from transformer_lens.hook_points import HookPoint


class Edit:
    """What all edits share. `part` narrows an edit to an index of the feature axes, such as one head."""

    bounds: Bounds[Tensor] | None = None
    conditions: tuple[Condition[Tensor], ...] = ()

    def __init__(
        self,
        kind: EditKind,
        value: Tensor | float,
        positions: Where,
        scale: float | Tensor = 1.0,
        part: tuple[int, ...] = (),
    ) -> None:
        if not isinstance(scale, Real) and not (isinstance(scale, Tensor) and scale.numel() == 1):
            raise TypeError(f"`scale` must be one number, not {scale!r}. For one for each prompt, use PerPrompt.")
        self.kind: EditKind = kind
        self.value: Tensor = torch.as_tensor(value)
        self.positions: CheckedWhere = checked_positions(positions)
        # A tensor only if it is being learned.
        self.scale: float | Tensor = scale if isinstance(scale, Tensor) and scale.requires_grad else float(scale)
        self.part: tuple[int, ...] = part
        if self.is_direction():
            # One of length zero is refused now, and not at its first call.
            self._unit_if_needed(self.value.float())

    def __repr__(self) -> str:
        return f"{type(self).__name__}(shape {tuple(self.value.shape)}, positions={self.positions!r})"

    def __call__(
        self, activation: Float[Tensor, "batch ..."], hook: "HookPoint | None" = None
    ) -> Float[Tensor, "batch ..."]:
        refuse_outside_bridge(self.positions)
        key_axis = has_key_axis(getattr(hook, "name", None) or "")
        edited = activation.clone()
        by_position = _query_first(edited) if key_axis else edited
        length = by_position.shape[1]
        picks = list(self.resolve(length, length).below(length))
        where: tuple[Any, ...] = (slice(None), picks, *self.part)
        # A list as an index makes a copy, which autograd may keep.
        target = by_position[where]
        features = tuple(target.shape[2:])
        value = self.arranged(features, key_axis).to(target.device)
        scale = self.scale
        if isinstance(scale, Tensor):
            scale = scale.to(value).reshape(())
        for direction in self.directions():
            self.expanded(direction, features)
        by_position[where] = apply_edit(self.kind, target, value, scale, self.bounds, self.conditions)
        return edited

    def selects_all(self) -> bool:
        """Whether it is known to act at every position of any sequence."""
        return self.positions is None and not _replaces(self, "resolve")

    def resolve(self, n_prompt: int, n_total: int) -> Positions:
        """Absolute positions in a sequence of `n_prompt` prompt tokens that may grow to `n_total`."""
        return resolve_positions(self.positions, n_prompt, n_total, self)

    def arranged(self, features: tuple[int, ...], key_axis: bool) -> Tensor:
        """The value as `[batch or 1, positions or 1, *features]`, where a feature axis may also be 1."""
        value = self.value.to(torch.promote_types(self.value.dtype, torch.float32))
        rank = len(features) + 2
        if isinstance(self.positions, int) and value.dim() < rank:
            # It broadcasts against `x[:, position]`, which has no axis of positions.
            value = _with_axes(value, rank - 1).unsqueeze(1)
        elif value.dim() <= rank:
            value = _with_axes(value, rank)
            if key_axis and not self.part:
                value = _query_first(value)
        sizes = zip(value.shape[2:], features, strict=True)
        if value.dim() > rank or any(size not in (1, full) for size, full in sizes):
            raise ValueError(f"{self!r} does not fit an activation whose shape at one position is {features}.")
        if self.is_direction():
            value = value.expand(*value.shape[:-1], features[-1])
        return self._unit_if_needed(value)

    def directions(self) -> list[Tensor]:
        return directions_of(self.bounds, self.conditions)

    def expanded(self, direction: Tensor, features: tuple[int, ...]) -> Tensor:
        """One of its `directions`, in the shape of one position's activation."""
        if direction.shape != features[-direction.dim() :]:
            raise ValueError(
                f"{self!r} reads along a direction of shape {tuple(direction.shape)}, and the activation's shape at "
                f"one position is {features}. For a direction for each prompt, use PerPrompt."
            )
        return direction.expand(features)

    def is_direction(self) -> bool:
        """Whether the value is given unit length."""
        return self.kind in ("add_matched", "project_out") or (self.bounds is not None and self.bounds.read is None)

    def _unit_if_needed(self, value: Tensor) -> Tensor:
        if not self.is_direction():
            return value
        length = value.norm(dim=-1, keepdim=True)
        if not (length.isfinite() & (length > 0)).all():
            raise ValueError(
                f"{type(self).__name__} needs a direction, and this vector's length is zero or not finite."
            )
        return value / length


# All that take part in what an edit does.
_METHODS = ("__call__", "resolve", "arranged", "directions", "expanded", "is_direction", "_unit_if_needed")


class Add(Edit):
    """Add `scale * vector` to the activation.

    Args:
        vector: It broadcasts against `activation[:, positions]`, so it may differ by prompt, position or head.
        scale: A number, or a tensor of one number that may require a gradient.
        positions: An index, a list, a slice, "prompt", "generated", a span or a boolean mask `[batch, pos]`. By
            default, all. Numbers count in each prompt's own tokens, and -1 is its last, also in a generation.
        norm_match: First give the vector the length of the activation that it joins.

    Examples:
        >>> steer = edits.Add(vector, scale=0.5, positions="generated")
        >>> text = bridge.generate("I went to", fwd_hooks=[("blocks.6.hook_resid_pre", steer)])
    """

    def __init__(
        self,
        vector: Float[Tensor, "..."],
        scale: float | Tensor = 1.0,
        positions: Where = None,
        norm_match: bool = False,
    ) -> None:
        super().__init__("add_matched" if norm_match else "add", vector, positions, scale)


class Set(Edit):
    """Replace the activation.

    Args:
        value: A number, or a tensor that broadcasts against `activation[:, positions]`.
        positions: As in `Add`.

    Examples:
        >>> logits = bridge(tokens, fwd_hooks=[("blocks.6.hook_mlp_out", edits.Set(0.0, positions=-1))])
    """

    def __init__(self, value: Float[Tensor, "..."] | float, positions: Where = None) -> None:
        super().__init__("set", value, positions)


class Scale(Edit):
    """Multiply the activation.

    Args:
        factor: A number, or a tensor such as a `[head, 1]` mask.
        positions: As in `Add`.

    Examples:
        >>> all_but_head_3 = (torch.arange(12) != 3).float()[:, None]
        >>> logits = bridge(tokens, fwd_hooks=[("blocks.5.attn.hook_z", edits.Scale(all_but_head_3))])
    """

    def __init__(self, factor: Float[Tensor, "..."] | float, positions: Where = None) -> None:
        super().__init__("scale", factor, positions)


class ProjectOut(Edit):
    """Remove the activation's component along a direction.

    Args:
        direction: Of any length but zero, over the activation's last axis.
        positions: As in `Add`.

    Examples:
        >>> logits = bridge(tokens, fwd_hooks=[("blocks.6.hook_resid_pre", edits.ProjectOut(vector))])
    """

    def __init__(self, direction: Float[Tensor, "..."], positions: Where = None) -> None:
        super().__init__("project_out", direction, positions)


class Clamp(Edit):
    """Hold the activation's component along a direction between two bounds.

    To clamp an SAE's feature, pass its decoder's row as `direction`, and its encoder's column and bias as `read` and
    `bias`.

    Args:
        direction: Over the activation's last axis. Without `read`, it is given unit length.
        min: The lower bound, if there is one.
        max: The upper bound, if there is one.
        read: Hold `activation @ read + bias` between the bounds instead. The amount by which that misses them is added
            along `direction`, which then keeps its own length.
        bias: Added to the component before it is compared with the bounds.
        positions: As in `Add`.

    Raises:
        ValueError: There is no bound, or `min` is above `max`.

    Examples:
        >>> logits = bridge(tokens, fwd_hooks=[("blocks.6.hook_resid_pre", edits.Clamp(vector, min=8.0))])
    """

    def __init__(
        self,
        direction: Float[Tensor, "..."],
        min: float | None = None,
        max: float | None = None,
        read: Float[Tensor, "..."] | None = None,
        bias: float = 0.0,
        positions: Where = None,
    ) -> None:
        if min is None and max is None:
            raise ValueError("Clamp needs `min`, `max` or both.")
        low = -math.inf if min is None else finite("min", min)
        high = math.inf if max is None else finite("max", max)
        if low > high:
            raise ValueError(f"Clamp's `min`, {low}, is above its `max`, {high}.")
        bias = finite("bias", bias)
        self.bounds = Bounds(None if read is None else _readable("read", read), low - bias, high - bias)
        super().__init__("clamp", direction, positions)


class When(Edit):
    """Apply an edit only at the tokens where `activation @ direction > above`, at the hook that it edits.

    Args:
        direction: Over the activation's last axis. It keeps its own length, and gets no gradient.
        above: The threshold.
        edit: Any edit but `MaskAttention` and `PerPrompt`, so also another `When`. It keeps its own `positions`.

    Examples:
        >>> calm = edits.When(vector, above=0.0, edit=edits.ProjectOut(vector))
        >>> text = bridge.generate("I think", fwd_hooks=[("blocks.6.hook_resid_pre", calm)])
    """

    def __init__(self, direction: Float[Tensor, "..."], above: float, edit: Edit) -> None:
        if not (isinstance(edit, Edit) and is_plain(edit)):
            raise TypeError(
                f"When takes one of this module's edits, not {edit!r}. To vary it by prompt, put it inside PerPrompt."
            )
        if isinstance(edit, MaskAttention):
            raise TypeError("When reads along a direction, and attention scores have none. Use a Python hook.")
        vars(self).update(vars(edit))
        own = Condition(_readable("direction", direction).detach(), finite("above", above))
        self.conditions = (own, *edit.conditions)


class MaskAttention(Edit):
    """Knock out attention from some queries to some keys. Attach it at a block's `attn.hook_attn_scores`.

    Their scores become -inf, so the other keys share their weight. A query that loses every key attends to nothing.

    Args:
        keys: The positions that are hidden, in any form that `Add` takes as `positions`.
        queries: The positions that they are hidden from. By default, all.
        heads: The number of a query head, or several. By default, all.

    Examples:
        >>> knockout = edits.MaskAttention(keys=slice(1, 3), queries=-1, heads=[0, 7])
        >>> logits = bridge(tokens, fwd_hooks=[("blocks.5.attn.hook_attn_scores", knockout)])
    """

    def __init__(self, keys: Where, queries: Where = None, heads: int | Sequence[int] | Tensor | None = None) -> None:
        super().__init__("mask", 1.0, None)
        self.positions = checked_positions(queries, "queries")
        self.keys: CheckedWhere = checked_positions(keys, "keys")
        self.heads: list[int] | None = None if heads is None else _checked_heads(heads)

    def __repr__(self) -> str:
        return f"MaskAttention(keys={self.keys!r}, queries={self.positions!r}, heads={self.heads!r})"

    def __call__(
        self, activation: Float[Tensor, "batch head query key"], hook: "HookPoint | None" = None
    ) -> Float[Tensor, "batch head query key"]:
        self.check_site(getattr(hook, "name", None) or "hook_attn_scores")
        _, n_heads, n_queries, n_keys = activation.shape
        is_query, is_key = torch.zeros(2, n_keys, dtype=torch.bool, device="cpu")
        for flags, where in ((is_query, self.positions), (is_key, self.keys)):
            refuse_outside_bridge(where)
            flags[list(resolve_positions(where, n_keys, n_keys, self).below(n_keys))] = True
        # With a KV cache, the queries are the last of the keys.
        masked = self.chosen_heads(n_heads)[:, None, None] & is_query[-n_queries:, None] & is_key
        return apply_edit(self.kind, activation, masked, 1.0)

    def selects_all(self) -> bool:
        return super().selects_all() and self.keys is None

    def check_site(self, site: str) -> None:
        if not site.endswith("hook_attn_scores"):
            raise ValueError(f"{self!r} is on {site}. Attach it at a block's attn.hook_attn_scores.")

    def chosen_heads(self, n_heads: int) -> Bool[Tensor, " head"]:
        """One flag stands for all."""
        if self.heads is None:
            return torch.ones(1, dtype=torch.bool, device="cpu")
        chosen = torch.zeros(n_heads, dtype=torch.bool, device="cpu")
        for head in self.heads:
            if not -n_heads <= head < n_heads:
                raise IndexError(f"{self!r} names head {head}, and the layer has {n_heads}.")
            chosen[head] = True
        return chosen


class PerPrompt:
    """Give each prompt of a batch its own edit.

    Args:
        edits: An edit, or None, for each prompt. A batch of another size raises ValueError.

    Examples:
        >>> one_steered = edits.PerPrompt([edits.Add(vector), None])
        >>> logits = bridge(prompts, fwd_hooks=[("blocks.6.hook_resid_pre", one_steered)])
    """

    def __init__(self, edits: Sequence[Edit | None]) -> None:
        self.edits = list(edits)
        for edit in self.edits:
            if edit is not None and not isinstance(edit, Edit):
                raise TypeError(f"PerPrompt takes an edit or None for each prompt, not {edit!r}.")

    def __repr__(self) -> str:
        return f"PerPrompt({len(self.edits)} prompts)"

    def __call__(
        self, activation: Float[Tensor, "batch ..."], hook: "HookPoint | None" = None
    ) -> Float[Tensor, "batch ..."]:
        self.check_length(len(activation))
        rows = []
        for edit, row in zip(self.edits, activation.split(1), strict=True):
            # As any hook, a subclass may edit in place and return nothing.
            own = row.clone()
            result = None if edit is None else edit(own, hook=hook)
            rows.append(own if result is None else result)
        return torch.cat(rows)

    def check_length(self, n_prompts: int) -> None:
        if len(self.edits) != n_prompts:
            raise ValueError(f"PerPrompt has {len(self.edits)} entries for {n_prompts} prompts. Use None to skip one.")


def is_plain(function: object, may_resolve: bool = False) -> bool:
    """Whether this is an edit whose attributes say all that it does. A subclass's own methods may do anything.

    A call asks each edit for its positions, so it passes `may_resolve`, which allows an edit its own `resolve`. A file
    or a manifest cannot ask. The edits inside a `PerPrompt` are judged one by one.
    """
    if isinstance(function, PerPrompt):
        return type(function).__call__ is PerPrompt.__call__
    if not isinstance(function, Edit):
        return False
    replaced = {name for name in _METHODS if _replaces(function, name)}
    # A span is found without asking the edit.
    if may_resolve and not isinstance(function.positions, Span):
        replaced.discard("resolve")
    return not replaced


def spans_of(function: object) -> list[Span]:
    """Those that an edit names. Any other hook has none."""
    if not isinstance(function, Edit):
        return []
    named = [function.positions, getattr(function, "keys", None)]
    return [each for each in named if isinstance(each, Span)]


def make_edit(
    kind: EditKind,
    value: Tensor,
    positions: Any,
    *,
    scale: float = 1.0,
    min: float | None = None,
    max: float | None = None,
    read: Tensor | None = None,
    bias: float = 0.0,
    part: tuple[int, ...] = (),
    conditions: Sequence[Condition[Tensor]] = (),
) -> Edit:
    """The edit that a file or a request describes. It goes through the constructors, which check their arguments."""
    edit: Edit
    if kind in ("add", "add_matched"):
        edit = Add(value, scale, positions, norm_match=kind == "add_matched")
    elif kind == "set":
        edit = Set(value, positions)
    elif kind == "scale":
        edit = Scale(value, positions)
    elif kind == "project_out":
        edit = ProjectOut(value, positions)
    elif kind == "clamp":
        edit = Clamp(value, min, max, read, bias, positions)
    else:
        raise ValueError(f"No edit of the kind {kind!r} can be made.")
    edit.part = part
    for direction, above in reversed(conditions):
        edit = When(direction, above, edit)
    return edit


def _replaces(edit: Edit, method: str) -> bool:
    """Whether the edit's class, or the edit itself, has a method of its own in place of ours."""
    ours = MaskAttention if isinstance(edit, MaskAttention) else Edit
    return method in vars(edit) or getattr(type(edit), method) is not getattr(ours, method)


def _checked_heads(heads: Any) -> list[int]:
    heads = heads.tolist() if hasattr(heads, "tolist") else heads
    if not isinstance(heads, list | tuple | range):
        heads = [heads]
    if not heads:
        raise ValueError("`heads` is empty. Name at least one, or leave it out for all.")
    return [check_int("heads", head) for head in heads]


def _with_axes(x: Tensor, rank: int) -> Tensor:
    """With as many leading axes of size 1 as it lacks."""
    return x[(None,) * (rank - x.dim())]


def _query_first(pattern: Tensor) -> Tensor:
    return rearrange(pattern, "batch head query key -> batch query head key")


def _readable(name: str, direction: Tensor) -> Tensor:
    direction = torch.as_tensor(direction)
    if not direction.dim() or not direction.isfinite().all():
        raise ValueError(f"`{name}` must be a vector of finite numbers.")
    return direction
