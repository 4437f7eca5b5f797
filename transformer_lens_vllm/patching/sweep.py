"""The cells of a patching grid as batched requests: each is the corrupted prompts again, with one `set` edit."""

from bisect import bisect_right
from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from einops import rearrange, repeat
from jaxtyping import Float, Int
from torch import Tensor
from tqdm.auto import tqdm
from transformer_lens import ActivationCache
from transformer_lens import patching as reference
from transformer_lens.utilities import get_act_name

from .._utils.memory import require_memory
from .._utils.tensors import copy_on_write
from ..edits.kinds import Edit, spans_of
from ..lens.calls.prefetch import prefetch
from ..lens.context import BridgeContext
from ..lens.jobs.builder import JobBuilder
from ..lens.jobs.call import Call
from ..lens.jobs.writes import Patch
from ..lens.text.codec import Batch
from ..protocol.ops import EditOp, Positions
from ..protocol.sites import FINAL, has_key_axis
from ..protocol.spec import Capture
from ..protocol.tokens import Padding

# The logits of several cells come from one product, up to this size. One cell's may be larger.
LOGIT_BYTES = 256 * 2**20
# Up to this size, to copy a cell's logits takes less time than to avoid that.
COPIED_BYTES = 64 * 2**20
# The positions that a call's cells change fill this many steps, and all its prompts have at most this many tokens.
_STEPS_IN_A_CALL = 2
_MOST_TOKENS = 2**19
_FEWEST_CELLS = 16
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
        if not isinstance(hook.function, Edit) or hook.site not in context.info.sites:
            return False
        # A value with more axes may differ by prompt, as a boolean mask does.
        if hook.function.value.dim() > len(context.info.sites[hook.site].shape):
            return False
        if any(span.has_mask() for span in spans_of(hook.function)):
            return False
    return True


def refuse_padded(name: str, cache: ActivationCache) -> None:
    mask = getattr(cache, "attention_mask", None)
    if mask is not None and not mask.all():
        raise ValueError(
            f"{name} holds zeros where its prompts were padded, and corrupted_tokens run as given. "
            "Make it from ids too: `bridge.run_with_cache(bridge.to_tokens(prompts))`."
        )


class _Logits:
    """The logits of the run with no patch, of which each cell replaces the last positions."""

    def __init__(self, logits: Float[Tensor, "batch pos d_vocab"], first_changed: int) -> None:
        self._logits = logits
        self._first_changed = first_changed
        self._is_small = logits.nbytes <= COPIED_BYTES
        self._unpatched = logits[:, first_changed:].clone()
        # From here on, `_logits` has those of the last cell.
        self._start = logits.shape[1]

    def ending_in(self, changed: Float[Tensor, "batch some d_vocab"]) -> Float[Tensor, "batch pos d_vocab"]:
        """The caller may keep them, or write to them. To hold them until its next call costs a copy."""
        start = self._logits.shape[1] - changed.shape[1]
        if start == 0:
            return changed
        if self._is_small:
            return torch.cat([self._logits[:, :start], changed], dim=1)
        if self._start < start:
            stale = slice(self._start - self._first_changed, start - self._first_changed)
            self._logits[:, self._start : start] = self._unpatched[:, stale]
        self._logits[:, start:] = changed
        self._start = start
        return copy_on_write(self._logits)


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
        self._unembedding = context.unembedding
        self._batch = context.text.batch(tokens)
        self._hooks = context.hooks.snapshot()
        # An attached edit of a pattern may let a position see later ones.
        self._reads_ahead = any(has_key_axis(hook.site) for hook in self._hooks)
        vision = context.info.vision
        self._reads_ahead |= bool(vision and vision.family.is_two_way and context.sources)
        self._axes, self._of_patterns = _SETTERS[setter]
        if isinstance(context.lora, list | tuple) and len(context.lora) != len(tokens):
            raise ValueError(f"`lora` has {len(context.lora)} entries for {len(tokens)} prompts.")
        if not indices or not all(len(row) == 1 + len(self._axes) and type(row[0]) is int for row in indices):
            raise ValueError(f"Give at least one cell, each as the integers ({', '.join(('layer', *self._axes))}).")
        names = {layer: get_act_name(activation_name, layer) for layer in sorted({row[0] for row in indices})}
        self._clean = {name: self._checked(name, cache) for name in names.values()}
        self._cells = [self._cell(names[layer], rest) for layer, *rest in indices]
        # Now, since a later copy would wait for the calls in flight.
        self._first_patched = min(cell.positions.start for cell in self._cells)
        patched = slice(self._first_patched, max(cell.positions.stop for cell in self._cells))
        self._clean = {name: _on_host(x[:, patched]) for name, x in self._clean.items()}

    def logits(self, verbose: bool = True) -> Generator[torch.Tensor, None, None]:
        """Each cell's `[batch, pos, d_vocab]`, in order."""
        n_prompts, width = self._batch.tokens.shape
        row_bytes = n_prompts * self._context.cfg.d_vocab * torch.float32.itemsize
        starts = [self._first_changed(cell) for cell in self._cells]
        # In positions: the cell's own, and beside them all the unpatched ones and a copy of those that change.
        n_held = width + 2 * (width - min(starts)) * any(starts)
        require_memory(n_held * row_bytes, self._context.device(), "Holding one cell's logits", "Pass fewer prompts")
        calls = _runs([width - start for start in starts], self._positions_in_a_call(), self._most_cells())
        unpatched = None
        with (
            closing(prefetch(self._call(each, starts) for each in calls)) as results,
            tqdm(total=len(self._cells), unit="cell", delay=2, leave=False, disable=not verbose) as bar,
        ):
            for cells, hidden in zip(calls, results, strict=True):
                if any(starts) and unpatched is None:
                    own, hidden = hidden.tensor_split([n_prompts * width])
                    unpatched = _Logits(self._unembedding.logits(own).view(n_prompts, width, -1), min(starts))
                counts = [width - starts[cell] for cell in cells]
                for changed in self._changed_logits(hidden, counts, LOGIT_BYTES // row_bytes):
                    yield changed if unpatched is None else unpatched.ending_in(changed)
                    bar.update()

    def _first_changed(self, cell: _Cell) -> int:
        """Earlier positions have the logits of the run with no patch."""
        return 0 if self._reads_ahead else cell.positions.start

    def _positions_in_a_call(self) -> int:
        """Each call runs the prompts once with no patch, which is little beside several cells."""
        n_prompts, width = self._batch.tokens.shape
        return max(_STEPS_IN_A_CALL * self._context.info.limits.step_tokens // n_prompts, _FEWEST_CELLS * width)

    def _most_cells(self) -> int:
        return max(_MOST_TOKENS // self._batch.tokens.numel(), _FEWEST_CELLS)

    def _changed_logits(self, hidden: Tensor, counts: list[int], at_once: int) -> Iterator[Tensor]:
        """For each cell, those of its last `count` positions."""
        n_prompts = len(self._batch)
        first = 0
        for cells in _runs(counts, at_once, len(counts)):
            sizes = [n_prompts * counts[cell] for cell in cells]
            for logits in self._unembedding.logits(hidden[first : first + sum(sizes)]).split(sizes):
                yield logits.view(n_prompts, -1, logits.shape[-1])
            first += sum(sizes)

    def _call(self, numbers: range, starts: list[int]) -> Call[Tensor]:
        """The prompts with no patch, and then with each cell's. The engine computes once what those have in common.

        It gives the final states that each patch changes, packed. The first call gives the unpatched ones before them.
        """
        n_prompts, width = self._batch.tokens.shape
        n_copies = 1 + len(numbers)
        rows = self._batch.rows * n_copies
        tokens = repeat(self._batch.tokens, "batch pos -> (copy batch) pos", copy=n_copies)
        batch = Batch(rows, Padding.on_side(list(map(len, rows)), "right"), "right", "ids", tokens)
        builder = JobBuilder(self._context, batch)
        unpatched = Positions(0, width if numbers.start == 0 and any(starts) else 0)
        by_copy = [unpatched, *(Positions(starts[number], width) for number in numbers)]
        positions = [each for each in by_copy for _ in range(n_prompts)]
        final = builder.add(Capture([FINAL], positions, None, self._context.info.device))
        at_name: dict[str, dict[int, _Cell]] = {}
        for copy, number in enumerate(numbers, start=1):
            at_name.setdefault(self._cells[number].name, {})[copy] = self._cells[number]
        site_of = self._context.names.site_of
        patches = {site_of(name): _patch(self._clean[name], self._first_patched, own) for name, own in at_name.items()}
        lora = self._context.lora
        if isinstance(lora, list | tuple):
            lora = list(lora) * n_copies
        builder.add_writes(self._hooks, lora, patches=patches)
        return builder.build(lambda result: result.captures[final][FINAL])

    def _checked(self, name: str, cache: ActivationCache) -> torch.Tensor:
        """The clean activation, as `[batch, pos, ...]` even if it is a pattern."""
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
        usable = usable.expand(n_prompts, *shape)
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


def _runs(sizes: list[int], most_size: int, most_items: int) -> list[range]:
    """Neighbouring items, as many as fit, and at least one."""
    ends = list(accumulate(sizes))
    runs = []
    first = 0
    while first < len(sizes):
        n_fitting = bisect_right(ends, ends[first] - sizes[first] + most_size) - first
        runs.append(range(first, first + min(max(n_fitting, 1), most_items)))
        first = runs[-1].stop
    return runs


def _on_host(x: Tensor) -> Tensor:
    """One prompt that serves the whole batch is copied once."""
    return x.cpu() if x.stride(0) else x[:1].cpu().expand_as(x)


def _patch(clean: Tensor, first: int, cells: dict[int, _Cell]) -> Patch:
    """The cells at one site, by their place in a call. `clean` has the positions from `first` on."""
    n_prompts = len(clean)
    pieces = []
    edits = []
    for place, (number, (_, positions, index)) in enumerate(cells.items()):
        where: tuple[slice | int, ...] = (slice(None), slice(positions.start - first, positions.stop - first), *index)
        pieces.append(clean[where])
        prompts = tuple(range(number * n_prompts, (number + 1) * n_prompts))
        # With `by_prompt`, each prompt's own number is added to this.
        row = (place - number) * n_prompts
        edits.append(EditOp("set", 0, positions, prompts, row=row, feature_index=index, by_prompt=True))
    return Patch(torch.cat(pieces).float().contiguous(), edits)
