"""A job of the direct lane, as the loop runs it: a piece at a time, and in a pipeline a stage at a time."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from ...protocol.backend import Callback, Spans
from ...protocol.model_info import ModelInfo
from ...protocol.ranks import STAGE_INPUT, STAGE_OUTPUT, RankPlan
from ...protocol.sites import block_site
from ...protocol.spec import JobSpec
from ..autograd import HookAutograd
from ..errors import out_of_memory

_OUT_OF_MEMORY = ("OutOfMemoryError", "MemoryError")
_LESS = "Pass fewer or shorter prompts"
_LESS_WITH_HOOKS = f"Python hooks see the whole batch at once. {_LESS}, or use `edits`, whose batches run in pieces"
_LESS_WITH_GRADIENTS = f"{_LESS}, hook fewer names, drop earlier results, or set bridge.recompute = True"


class DirectRun:
    """The pieces that are still to run, and what passes between the stages of the one that is running."""

    def __init__(
        self,
        plan: RankPlan,
        pieces: list[range],
        info: ModelInfo,
        stream: torch.cuda.Stream | None,
        autograd: HookAutograd | None,
    ) -> None:
        """A rank in this process runs on the caller's `stream`. With others, `graph` is the hooks' autograd graph."""
        self.pieces = deque(pieces)
        self.stream = stream
        self.autograd = autograd
        self._plan = plan
        last = block_site(info.n_layers - 1 if plan.depth is None else plan.depth, "hook_resid_pre")
        self._n_stages = 1 + max(rank.pp_rank for rank in info.ranks if last in rank.sites)
        self._between_stages: Tensor | None = None

    def run_piece(self, ask_workers: Callable[..., list[Any]]) -> int:
        """Returns its number of prompts."""
        piece = self.pieces.popleft()
        try:
            with self._on_callers_stream():
                for stage in range(self._n_stages):
                    if self.autograd:
                        self.autograd.begin_stage(stage)
                    errors = ask_workers("lens_run_direct", self._plan.id, piece.start, piece.stop, stage)
                    for rank, error in enumerate(errors):
                        if error:
                            raise self._error(rank, *error)
        finally:
            self._between_stages = None
        return len(piece)

    def call_back(self, callbacks: Sequence[Callback], hook: int, spans: Spans, rows: Tensor) -> Tensor | None:
        def answer(rows: Tensor) -> Tensor | None:
            if hook == STAGE_OUTPUT:
                self._between_stages = rows
                return None
            if hook == STAGE_INPUT:
                return self._between_stages
            return callbacks[hook](spans, rows)

        if self.autograd and rows.is_floating_point():
            return self.autograd.through(answer, rows)
        return answer(rows)

    @contextmanager
    def _on_callers_stream(self) -> Iterator[None]:
        """So no hook waits for the device, and a pass and its backward pass share one pool of memory."""
        if self.stream is None:
            yield
            return
        own = torch.cuda.current_stream(self.stream.device)
        self.stream.wait_stream(own)
        try:
            with torch.cuda.stream(self.stream):
                yield
        finally:
            own.wait_stream(self.stream)

    def _error(self, rank: int, kind: str, text: str) -> "PassError":
        if kind in _OUT_OF_MEMORY:
            return PassError(out_of_memory(rank, text, _remedy(self._plan.spec)))
        if kind == "NotImplementedError":
            return PassError(NotImplementedError(text))
        return PassError(RuntimeError(f"Rank {rank}: {kind}: {text}"))


def _remedy(spec: JobSpec) -> str:
    """For running out of memory."""
    if spec.gradients:
        return _LESS_WITH_GRADIENTS
    if spec.hooked_sites():
        return _LESS_WITH_HOOKS
    return _LESS


class PassError(Exception):
    """A pass has failed, and the engine has not. Its argument is the error for the caller."""
