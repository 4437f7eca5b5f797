"""Piecewise graphs: a pass recorded as several CUDA graphs, with Python between them."""

import warnings
from collections import OrderedDict
from collections.abc import Callable, Hashable
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ..._utils.memory import collector_paused
from ..._utils.wrapping import replaced, wrap
from ...protocol.sites import split_site
from ...vllm_compat.worker.communicator import recording_collectives
from ...vllm_compat.worker.cuda_graphs import GraphMemory, borrowed
from ..step import Lane, Step
from ..taps.registry import TapRegistry
from ..tensor_parallel import PeerError

_MOST_GRAPHS = 64
_EMPTY_GRAPH = "The CUDA Graph is empty"


class _PiecewiseGraph:
    """Between its pieces, Python may change the model's tensors in place."""

    def __init__(self, memory: GraphMemory) -> None:
        self._memory = memory
        self._pieces: list[Callable[[], object]] = []
        self._output: Any = None

    def record(self, forward: Callable[[], Any]) -> None:
        """No kernel runs."""
        # A finaliser may wait for the device, which would end the recording.
        with (
            torch.cuda.stream(self._memory.stream),
            collector_paused(),
            warnings.catch_warnings(record=True) as raised,
        ):
            warnings.filterwarnings("always", _EMPTY_GRAPH)
            self._warnings = raised
            self._begin_piece()
            try:
                self._output = borrowed(forward())
            finally:
                # An error may have come between two pieces.
                if torch.cuda.is_current_stream_capturing():
                    self._end_piece()

    def cut(self, work: Callable[..., object], *args: Any) -> None:
        self._end_piece()
        self._pieces.append(partial(work, *borrowed(args)))
        self._begin_piece()

    def replay(self) -> Any:
        for piece in self._pieces:
            piece()
        return self._output

    def _begin_piece(self) -> None:
        self._piece = torch.cuda.CUDAGraph()
        self._piece.capture_begin(self._memory.pool, capture_error_mode="relaxed")

    def _end_piece(self) -> None:
        self._warnings.clear()
        try:
            self._piece.capture_end()
        except torch.AcceleratorError as error:
            # The driver holds the graph in memory of its own, outside torch's allocator.
            if "out of memory" not in str(error):
                raise
            raise torch.OutOfMemoryError(str(error)) from error
        if not any(_EMPTY_GRAPH in str(each.message) for each in self._warnings):
            self._pieces.append(self._piece.replay)


class _RecordingStep(Step):
    """It wants some sites, and cuts the graph wherever a tap would visit one."""

    def __init__(self, taps: TapRegistry, sites: frozenset[str], graph: _PiecewiseGraph) -> None:
        super().__init__([], {}, taps.step.tp, lambda *_: None)
        self.sites = sites
        self._visit = partial(_visit, taps)
        self._graph = graph

    def guarded(self, sites: frozenset[str], work: Callable[..., Any], *args: Any) -> None:
        self._graph.cut(self._visit, sites, work, *args)


def _visit(taps: TapRegistry, sites: frozenset[str], work: Callable[..., Any], *args: Any) -> None:
    if taps.step.wants(sites):
        taps.step.guarded(sites, work, *args)


class PiecewiseGraphs:
    """A rank's, by the step's shape and the kinds of site that it wants. Make it before the taps."""

    def __init__(self, taps: TapRegistry, attention_layers: list[nn.Module]) -> None:
        # Whether the latest pass of the eager lane was a replay.
        self.has_replayed = False
        self._taps = taps
        self._for_tables: dict[Hashable, _PiecewiseGraph] = {}
        # The least recently used first. None for a kind of step that has come once.
        self._for_taps: OrderedDict[Hashable, _PiecewiseGraph | None] = OrderedDict()
        self._cuts_attention: _PiecewiseGraph | None = None
        self._outputs: dict[nn.Module, tuple[torch.Size, torch.dtype]] = {}
        for layer in attention_layers:
            wrap(layer, "forward", partial(self._attend, layer))

    def run(self, shape: Hashable, forward: Callable[[], Any], memory: GraphMemory, cuts_attention: bool) -> Any:
        """Replay `forward`, or call it where no graph serves the step. Both give the same bits."""
        record = partial(self._record, forward, memory, cuts_attention)
        if self._taps.lane is Lane.EAGER:
            graph = self._graph_for_taps(shape, record) if memory.can_cut else None
            self.has_replayed = graph is not None
            return graph.replay() if graph else forward()
        if shape not in self._for_tables:
            self._for_tables[shape] = record(frozenset())
        return self._for_tables[shape].replay()

    def _graph_for_taps(
        self, shape: Hashable, record: Callable[[frozenset[str]], _PiecewiseGraph]
    ) -> _PiecewiseGraph | None:
        """To record costs a pass, so not at first. It is cut in every layer, so that a sweep over layers needs one."""
        taps = self._taps
        step = taps.step
        graphs = self._for_taps
        if not step.sites.isdisjoint(taps.uncut_sites):
            return None
        if not all(taps.uncut_writes.isdisjoint(job_slice.writes) for job_slice in step.slices):
            return None
        if any(job_slice.two_way_tiles() for job_slice in step.slices):
            return None
        # A generation has many steps, and each cut costs it one more launch.
        generates = all(job_slice.job.generates for job_slice in step.slices)
        names = step.sites if generates else frozenset().union(*(job_slice.job.roles for job_slice in step.slices))
        has_come = (shape, names) in graphs
        graph = graphs.pop((shape, names), None)
        if has_come and graph is None and all(job_slice.job.plan.may_record for job_slice in step.slices):
            # If one rank has no room for the graph, all of them do without it.
            with suppress(torch.OutOfMemoryError, PeerError):
                sites = frozenset(site for site in taps.sites if site in names or split_site(site)[1] in names)
                graph = record(sites)
        graphs[shape, names] = graph
        if len(graphs) > _MOST_GRAPHS:
            graphs.popitem(last=False)
        return graph

    def _record(
        self, forward: Callable[[], Any], memory: GraphMemory, cuts_attention: bool, sites: frozenset[str]
    ) -> _PiecewiseGraph:
        graph = _PiecewiseGraph(memory)
        tp = self._taps.step.tp
        with (
            # NCCL may wait for the other ranks even as it is recorded.
            recording_collectives(before_each=tp.wait_for_peers),
            replaced(self._taps, "step", _RecordingStep(self._taps, sites, graph)),
            replaced(self, "_cuts_attention", graph if cuts_attention else None),
        ):
            tp.together(graph.record, forward)
        return graph

    def _attend(self, layer: nn.Module, original: Callable[..., Tensor], /, *args: Any, **kwargs: Any) -> Tensor:
        if self._cuts_attention is None:
            output = original(*args, **kwargs)
            self._outputs[layer] = output.shape[1:], output.dtype
            return output
        # As in the warm-up pass.
        shape, dtype = self._outputs[layer]
        query = args[0] if args else kwargs["query"]
        output = query.new_empty(len(query), *shape, dtype=dtype)
        self._cuts_attention.cut(lambda out, args, kwargs: out.copy_(original(*args, **kwargs)), output, args, kwargs)
        return output
