"""What an open recorder keeps of one call."""

from collections.abc import Sequence

from torch import Tensor
from transformer_lens.utilities import Slice

from ...edits.positions import pick
from ...protocol.backend import JobResult
from ...spans.kinds import Span
from ..recorder import Recorder
from ..text.codec import Batch
from ..text.locating import Locator, replies_of
from .captures import NamedCapture, Selection


class RecordedCall:
    """A forward pass captures the recorder's positions alone. A generation captures all, and they are picked here."""

    def __init__(
        self, recorder: Recorder, named: NamedCapture, batch: Batch, locator: Locator, generates: bool
    ) -> None:
        self._recorder = recorder
        self._pos_slice = recorder._request.pos_slice
        self._named = named
        self._batch = batch
        self._locator = locator
        if generates and isinstance(self._pos_slice, Span):
            # A span that no reply can fill is refused before any work.
            for row in range(len(batch)):
                locator.planned(self._pos_slice, row, minds_stop_token=True)
        self._first_request = recorder._reserve(len(batch))

    def deliver(self, result: JobResult, edited_logits: Tensor | None) -> None:
        """`edited_logits` are all of the batch's, where hooks have had them."""
        batch = self._batch
        selection = Selection.of(self._named.capture)
        rows = batch.rows if batch.has_ids else [[] for _ in batch.rows]
        keys = batch.padding
        filled = selection.padding
        if result.generated:
            rows = [prompt + tokens for prompt, tokens in zip(rows, result.generated, strict=True)]
            keys = keys.grown(list(map(len, result.generated)))
            filled = keys
        kept = self._kept_positions(result, filled.lengths)
        places = [[column + each for each in own] for column, own in zip(filled.columns, kept, strict=True)]
        logits = None
        if edited_logits is not None:
            logits = selection.take(batch.gaps_closed(edited_logits.detach()), keys)
        tensors = self._named.hook_tensors(result, logits) | self._named.readout_tensors(result, filled)
        self._recorder._keep(self._first_request, rows, tensors, places, keys)

    def _kept_positions(self, result: JobResult, lengths: list[int]) -> list[Sequence[int]]:
        """Among those that were captured."""
        if not result.generated:
            return [range(length) for length in lengths]
        if isinstance(self._pos_slice, Span):
            found = self._locator.in_replies(self._pos_slice, replies_of(result.generated, result.stop_reasons))
            return [own.below(length) for own, length in zip(found, lengths, strict=True)]
        index = Slice.unwrap(self._pos_slice).slice
        try:
            return [pick(index, length, length) for length in lengths]
        except IndexError:
            raise IndexError(
                f"A recorder's `pos_slice` names {index}, and a reply ended at {min(lengths)} tokens with its prompt. "
                "Give the recorder a slice, or positions='generated'."
            ) from None
