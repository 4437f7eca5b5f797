"""Running a direct pass on one rank."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from functools import partial
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ..._utils.memory import bytes_free, require_memory
from ..._utils.wrapping import ieee_float32, replaced
from ...protocol.images import grid_positions
from ...protocol.ops import CallbackOp
from ...protocol.ranks import STAGE_INPUT, STAGE_OUTPUT
from ...protocol.sites import has_key_axis
from ...protocol.spec import Piece
from ...protocol.tokens import TokenTable
from ...transport.model_autograd import ModelAutograd
from ...vllm_compat.names import IntermediateTensors, get_pp_group, set_forward_context
from ..job import RankJob
from ..job_slice import JobSlice
from ..knockout import scored_layers
from ..layout import Layout
from ..rows import Rows, upload
from ..step import AskUser, Lane
from ..taps.registry import TapRegistry
from ..tensor_parallel import TensorParallel
from .install import install_substitutes
from .pauses import Paused, PausingPass
from .sharing import Lead, SharedStep, describe_sharing
from .step import DirectStep, EarlyExit, Substitutes

# What a block makes of one token, in vectors of the stream's width, and in float32 rows of attention scores.
_VECTORS_PER_BLOCK = 20
_SCORE_ROWS_PER_BLOCK = 3
# Asking what is free takes longer than a small pass does.
_FEW_KEPT_BYTES = 2**28


class DirectLane:
    """Make it before the taps, which must enclose its substitutes."""

    def __init__(self, model: nn.Module, layout: Layout, taps: TapRegistry, tp: TensorParallel) -> None:
        substitutes = Substitutes(taps)
        self._cores = install_substitutes(model, layout, substitutes)
        self.support = substitutes.support
        # In the user's process a graph reaches the hooks by itself, and its backward pass must wait for any step.
        self.between_steps: Callable[[], AbstractContextManager[object]] | None = None
        self.autograds: dict[int, ModelAutograd] = {}
        self._paused: dict[int, PausingPass] = {}
        # By job, while pieces are still to take from it.
        self._leads: dict[int, Lead] = {}
        self._step_bytes: int | None = None
        self._model = model
        self._taps = taps
        self._tp = tp
        self._layers = range(layout.blocks[0].layer, layout.blocks[-1].layer + 1)
        self._shares_keys = any(core.kv_owner(taps.config) for core in self._cores)
        self._blocks = {block.layer: block.named.module for block in layout.blocks}
        describe_sharing(self.support, taps, self._cores)

    def run(self, job: RankJob, number: int, ask_user: AskUser) -> bool:
        """Run one of a job's pieces, and return whether the pass left early.

        If it raises on one tensor-parallel rank, the others raise `PeerError`.
        """
        if not job.plan.pausing:
            return self._tp.together(self._run, job, number, ask_user, None)

        def work(own: PausingPass) -> bool:
            ask = partial(self._ask_leaving_room, job.device, partial(own.on_ranks_thread, ask_user))
            return self._tp.together(self._run, job, number, ask, own.pause)

        own = self._paused.pop(job.plan.id, None) or PausingPass(work, job.device)
        try:
            return own.advance()
        except Paused:
            self._paused[job.plan.id] = own
            raise

    def close(self, job: int) -> None:
        """End its pass, if that has paused, and drop what it has kept."""
        self._leads.pop(job, None)
        if job in self._paused:
            self._paused.pop(job).abandon()

    def _ask_leaving_room(self, device: torch.device, ask_user: AskUser, job: int, hook: int, *args: Any) -> Any:
        """Steps run beside what a paused pass or its graph holds. One that lacked memory would end the engine."""
        taps = self._taps
        if self._step_bytes is None:
            n_tokens = taps.config.scheduler_config.max_num_batched_tokens
            largest = _VECTORS_PER_BLOCK * taps.d_model * taps.dtype.itemsize * n_tokens
            self._step_bytes = min(largest, bytes_free(device) // 2)
        if hook >= 0:
            require_memory(self._step_bytes, device, "Beside this call and all open graphs, another user's step", "")
        return ask_user(job, hook, *args)

    def _step(self, job: RankJob, number: int, ask_user: AskUser) -> DirectStep:
        piece = job.plan.pieces[number]
        job_slice = JobSlice(job, _tokens_of(piece, job.lengths))
        job_slice.rows = Rows(np.arange(job_slice.n_tokens), job.device)
        arguments = job_slice, self._tp, ask_user, partial(self._resumed, self._taps.weights.n_writes)
        if not piece.sources:
            return DirectStep(*arguments)
        if not piece.follows:
            self._leads[job.plan.id] = Lead(job, number, job_slice.tokens)
        n_layers = self._taps.config.model_config.get_total_num_hidden_layers()
        return SharedStep(self._leads[job.plan.id], piece, n_layers, *arguments)

    def _run(self, job: RankJob, number: int, ask_user: AskUser, pause: Callable[[], None] | None) -> bool:
        spec = job.spec
        step = self._step(job, number, ask_user)
        step.pause = pause
        self._fit_memory(step, job)
        if spec.gradients and self.between_steps is None:
            step.autograd = ModelAutograd(self._tp)
            self.autograds[job.plan.id] = step.autograd
        prompts = step.spans.prompts.tolist()
        starts = step.spans.starts.tolist()
        ids = _flattened(spec.prompts[prompt].tokens[start:] for prompt, start in zip(prompts, starts, strict=True))
        positions = step.slices[0].tokens.positions
        if spec.position_ids is not None:
            positions = _flattened(spec.position_ids[prompt] for prompt in prompts)
        inputs = [ids, positions]
        if spec.tiles and self._taps.config.model_config.uses_mrope:
            inputs = [ids, *_positions_on_grids(job, prompts, starts)]

        has_finished = False
        try:
            with (
                torch.inference_mode(not spec.gradients),
                step.changing(partial(self._entered, step)),
                suppress(EarlyExit),
            ):
                uploaded = upload(np.stack(inputs), job.device)
                self._forward(step, uploaded[0], uploaded[1:])
                has_finished = True
        finally:
            step.scratch.clear()
            step.autograd = None
            pieces = job.plan.pieces
            is_followed = number + 1 < len(pieces) and pieces[number + 1].follows
            if not is_followed:
                self._leads.pop(job.plan.id, None)
        if isinstance(step, SharedStep):
            step.check_overflow()
        if step.watch and step.watch.finding:
            raise NotImplementedError(step.watch.finding)
        return not has_finished

    def _forward(self, step: DirectStep, ids: Tensor, positions: Tensor) -> None:
        """`positions` has one row, or with images on a grid three."""
        stage = get_pp_group()
        (job_slice,) = step.slices
        config = self._taps.config.model_config
        given = None
        if not stage.is_first_rank:
            blank = self._model.make_empty_intermediate_tensors(len(ids), config.dtype, ids.device).tensors  # type: ignore[operator]
            stream = torch.stack(list(blank.values()), dim=1)
            # A pass that takes its stream from a lead on this stage has run on no earlier one.
            if step.resumes_at <= self._layers.start:
                with step.trusted():
                    handed_on = step.call_back(job_slice, CallbackOp(STAGE_INPUT), stream)
                assert handed_on is not None
                stream = handed_on
            given = IntermediateTensors({name: stream[:, place].clone() for place, name in enumerate(sorted(blank))})
        with step.watch or nullcontext(), step.with_blocks(self._blocks):
            output = self._model(
                input_ids=ids if stage.is_first_rank else None,
                positions=positions.expand(3, -1).contiguous() if config.uses_mrope else positions[0],
                intermediate_tensors=given,
                inputs_embeds=None,
            )
        if not stage.is_last_rank:
            blank = torch.zeros_like(output["hidden_states"])
            halves = [blank if x is None else x for _, x in sorted(output.tensors.items())]
            step.call_back(job_slice, CallbackOp(STAGE_OUTPUT), torch.stack(halves, dim=1))

    def _fit_memory(self, step: DirectStep, job: RankJob) -> None:
        """Choose whether blocks run again in the backward pass. The CPU has no error for running out, so refuse."""
        taps = self._taps
        layers = self._layers
        spec = job.spec
        block = _VECTORS_PER_BLOCK * taps.d_model * taps.dtype.itemsize * step.n_tokens
        hooks_scores = any(map(has_key_axis, job.sites)) and scored_layers(step.slices[0])
        if hooks_scores or any(core.needs_scores for core in self._cores):
            n_heads = max((core.n_heads for core in self._cores), default=0)
            block += _SCORE_ROWS_PER_BLOCK * n_heads * job.n_keys * torch.float32.itemsize * step.n_tokens
        stop = layers.stop if step.depth is None else min(layers.stop, step.depth)
        n_blocks = len(range(max(layers.start, spec.first_layer, job.plan.graph_from), stop))
        kept = block * n_blocks if spec.gradients else 0
        # Keys that later blocks read would be gone by the time that those run again.
        if kept and not self._shares_keys:
            is_short = kept > _FEW_KEPT_BYTES and kept > bytes_free(job.device) / 2
            step.recomputes = self._tp.any(is_short) if spec.recompute is None else spec.recompute
        if step.recomputes:
            kept = 3 * taps.d_model * taps.dtype.itemsize * step.n_tokens * n_blocks
        if job.device.type == "cpu":
            require_memory(block + kept, job.device, f"A pass over {step.n_tokens} tokens", "")

    @contextmanager
    def _entered(self, step: DirectStep) -> Iterator[None]:
        taps = self._taps
        with (
            replaced(taps, "step", step),
            replaced(taps, "lane", Lane.EAGER),
            set_forward_context(None, taps.config, num_tokens=step.n_tokens),
            ieee_float32() if taps.dtype == torch.float32 else nullcontext(),
        ):
            yield

    @contextmanager
    def _resumed(self, n_writes: int, step: DirectStep) -> Iterator[None]:
        with (self.between_steps or nullcontext)(), self._entered(step):
            if n_writes != self._taps.weights.n_writes:
                raise RuntimeError("The weights were modified after this forward pass. Run it again.")
            try:
                yield
            finally:
                step.scratch.clear()


def _tokens_of(piece: Piece, lengths: np.ndarray) -> TokenTable:
    prompts = np.array(piece.prompts)
    starts = np.array(piece.starts) if piece.starts else np.zeros_like(prompts)
    order = prompts.argsort()
    return TokenTable.of_spans(prompts[order], starts[order], (lengths[prompts] - starts)[order])


def _positions_on_grids(job: RankJob, prompts: list[int], starts: list[int]) -> np.ndarray:
    whole = [grid_positions(job.spec.tiles.get(prompt, ()), job.lengths[prompt]) for prompt in prompts]
    return np.concatenate([own[:, start:] for own, start in zip(whole, starts, strict=True)], axis=1)


def _flattened(rows: Iterable[list[int]]) -> np.ndarray:
    return np.fromiter(chain.from_iterable(rows), np.int64)
