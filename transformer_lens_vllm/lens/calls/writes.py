"""From a call's hooks to the writes of its job."""

import warnings
from collections.abc import Iterable
from dataclasses import replace
from typing import NamedTuple, cast

import msgspec
import torch
from jaxtyping import Float
from torch import Tensor

from ..._utils.tensors import raw_bytes
from ...edits import Edit, PerPrompt
from ...protocol.backend import Callback, HookCallback, Spans
from ...protocol.model_info import SiteInfo
from ...protocol.ops import Bounds, CallbackOp, Condition, EditOp, Positions, Write
from ...protocol.sites import has_key_axis
from ..hooks.frozen import is_built_in
from ..hooks.python_hooks import PythonHook, StepLayouts
from ..hooks.registry import AttachedHook
from ..text.batch import Batch

_JOINED_SHARE = 1 / 4


class Patch(NamedTuple):
    """Edits of one site that all read one tensor, so that it is uploaded once. Their own `value` is not used."""

    value: Float[Tensor, "rows places *features"]
    edits: list[EditOp]


class Writes:
    """A job's writes by site, with the tensors and callbacks that they name."""

    def __init__(
        self, batch: Batch, n_new: int, sites: dict[str, SiteInfo], device: torch.device, keeps_graph: bool
    ) -> None:
        """`n_new` is the most tokens that each prompt may generate. Without `keeps_graph`, answers are detached."""
        self.at: dict[str, list[Write]] = {}
        self.tensors: list[torch.Tensor] = []
        self.callbacks: list[Callback] = []
        self._batch = batch
        self._n_new = n_new
        self._sites = sites
        self.layouts = StepLayouts(batch, device)
        self._keeps_graph = keeps_graph
        self._values: dict[tuple[object, ...], int] = {}

    def add_hook(self, hook: AttachedHook) -> None:
        function, site = hook.function, hook.site
        if not isinstance(function, Edit | PerPrompt):
            python_hook = PythonHook(hook, self.layouts, self._keeps_graph)
            number = self.add_callback(python_hook if self._sites[site].writable else _read_only(python_hook, site))
            self.at.setdefault(site, []).append(CallbackOp(number))
        elif not self._sites[site].writable:
            raise ValueError(f"{site} can be read and not written.")
        elif isinstance(function, Edit):
            self.add_edit(site, function)
        else:
            function.check_length(self._batch.n_prompts)
            first = len(self.at.get(site, ()))
            for prompt, edit in enumerate(function.edits):
                if edit is not None and is_built_in(edit):
                    self.add_edit(site, edit, prompt)
            if own := self.at.get(site, [])[first:]:
                self.at[site][first:] = self._joined(cast(list[EditOp], own))
            subclassed = [None if is_built_in(edit) else edit for edit in function.edits]
            if any(subclassed):
                by_row = PerPrompt([edit for edit in subclassed for _ in range(self._batch.n_samples)])
                self.add_hook(replace(hook, function=by_row.__call__))

    def add_callback(self, callback: Callback) -> int:
        self.callbacks.append(callback)
        return len(self.callbacks) - 1

    def add_patch(self, site: str, patch: Patch) -> None:
        self.at.setdefault(site, []).extend(
            msgspec.structs.replace(edit, value=len(self.tensors)) for edit in patch.edits
        )
        self.tensors.append(patch.value)

    def add_edit(self, site: str, edit: Edit, only_prompt: int | None = None) -> None:
        batch = self._batch
        value = self._value(site, edit)
        n_rows, n_places = self.tensors[value].shape[:2]
        n_edited = batch.n_prompts if only_prompt is None else 1
        if n_rows not in (1, n_edited):
            raise ValueError(f"{edit!r} on {site} has values for {n_rows} prompts, and edits {n_edited}.")
        rows: Iterable[int] = range(len(batch)) if only_prompt is None else batch.rows_of(only_prompt)
        by_prompt = n_rows > 1 and batch.n_samples == 1
        if edit.selects_all() and n_places == 1 and (n_rows == 1 or by_prompt):
            groups = {(Positions(), 0, 0): list(rows)}
        else:
            alike: dict[tuple[int, ...], list[int]] = {}
            for row in rows:
                own = row // batch.n_samples if n_rows > 1 and not by_prompt else 0
                layout = batch.prompt_lengths[row], batch.padding.lengths[row], batch.padding.columns[row]
                alike.setdefault((*layout, own), []).append(row)
            groups = {}
            for (*_, own), members in alike.items():
                positions, offset = self._place(site, edit, members[0], n_places)
                if positions:
                    groups.setdefault((positions, own, offset), []).extend(members)
        if not groups:
            warnings.warn(f"{edit!r} on {site} selects no position of this call.", stacklevel=1)
        reads = self._reads(site, edit)
        for (positions, row, offset), members in groups.items():
            prompts = None if len(members) == len(batch) else tuple(sorted(members))
            scale = 1.0 if isinstance(edit.scale, Tensor) else edit.scale
            lowered = EditOp(edit.kind, value, positions, prompts, scale, row, offset, edit.part, by_prompt, *reads)
            self.at.setdefault(site, []).append(lowered)

    def _joined(self, edits: list[EditOp]) -> list[EditOp]:
        """Edits of different prompts that differ only in their value become one, which costs a step far less."""
        alike: dict[object, list[EditOp]] = {}
        for edit in edits:
            value = self.tensors[edit.value]
            is_simple = value.shape[:2] == (1, 1) and not value.requires_grad
            key = (msgspec.structs.replace(edit, value=0, prompts=None), value.shape) if is_simple else edit
            alike.setdefault(key, []).append(edit)
        joined = []
        for group in alike.values():
            values = {prompt: edit.value for edit in group for prompt in edit.prompts or ()}
            # The joined value has a row for every prompt of the batch.
            if len(set(values.values())) < 2 or _JOINED_SHARE * len(self._batch) > len(values):
                joined += group
                continue
            prompts = None if len(values) == len(self._batch) else tuple(sorted(values))
            joined.append(msgspec.structs.replace(group[0], value=len(self.tensors), prompts=prompts, by_prompt=True))
            rows = (values.get(prompt, group[0].value) for prompt in range(len(self._batch)))
            self.tensors.append(torch.cat([self.tensors[number] for number in rows]))
        return joined

    def _features(self, site: str, edit: Edit) -> tuple[int, ...]:
        return self._sites[site].token_shape(site, self._batch.padding.width + self._n_new)[len(edit.part) :]

    def _reads(self, site: str, edit: Edit) -> tuple[Bounds[int] | None, tuple[Condition[int], ...]]:
        """The edit's bounds and conditions, with their tensors among the job's."""
        if not (edit.bounds or edit.conditions):
            return None, ()
        if has_key_axis(site):
            raise NotImplementedError(f"{edit!r} reads along a direction, and {site} has none. Use a Python hook.")
        features = self._features(site, edit)

        def number(direction: Tensor) -> int:
            # By content, so that many edits which read along one direction can be joined.
            content = direction if direction.requires_grad else raw_bytes(direction.cpu().contiguous()).tobytes()
            if (key := (content, direction.dtype, direction.shape, features)) not in self._values:
                try:
                    self._keep(key, edit.expanded(direction, features)[None, None])
                except ValueError as error:
                    raise ValueError(f"On {site}: {error}") from None
            return self._values[key]

        bounds = edit.bounds
        return (
            bounds and Bounds(None if bounds.read is None else number(bounds.read), bounds.low, bounds.high),
            tuple(Condition(number(direction), above) for direction, above in edit.conditions),
        )

    def _keep(self, key: tuple[object, ...], value: Tensor) -> None:
        self._values[key] = len(self.tensors)
        self.tensors.append(value.to(self.layouts.device if value.requires_grad else "cpu", torch.float32).contiguous())

    def _value(self, site: str, edit: Edit) -> int:
        key_axis, features = has_key_axis(site), self._features(site, edit)
        # All that `arranged` reads, so that edits which share a tensor share its upload.
        learned_scale = edit.scale if isinstance(edit.scale, Tensor) else None
        form = (
            edit.kind,
            edit.is_direction(),
            type(edit.positions),
            edit.selects_all(),
            bool(edit.part),
            features,
            key_axis,
        )
        key = edit.value, id(learned_scale), *form
        if key not in self._values:
            try:
                value = edit.arranged(features, key_axis)
            except ValueError as error:
                raise ValueError(f"On {site}: {error}") from None
            if self._batch.gapped_mask is not None:
                value = self._gaps_closed(site, edit, value)
            # Only additions have a scale.
            value = value if learned_scale is None else value.to(learned_scale.device) * learned_scale.reshape(())
            self._keep(key, value)
        return self._values[key]

    def _gaps_closed(self, site: str, edit: Edit, value: Tensor) -> Tensor:
        is_padded = edit.selects_all() and value.shape[1] == self._batch.padding.width
        if has_key_axis(site) and value.shape[-1] > 1:
            raise NotImplementedError(f"With gaps in attention_mask, give {edit!r} on {site} as a Python hook.")
        return self._batch.gaps_closed(value) if is_padded else value

    def _place(self, site: str, edit: Edit, row: int, n_places: int) -> tuple[Positions, int]:
        """A row's positions, and where its values start."""
        padding = self._batch.padding
        n_total = padding.lengths[row] + self._n_new
        try:
            positions = edit.resolve(self._batch.prompt_lengths[row], n_total)
        except IndexError as error:
            raise IndexError(f"Prompt {row // self._batch.n_samples}, on {site}: {error}") from None
        reached = len(positions.within(0, n_total)[0])
        if n_places in (1, reached):
            return positions if reached else Positions(0, 0), 0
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
