"""The prompts that run: cut to length or packed, and grouped."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Sized
from os import PathLike
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, TypeVar

import numpy as np

from ...lens.images.parts import image_parts
from ...lens.text.prompts import Source
from .rows import RowError, is_table

if TYPE_CHECKING:
    from ...lens.images.tiles import PromptTile

TooLong = Literal["refuse", "truncate", "split", "skip"]
_T = TypeVar("_T")
# An image counts as this many characters, so that few are processed at once.
_IMAGE_LENGTH = 2**13


class RowPrompt(NamedTuple):
    """The ids that run as one prompt, and the row of the input that they begin in."""

    row: int
    ids: list[int]
    # Whether each token is kept; None for all.
    chosen: np.ndarray | None = None
    source: Source | None = None

    @property
    def tiles(self) -> Sequence["PromptTile"]:
        return self.source.tiles if self.source else ()

    def kept(self) -> Sequence[int]:
        """The positions."""
        return range(len(self.ids)) if self.chosen is None else np.flatnonzero(self.chosen).tolist()


def require_rows(texts: Any) -> None:
    if isinstance(texts, str | bytes | PathLike | Mapping) or not (isinstance(texts, Iterable) or is_table(texts)):
        raise TypeError(
            f"Pass an iterable of prompts, not a {type(texts).__name__}. For a file, pass `harvest.Texts(path)`."
        )


def length_of(row: Any) -> int:
    """In characters, ids or messages."""
    if not (isinstance(row, Sized) and getattr(row, "ndim", 1) > 0):
        return 0
    return len(row) + _IMAGE_LENGTH * len(image_parts(row))


def fitted(
    rows: Iterable[RowPrompt], limit: int, too_long: TooLong, bos: int | None, image_token: int | None = None
) -> Iterator[RowPrompt]:
    for prompt in rows:
        row, ids, chosen, source = prompt
        if not ids:
            raise RowError(row, "has no tokens. Give it text, or leave it out.")
        if too_long == "truncate" and prompt.tiles and image_token in ids[limit:]:
            raise RowError(row, f"has an image past its first {limit} tokens. Raise `max_length`, or skip long rows.")
        if len(ids) <= limit or too_long == "truncate":
            yield RowPrompt(row, ids[:limit], None if chosen is None else chosen[:limit], source)
        elif too_long == "split":
            yield from packed([prompt], limit, bos)
        elif too_long == "refuse":
            raise RowError(
                row,
                f"has {len(ids)} tokens and the limit is {limit}. Set `too_long` (--too-long) to truncate, split or "
                "skip, or use `pack`.",
            )


def packed(rows: Iterable[RowPrompt], length: int, bos: int | None) -> Iterator[RowPrompt]:
    """Contexts of `length` tokens, and a shorter last one. A row that began with BOS has one again after each cut."""
    context = RowPrompt(0, [])
    # Of the context's tokens, if the rows say which are chosen.
    flags: list[bool] = []

    def finished() -> RowPrompt:
        return context._replace(chosen=np.array(flags)) if flags else context

    for row, ids, chosen, source in rows:
        if source and source.tiles:
            raise RowError(row, "has an image, which cannot be packed or split. Leave out `pack`, or skip long rows.")
        start = 0
        while start < len(ids):
            if not context.ids:
                context = RowPrompt(row, ids[:1] if start and ids[0] == bos else [])
                # A BOS that we repeat is no token of the row.
                flags = [] if chosen is None else [False] * len(context.ids)
            taken = ids[start : start + length - len(context.ids)]
            context.ids.extend(taken)
            if chosen is not None:
                flags += chosen[start : start + len(taken)].tolist()
            start += len(taken)
            if len(context.ids) == length:
                yield finished()
                context = RowPrompt(0, [])
    if context.ids:
        yield finished()


def grouped(items: Iterable[_T], size: Callable[[_T], int], most_size: int, most_items: int) -> Iterator[list[_T]]:
    """Consecutive items up to both limits. An item that is too large has a group of its own."""
    group: list[_T] = []
    total = 0
    for item in items:
        if group and (total + size(item) > most_size or len(group) == most_items):
            yield group
            group = []
            total = 0
        group.append(item)
        total += size(item)
    if group:
        yield group


class Batching(NamedTuple):
    """The most that a batch holds, and the size of what is kept of one token, or with a pool of one prompt."""

    n_tokens: int
    n_prompts: int
    entry_bytes: int

    def batches(self, prompts: Iterable[RowPrompt]) -> Iterator[list[RowPrompt]]:
        return grouped(prompts, lambda prompt: len(prompt.ids), self.n_tokens, self.n_prompts)
