"""A connected bridge's hooks, as callbacks that make the engine wait for their answers."""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor

from ...protocol.backend import Callback
from ...protocol.model_info import ModelInfo
from ...protocol.ops import CallbackOp
from ...protocol.spec import JobSpec
from ...transport.messages import Done, Question
from .relay import RelayedChannel

# A client's answer, and the tensor that it was shown -> what the engine is given.
_Check = Callable[[Any, Tensor], Any]


class ClientCallbacks:
    """The engine asks one question at a time, on its own thread, and trusts only answers that were checked."""

    def __init__(self, send: Callable[[Question], object], channel: RelayedChannel, timeout: float) -> None:
        """`send` must not block."""
        self._send = send
        self._channel = channel
        self._timeout = timeout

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

    def _ask(self, number: int, check: _Check, places: Any, x: Tensor) -> Any:
        # A copy, because after a timeout the same memory may hold another user's rows.
        self._send(Question(0, number, places, x.to("cpu", copy=True)))
        if not self._channel.wait(self._timeout):
            raise TimeoutError(
                f"A hook did not answer within this server's --hook-timeout of {self._timeout:g} s, while all "
                "other users waited. Use `edits`, or cache the activation and do the slow work afterwards."
            )
        return check(self._channel.from_client(Done).value, x)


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
