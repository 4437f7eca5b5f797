"""The choices of one OpenAI request, each of which is a job."""

from collections.abc import AsyncIterator
from contextvars import ContextVar

from ..engine.handle import LocalHandle
from ..lens.calls.sampling import Sampling
from ..protocol.backend import TokenEvent
from ..protocol.padding import Padding
from ..protocol.spec import GenerationSpec, JobSpec
from .jobs import JobGroup

# vLLM's routes stand between ours and the engine client, and pass nothing of ours along.
CURRENT: ContextVar["Choices"] = ContextVar("choices")
current_choices = CURRENT.get


class Choice:
    """One sample of one prompt."""

    def __init__(self, handle: LocalHandle) -> None:
        self._handle = handle

    async def events(self) -> AsyncIterator[TokenEvent]:
        async for event in self._handle.events():
            yield event
        # With no last token, the job has failed.
        await self._handle

    async def take(self, event: TokenEvent, is_last: bool) -> None:
        if is_last:
            self._handle.cancel()


class Choices:
    """Starts a request's jobs, in the order of its choices."""

    def __init__(self, group: JobGroup) -> None:
        self._group = group

    def start(self, tokens: list[int], sampling: Sampling, lora: str | None, cache_salt: str | None) -> list[Choice]:
        """The samples of one prompt."""
        assert sampling.max_new_tokens is not None
        specs = [
            JobSpec(
                prompts=[tokens],
                padding=Padding.on_side([len(tokens)], "left"),
                generation=GenerationSpec(
                    max_new_tokens=sampling.max_new_tokens,
                    sampler=sampling.sampler,
                    seeds=[seed],
                    stop_tokens=sampling.stop_tokens,
                    streams=True,
                ),
                loras={0: lora} if lora else {},
                cache_salt=cache_salt,
            )
            for seed in sampling.seeds(sampling.n)
        ]
        return [Choice(self._group.submit(spec)) for spec in specs]
