"""A streamed reply that frees its request's work however it ends."""

from contextlib import ExitStack, aclosing
from typing import Any, cast

from starlette.responses import StreamingResponse
from starlette.types import Receive, Scope, Send


class ClosingStream(StreamingResponse):
    """It cleans up even if the client leaves before the first chunk."""

    def __init__(self, chunks: Any, media_type: str, cleanup: ExitStack) -> None:
        super().__init__(chunks, media_type=media_type)
        self._cleanup = cleanup

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        # The errors of a disconnect refer to each other, and would keep the chunks until a garbage collection.
        async with aclosing(cast(Any, self.body_iterator)):
            with self._cleanup:
                await super().__call__(scope, receive, send)
