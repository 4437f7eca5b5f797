"""From a call's hooks to the writes of its job."""

import warnings
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import NamedTuple

import msgspec
import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from ..._utils.tensors import raw_bytes
from ...edits.kinds import Edit, MaskAttention, PerPrompt, is_plain
from ...edits.positions import CheckedWhere, resolve_positions
from ...protocol.backend import Callback, HookCallback, Spans
from ...protocol.ops import Bounds, CallbackOp, Condition, EditOp, Positions, Write, map_directions
from ...protocol.sites import SiteInfo, has_key_axis
from ...spans.kinds import Span
from ..hooks.python_hooks import PythonHook, StepLayouts
from ..hooks.registry import AttachedHook
from ..text.codec import Batch, TextCodec
from ..text.locating import Locator

_JOINED_SHARE = 1 / 4
# Where an edit acts in a prompt, and the row and the place at which it starts to read its value.
_Placement = tuple[Positions, int, int]


class Patch(NamedTuple):
    """Edits of one site that all read one tensor, so that it is uploaded once. Their own `value` is not used."""

    value: Float[Tensor, "rows places *features"]
    edits: list[EditOp]


class Writes:
    """A job's writes by site, with the tensors and callbacks that they name."""

    def __init__(
        self,
        text: TextCodec,
        batch: Batch,
        n_new: int,
        sites: dict[str, SiteInfo],
        device: torch.device,
        allows_gradients: bool,
    ) -> None:
        """`n_new` is the most tokens that each prompt may generate. Without gradients, answers are detached."""
        self.at: dict[str, list[Write]] = {}
        self.tensors: list[torch.Tensor] = []
        self.callbacks: list[Callback] = []
        self._text = text
        self._batch = batch
        self._n_new = n_new
        self._sites = sites
        self.device = device
        self._allows_gradients = allows_gradients
        self._values: dict[tuple[object, ...], int] = {}

    @cached_property
    def layouts(self) -> StepLayouts:
        return StepLayouts(self._batch, self.device)

    @cached_property
    def locator(self) -> Locator:
        return Locator(self._text, self._batch, self._n_new)

    def blank(self) -> "Writes":
        """For the same batch, with nothing in it."""
        return Writes(self._text, self._batch, self._n_new, self._sites, self.device, self._allows_gradients)

    def add(self, site: str, write: Write) -> None:
        self.at.setdefault(site, []).append(write)

    def add_callback(self, callback: Callback) -> int:
        self.callbacks.append(callback)
        return len(self.callbacks) - 1

    def add_callback_at(self, site: str, callback: HookCallback, keeps_values: bool = False) -> None:
        self.add(site, CallbackOp(self.add_callback(callback), keeps_values))

    def add_hook(self, hook: AttachedHook) -> None:
        function = hook.function
        is_writable = self._sites[hook.site].writable
        if not isinstance(function, Edit | PerPrompt):
            callback: HookCallback = PythonHook(hook, self.layouts, self._allows_gradients)
            if not is_writable:
                callback = _read_only(callback, hook.site)
            self.add_callback_at(hook.site, callback)
        elif not is_writable:
            raise ValueError(f"{hook.site} can be read and not written.")
        elif isinstance(function, Edit):
            self.add_edit(hook.site, function)
        else:
            self._add_per_prompt(hook, function)

    def add_patch(self, site: str, patch: Patch) -> None:
        value = len(self.tensors)
        self.tensors.append(patch.value)
        for edit in patch.edits:
            self.add(site, msgspec.structs.replace(edit, value=value))

    def add_edit(self, site: str, edit: Edit) -> None:
        for lowered in self._lowered(site, edit, None):
            self.add(site, lowered)

    def _add_per_prompt(self, hook: AttachedHook, per_prompt: PerPrompt) -> None:
        per_prompt.check_length(self._batch.n_prompts)
        lowered: list[EditOp] = []
        # For each row, the subclass that must run as Python, if any.
        subclassed: list[Edit | None] = []
        for prompt, edit in enumerate(per_prompt.edits):
            if edit is not None and is_plain(edit, may_resolve=True):
                lowered += self._lowered(hook.site, edit, prompt)
                subclassed += [None] * self._batch.n_samples
            else:
                subclassed += [edit] * self._batch.n_samples
        for joined in self._joined(lowered):
            self.add(hook.site, joined)
        if any(subclassed):
            self.add_hook(replace(hook, function=PerPrompt(subclassed).__call__))

    def _lowered(self, site: str, edit: Edit, only_prompt: int | None) -> list[EditOp]:
        """One for each group of rows in which the edit has the same placement."""
        batch = self._batch
        if only_prompt is None:
            n_edited = batch.n_prompts
            rows = range(len(batch))
        else:
            n_edited = 1
            rows = batch.rows_of(only_prompt)
        if isinstance(edit, MaskAttention):
            value = self._masked_keys(site, edit, rows[:: batch.n_samples])
        else:
            value = self._value(site, edit)
        n_rows, n_places = self.tensors[value].shape[:2]
        if n_rows not in (1, n_edited):
            raise ValueError(f"{edit!r} on {site} has values for {n_rows} prompts, and edits {n_edited}.")
        # A prompt's samples share its row of the value, which `by_prompt` cannot say.
        by_prompt = n_rows > 1 and batch.n_samples == 1
        names_rows = n_rows > 1 and not by_prompt
        groups = self._by_placement(site, edit, rows, n_places, names_rows)
        if not groups:
            warnings.warn(f"{edit!r} on {site} selects no position of this call.", stacklevel=1)
        bounds, conditions = self._reads(site, edit)
        # A learned scale is a part of the value.
        scale = 1.0 if isinstance(edit.scale, Tensor) else edit.scale
        return [
            EditOp(
                edit.kind,
                value,
                positions,
                prompts=self._prompts(members),
                scale=scale,
                row=row,
                offset=offset,
                feature_index=edit.part,
                by_prompt=by_prompt,
                bounds=bounds,
                conditions=conditions,
            )
            for (positions, row, offset), members in groups.items()
        ]

    def _by_placement(
        self, site: str, edit: Edit, rows: Sequence[int], n_places: int, names_rows: bool
    ) -> dict[_Placement, list[int]]:
        """Without the rows in which the edit selects no position."""
        if edit.selects_all() and n_places == 1 and not names_rows:
            return {(Positions(), 0, 0): list(rows)}
        batch = self._batch
        alike: dict[tuple[int, ...], list[int]] = {}
        for row in rows:
            value_row = row // batch.n_samples if names_rows else 0
            layout = (batch.prompt_lengths[row], batch.padding.lengths[row], batch.padding.columns[row])
            own_text = row // batch.n_samples if isinstance(edit.positions, Span) else 0
            alike.setdefault((value_row, own_text, *layout), []).append(row)
        groups: dict[_Placement, list[int]] = {}
        for (value_row, *_), members in alike.items():
            positions, offset = self._place(site, edit, members[0], n_places)
            if positions:
                groups.setdefault((positions, value_row, offset), []).extend(members)
        return groups

    def _prompts(self, rows: Collection[int]) -> tuple[int, ...] | None:
        """As an `EditOp` names them."""
        return None if len(rows) == len(self._batch) else tuple(sorted(rows))

    def _joined(self, edits: list[EditOp]) -> list[EditOp]:
        """Edits of different prompts that differ only in their value become one, which costs a step far less."""
        alike: dict[object, list[EditOp]] = {}
        for edit in edits:
            value = self.tensors[edit.value]
            key: object = edit
            if value.shape[:2] == (1, 1) and not value.requires_grad:
                key = (msgspec.structs.replace(edit, value=0, prompts=None), value.shape)
            alike.setdefault(key, []).append(edit)
        joined = []
        for group in alike.values():
            values = {prompt: edit.value for edit in group for prompt in edit.prompts or ()}
            # The table has a row for every prompt of the batch.
            if len(set(values.values())) < 2 or _JOINED_SHARE * len(self._batch) > len(values):
                joined += group
                continue
            first = group[0]
            numbers = [values.get(prompt, first.value) for prompt in range(len(self._batch))]
            table = len(self.tensors)
            self.tensors.append(torch.cat([self.tensors[number] for number in numbers]))
            joined.append(msgspec.structs.replace(first, value=table, prompts=self._prompts(values), by_prompt=True))
        return joined

    def _features(self, site: str, edit: Edit) -> tuple[int, ...]:
        n_keys = self._batch.padding.width + self._n_new
        return self._sites[site].token_shape(site, n_keys)[len(edit.part) :]

    def _reads(self, site: str, edit: Edit) -> tuple[Bounds[int] | None, tuple[Condition[int], ...]]:
        """The edit's bounds and conditions, with their tensors among the job's."""
        if not (edit.bounds or edit.conditions):
            return None, ()
        if has_key_axis(site):
            raise NotImplementedError(f"{edit!r} reads along a direction, and {site} has none. Use a Python hook.")
        return map_directions(partial(self._direction, site, edit), edit.bounds, edit.conditions)

    def _direction(self, site: str, edit: Edit, direction: Tensor) -> int:
        """Its number among the job's tensors."""
        features = self._features(site, edit)
        # By content, so that many edits which read along one direction can be joined.
        content = direction if direction.requires_grad else raw_bytes(direction.cpu().contiguous()).tobytes()
        key = (content, direction.dtype, direction.shape, features)
        if key not in self._values:
            try:
                expanded = edit.expanded(direction, features)
            except ValueError as error:
                raise ValueError(f"On {site}: {error}") from None
            self._keep(key, expanded[None, None])
        return self._values[key]

    def _value(self, site: str, edit: Edit) -> int:
        """Its number among the job's tensors."""
        key_axis = has_key_axis(site)
        features = self._features(site, edit)
        learned_scale = edit.scale if isinstance(edit.scale, Tensor) else None
        # All that `arranged` reads, so that edits which share a tensor share its upload.
        key = (
            edit.value,
            id(learned_scale),
            edit.kind,
            edit.is_direction(),
            type(edit.positions),
            edit.selects_all(),
            bool(edit.part),
            features,
            key_axis,
        )
        if key not in self._values:
            try:
                value = edit.arranged(features, key_axis)
            except ValueError as error:
                raise ValueError(f"On {site}: {error}") from None
            if self._batch.gapped_mask is not None:
                value = self._gaps_closed(site, edit, value)
            if learned_scale is not None:
                # Only additions have a scale.
                value = value.to(learned_scale.device) * learned_scale.reshape(())
            self._keep(key, value)
        return self._values[key]

    def _masked_keys(self, site: str, edit: MaskAttention, rows: Sequence[int]) -> int:
        """The number of a value that is 1 at the keys' columns, with one row for each of these or one for all."""
        edit.check_site(site)
        n_heads, n_keys = self._features(site, edit)
        key = (edit, rows, n_heads)
        if key in self._values:
            return self._values[key]
        batch = self._batch
        is_key = np.zeros((len(rows), n_keys), dtype=bool)
        for own, row in zip(is_key, rows, strict=True):
            n_total = batch.padding.lengths[row] + self._n_new
            keys = self._resolved(site, edit.keys, partial(resolve_positions, edit.keys, owner=edit), row)
            own[batch.padding.columns[row] :][keys.below(n_total)] = True
        if not is_key.any():
            warnings.warn(f"{edit!r} on {site} selects no key of this call.", stacklevel=1)
        if (is_key == is_key[0]).all():
            is_key = is_key[:1]
        self._keep(key, torch.from_numpy(is_key)[:, None, None] & edit.chosen_heads(n_heads)[:, None])
        return self._values[key]

    def _keep(self, key: tuple[object, ...], value: Tensor) -> None:
        device = self.device if value.requires_grad else "cpu"
        self._values[key] = len(self.tensors)
        self.tensors.append(value.to(device, torch.float32).contiguous())

    def _gaps_closed(self, site: str, edit: Edit, value: Tensor) -> Tensor:
        if has_key_axis(site) and value.shape[-1] > 1:
            raise NotImplementedError(f"With gaps in attention_mask, give {edit!r} on {site} as a Python hook.")
        is_padded = edit.selects_all() and value.shape[1] == self._batch.padding.width
        return self._batch.gaps_closed(value) if is_padded else value

    def _resolved(
        self, site: str, where: CheckedWhere, resolve: Callable[[int, int], Positions], row: int
    ) -> Positions:
        """`resolve` serves all but spans."""
        batch = self._batch
        if isinstance(where, Span):
            return self.locator.positions(where, row)
        try:
            return resolve(batch.prompt_lengths[row], batch.padding.lengths[row] + self._n_new)
        except IndexError as error:
            raise IndexError(f"Prompt {row // batch.n_samples}, on {site}: {error}") from None

    def _place(self, site: str, edit: Edit, row: int, n_places: int) -> tuple[Positions, int]:
        """A row's positions, and where its values start."""
        padding = self._batch.padding
        n_total = padding.lengths[row] + self._n_new
        positions = self._resolved(site, edit.positions, edit.resolve, row)
        reached = len(positions.below(n_total))
        if n_places in (1, reached):
            return (positions if reached else Positions(0, 0)), 0
        if edit.selects_all() and n_places == padding.width + self._n_new:
            return positions, padding.columns[row]
        raise ValueError(
            f"{edit!r} on {site} has values for {n_places} positions, and selects {reached} of prompt {row}. "
            "Index the value with the same positions."
        )


def _read_only(hook: HookCallback, site: str) -> HookCallback:
    def watch(spans: Spans, rows: torch.Tensor) -> None:
        answer = hook(spans, rows.detach())
        if answer is not None and not torch.equal(answer, rows.to(answer)):
            raise ValueError(f"{site} can be read and not written.")

    return watch
