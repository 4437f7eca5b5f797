"""From the rows of an input to token ids, by the bridge's rules."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any, get_args

import numpy as np

from ..._utils.checks import check_int
from ...lens.text.codec import TextCodec
from ...lens.text.locating import Reader
from ...lens.text.prompts import Source, TemplateKwargs
from .choice import TokenChoice
from .prompts import RowPrompt, TooLong, fitted, grouped, length_of, packed
from .rows import Blank, RowError, checked_kind, rows_of

# How much is tokenized at once: enough for the tokenizer's threads, and little to hold.
_CHUNK_LENGTH = 2**16
_CHUNK_ROWS = 512


@dataclass
class Tokenization:
    """How rows become prompts."""

    text: TextCodec
    prepend_bos: bool | None
    max_length: int | None
    too_long: TooLong
    pack: int | None
    chat_template_kwargs: TemplateKwargs = None
    choice: TokenChoice = TokenChoice()  # noqa: RUF009

    def __post_init__(self) -> None:
        if self.too_long not in get_args(TooLong):
            raise ValueError(f"`too_long` must be one of {get_args(TooLong)}, not {self.too_long!r}.")
        self.max_length, self.pack = (
            None if length is None else check_int(name, length, 2, self.text.cfg.n_ctx)
            for name, length in (("max_length", self.max_length), ("pack", self.pack))
        )
        if self.pack and (self.max_length or self.too_long != "refuse"):
            raise ValueError("`pack` already cuts long rows. Leave out `max_length` and `too_long`.")

    def prompts(self, texts: Iterable[Any]) -> Iterator[RowPrompt]:
        reader = Reader(self.text)
        rows = self.choice.in_rows(reader, self._rows(rows_of(texts)))
        if self.pack:
            prompts = packed(rows, self.pack, self._bos())
        else:
            limit = self.max_length or self.text.cfg.n_ctx
            prompts = fitted(rows, limit, self.too_long, self._bos(), reader.image_token)
        return self.choice.in_prompts(reader, prompts, are_pieces=bool(self.pack) or self.too_long == "split")

    def _bos(self) -> int | None:
        return None if self.prepend_bos is False else getattr(self.text.tokenizer, "bos_token_id", None)

    def _rows(self, texts: Iterable[Any]) -> Iterator[RowPrompt]:
        numbered = ((number, row) for number, row in enumerate(texts) if row is not Blank.ROW)
        for chunk in grouped(numbered, lambda pair: length_of(pair[1]), _CHUNK_LENGTH, _CHUNK_ROWS):
            for kind, group in groupby(chunk, lambda pair: checked_kind(*pair)):
                numbers, rows = zip(*group, strict=True)
                if kind == "ids" and not self.chat_template_kwargs:
                    yield from map(self._checked_ids, numbers, rows)
                else:
                    yield from map(self._separated, numbers, *self._encoded(numbers, rows, kind))

    def _encoded(self, numbers: Sequence[int], rows: Sequence[Any], kind: str) -> tuple[list[list[int]], list[Source]]:
        try:
            prompts = list(map(list, rows)) if kind == "chat" else rows
            return self.text.encode_with_sources(prompts, kind, self.prepend_bos, self.chat_template_kwargs)
        # A chat template may raise anything.
        except Exception as error:
            if len(rows) == 1:
                raise RowError(numbers[0], f"cannot be tokenized: {error}") from error
        alone = [self._encoded([number], [row], kind) for number, row in zip(numbers, rows, strict=True)]
        return [ids for (ids,), _ in alone], [source for _, (source,) in alone]

    def _separated(self, number: int, ids: list[int], source: Source) -> RowPrompt:
        """In a packed context, texts that have no BOS between them get an EOS."""
        eos = self.text.require_tokenizer().eos_token_id
        needs_eos = self.pack and ids and ids[0] != self._bos() and eos is not None
        return self._in_vocabulary(RowPrompt(number, [*ids, eos] if needs_eos else ids, source=source))

    def _checked_ids(self, number: int, row: Any) -> RowPrompt:
        try:
            ids = np.asarray(row.tolist() if hasattr(row, "tolist") else row)
        except ValueError:
            ids = None
        if ids is None or ids.ndim != 1 or (ids.size and ids.dtype.kind not in "iu"):
            raise RowError(number, "must be a flat list of integer token ids.")
        if self.prepend_bos and ids[:1].tolist() != [self._bos()]:
            raise RowError(number, "has no BOS, and token ids run as given. Add one, or leave out `prepend_bos`.")
        return self._in_vocabulary(RowPrompt(number, ids.tolist()))

    def _in_vocabulary(self, prompt: RowPrompt) -> RowPrompt:
        d_vocab = self.text.cfg.d_vocab
        if prompt.ids and not 0 <= min(prompt.ids) <= max(prompt.ids) < d_vocab:
            raise RowError(prompt.row, f"holds an id outside 0 to {d_vocab - 1}.")
        return prompt
