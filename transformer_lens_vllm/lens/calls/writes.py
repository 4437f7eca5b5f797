"""From a call's hooks to the writes of its job."""

import warnings
from collections.abc import Iterable
from dataclasses import replace
from typing import NamedTuple

import msgspec
import torch
from jaxtyping import Float
from torch import Tensor

from ...edits import Edit, PerPrompt
from ...protocol.backend import Callback, HookCallback, Spans
from ...protocol.model_info import SiteInfo
from ...protocol.ops import CallbackOp, EditOp, Positions, Write
from ...protocol.sites import has_key_axis
from ..hooks.frozen import is_built_in
from ..hooks.python_hooks import PythonHook
from ..hooks.registry import AttachedHook
from ..text.batch import Batch


class Patch(NamedTuple):
    """Edits of one site that all read one tensor, so that it is uploaded once. Their own `value` is not used."""

    value: Float[Tensor, "rows places *features"]
    edits: list[EditOp]


class Writes:
    """A job's writes by site, with the tensors and callbacks that they name."""

    def __init__(self, batch: Batch, n_new: int, sites: dict[str, SiteInfo], device: torch.device) -> None:
        """`n_new` is the most tokens that each prompt may generate."""
        self.at: dict[str, list[Write]] = {}
        self.tensors: list[torch.Tensor] = []
        self.callbacks: list[Callback] = []
        self._batch = batch
        self._n_new = n_new
        self._sites = sites
        self._device = device
        self._values: dict[tuple[object, ...], int] = {}

    def add_hook(self, hook: AttachedHook) -> None:
        function, site = hook.function, hook.site
        if not isinstance(function, Edit | PerPrompt):
            python_hook = PythonHook(hook, self._batch.padding, self._device)
            number = self.add_callback(python_hook if self._sites[site].writable else _read_only(python_hook, site))
            self.at.setdefault(site, []).append(CallbackOp(number))
        elif not self._sites[site].writable:
            raise ValueError(f"{site} can be read and not written.")
        elif isinstance(function, Edit):
            self.add_edit(site, function)
        else:
            function.check_length(self._batch.n_prompts)
            for prompt, edit in enumerate(function.edits):
                if edit is not None and is_built_in(edit):
                    self.add_edit(site, edit, prompt)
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
        if edit.positions is None and n_rows == n_places == 1:
            groups = {(Positions(), 0, 0): list(rows)}
        else:
            groups = {}
            for row in rows:
                positions, offset = self._place(site, edit, row, n_places)
                if positions:
                    groups.setdefault((positions, row // batch.n_samples if n_rows > 1 else 0, offset), []).append(row)
        if not groups:
            warnings.warn(f"{edit!r} on {site} selects no position of this call.", stacklevel=1)
        for (positions, row, offset), members in groups.items():
            prompts = None if len(members) == len(batch) else tuple(members)
            lowered = EditOp(edit.kind, value, positions, prompts, edit.scale, row, offset, edit.part)
            self.at.setdefault(site, []).append(lowered)

    def _value(self, site: str, edit: Edit) -> int:
        key_axis = has_key_axis(site)
        shape = self._sites[site].token_shape(site, self._batch.padding.width + self._n_new)
        features = shape[len(edit.part) :]
        # All that `arranged` reads, so that edits which share a tensor share its upload.
        key = edit.value, edit.kind, isinstance(edit.positions, int), bool(edit.part), features, key_axis
        if key not in self._values:
            try:
                value = edit.arranged(features, key_axis)
            except ValueError as error:
                raise ValueError(f"On {site}: {error}") from None
            self._values[key] = len(self.tensors)
            self.tensors.append(value.to("cpu", torch.float32).contiguous())
        return self._values[key]

    def _place(self, site: str, edit: Edit, row: int, n_places: int) -> tuple[Positions, int]:
        """A row's positions, and where its values start."""
        padding = self._batch.padding
        n_total = padding.lengths[row] + self._n_new
        try:
            positions = edit.resolve(padding.lengths[row], n_total)
        except IndexError as error:
            raise IndexError(f"Prompt {row // self._batch.n_samples}, on {site}: {error}") from None
        reached = len(positions.within(0, n_total)[0])
        if n_places in (1, reached):
            return positions if reached else Positions(0, 0), 0
        if edit.positions is None and n_places == padding.width + self._n_new:
            return positions, padding.columns[row]
        raise ValueError(
            f"{edit!r} on {site} has values for {n_places} positions, and selects {reached} of prompt {row}. "
            "Index the value with the same positions."
        )


def _read_only(hook: HookCallback, site: str) -> HookCallback:
    def watch(spans: Spans, rows: torch.Tensor) -> None:
        if hook(spans, rows) is not None:
            raise ValueError(f"{site} can be read and not written.")

    return watch
