"""Stopping criteria, which see the padded batch at each step, as in TransformerLens.

vLLM need not keep a batch's rows in step. So a step is judged once its slowest row has arrived, and a row that has run
ahead of its stop is cut back.
"""

from collections.abc import Callable

import torch

from ...protocol.backend import HookCallback, StopCallback
from ..scheduling.request import Request


class CriteriaRunner:
    """Puts each step to a job's `StopCallback`."""

    def __init__(self, callback: StopCallback, requests: list[Request]) -> None:
        self._callback = callback
        self._requests = requests
        self.n_judged = 0
        self.all_ended = False
        # The rows before this one have reached the next step, or have ended.
        self._awaited = 0

    def catch_up(self, logits_at: Callable[[int], torch.Tensor]) -> bool:
        """Judge every step that all rows have reached, and say whether there was one."""
        before = self.n_judged
        while not self.all_ended and self._all_arrived():
            self._judge(self.n_judged, logits_at(self.n_judged))
            self.n_judged += 1
            self._awaited = 0
            self.all_ended = all(
                request.ended and len(request.generated) <= self.n_judged for request in self._requests
            )
        return self.n_judged > before

    def until_all_end(self, hook: HookCallback) -> HookCallback:
        """A row learns of its stop with its next token. A hook is spared that step."""
        return lambda spans, rows: None if self.all_ended else hook(spans, rows)

    def _all_arrived(self) -> bool:
        while self._awaited < len(self._requests):
            request = self._requests[self._awaited]
            if len(request.generated) <= self.n_judged and not request.ended:
                return False
            self._awaited += 1
        return True

    def _judge(self, step: int, scores: torch.Tensor) -> None:
        for row, request in enumerate(self._requests):
            if step >= len(request.generated):
                scores[row] = 0.0
            elif step in request.processed:
                scores[row] = request.processed.pop(step)
        tokens = [each.generated[step] if step < len(each.generated) else None for each in self._requests]
        for request, stops in zip(self._requests, self._callback(tokens, scores), strict=True):
            # A row that ended earlier keeps its own reason.
            if stops and step < len(request.generated):
                request.stop_after(step + 1, "stopping_criteria")
