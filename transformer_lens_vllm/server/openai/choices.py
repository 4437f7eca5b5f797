"""The choices of one request in a front end. Each is a job in the engine's process."""

import asyncio
import time
from collections import deque
from collections.abc import AsyncIterator
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

from msgspec.structs import replace

from ...lens.generation.sampling import Sampling
from ...protocol.backend import TokenEvent
from ...protocol.readouts import ReadoutWeights
from ...protocol.spec import Capture, GenerationSpec, JobSpec
from ..errors import RequestError, refusal_of, refusing_bad_input
from ..messages import CancelChoice, ChoiceNews, Samples, StartChoices, Started
from ..sizes import RequestSize
from .catalogue import SERVED
from .images import ImagePrompt
from .lens_plan import LensPlan
from .link import EngineLink
from .rows import Output, ReceivedRows

# vLLM's routes stand between ours and the engine client, and pass nothing of ours along.
CURRENT: ContextVar["Choices"] = ContextVar("choices")
# With more choices than this under way, a front end that has fallen behind joins the tokens that wait, as vLLM's does.
_FEW_CHOICES = 4
# For more work than this, another thread is worth its cost.
_FEW_JOBS = 4
_FEW_BYTES = 2**18


@dataclass(frozen=True)
class CheckedPrompt:
    """One prompt of a request, as vLLM's route has checked it."""

    tokens: list[int]
    sampling: Sampling
    lora: str | None
    cache_salt: str | None


class Choice:
    """One sample of one prompt."""

    def __init__(self, rows: ReceivedRows, outputs: list[Output], n_prompt: int) -> None:
        self.rows = rows
        self.n_prompt = n_prompt
        # Of the new tokens, those that vLLM's route has been given, and those that wait for it.
        self.n_tokens = 0
        self.events: deque[TokenEvent] = deque()
        self.error: RequestError | None = None
        self.has_news = asyncio.Event()
        self._outputs = outputs
        # The events that vLLM's route has been given, if a span needs them.
        self.passed: list[TokenEvent] | None = [] if any(each.find for each in outputs) else None
        self._n_positions_sent = 0
        self._n_bytes_sent = 0

    def has_few_new_rows(self) -> bool:
        return self.rows.n_bytes - self._n_bytes_sent <= _FEW_BYTES

    def lens(self, n_tokens: int, is_chunk: bool) -> Any:
        """What has not been sent of the prompt and of this many new tokens."""
        start = self._n_positions_sent
        self._n_positions_sent = self.n_prompt + n_tokens
        self._n_bytes_sent = self.rows.n_bytes
        outputs = self._outputs
        if self.passed is not None:
            outputs = [each.found_in(self.passed, n_tokens, is_chunk) for each in outputs]
        return self.rows.lens(outputs, start, self._n_positions_sent, is_chunk)


class Choices:
    """Collects a request's prompts, and then starts all of its jobs or none. Close it however the reply ends."""

    def __init__(self, state: Any, user: str, plan: LensPlan, preset: str | None, images: ImagePrompt | None) -> None:
        self.images = images
        self.preset = preset
        # The first of our refusals. Some of vLLM's routes catch it, and would lose its status.
        self.error: RequestError | None = None
        self._user = user
        self._plan = plan
        self._info = state.context.info
        self._size = RequestSize(self._info, state.limits)
        self._link: EngineLink = state.link
        self._metrics = self._link.metrics
        self._number = self._link.open(self)
        self._arrived = time.monotonic()
        self._prompts: list[CheckedPrompt] = []
        self._n_choices = 0
        self._choices: list[Choice] = []
        self._is_starting = False
        self._is_closed = False
        self._has_answer = asyncio.Event()

    @property
    def has_prompts(self) -> bool:
        return bool(self._prompts)

    def add(self, prompt: CheckedPrompt) -> range:
        """The indices of its choices."""
        self._prompts.append(prompt)
        self._n_choices += prompt.sampling.n
        self._link.n_choices += prompt.sampling.n
        return range(self._n_choices - prompt.sampling.n, self._n_choices)

    async def started(self) -> list[Choice]:
        """vLLM's route has added every prompt by the time that it reads a token."""
        if not self._is_starting:
            self._is_starting = True
            await self._start()
        await self._has_answer.wait()
        if self.error is not None:
            raise self.error
        return self._choices

    async def events(self, index: int, one_by_one: bool) -> AsyncIterator[list[TokenEvent]]:
        if not self._choices:
            await self.started()
        choice = self._choices[index]
        while choice.events or choice.error is None:
            if not choice.events:
                await choice.has_news.wait()
                choice.has_news.clear()
                continue
            joins = not one_by_one and self._link.n_choices > _FEW_CHOICES
            events = [choice.events.popleft() for _ in range(len(choice.events) if joins else 1)]
            if not choice.n_tokens:
                self._metrics.count_first_token(choice.n_prompt, time.monotonic() - self._arrived)
            choice.n_tokens += len(events)
            if choice.passed is not None:
                choice.passed += events
            yield events
        self.error = self.error or choice.error
        raise choice.error

    def finish(self, index: int, reason: str, is_running: bool) -> None:
        if is_running:
            self._link.send(CancelChoice(self._number, index))
        self._metrics.count_finished(reason, time.monotonic() - self._arrived)

    def close(self) -> None:
        self._is_closed = True
        self._link.n_choices -= self._n_choices
        self._link.close(self._number)
        # A cycle of references may keep this object, and should not keep their rows.
        for choice in self._choices:
            choice.rows.clear()

    def take(self, news: Started | ChoiceNews) -> None:
        if isinstance(news, Started):
            if news.refusal is not None:
                self.fail(RequestError.of(news.refusal))
            self._has_answer.set()
            return
        choice = self._choices[news.choice]
        choice.rows.extend(news.rows)
        choice.events += news.events
        if news.refusal is not None:
            choice.error = RequestError.of(news.refusal)
        if choice.n_tokens:
            self._link.turns.set_in_turn(choice.has_news)
        else:
            choice.has_news.set()

    def fail(self, error: RequestError) -> None:
        if not self._has_answer.is_set():
            self.error = error
            self._has_answer.set()
        for choice in self._choices:
            choice.error = choice.error or error
            choice.has_news.set()

    async def _start(self) -> None:
        try:
            if self._n_choices <= _FEW_JOBS and not (self._plan.has_spans or self.images):
                order, choices = self._jobs()
            else:
                order, choices = await asyncio.to_thread(self._jobs)
            if self._is_closed:
                raise RequestError("The request is over.")
            with refusing_bad_input():
                self._link.send(order)
            self._choices = choices
        except RequestError as error:
            self.fail(error)
        except Exception as error:
            self.fail(RequestError.of(refusal_of(error)))

    def _jobs(self) -> tuple[StartChoices, list[Choice]]:
        prompts = []
        choices = []
        for prompt in self._prompts:
            spec, outputs = self._job_of(prompt)
            seeds = prompt.sampling.seeds(prompt.sampling.n)
            assert spec.generation is not None
            spec = replace(spec, generation=replace(spec.generation, seeds=seeds[:1]))
            self._size.add(spec, n_samples=len(seeds))
            prompts.append(Samples(replace(spec, captures=list(map(_by_key, spec.captures))), seeds))
            choices += [Choice(ReceivedRows(spec, self._info), outputs, len(prompt.tokens)) for _ in seeds]
        return StartChoices(self._number, self._user, prompts, self._size.n_bytes), choices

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
            spec, outputs = self._plan.job(prompt.tokens, generation, self.images.source if self.images else None)
        loras = {0: prompt.lora} if prompt.lora else {}
        return replace(spec, loras=loras, cache_salt=prompt.cache_salt), outputs


def _by_key(capture: Capture) -> Capture:
    readout = capture.readout
    if readout is None or readout.weights is None or not readout.weights.key.startswith(SERVED):
        return capture
    return replace(capture, readout=replace(readout, weights=ReadoutWeights(readout.weights.key, {})))
