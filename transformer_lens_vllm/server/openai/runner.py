"""The choices of one front end, in the engine's process. All that they make in a step goes back in one message."""

import queue
from bisect import bisect_left
from contextlib import suppress
from functools import partial
from threading import Thread

from msgspec.structs import replace

from ...protocol.backend import RankError, TokenEvent
from ...protocol.serving import EngineHandle
from ...transport.sockets import SocketChannel
from ..errors import RequestError, refusal_of
from ..jobs import JobGroup, Jobs
from ..messages import CancelChoice, ChoiceNews, News, Order, StartChoices, Started

# A choice with many rows sends them in instalments, between the tokens of the others.
_BYTES_IN_NEWS = 2**18
_NEWS_IN_MESSAGE = 256
# A larger request is submitted on a thread of its own, so that the next one need not wait for it.
_FEW_CHOICES = 4
_FEW_BYTES = 2**22


class _RunningChoice:
    """How much of one job the front end has been sent."""

    def __init__(self, handle: EngineHandle, positions_at_once: int) -> None:
        self.handle = handle
        self.is_behind = False
        self.is_over = False
        self._positions_at_once = positions_at_once
        self._n_positions = 0
        self._events: list[TokenEvent] = []

    def news(self, request: int, choice: int) -> ChoiceNews | None:
        handle = self.handle
        # First, so that no event can come after it.
        is_done = handle.done.done()
        events = self._events + handle.take_events()
        news = None
        if events:
            start = self._n_positions
            stop = min(events[-1].position + 1, start + self._positions_at_once)
            n_ready = bisect_left(events, stop, key=lambda event: event.position)
            news = ChoiceNews(request, choice, handle.row_bytes(0, start, stop), events[:n_ready])
            self._n_positions = stop
            self._events = events[n_ready:]
        self.is_behind = bool(self._events)
        self.is_over = is_done and not self.is_behind
        if self.is_over:
            error = handle.error
            handle.discard()
            if error is not None:
                news = news or ChoiceNews(request, choice, [], [])
                news.refusal = refusal_of(_as_refusal(error))
        return news


class ChoiceRunner:
    """One thread takes the front end's orders, and another sends the news."""

    def __init__(self, channel: SocketChannel, jobs: Jobs) -> None:
        self._channel = channel
        self._jobs = jobs
        self._requests: dict[int, tuple[JobGroup, dict[int, _RunningChoice]]] = {}
        # The numbers of a request and of a choice that may have news. None ends the sender.
        self._due: queue.SimpleQueue[tuple[int, int] | Started | None] = queue.SimpleQueue()

    def run(self) -> None:
        """Until the front end has gone."""
        Thread(target=self._send_news, name="tl-vllm-news", daemon=True).start()
        with suppress(ConnectionError):
            while True:
                self._obey(self._channel.receive(Order))
        self._due.put(None)
        while self._requests:
            self._close(next(iter(self._requests)))

    def _obey(self, order: Order) -> None:
        if isinstance(order, StartChoices):
            self._start(order)
        elif order.request not in self._requests:
            return
        elif isinstance(order, CancelChoice):
            choice = self._requests[order.request][1].pop(order.choice, None)
            if choice is not None:
                choice.handle.discard()
        else:
            self._close(order.request)

    def _close(self, request: int) -> None:
        group, _ = self._requests.pop(request)
        self._jobs.count_work(None, -1)
        group.close()

    def _start(self, order: StartChoices) -> None:
        try:
            entry = self._requests[order.request] = (self._jobs.open(order.user), {})
        except RequestError as error:
            self._due.put(Started(order.request, refusal_of(error)))
            return
        self._jobs.count_work(None, 1)
        n_choices = sum(len(each.seeds) for each in order.prompts)
        # An adapter may have to be downloaded.
        if n_choices > _FEW_CHOICES or order.n_bytes > _FEW_BYTES or order.prompts[0].spec.loras:
            Thread(target=self._submit, args=(order, *entry), name="tl-vllm-submit", daemon=True).start()
        else:
            self._submit(order, *entry)

    def _submit(self, order: StartChoices, group: JobGroup, choices: dict[int, _RunningChoice]) -> None:
        specs = [(each.spec, seed) for each in order.prompts for seed in each.seeds]
        n_positions = sum(spec.n_keys for spec, _ in specs)
        positions_at_once = max(_BYTES_IN_NEWS * n_positions // max(order.n_bytes, 1), 1)
        refusal = None
        try:
            self._jobs.weights.require_plain_edits()
            for number, (spec, seed) in enumerate(specs):
                assert spec.generation is not None
                generation = replace(spec.generation, seeds=[seed])
                # Nothing in it was computed from the weights.
                handle = group.submit(replace(spec, generation=generation, weights_epoch=None))
                choices[number] = _RunningChoice(handle, positions_at_once)
                handle.on_events(partial(self._due.put, (order.request, number)))
        except Exception as error:
            refusal = refusal_of(error)
        self._due.put(Started(order.request, refusal))

    def _send_news(self) -> None:
        with suppress(ConnectionError):
            while True:
                due = [self._due.get()]
                while len(due) < _NEWS_IN_MESSAGE and not self._due.empty():
                    due.append(self._due.get())
                if None in due:
                    return
                self._send([each for each in due if isinstance(each, Started)], due)

    def _send(self, news: News, due: list[tuple[int, int] | Started | None]) -> None:
        for request, number in dict.fromkeys(each for each in due if isinstance(each, tuple)):
            own = self._news_of(request, number)
            if own is not None:
                news.append(own)
        if news:
            self._channel.send(news)

    def _news_of(self, request: int, number: int) -> ChoiceNews | None:
        _, choices = self._requests.get(request, (None, {}))
        choice = choices.get(number)
        if choice is None:
            return None
        try:
            news = choice.news(request, number)
        except Exception as error:
            if request not in self._requests or number not in choices:
                # It was discarded meanwhile.
                return None
            choice.handle.discard()
            choice.is_over = True
            news = ChoiceNews(request, number, [], [], refusal_of(error))
        if choice.is_over:
            choices.pop(number, None)
        elif choice.is_behind:
            self._due.put((request, number))
        return news


def _as_refusal(error: BaseException) -> BaseException:
    if isinstance(error, ValueError | RankError):
        # The same request would fail again, and clients repeat one that gets a 500.
        return RequestError(str(error), kind=ValueError.__name__)
    return error
