"""The cells of a patching grid as batched requests: each is the corrupted prompts again, with one `set` edit."""

from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from itertools import groupby
from typing import Any, NamedTuple

import torch
from einops import rearrange, repeat
from jaxtyping import Int
from torch import Tensor
from tqdm.auto import tqdm
from transformer_lens import ActivationCache
from transformer_lens import patching as reference
from transformer_lens.utilities import get_act_name

from .._utils.memory import require_memory
from ..edits import Edit
from ..lens.calls.prefetch import prefetch
from ..lens.context import BridgeContext
from ..lens.jobs.builder import JobBuilder
from ..lens.jobs.call import Call
from ..lens.jobs.captures import Selection
from ..lens.jobs.writes import Patch
from ..lens.text.codec import Batch
from ..protocol.ops import EditOp, Positions
from ..protocol.sites import FINAL, LOGITS, has_key_axis
from ..protocol.spec import Capture
from ..protocol.tokens import Padding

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
    """The piece of one activation that a cell patches."""

    name: str
    positions: Positions
    feature_index: tuple[int, ...]


def can_batch(context: BridgeContext, setter: Callable[..., Any], activation_name: str) -> bool:
    """Whether cells may share a call without the setter, a hook or a recorder being able to tell."""
    if context.recorders or setter not in _SETTERS:
        return False
    _, of_patterns = _SETTERS[setter]
    if of_patterns != has_key_axis(get_act_name(activation_name, 0)):
        return False
    for hook in context.hooks.snapshot():
        if not isinstance(hook.function, Edit) or hook.site == LOGITS:
            return False
        # A value with more axes may differ by prompt.
        if hook.function.value.dim() > len(context.info.sites[hook.site].shape):
            return False
    return True


class Sweep:
    """Runs the cells of one grid, many in each call."""

    def __init__(
        self,
        context: BridgeContext,
        tokens: Int[Tensor, "batch pos"],
        cache: ActivationCache,
        setter: Callable[..., Tensor],
        activation_name: str,
        indices: list[list[int]],
    ) -> None:
        self._context = context
        self._batch = context.text.batch(tokens)
        self._hooks = context.hooks.snapshot()
        self._axes, self._of_patterns = _SETTERS[setter]
        if isinstance(context.lora, list | tuple) and len(context.lora) != len(tokens):
            raise ValueError(f"`lora` has {len(context.lora)} entries for {len(tokens)} prompts.")
        if not indices or not all(len(row) == 1 + len(self._axes) and type(row[0]) is int for row in indices):
            raise ValueError(f"Give at least one cell, each as the integers ({', '.join(('layer', *self._axes))}).")
        names = {layer: get_act_name(activation_name, layer) for layer in sorted({row[0] for row in indices})}
        self._clean = {name: self._checked(name, cache) for name in names.values()}
        self._cells = [self._cell(names[layer], rest) for layer, *rest in indices]

    def logits(self) -> Generator[torch.Tensor, None, None]:
        """Each cell's `[batch, pos, d_vocab]`, in order."""
        unembedding = self._context.unembedding
        cell_bytes = self._batch.tokens.numel() * self._context.cfg.d_vocab * 4
        require_memory(cell_bytes, self._context.device(), "Holding one cell's logits", "Pass fewer prompts")
        with (
            closing(prefetch(self._calls())) as results,
            tqdm(total=len(self._cells), unit="cell", delay=2, leave=False) as bar,
        ):
            for hidden in results:
                by_cell = rearrange(
                    hidden, "(cell batch) pos d_model -> cell batch pos d_model", batch=len(self._batch)
                )
                for some in by_cell.split(max(LOGIT_BYTES // cell_bytes, 1)):
                    yield from unembedding.logits(some)
                    bar.update(len(some))

    def _calls(self) -> Iterator[Call[Tensor]]:
        size = max(self._context.info.limits.step_tokens // self._batch.tokens.numel(), 1)
        # Patterns are recomputed for every prompt of a call at each layer that it edits, so layers are kept apart.
        for _, group in groupby(self._cells, lambda cell: self._of_patterns and cell.name):
            cells = list(group)
            for start in range(0, len(cells), size):
                yield self._call(cells[start : start + size])

    def _call(self, cells: list[_Cell]) -> Call[Tensor]:
        """It gives the final hidden states, which are far smaller than their logits."""
        rows = self._batch.rows * len(cells)
        tokens = repeat(self._batch.tokens, "batch pos -> (cell batch) pos", cell=len(cells))
        batch = Batch(rows, Padding.on_side(list(map(len, rows)), "right"), "right", "ids", tokens)
        builder = JobBuilder(self._context, batch)
        whole = Selection.whole(batch.padding)
        final = builder.add(Capture([FINAL], whole.positions, whole.padding, self._context.info.device))
        at_name: dict[str, dict[int, _Cell]] = {}
        for number, cell in enumerate(cells):
            at_name.setdefault(cell.name, {})[number] = cell
        patches = {self._context.names.site_of(name): _patch(self._clean[name], own) for name, own in at_name.items()}
        lora = self._context.lora
        if isinstance(lora, list | tuple):
            lora = list(lora) * len(cells)
        builder.add_writes(self._hooks, lora, patches=patches)
        return builder.build(lambda result: result.captures[final][FINAL])

    def _checked(self, name: str, cache: ActivationCache) -> torch.Tensor:
        """The clean activation on the host, as `[batch, pos, ...]` even if it is a pattern."""
        site = self._context.names.site_of(name)
        info = self._context.info.sites[site]
        n_prompts, width = self._batch.tokens.shape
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
        return rearrange(usable, "batch head query key -> batch query head key") if self._of_patterns else usable

    def _cell(self, name: str, indices: list[int]) -> _Cell:
        sizes = dict(zip(("pos", "head", "key"), self._clean[name].shape[1:], strict=False))
        at = {}
        for axis, index in zip(self._axes, indices, strict=True):
            if not -sizes[axis] <= index < sizes[axis]:
                raise IndexError(f"A cell names {axis} {index} of {name}, which has {sizes[axis]}.")
            at[axis] = index % sizes[axis]
        positions = Positions(at["pos"], at["pos"] + 1) if "pos" in at else Positions()
        return _Cell(name, positions, tuple(at[axis] for axis in ("head", "key") if axis in at))


def _patch(clean: Tensor, cells: dict[int, _Cell]) -> Patch:
    """The cells at one site, by their place in a call."""
    n_prompts = len(clean)
    pieces = []
    edits = []
    for place, (number, (_, positions, index)) in enumerate(cells.items()):
        where: tuple[slice | int, ...] = (slice(None), slice(positions.start, positions.stop), *index)
        pieces.append(clean[where])
        prompts = tuple(range(number * n_prompts, (number + 1) * n_prompts))
        # With `by_prompt`, each prompt's own number is added to this.
        row = (place - number) * n_prompts
        edits.append(EditOp("set", 0, positions, prompts, row=row, feature_index=index, by_prompt=True))
    return Patch(torch.cat(pieces).float().contiguous(), edits)
