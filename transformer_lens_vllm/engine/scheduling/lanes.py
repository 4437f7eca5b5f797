"""Which lane a forward pass takes, and how the loop runs one in the direct lane: a piece and a stage at a time."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...protocol.backend import Callback, Spans
from ...protocol.model_info import DirectSupport, Limits, ModelInfo
from ...protocol.ops import CallbackOp
from ...protocol.ranks import STAGE_INPUT, STAGE_OUTPUT
from ...protocol.sites import block_site, has_key_axis, layer_of, split_site
from ...protocol.spec import JobSpec, Piece, RankPlan
from ...transport.hook_autograd import HookAutograd
from ..errors import out_of_memory
from .sharing import Budget, Plan, shared_plan

# Beyond this a request's cost is nothing beside its tokens', and the scheduler can cut the prompt itself.
_LONG_PROMPT = 1024
# The scheduler's cost is small for this many requests, or for requests that can each reuse this many tokens.
_FEW_PROMPTS = 64
_LONG_PREFIX = 128
_MUCH_OF_A_CALL = 0.1
# Beyond these a CUDA graph saves little: the device is busy anyway, or requests cost what launching kernels would.
_SMALL_TOKENS = 512
_SMALL_PROMPTS = 24
_OUT_OF_MEMORY = ("OutOfMemoryError", "MemoryError")
# Enough to keep a GPU busy. Other users wait for a whole piece, and a client for the last one's rows.
_SERVED_PIECE_TOKENS = 4096
_PAUSED = "Paused"
_OVERFLOW = "FloatingPointError"
_LESS = "Pass fewer or shorter prompts"
_LESS_WITH_HOOKS = f"Python hooks see the whole batch at once. {_LESS}, or use `edits`, whose batches run in pieces"
_LESS_WITH_GRADIENTS = f"{_LESS}, hook fewer names, drop earlier results, or set bridge.recompute = True"


@dataclass(frozen=True)
class Lanes:
    """What the choice knows of an engine."""

    support: DirectSupport
    limits: Limits
    # The most tokens in a CUDA graph for prompts.
    graph_tokens: int
    # The fewest tokens that the prefix cache can serve; None where it is off.
    block_size: int | None
    is_pipeline: bool
    budget: Budget

    def shared_pieces(self, spec: JobSpec) -> list[Piece] | None:
        """Pieces of the direct lane that compute once what prompts have in common, where that saves much."""
        lengths = spec.padding.lengths
        # A control and its treatment must run the same rows, unless the call is itself a comparison.
        only_sweeps = self._fits_a_step(lengths) and not any(capture.targets for capture in spec.captures)
        if len(lengths) == 1 or (only_sweeps and not spec.writes) or not self._can_share(spec):
            return None
        plan = shared_plan(spec, self.support, self.budget)
        if plan is None:
            return None
        if not plan.is_sweep and (only_sweeps or self._leaves_a_prefix(spec, plan)):
            return None
        if not any(piece.checks_overflow for piece in plan.pieces):
            return plan.pieces
        # After an overflow the job runs again, and a pool's totals cannot be taken back.
        if any(capture.running for capture in spec.captures):
            return None
        return plan.pieces + self.pieces(spec)

    def takes_direct(self, spec: JobSpec, blocking: bool, fits_in_lockstep: Callable[[], bool]) -> bool:
        """A batch that fits one step goes the same way whatever is written to it, so an idle hook changes no bit."""
        if spec.generation:
            return False
        lengths = spec.padding.lengths
        n_tokens = sum(lengths)
        fits_a_step = self._fits_a_step(lengths)
        is_too_large = bool(spec.hooked_sites()) and not (fits_a_step and fits_in_lockstep())
        need = _need(spec, is_too_large)
        if need:
            if self.support.why_not:
                raise NotImplementedError(f"This model cannot run {need}: {self.support.why_not}.")
            return True
        if self.support.why_not:
            return False
        if spec.prefers_pauses and spec.hooked_sites():
            return True
        # An edit of a pattern may open later tokens, so it needs each prompt in one pass.
        if not fits_a_step and any(map(has_key_axis, spec.writes)) and max(lengths) <= self.limits.step_tokens:
            return True
        is_small = fits_a_step and n_tokens <= _SMALL_TOKENS and len(lengths) <= _SMALL_PROMPTS
        has_company = not blocking or spec.group is not None
        stays = (
            self.support.is_slower
            # The scheduler keeps every stage busy.
            or self.is_pipeline
            # A small call replays a CUDA graph, or leaves its prefixes for later calls at little cost.
            or (is_small and (n_tokens <= self.graph_tokens or max(lengths) > (self.block_size or n_tokens)))
            # Small calls that are under way together share steps.
            or (fits_a_step and has_company and n_tokens <= self.limits.step_tokens // 4)
            or max(lengths) > min(_LONG_PROMPT, self.limits.step_tokens)
            or self._gains_from_prefixes(spec)
        )
        return not stays

    def pieces(self, spec: JobSpec) -> list[Piece]:
        """Of about a step's tokens each, but for a job whose hooks see the whole batch."""
        lengths = spec.padding.lengths
        n_prompts = len(lengths)
        budget = self.limits.step_tokens
        if sum(lengths) <= budget or spec.hooked_sites():
            return [Piece(list(range(n_prompts)))]
        if spec.group is not None:
            budget = min(budget, _SERVED_PIECE_TOKENS)
        if any(map(has_key_axis, spec.sites())):
            # Patterns lay out keys for the padding too.
            lengths = [spec.n_keys] * n_prompts
        starts = np.cumsum([0, *lengths])
        pieces = []
        first = 0
        while first < n_prompts:
            stop = int(starts.searchsorted(starts[first] + budget, side="right")) - 1
            # A prompt that is longer than a step is a piece by itself.
            stop = max(stop, first + 1)
            pieces.append(Piece(list(range(first, stop))))
            first = stop
        return pieces

    def graph_from(self, spec: JobSpec) -> int:
        """The lowest block of a direct job that a gradient may reach. Only a callback can start a graph."""
        # A block that hands more than the stream to a later one must run as that one does.
        if not spec.gradients or spec.graph_throughout or not self.support.shares_layers:
            return 0
        n_layers = self.budget.n_layers
        layers = [layer_of(site, n_layers) + site.endswith("hook_resid_post") for site in spec.hooked_sites()]
        return min(layers, default=n_layers)

    def _fits_a_step(self, lengths: list[int]) -> bool:
        return sum(lengths) <= self.limits.step_tokens and len(lengths) <= self.limits.step_prompts

    def _can_share(self, spec: JobSpec) -> bool:
        support = self.support
        if spec.generation or support.why_not or _need(spec, is_too_large=False) or spec.hooked_sites():
            return False
        # The direct lane has no adapters of experts.
        if support.is_slower and spec.loras:
            return False
        # These are computed only at the tokens that are wanted, and another prompt may want others.
        if any(has_key_axis(site) or site.endswith("hook_result") for site in spec.captured_sites()):
            return False
        longest = max(spec.padding.lengths)
        return longest <= self.limits.step_tokens and not (support.forms_scores and longest > _LONG_PROMPT)

    def _leaves_a_prefix(self, spec: JobSpec, plan: Plan) -> bool:
        """Whether the prefix cache does nearly as well, and can spare a later call much of its work."""
        size = self.block_size
        if size is None or not self._gains_from_prefixes(spec):
            return False
        starts = [start for piece in plan.pieces for start in piece.starts]
        reusable = max(starts) // size * size
        run_again = sum(start % size for start in starts)
        return reusable > max(run_again, _MUCH_OF_A_CALL * plan.n_rows)

    def _gains_from_prefixes(self, spec: JobSpec) -> bool:
        size = self.block_size
        lengths = spec.padding.lengths
        if size is None or max(lengths) <= size or any(map(has_key_axis, spec.captured_sites())):
            return False
        reusable = np.minimum(spec.first_captured(), np.array(lengths) - 1) // size * size
        if not reusable.any():
            return False
        if len(reusable) <= _FEW_PROMPTS or reusable.mean() >= _LONG_PREFIX:
            return True
        first_blocks = {tuple(prompt.tokens[:size]) for prompt in spec.prompts}
        return len(first_blocks) <= len(reusable) // 2


def _need(spec: JobSpec, is_too_large: bool) -> str | None:
    """What the scheduler cannot do for this job."""
    needs = {
        "with gradients": spec.gradients,
        "from a later layer": spec.first_layer,
        "with position_ids": spec.position_ids,
        "with images that attend both ways": spec.two_way_tiles,
        "a Python hook on a batch larger than one step": is_too_large,
    }
    return next((need for need, applies in needs.items() if applies), None)


def pausing_callbacks(spec: JobSpec, info: ModelInfo) -> frozenset[int]:
    """Of a direct job. Inside a layer of experts, vLLM keeps the state of a pass where the next would overwrite it."""
    pausing: set[int] = set()
    holding: set[int] = set()
    for site, writes in spec.writes.items():
        layer, role = split_site(site)
        is_sparse = layer is not None and block_site(layer, "mlp.hook_router_logits") in info.sites
        own = holding if is_sparse and role.startswith("mlp.") else pausing
        own.update(write.callback for write in writes if isinstance(write, CallbackOp))
    return frozenset(pausing - holding)


class DirectRun:
    """The pieces that are still to run, and what passes between the stages of the one that is running."""

    def __init__(
        self, plan: RankPlan, info: ModelInfo, stream: torch.cuda.Stream | None, autograd: HookAutograd | None
    ) -> None:
        """A rank in this process runs on the caller's `stream`. With others, `autograd` joins the hooks' graphs."""
        shared = deque(each for each in enumerate(plan.pieces) if each[1].sources)
        self._whole = deque(each for each in enumerate(plan.pieces) if not each[1].sources)
        self.pieces = shared or self._whole
        # Whether the pieces take the prompts in their order, and each piece fills its own rows.
        self.is_in_order = not shared
        self.stream = stream
        self.autograd = autograd
        self._plan = plan
        self._info = info
        self._between_stages: Tensor | None = None
        self._stage = 0
        # Whether the first piece has begun, and waits for a hook's answer.
        self.is_paused = False

    def run_piece(self, ask_workers: Callable[..., list[Any]]) -> int:
        """Returns its number of prompts, or 0 if it has paused or must run in another way."""
        number, piece = self.pieces.popleft()
        stages = self._stages(piece)
        try:
            with self._on_callers_stream():
                for stage in range(max(self._stage, stages.start), stages.stop):
                    if self.autograd and not self.is_paused:
                        self.autograd.begin_stage(stage)
                    errors = ask_workers("lens_run_direct", self._plan.id, number, stage)
                    if piece.checks_overflow and any(error and error[0] == _OVERFLOW for error in errors):
                        self.pieces = self._whole
                        return 0
                    self._check(errors)
                    if self.is_paused:
                        self._stage = stage
                        self.pieces.appendleft((number, piece))
                        return 0
        finally:
            self._between_stages = None
        self._stage = 0
        return len(piece.prompts)

    def keeps_rows(self) -> bool:
        """Whether the ranks hold rows for the next piece."""
        return bool(self.pieces) and self.pieces[0][1].follows

    def _check(self, errors: list[tuple[str, str] | None]) -> None:
        self.is_paused = False
        for rank, error in enumerate(errors):
            if error and error[0] != _PAUSED:
                raise self._error(rank, *error)
        self.is_paused = any(errors)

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

    def _stages(self, piece: Piece) -> range:
        """From the one that has kept its stream, if any has, to that of the last block that it reaches."""
        depths = (piece.depth, self._plan.depth, self._info.n_layers - 1)
        last = next(depth for depth in depths if depth is not None)
        return range(self._stage_of(max(piece.first_layer - 1, 0)), self._stage_of(last) + 1)

    def _stage_of(self, layer: int) -> int:
        site = block_site(layer, "hook_resid_pre")
        return next(rank.pp_rank for rank in self._info.ranks if site in rank.sites)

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
