"""The cells of a patching grid as batched requests: each is the corrupted prompts again, with one `set` edit."""

from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from dataclasses import dataclass
from itertools import groupby
from typing import Any, NamedTuple

import torch
from tqdm.auto import tqdm
from transformer_lens import patching as reference
from transformer_lens.utilities import get_act_name

from ..edits import Edit
from ..engine.buffers import require_memory
from ..engine.job import Request
from ..lens.batch import Batch, Padding
from ..lens.call import Call, Lens
from ..lens.hooks import Attached, Hooks
from ..lens.pipeline import in_order
from ..lens.readings import Selection
from ..lens.writes import Writes
from ..plan import job as plan
from ..plan.sites import FINAL, LOGITS, has_key_axis

# The logits of several cells come from one product, up to this size. One cell's may be larger.
LOGIT_BYTES = 256 * 2**20
# What a setter's indices mean, after the layer, and whether it addresses a pattern.
_SETTERS = {
    reference.layer_pos_patch_setter: (("pos",), False),
    reference.layer_pos_head_vector_patch_setter: (("pos", "head"), False),
    reference.layer_head_vector_patch_setter: (("head",), False),
    reference.layer_head_pattern_patch_setter: (("head",), True),
    reference.layer_head_pos_pattern_patch_setter: (("head", "pos"), True),
    reference.layer_head_dest_src_pos_pattern_patch_setter: (("head", "pos", "key"), True),
}


class _Cell(NamedTuple):
    name: str
    positions: plan.Positions
    part: tuple[int, ...]


def with_frozen_hooks(model: Any) -> Any:
    """Every cell gets the hooks that the sweep began with, whatever a metric or another thread does meanwhile."""
    return model._with_frozen_hooks() if isinstance(model, Hooks) else model


def can_batch(model: Any, setter: Callable[..., Any], activation_name: str) -> bool:
    """Whether cells may share a call without the setter, a hook or a recorder being able to tell."""
    lens = getattr(model, "_lens", None)
    if not isinstance(lens, Lens) or lens.recorders or setter not in _SETTERS:
        return False
    return _SETTERS[setter][1] == has_key_axis(get_act_name(activation_name, 0)) and all(
        isinstance(hook.function, Edit)
        and hook.site != LOGITS
        and hook.function.value.dim() <= len(lens.engine.catalogue.sites[hook.site].shape)
        for hook in model._snapshot()
    )


class Sweep:
    def __init__(
        self, bridge: Any, tokens: torch.Tensor, cache: Any, setter: Any, activation_name: str, indices: list[list[int]]
    ) -> None:
        self._bridge = bridge
        self._lens: Lens = bridge._lens
        self._batch: Batch = bridge._batch(tokens)
        self._hooks: list[Attached] = bridge._snapshot()
        self._axes, self._of_patterns = _SETTERS[setter]
        if not indices or not all(len(row) == 1 + len(self._axes) and type(row[0]) is int for row in indices):
            raise ValueError(f"Give at least one cell, each as the integers ({', '.join(('layer', *self._axes))}).")
        names = {layer: get_act_name(activation_name, layer) for layer in sorted({row[0] for row in indices})}
        self._clean = {name: self._checked(name, cache) for name in names.values()}
        self._cells = [self._cell(names[layer], rest) for layer, *rest in indices]

    def logits(self) -> Generator[torch.Tensor, None, None]:
        """Each cell's `[batch, pos, d_vocab]`, in order."""
        unembedding = self._lens.unembedding
        cell_bytes = self._batch.tokens.numel() * self._lens.cfg.d_vocab * 4
        require_memory(cell_bytes, self._lens.engine.device, "Holding one cell's logits", "Pass fewer prompts")
        with (
            closing(in_order(self._calls())) as results,
            tqdm(total=len(self._cells), unit="cell", delay=2, leave=False) as bar,
        ):
            for hidden in results:
                for some in hidden.unflatten(0, (-1, len(self._batch))).split(max(LOGIT_BYTES // cell_bytes, 1)):
                    yield from unembedding.apply_output_logits_transform(unembedding.uncapped(some))
                    bar.update(len(some))

    def _calls(self) -> Iterator[Call]:
        size = max(self._lens.engine.step_tokens // self._batch.tokens.numel(), 1)
        # Patterns are recomputed for every prompt of a call at each layer that it edits, so layers are kept apart.
        for _, group in groupby(self._cells, lambda cell: self._of_patterns and cell.name):
            cells = list(group)
            for start in range(0, len(cells), size):
                yield self._call(cells[start : start + size])

    def _call(self, cells: list[_Cell]) -> Call:
        patches: dict[str, _Patches] = {}
        for number, cell in enumerate(cells):
            if cell.name not in patches:
                patches[cell.name] = _Patches(self._clean[cell.name], {})
            patches[cell.name].cells[number] = cell
        names, points = self._lens.names, self._bridge.hook_dict
        hooks = [Attached(names.site_of(name), points[name], each) for name, each in patches.items()]  # type: ignore[arg-type]
        rows, tokens = self._batch.rows * len(cells), self._batch.tokens.repeat(len(cells), 1)
        batch = Batch(rows, Padding.on_side(list(map(len, rows)), "right"), "right", "ids", tokens)
        return _Patched(self._lens, self._bridge, batch, self._hooks + hooks)

    def _checked(self, name: str, cache: Any) -> torch.Tensor:
        """The clean activation on the host, as `[batch, pos, ...]` even if it is a pattern."""
        site = self._lens.names.site_of(name)
        info, (n_prompts, width) = self._lens.engine.catalogue.sites[site], self._batch.tokens.shape
        if not info.writable:
            raise ValueError(f"{name} can be read and not written.")
        clean = cache[name].detach()
        shape = (*info.shape, width, width) if self._of_patterns else (width, *info.shape)
        # As in TransformerLens, single positions may come from a longer prompt.
        usable = clean[:, :width] if "pos" in self._axes and not self._of_patterns else clean
        if usable.shape[1:] != shape or len(usable) not in (1, n_prompts):
            raise ValueError(
                f"clean_cache[{name!r}] has shape {tuple(clean.shape)}, and the corrupted run has "
                f"{(n_prompts, *shape)}. Use prompts of the same length, and no pos_slice or remove_batch_dim."
            )
        usable = usable.cpu().expand(n_prompts, *shape)
        return usable.transpose(1, 2) if self._of_patterns else usable

    def _cell(self, name: str, indices: list[int]) -> _Cell:
        sizes = dict(zip(("pos", "head", "key"), self._clean[name].shape[1:], strict=False))
        at = {}
        for axis, index in zip(self._axes, indices, strict=True):
            if not -sizes[axis] <= index < sizes[axis]:
                raise IndexError(f"A cell names {axis} {index} of {name}, which has {sizes[axis]}.")
            at[axis] = index % sizes[axis]
        positions = plan.Positions(at["pos"], at["pos"] + 1) if "pos" in at else plan.Positions()
        return _Cell(name, positions, tuple(at[axis] for axis in ("head", "key") if axis in at))


@dataclass
class _Patches:
    """The cells at one site, by their place in a call."""

    clean: torch.Tensor
    cells: dict[int, _Cell]


class _CellWrites(Writes):
    """What `PerPrompt` would do with a `Set` for each row, but with one tensor to upload for a whole site."""

    def add_hook(self, hook: Attached) -> None:
        patches = hook.function
        if not isinstance(patches, _Patches):
            super().add_hook(hook)
            return
        n_prompts, value, pieces = len(patches.clean), len(self.tensors), []
        for place, (number, (_, positions, part)) in enumerate(patches.cells.items()):
            pieces.append(patches.clean[(slice(None), slice(positions.start, positions.stop), *part)])
            self.at.setdefault(hook.site, []).extend(
                plan.Edit("set", value, positions, (number * n_prompts + row,), row=place * n_prompts + row, part=part)
                for row in range(n_prompts)
            )
        self.tensors.append(torch.cat(pieces).float().contiguous())


class _Patched(Call):
    """Gives the final hidden states, which are far smaller than their logits."""

    def __init__(self, lens: Lens, bridge: Any, batch: Batch, hooks: list[Attached]) -> None:
        super().__init__(lens, bridge, batch)
        self.writes = _CellWrites(batch, 0, lens.engine.catalogue.sites, lens.engine.device)
        self._hidden = self.read({FINAL: FINAL}, Selection.whole(batch.padding), lens.engine.device, raw=True)
        self.make_job(hooks, [Request(row) for row in batch.rows], None)

    def finish(self) -> torch.Tensor:
        return self._hidden.tensors(self.lens.unembedding.uncapped)[FINAL]
