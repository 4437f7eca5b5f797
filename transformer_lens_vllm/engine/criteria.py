"""Stopping criteria, which see the padded batch at each step, as in TransformerLens.

vLLM need not keep a batch's rows in step. So a step is judged once its slowest row has arrived, and a row that has run
ahead of its stop is cut back.
"""

from collections.abc import Callable

import torch

from ..protocol.backend import HookCallback, StopCallback
from .sequences import SequenceState


class CriteriaRunner:
    """Puts each step to a job's `StopCallback`."""

    def __init__(self, callback: StopCallback, sequences: list[SequenceState]) -> None:
        self._callback = callback
        self._sequences = sequences
        self.n_judged = 0
        self.all_ended = False
        # The rows before this one have reached the next step, or have ended.
        self._awaited = 0

    def catch_up(self, logits_at: Callable[[int], torch.Tensor]) -> bool:
        """Judge every step that all rows have reached, and say whether there was one."""
        before = self.n_judged
        while not self.all_ended and self._all_arrived():
            self._judge(self.n_judged, logits_at(self.n_judged))
            self.n_judged, self._awaited = self.n_judged + 1, 0
            self.all_ended = all(
                sequence.ended and len(sequence.tokens) <= self.n_judged for sequence in self._sequences
            )
        return self.n_judged > before

    def until_all_end(self, hook: HookCallback) -> HookCallback:
        """A row learns of its stop with its next token. A hook is spared that step."""
        return lambda spans, rows: None if self.all_ended else hook(spans, rows)

    def _all_arrived(self) -> bool:
        while self._awaited < len(self._sequences):
            sequence = self._sequences[self._awaited]
            if len(sequence.tokens) <= self.n_judged and not sequence.ended:
                return False
            self._awaited += 1
        return True

    def _judge(self, step: int, scores: torch.Tensor) -> None:
        for row, sequence in enumerate(self._sequences):
            if step >= len(sequence.tokens):
                scores[row] = 0.0
            elif step in sequence.processed:
                scores[row] = sequence.processed.pop(step)
        tokens = [each.tokens[step] if step < len(each.tokens) else None for each in self._sequences]
        for sequence, stops in zip(self._sequences, self._callback(tokens, scores), strict=True):
            # A row that ended earlier keeps its own reason.
            if stops and step < len(sequence.tokens):
                sequence.stop_after(step + 1, "stopping_criteria")
