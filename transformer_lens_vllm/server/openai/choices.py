"""The choices of one OpenAI request, each of which is a job."""

import asyncio
import time
from collections.abc import AsyncIterator
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

from msgspec.structs import replace

from ...lens.generation.sampling import Sampling
from ...protocol.backend import JobHandle, RankError, TokenEvent
from ...protocol.spec import GenerationSpec, JobSpec
from ..errors import RequestError, refusing_bad_input
from ..jobs import JobGroup
from ..metrics import Metrics
from .lens_plan import LensPlan, Output, lens_result

# vLLM's routes stand between ours and the engine client, and pass nothing of ours along.
CURRENT: ContextVar["Choices"] = ContextVar("choices")


@dataclass(frozen=True)
class CheckedPrompt:
    """One prompt of a request, as vLLM's route has checked it."""

    tokens: list[int]
    sampling: Sampling
    lora: str | None
    cache_salt: str | None


class Choice:
    """One sample of one prompt."""

    def __init__(self, handle: JobHandle, outputs: list[Output], n_prompt: int) -> None:
        self.handle = handle
        self.n_prompt = n_prompt
        # Of the new tokens, those that vLLM's route has been given.
        self.n_tokens = 0
        self.n_positions_sent = 0
        self._outputs = outputs

    def lens(self, n_tokens: int, is_chunk: bool) -> Any:
        """What has not been sent of the prompt and of this many new tokens."""
        start = self.n_positions_sent
        self.n_positions_sent = self.n_prompt + n_tokens
        return lens_result(self.handle, self._outputs, start, self.n_positions_sent, is_chunk)


class Choices:
    """Collects a request's prompts, and then starts all of its jobs or none."""

    def __init__(self, group: JobGroup, plan: LensPlan, metrics: Metrics) -> None:
        self._group = group
        self._plan = plan
        self._metrics = metrics
        self._arrived = time.monotonic()
        self._prompts: list[CheckedPrompt] = []
        self._n_choices = 0
        self._started: asyncio.Future[list[Choice]] | None = None

    def add(self, prompt: CheckedPrompt) -> range:
        """The indices of its choices."""
        self._prompts.append(prompt)
        self._n_choices += prompt.sampling.n
        return range(self._n_choices - prompt.sampling.n, self._n_choices)

    async def started(self) -> list[Choice]:
        """vLLM's route has added every prompt by the time that it reads a token."""
        if self._started is None:
            self._started = asyncio.ensure_future(asyncio.to_thread(self._start))
        return await asyncio.shield(self._started)

    async def events(self, index: int, one_by_one: bool) -> AsyncIterator[list[TokenEvent]]:
        choice = (await self.started())[index]
        async for batch in choice.handle.event_batches():
            size = 1 if one_by_one else len(batch)
            for start in range(0, len(batch), size):
                events = batch[start : start + size]
                seconds = time.monotonic() - self._arrived
                self._metrics.count_tokens(choice.n_prompt, choice.n_tokens, len(events), seconds)
                choice.n_tokens += len(events)
                yield events
        # With no last token, the job has failed.
        try:
            await choice.handle
        except (ValueError, RankError) as error:
            # The same request would fail again, and clients repeat one that gets a 500.
            raise RequestError(str(error)) from error

    async def finish(self, index: int, reason: str) -> None:
        choices = await self.started()
        choices[index].handle.cancel()
        self._metrics.count_finished(reason, time.monotonic() - self._arrived)

    def _start(self) -> list[Choice]:
        admitted = []
        for prompt in self._prompts:
            spec, outputs = self._job_of(prompt)
            assert spec.generation is not None
            for seed in prompt.sampling.seeds(prompt.sampling.n):
                generation = replace(spec.generation, seeds=[seed])
                seeded = self._group.admit(replace(spec, generation=generation))
                admitted.append((seeded, outputs, len(prompt.tokens)))
        return [Choice(self._group.submit(spec), outputs, n_prompt) for spec, outputs, n_prompt in admitted]

    def _job_of(self, prompt: CheckedPrompt) -> tuple[JobSpec, list[Output]]:
        """What all of the prompt's choices share, which is all but the seed."""
        sampling = prompt.sampling
        assert sampling.max_new_tokens is not None
        generation = GenerationSpec(
            max_new_tokens=sampling.max_new_tokens,
            sampler=sampling.sampler,
            seeds=[],
            stop_tokens=sampling.stop_tokens,
            streams=True,
        )
        with refusing_bad_input():
            spec, outputs = self._plan.job(prompt.tokens, generation)
        loras = {0: prompt.lora} if prompt.lora else {}
        return replace(spec, loras=loras, cache_salt=prompt.cache_salt), outputs
