"""The model runner: its steps, its order of rows, and its choice of CUDA graph."""

from collections.abc import Callable, Hashable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Protocol

import torch
from vllm.config import CUDAGraphMode
from vllm.v1.core.sched.output import SchedulerOutput

from ..._utils.wrapping import ieee_float32, replaced, wrap
from ...protocol.images import TilePlace, grid_positions
from ...protocol.ranks import KEY
from .cuda_graphs import GraphMemory, can_run_unrecorded, decode_graph, unrecorded


@dataclass
class Schedule:
    """One step as the scheduler planned it."""

    finished: set[str]
    # Request id -> (job, prompt), for our own requests only: vLLM's warm-up sends others.
    new: dict[str, tuple[int, int]]
    starts: dict[str, int]
    lengths: dict[str, int]
    # The last of those tokens, where they are drafts. After such a step, the next start is only an upper bound.
    drafts: dict[str, list[int]]


class StepListener(Protocol):
    """What is told of each step, in the order of these methods."""

    def begin_step(self, schedule: Schedule) -> None: ...
    def rows_ordered(self, request_ids: Sequence[str]) -> None: ...
    def tiles_of(self, request_id: str) -> list[TilePlace]: ...
    def needs_eager(self) -> bool: ...
    def needs_own_shape(self) -> bool: ...
    def dispatched(self, replays_graph: bool, is_padded: bool = False) -> None: ...
    def run_pass(
        self, shape: Hashable, forward: Callable[[], Any], memory: GraphMemory, cuts_attention: bool
    ) -> Any: ...
    def end_forward(self) -> None: ...
    def logits_made(self, hidden: torch.Tensor, logits: torch.Tensor) -> None: ...


def is_runner_v1(runner: Any) -> bool:  # vllm<0.35
    """The CPU build's, which has no graphs. Any other is V2."""
    return hasattr(runner, "_prepare_inputs")


def follow_steps(runner: Any, listener: StepListener) -> None:
    """Tell `listener` about each step of a model runner."""
    is_v1 = is_runner_v1(runner)
    precision = ieee_float32 if runner.model_config.dtype == torch.float32 else nullcontext
    has_logits = False

    def execute_model(original: Callable[..., Any], output: Any, *args: Any, **kwargs: Any) -> Any:
        nonlocal has_logits
        has_logits = False
        dummy = kwargs.get("dummy_run", False)
        listener.begin_step(Schedule(set(), {}, {}, {}, {}) if dummy else _read_schedule(output))
        if not is_v1:
            _follow_v2_dispatch(runner, listener)
        # An empty step may run after a call has returned, when its caller would see the variable.
        with precision() if dummy or output.num_scheduled_tokens else nullcontext():
            result = original(output, *args, **kwargs)
        listener.end_forward()
        return result

    def prepare_inputs(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        prepared = original(*args, **kwargs)
        listener.rows_ordered((runner.input_batch if is_v1 else prepared).req_ids)
        if is_v1:
            listener.dispatched(replays_graph=False)
        return prepared

    def compute_logits(original: Callable[..., Any], hidden: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        nonlocal has_logits
        logits = original(hidden, *args, **kwargs)
        # A step's first logits are the sampler's. Any others are for the log-probabilities of a prompt.
        if not has_logits:
            has_logits = True
            listener.logits_made(hidden, logits)
        return logits

    wrap(runner, "execute_model", execute_model)
    if is_v1:
        wrap(runner, "_prepare_inputs", prepare_inputs)
        wrap(runner, "sample_tokens", partial(_sample_sparing_seeds, runner))
    else:
        wrap(runner, "prepare_inputs", prepare_inputs)
    wrap(runner.get_model(), "compute_logits", compute_logits)
    if runner.model_config.uses_mrope:
        add = partial(_add_with_tiles, runner.get_model(), listener)
        if is_v1:
            wrap(runner, "_init_mrope_positions", add)
        else:
            wrap(runner.model_state, "add_request", add)


def _add_with_tiles(model: Any, listener: StepListener, add: Callable[..., None], *args: Any) -> None:
    """vLLM knows nothing of a request's images, and would give their tokens the positions of text."""
    places = listener.tiles_of(args[-1].req_id)
    was_asked = False

    def positions_of(tokens: list[int], *args: Any, **kwargs: Any) -> tuple[torch.Tensor, int]:
        nonlocal was_asked
        was_asked = True
        positions = grid_positions(places, len(tokens))
        return torch.from_numpy(positions), int(positions.max()) + 1 - len(tokens)

    with replaced(model, "get_mrope_input_positions", positions_of) if places else nullcontext():
        add(*args)
    if places and not was_asked:
        raise RuntimeError("This vLLM did not ask for the positions of an image's tokens.")


def _sample_sparing_seeds(runner: Any, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Runner V1 samples for unfinished prompts too, and then rewinds their generators, which only CUDA's allow."""
    generators = runner.input_batch.generators
    unfinished = runner.discard_request_mask.np
    withheld = {row: generators.pop(row) for row in list(generators) if unfinished[row]}
    try:
        return original(*args, **kwargs)
    finally:
        generators.update(withheld)


def _follow_v2_dispatch(runner: Any, listener: StepListener) -> None:
    # The manager is made, and may be made again, after the model has loaded.
    manager = getattr(runner, "cudagraph_manager", None)
    if manager is None or "dispatch" in vars(manager):
        return
    with_drafts = 1 + runner.vllm_config.num_speculative_tokens

    def dispatch(original: Callable[..., Any], num_reqs: int, num_tokens: int, *args: Any, **kwargs: Any) -> Any:
        choice = original(num_reqs, num_tokens, *args, **kwargs)
        if num_reqs == num_tokens:
            choice = decode_graph(manager, choice, 1)
        elif 1 < (kwargs.get("max_query_len") or 0) <= with_drafts:
            choice = decode_graph(manager, choice, with_drafts)
        has_graph = choice.cg_mode != CUDAGraphMode.NONE
        eager = listener.needs_eager()
        if has_graph and eager and (listener.needs_own_shape() or not can_run_unrecorded(manager, choice)):
            unpadded = {"num_tokens": num_tokens, "num_reqs": num_reqs}
            choice = replace(
                choice, cg_mode=CUDAGraphMode.NONE, uniform_token_count=None, max_query_len=None, **unpadded
            )
        listener.dispatched(has_graph and not eager, choice.num_tokens > num_tokens)
        return choice

    def run_fullgraph(original: Callable[..., Any], graph: Any) -> Any:
        with unrecorded(manager, graph, listener.run_pass) if listener.needs_eager() else nullcontext():
            return original(graph)

    wrap(manager, "dispatch", dispatch)
    wrap(manager, "run_fullgraph", run_fullgraph)


def _read_schedule(output: SchedulerOutput) -> Schedule:
    cached = output.scheduled_cached_reqs
    starts = dict(zip(cached.req_ids, cached.num_computed_tokens, strict=True))
    new = {}
    for request in output.scheduled_new_reqs:
        starts[request.req_id] = request.num_computed_tokens
        extra = request.sampling_params and request.sampling_params.extra_args
        if extra and KEY in extra:
            new[request.req_id] = (extra[KEY][0], extra[KEY][1])
    drafts = output.scheduled_spec_decode_tokens
    return Schedule(output.finished_req_ids, new, starts, output.num_scheduled_tokens, drafts)
