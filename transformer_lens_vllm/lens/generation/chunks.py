"""`generate_stream`: a generation's tokens or text, a few positions at a time."""

import asyncio
from collections import deque
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import cache
from typing import Any

import torch
from jaxtyping import Int
from torch import Tensor
from transformers import PreTrainedTokenizerBase

from ..._utils.detokenizer import Detokenizer
from ..jobs.call import Call
from .generation import Generation, GenerationOutput

Chunk = Int[Tensor, "batch pos"] | str | list[str]


class ChunkedGeneration(Generation):
    """Its chunks join up to what `generate` returns."""

    def chunks(self, call: Call[GenerationOutput], size: int) -> Iterator[Chunk]:
        """As in TransformerLens, the first holds the prompts, which count towards its size."""
        batch = self._batch
        reply_only = self._options.reply_only
        texts = _Texts(self._tokenizer, batch.rows, reply_only) if self._returns_text() else None
        head = batch.tokens[:, : 0 if reply_only else None]
        columns: list[list[int | None]] = []
        for column, is_last in self._columns(call):
            columns.append(column)
            if is_last or head.shape[1] + len(columns) >= size:
                if texts is None:
                    new = torch.tensor([[self._filler if x is None else x for x in each] for each in columns])
                    yield torch.cat([head, new.T], dim=1).to(self._context.device())
                else:
                    yield texts.added_by(columns, is_last)
                head = head[:, :0]
                columns = []

    def _columns(self, call: Call[GenerationOutput]) -> Iterator[tuple[list[int | None], bool]]:
        """Each row's token at one step, None after its end; and whether all rows have ended."""
        waiting: list[deque[int]] = [deque() for _ in self._batch.rows]
        running = set(range(len(waiting)))
        # The running rows whose next token has not come.
        behind = running.copy()
        # On a thread of its own, because a notebook's thread is already running an event loop.
        with closing(asyncio.new_event_loop()) as loop, ThreadPoolExecutor(1) as thread:

            def wait(awaitable: Any) -> Any:
                return thread.submit(loop.run_until_complete, awaitable).result()

            handle = call.submit(blocking=False)
            events = handle.events()
            try:
                for event in iter(lambda: wait(anext(events, None)), None):
                    waiting[event.prompt].append(event.token)
                    behind.discard(event.prompt)
                    if event.is_last:
                        running.remove(event.prompt)
                    while not behind and any(waiting):
                        column = [tokens.popleft() if tokens else None for tokens in waiting]
                        behind = {row for row in running if not waiting[row]}
                        yield column, not running and not any(waiting)
                self._builder.deliver_recordings(wait(handle))
            finally:
                handle.cancel()
                wait(loop.shutdown_asyncgens())


class _Texts:
    """Each row's text as it grows, without special tokens."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase, prompts: list[list[int]], reply_only: bool) -> None:
        self._is_text = cache(
            lambda token: tokenizer.decode([token], skip_special_tokens=True) == tokenizer.decode([token])
        )
        self._rows = [Detokenizer(tokenizer, list(filter(self._is_text, prompt))) for prompt in prompts]
        self._starts = ["" if reply_only else row.context.rstrip("\ufffd") for row in self._rows]

    def added_by(self, columns: list[list[int | None]], is_last: bool) -> str | list[str]:
        texts = []
        for start, row, tokens in zip(self._starts, self._rows, zip(*columns, strict=True), strict=True):
            pieces = [row.step(token) for token in tokens if token is not None and self._is_text(token)]
            if is_last:
                pieces.append(row.held)
            texts.append(start + "".join(pieces))
        self._starts = [""] * len(texts)
        return texts[0] if len(texts) == 1 else texts
