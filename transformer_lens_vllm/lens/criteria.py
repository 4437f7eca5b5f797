"""Stopping criteria, which see the padded batch at each step, as in TransformerLens.

vLLM need not keep a batch's rows in step. So a step is judged once its slowest row has arrived, and a row that has run
ahead of its stop is cut back.
"""

from collections.abc import Callable
from typing import Any

import torch

from ..engine.job import UserCode
from .replies import Reply


def criteria_list(given: Any) -> list[Callable[..., Any]]:
    criteria = [given] if callable(given) else list(given or ())
    if not all(map(callable, criteria)):
        raise TypeError(f"stopping_criteria is a function of (ids, scores) or a list of them, not {given!r}.")
    return criteria


class Criteria:
    def __init__(
        self, functions: list[Callable[..., Any]], replies: list[Reply], prompts: torch.Tensor, filler: int
    ) -> None:
        """`prompts` is the padded batch, and `filler` follows a reply's end."""
        self._functions = functions
        self._replies = replies
        self._ids = prompts
        self._filler = filler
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
            self.all_ended = all(reply.ended and len(reply.tokens) <= self.n_judged for reply in self._replies)
        return self.n_judged > before

    def until_all_end(self, hook: UserCode) -> UserCode:
        """A row learns of its stop with its next token. A hook is spared that step."""
        return lambda spans, rows: None if self.all_ended else hook(spans, rows)

    def _all_arrived(self) -> bool:
        while self._awaited < len(self._replies):
            reply = self._replies[self._awaited]
            if len(reply.tokens) <= self.n_judged and not reply.ended:
                return False
            self._awaited += 1
        return True

    def _judge(self, step: int, scores: torch.Tensor) -> None:
        replies = self._replies
        tokens = [reply.tokens[step] if step < len(reply.tokens) else self._filler for reply in replies]
        self._ids = torch.cat([self._ids.to(scores.device), torch.tensor(tokens, device=scores.device)[:, None]], dim=1)
        for row, reply in enumerate(replies):
            if step >= len(reply.tokens):
                scores[row] = 0.0
            elif step in reply.processed:
                scores[row] = reply.processed.pop(step)
        for function in self._functions:
            flags = _flags(function(self._ids.clone(), scores), len(replies))
            for reply, stops in zip(replies, flags, strict=True):
                if stops:
                    reply.stop_after(step + 1)


def _flags(answer: Any, n_rows: int) -> list[bool]:
    flags = torch.as_tensor(False if answer is None else answer).bool()
    if flags.numel() != 1 and flags.shape != (n_rows,):
        raise ValueError(
            f"A stopping criterion returned shape {tuple(flags.shape)}. Return one flag, or {n_rows}: one a row."
        )
    return flags.flatten().expand(n_rows).tolist()
