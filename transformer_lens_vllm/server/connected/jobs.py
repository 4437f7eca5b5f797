"""A connected bridge's job: from its request to the engine, and the messages that go back."""

import asyncio
from collections.abc import AsyncIterator

from msgspec.structs import replace

from ...protocol.model_info import ModelInfo
from ...protocol.readouts import ReadoutWeights
from ...protocol.spec import Capture, JobSpec
from ...transport.messages import NO_GRADIENTS, Done, Failure, Progress, Reply, Token
from ..jobs import JobGroup
from .callbacks import ClientCallbacks
from .uploads import Uploads

_SECONDS_BETWEEN_REPORTS = 0.5


class BridgeJob:
    """Making one submits it, which takes a while for a large job. So do that off the event loop."""

    def __init__(
        self,
        spec: JobSpec,
        n_callbacks: int,
        group: JobGroup,
        info: ModelInfo,
        uploads: Uploads,
        client: ClientCallbacks | None,
    ) -> None:
        if n_callbacks and client is None:
            raise ValueError("A job with Python hooks must come over the WebSocket.")
        _refuse_what_is_local(spec, info)
        captures = [_on_server(each, group.user, uploads) for each in spec.captures]
        spec = group.admit(replace(spec, captures=captures), n_callbacks)
        callbacks = client.of(spec, n_callbacks, info) if client else []
        self._streams = spec.generation is not None and spec.generation.streams
        self._handle = group.submit(spec, callbacks)

    async def replies(self) -> AsyncIterator[Reply]:
        handle = self._handle
        try:
            if self._streams:
                async for event in handle.events():
                    yield Token(event)
            done = asyncio.wrap_future(handle.done)
            while True:
                await asyncio.wait([done], timeout=_SECONDS_BETWEEN_REPORTS)
                if done.done():
                    break
                yield Progress(handle.n_finished)
            last: Reply = await asyncio.to_thread(self._finish)
        except Exception as error:
            last = Failure.of(error)
        yield last

    def _finish(self) -> Done:
        result = self._handle.result()
        result.captures = [{name: x.contiguous() for name, x in each.items()} for each in result.captures]
        return Done(result)


def _refuse_what_is_local(spec: JobSpec, info: ModelInfo) -> None:
    """What a spec may hold only where its author owns the engine."""
    if spec.gradients or spec.recompute is not None:
        raise NotImplementedError(NO_GRADIENTS)
    if spec.weights_epoch:
        raise NotImplementedError("This job was made for edited weights, and a server takes no weight edits.")
    widths = [each.width for each in (spec.padding, *(capture.padding for capture in spec.captures)) if each]
    if max(widths) > 2 * info.limits.n_ctx:
        raise ValueError(f"A padded batch can be {2 * info.limits.n_ctx} wide, twice the context. Pad it less.")
    grammar = spec.generation.sampler.structured_outputs if spec.generation else None
    if grammar and grammar.reasoning_parser_kwargs:
        raise ValueError("Only the chat route sets the reasoning parser's arguments.")


def _on_server(capture: Capture, user: str, uploads: Uploads) -> Capture:
    capture = replace(capture, device="cpu")
    readout = capture.readout
    if readout is None:
        return capture
    weights = readout.weights
    if weights is not None:
        # A key is never taken on trust.
        weights = ReadoutWeights.of(weights.tensors) if weights.tensors else uploads.get(user, weights.key)
        if weights is None:
            raise ValueError(
                "A readout's weights have been dropped, because a key's uploads together must fit in this server's "
                "--max-upload-bytes. Use fewer readouts at once."
            )
    return replace(capture, readout=replace(readout, weights=weights, head=None))
