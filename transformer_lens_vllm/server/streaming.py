"""A streamed reply that frees its request's work however it ends."""

from contextlib import ExitStack
from typing import Any

from starlette.responses import StreamingResponse
from starlette.types import Receive, Scope, Send


class ClosingStream(StreamingResponse):
    """It cleans up even if the client leaves before the first chunk."""

    def __init__(self, chunks: Any, media_type: str, cleanup: ExitStack) -> None:
        super().__init__(chunks, media_type=media_type)
        self._cleanup = cleanup

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with self._cleanup:
            await super().__call__(scope, receive, send)
