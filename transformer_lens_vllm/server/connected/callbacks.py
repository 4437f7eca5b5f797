"""A connected bridge's hooks, as callbacks that wait for their answers."""

import time
from collections import defaultdict, deque
from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor

from ...protocol.backend import Callback
from ...protocol.model_info import ModelInfo
from ...protocol.ops import CallbackOp
from ...protocol.spec import JobSpec
from ...transport.messages import Done, Question
from .bridges import ConnectedBridge
from .graphs import ServedGraph
from .relay import RelayedChannel

# A client's answer, and the tensor that it was shown -> what the engine is given.
_Check = Callable[[Any, Tensor], Any]
# How often a hook that holds the engine looks for others who need it.
_SECONDS_BETWEEN_LOOKS = 0.005


class SetAside(Exception):
    """It ends a pass that holds the engine. That starts again as one which pauses, and no hook runs twice."""


class ClientCallbacks:
    """The engine asks one question at a time, and trusts only answers that were checked."""

    def __init__(
        self,
        send: Callable[[Question], object],
        channel: RelayedChannel,
        bridge: ConnectedBridge,
        graph: ServedGraph | None,
    ) -> None:
        """`send` must not block."""
        # The callbacks that do not hold the engine.
        self.pausing: frozenset[int] = frozenset()
        self.may_start_again = False
        self._send = send
        self._channel = channel
        self._bridge = bridge
        self._graph = graph
        self._timeout = bridge.jobs.limits.hook_timeout
        # The callback that was last asked, and when its answer is late.
        self._number = 0
        self._deadline = 0.0
        # By callback: the answers so far, while the pass may start again; and those that it has yet to use again.
        self._recorded: defaultdict[int, deque[Any]] = defaultdict(deque)
        self._replayed: dict[int, deque[Any]] = {}

    def of(self, spec: JobSpec, n_callbacks: int, info: ModelInfo) -> list[Callback]:
        """For a valid spec."""
        uses: set[tuple[int, _Check]] = set()
        for site, writes in spec.writes.items():
            for write in writes:
                if isinstance(write, CallbackOp):
                    may_write = info.sites[site].writable and not write.keeps_values
                    uses.add((write.callback, _rows if may_write else _nothing))
        generation = spec.generation
        if generation:
            uses.update((number, _alike) for number in generation.logits_callbacks.values())
            if generation.stop_callback is not None:
                uses.add((generation.stop_callback, _flags))
        checks = dict(uses)
        if len(checks) < len(uses):
            raise ValueError("This job cannot run: it uses one callback in two ways.")
        return [partial(self._ask, number, checks.get(number, _nothing)) for number in range(n_callbacks)]

    def start_again(self) -> None:
        """After `SetAside`, wait for the answer that was still to come."""
        self.may_start_again = False
        self._recorded[self._number].append(self._answer(holds_engine=False))
        self._replayed = self._recorded

    def _ask(self, number: int, check: _Check, places: Any, x: Tensor) -> Any:
        if self._replayed.get(number):
            return check(self._replayed[number].popleft(), x)
        self._number = number
        self._deadline = time.monotonic() + self._timeout
        # A copy, because once the job has failed the same memory may hold another user's rows.
        self._send(Question(0, number, places, x.detach().to("cpu", copy=True)))
        answer = self._answer(holds_engine=number not in self.pausing)
        if self.may_start_again:
            # The model may write to what it is given.
            self._recorded[number].append(answer.clone() if isinstance(answer, Tensor) else answer)
        if self._graph is not None and x.is_floating_point():
            return self._graph.cut(x, check(answer, x))
        return check(answer, x)

    def _answer(self, holds_engine: bool) -> Any:
        if holds_engine:
            has_come = self._wait_holding_engine()
        else:
            with self._bridge.resting():
                has_come = self._channel.wait(max(self._deadline - time.monotonic(), 0))
        if not has_come:
            raise TimeoutError(
                f"A hook did not answer within this server's --hook-timeout of {self._timeout:g} s. "
                "Use `edits`, or cache the activation and do the slow work afterwards."
            )
        return self._channel.from_client(Done).value

    def _wait_holding_engine(self) -> bool:
        while time.monotonic() < self._deadline:
            started = time.monotonic()
            has_come = self._channel.wait(_SECONDS_BETWEEN_LOOKS)
            if self._bridge.keeps_others_waiting():
                if not self.may_start_again:
                    self._bridge.charge(time.monotonic() - started)
                elif not has_come:
                    raise SetAside
            if has_come:
                return True
        return False


def _alike(answer: Any, x: Tensor) -> Tensor:
    if not (isinstance(answer, Tensor) and (answer.shape, answer.dtype) == (x.shape, x.dtype)):
        raise ValueError(f"A callback must answer with a {x.dtype} tensor of shape {tuple(x.shape)}.")
    return answer.to(x.device)


def _rows(answer: Any, x: Tensor) -> Tensor | None:
    return None if answer is None else _alike(answer, x)


def _nothing(answer: Any, x: Tensor) -> None:
    if answer is not None:
        raise ValueError("This hook can be read and not written.")


def _flags(answer: Any, scores: Tensor) -> list[bool]:
    if not (isinstance(answer, list) and list(map(type, answer)) == [bool] * len(scores)):
        raise ValueError(f"A stopping criterion must answer with {len(scores)} flags.")
    return answer
