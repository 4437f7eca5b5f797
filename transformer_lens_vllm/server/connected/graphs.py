"""The server's part of a connected bridge's autograd graph."""

import time

from torch import Tensor

from ...transport.messages import Done, Failure, TakeBack
from ...transport.model_autograd import ModelAutograd, OneRank
from .bridges import ConnectedBridge
from .relay import RelayedChannel

# A graph that is idle for this long does not delay a shutdown.
_SECONDS_BETWEEN_LOOKS = 1.0


class ServedGraph:
    """It is cut at each of the client's callbacks. Only the job's own connection can reach it."""

    def __init__(self) -> None:
        self._autograd = ModelAutograd(OneRank())
        # The shape and dtype of each cut's rows.
        self._kinds: list[tuple[object, object]] = []
        # The cut at which a backward pass is waiting.
        self._waiting_at: int | None = None

    def cut(self, rows: Tensor, answer: Tensor | None) -> Tensor:
        self._kinds.append((rows.shape, rows.dtype))
        return self._autograd.cut(rows, rows.detach() if answer is None else answer)

    def serve(self, channel: RelayedChannel, bridge: ConnectedBridge) -> None:
        """Run backward passes until the client hangs up, which raises ConnectionError, or is silent for too long."""
        timeout = bridge.jobs.limits.graph_timeout
        deadline = time.monotonic() + timeout
        while time.monotonic() < deadline:
            if channel.wait(_SECONDS_BETWEEN_LOOKS):
                channel.send(self._reply(channel, bridge))
                deadline = time.monotonic() + timeout
            elif bridge.jobs.is_draining:
                channel.send(Failure.of(RuntimeError("The server has shut down, and this graph went with it.")))
                return
        problem = f"This graph was unused for the server's --graph-timeout of {timeout:g} s, and was freed."
        channel.send(Failure.of(TimeoutError(f"{problem} Run the call again.")))

    def close(self) -> None:
        self._autograd.close()

    def _reply(self, channel: RelayedChannel, bridge: ConnectedBridge) -> Done | Failure:
        try:
            request = channel.from_client(TakeBack)
            with bridge.working():
                return Done(self._take_back(request))
        except ConnectionError:
            raise
        except Exception as error:
            failure = Failure.of(error)
            # A cycle of references would keep the graph.
            error.__traceback__ = None
            return failure

    def _take_back(self, request: TakeBack) -> Tensor | None:
        cut = request.cut
        gradient = request.gradient
        if not 0 < cut < len(self._kinds) or (request.resumes and cut != self._waiting_at):
            raise ValueError("No backward pass is at this place of the graph. Run one at a time.")
        if gradient is not None and (gradient.shape, gradient.dtype) != self._kinds[cut]:
            raise ValueError("A gradient must have the shape and the dtype of its hook's rows.")
        self._waiting_at = None
        self._autograd.send_back(cut, gradient, request.resumes)
        reached = self._autograd.gradient_reached()
        self._waiting_at = cut - 1
        return reached
