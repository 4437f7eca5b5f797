"""From the rows of an input to the prompts that run: tokenized, cut to length or packed, and grouped."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Sized
from dataclasses import dataclass
from itertools import groupby
from os import PathLike
from typing import Any, Literal, NamedTuple, TypeVar, get_args

import numpy as np

from ..plan.numbers import whole
from .rows import Blank, RowError, checked_kind, is_table, rows_of

TooLong = Literal["refuse", "truncate", "split", "skip"]
_T = TypeVar("_T")
# How much is tokenized at once: enough for the tokenizer's threads, and little to hold.
_CHUNK_LENGTH = 2**16
_CHUNK_ROWS = 512


class Prompt(NamedTuple):
    row: int
    ids: list[int]


def require_rows(texts: Any) -> None:
    if isinstance(texts, str | bytes | PathLike | Mapping) or not (isinstance(texts, Iterable) or is_table(texts)):
        raise TypeError(
            f"Pass an iterable of prompts, not a {type(texts).__name__}. For a file, pass `harvest.Texts(path)`."
        )


@dataclass
class Tokenization:
    bridge: Any
    prepend_bos: bool | None
    max_length: int | None
    too_long: TooLong
    pack: int | None

    def __post_init__(self) -> None:
        if self.too_long not in get_args(TooLong):
            raise ValueError(f"`too_long` must be one of {get_args(TooLong)}, not {self.too_long!r}.")
        self.max_length, self.pack = (
            None if length is None else whole(name, length, 2, self.bridge.cfg.n_ctx)
            for name, length in (("max_length", self.max_length), ("pack", self.pack))
        )
        if self.pack and (self.max_length or self.too_long != "refuse"):
            raise ValueError("`pack` already cuts long rows. Leave out `max_length` and `too_long`.")

    def prompts(self, texts: Iterable[Any]) -> Iterator[Prompt]:
        rows = self._rows(rows_of(texts))
        if self.pack:
            return packed(rows, self.pack, self._bos())
        return fitted(rows, self.max_length or self.bridge.cfg.n_ctx, self.too_long, self._bos())

    def _bos(self) -> int | None:
        return None if self.prepend_bos is False else getattr(self.bridge.tokenizer, "bos_token_id", None)

    def _rows(self, texts: Iterable[Any]) -> Iterator[Prompt]:
        numbered = ((number, row) for number, row in enumerate(texts) if row is not Blank.ROW)
        for chunk in grouped(numbered, lambda pair: length_of(pair[1]), _CHUNK_LENGTH, _CHUNK_ROWS):
            for kind, group in groupby(chunk, lambda pair: checked_kind(*pair)):
                numbers, rows = zip(*group, strict=True)
                if kind == "ids":
                    yield from map(self._checked_ids, numbers, rows)
                else:
                    yield from map(self._separated, numbers, self._encoded(numbers, rows, kind))

    def _encoded(self, numbers: Sequence[int], rows: Sequence[Any], kind: str) -> list[list[int]]:
        try:
            return self.bridge._encode(list(map(list, rows)) if kind == "chat" else rows, kind, self.prepend_bos)
        # A chat template may raise anything.
        except Exception as error:
            if len(rows) == 1:
                raise RowError(numbers[0], f"cannot be tokenized: {error}") from error
        return [self._encoded([number], [row], kind)[0] for number, row in zip(numbers, rows, strict=True)]

    def _separated(self, number: int, ids: list[int]) -> Prompt:
        """In a packed context, texts that have no BOS between them get an EOS."""
        eos = self.bridge.tokenizer.eos_token_id
        needs_eos = self.pack and ids and ids[0] != self._bos() and eos is not None
        return self._in_vocabulary(Prompt(number, [*ids, eos] if needs_eos else ids))

    def _checked_ids(self, number: int, row: Any) -> Prompt:
        try:
            ids = np.asarray(row.tolist() if hasattr(row, "tolist") else row)
        except ValueError:
            ids = None
        if ids is None or ids.ndim != 1 or (ids.size and ids.dtype.kind not in "iu"):
            raise RowError(number, "must be a flat list of integer token ids.")
        if self.prepend_bos and ids[:1].tolist() != [self._bos()]:
            raise RowError(number, "has no BOS, and token ids run as given. Add one, or leave out `prepend_bos`.")
        return self._in_vocabulary(Prompt(number, ids.tolist()))

    def _in_vocabulary(self, prompt: Prompt) -> Prompt:
        d_vocab = self.bridge.cfg.d_vocab
        if prompt.ids and not 0 <= min(prompt.ids) <= max(prompt.ids) < d_vocab:
            raise RowError(prompt.row, f"holds an id outside 0 to {d_vocab - 1}.")
        return prompt


def length_of(row: Any) -> int:
    """In characters, ids or messages."""
    return len(row) if isinstance(row, Sized) and getattr(row, "ndim", 1) > 0 else 0


def fitted(rows: Iterable[Prompt], limit: int, too_long: TooLong, bos: int | None) -> Iterator[Prompt]:
    for row, ids in rows:
        if not ids:
            raise RowError(row, "has no tokens. Give it text, or leave it out.")
        if len(ids) <= limit or too_long == "truncate":
            yield Prompt(row, ids[:limit])
        elif too_long == "split":
            yield from packed([Prompt(row, ids)], limit, bos)
        elif too_long == "refuse":
            raise RowError(
                row,
                f"has {len(ids)} tokens and the limit is {limit}. Set `too_long` (--too-long) to truncate, split or "
                "skip, or use `pack`.",
            )


def packed(rows: Iterable[Prompt], length: int, bos: int | None) -> Iterator[Prompt]:
    """Contexts of `length` tokens, and a shorter last one. A row that began with BOS has one again after each cut."""
    context = Prompt(0, [])
    for row, ids in rows:
        start = 0
        while start < len(ids):
            if not context.ids:
                context = Prompt(row, ids[:1] if start and ids[0] == bos else [])
            taken = ids[start : start + length - len(context.ids)]
            context.ids.extend(taken)
            start += len(taken)
            if len(context.ids) == length:
                yield context
                context = Prompt(0, [])
    if context.ids:
        yield context


def grouped(items: Iterable[_T], size: Callable[[_T], int], most_size: int, most_items: int) -> Iterator[list[_T]]:
    """Consecutive items up to both limits. An item that is too large has a group of its own."""
    group: list[_T] = []
    total = 0
    for item in items:
        if group and (total + size(item) > most_size or len(group) == most_items):
            yield group
            group, total = [], 0
        group.append(item)
        total += size(item)
    if group:
        yield group
