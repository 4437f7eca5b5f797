"""Which tokens of each prompt a corpus method keeps, and what becomes of a row that has none."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Literal, Self, get_args

import numpy as np

from ...edits.kinds import spans_of
from ...edits.positions import CheckedWhere, Where, checked_positions, pick, resolve_positions
from ...lens.context import BridgeContext
from ...lens.text.locating import PromptText, Reader
from ...spans.kinds import Span
from .prompts import RowPrompt
from .rows import RowError

Missing = Literal["refuse", "skip"]


@dataclass(frozen=True)
class TokenChoice:
    """A span is found in the whole row, and indices count in each prompt that the row is cut into."""

    positions: CheckedWhere = None
    missing: Missing = "refuse"
    # Those of the attached edits.
    edited: tuple[Span, ...] = ()

    @classmethod
    def of(cls, context: BridgeContext, positions: Where, missing: Missing) -> Self:
        if missing not in get_args(Missing):
            raise ValueError(f"`missing` must be one of {get_args(Missing)}, not {missing!r}.")
        where = checked_positions(positions)
        edited = [span for hook in context.hooks.snapshot() for span in spans_of(hook.function)]
        if any(isinstance(span, Span) and span.has_mask() for span in (where, *edited)):
            raise ValueError("A boolean mask needs a batch that you chose. Use a span, or run_with_cache.")
        if where is None and not edited and missing != "refuse":
            raise ValueError("`missing` is for rows that lack `positions`. Pass those too, or leave it out.")
        return cls(where, missing, tuple(dict.fromkeys(edited)))

    def in_rows(self, reader: Reader, rows: Iterable[RowPrompt]) -> Iterator[RowPrompt]:
        """Before they are cut or packed."""
        for row in rows:
            if isinstance(self.positions, Span):
                row = row._replace(chosen=_found(reader, self.positions, row))
                if self._lacks(row, row.chosen, self.positions):
                    continue
            # Offsets take much memory, and only edits need them from here on. Images must stay too.
            yield row if self.edited or row.tiles else row._replace(source=None)

    def in_prompts(self, reader: Reader, prompts: Iterable[RowPrompt], are_pieces: bool) -> Iterator[RowPrompt]:
        """Afterwards. With `are_pieces` no token was lost, so a prompt that has none of a span's need not run."""
        for prompt in prompts:
            if isinstance(self.positions, Span):
                if are_pieces and not np.any(prompt.chosen):
                    continue
            elif self.positions is not None:
                prompt = prompt._replace(chosen=self._indexed(len(prompt.ids)))
            if prompt.chosen is not None and self._lacks(prompt, prompt.chosen, self.positions):
                continue
            if not any(self._lacks(prompt, _found(reader, span, prompt), span) for span in self.edited):
                yield prompt

    def _indexed(self, length: int) -> np.ndarray:
        chosen = np.zeros(length, dtype=bool)
        with suppress(IndexError):
            if isinstance(self.positions, list):
                # In a short prompt two indices may name one token, as 0 and -1 do. It is kept once.
                chosen[pick(self.positions, length, length)] = True
            else:
                chosen[resolve_positions(self.positions, length, length, "positions").below(length)] = True
        return chosen

    def _lacks(self, prompt: RowPrompt, chosen: np.ndarray | None, where: CheckedWhere) -> bool:
        if np.any(chosen):
            return False
        if self.missing == "refuse":
            raise RowError(prompt.row, f"has no token in {where!r}. Set `missing` (--missing) to skip such rows.")
        return True


def _found(reader: Reader, span: Span, prompt: RowPrompt) -> np.ndarray:
    try:
        return span.flags(PromptText(reader, prompt.ids, prompt.source)).astype(bool)
    except ValueError as error:
        raise RowError(prompt.row, f"does not fit {span!r}: {error}") from error
