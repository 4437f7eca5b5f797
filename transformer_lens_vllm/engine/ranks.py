"""An engine's links to its ranks: plain calls to one in this process, and private connections to others."""

import secrets
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial
from typing import Any, NamedTuple, Protocol

import torch
from msgspec.structs import astuple

from .._utils.pages import Pages
from .._utils.version import __version__
from ..protocol.backend import CLOSED, EngineDeadError, Spans
from ..protocol.overlay import OverlayError
from ..transport import sockets
from ..transport.client import Client
from ..transport.messages import Failure, Question, Request, Value
from ..transport.rank_messages import CanShare, FailJob, ReportCrash
from ..transport.server import Handlers, Server
from ..transport.sockets import Hello, SocketChannel
from ..vllm_compat.engine.core import Core
from ..vllm_compat.engine.isolation import Isolation
from ..vllm_compat.names import get_ip
from .errors import out_of_memory


class Crash(NamedTuple):
    """Why a rank's step failed, which ends its process. The first to fail takes the others with it."""

    time: float
    cause: str


class RankListener(Protocol):
    """What a rank turns to in the middle of a step, and waits for."""

    def serve_hook(self, job: int, hook: int, spans: Spans, rows: torch.Tensor) -> Any: ...
    def fail_job(self, rank: int, job: int, error: str) -> None: ...


class LocalRank:
    """The one rank of an engine that runs in this process. Requests go to its handlers as they are."""

    def __init__(self, rank: Any, handlers: Handlers, listener: RankListener, isolation: Isolation) -> None:
        def ask_user(job: int, hook: int, spans: Spans, rows: torch.Tensor) -> Any:
            with isolation.suspended():
                return listener.serve_hook(job, hook, spans, rows)

        rank.ask_user = ask_user
        rank.direct.between_steps = isolation.while_running
        rank.on_job_error = partial(listener.fail_job, 0)
        self.number = 0
        self.shares_memory = True
        self.failure: Crash | None = None
        self._rank = rank
        self._handlers = handlers

    def call(self, request: Request[Value]) -> Value:
        handlers = self._handlers
        if not handlers:
            raise EngineDeadError(CLOSED)
        return handlers[type(request)](*astuple(request))

    def disconnect(self) -> None:
        self._rank = None
        self._handlers = {}


class RemoteRank:
    """A rank in another process. It is the server on one connection, and the client on the other."""

    def __init__(self, number: int, commands: SocketChannel, hooks: SocketChannel, listener: RankListener) -> None:
        self.number = number
        self.shares_memory = False
        self.failure: Crash | None = None
        self._commands = commands
        self._client = Client(commands, partial(_error_of, number))
        # Requests run on a thread of their own, so that Ctrl-C cannot leave a reply half read.
        self._requests = ThreadPoolExecutor(1, thread_name_prefix="tl-vllm-rank")
        threading.Thread(target=self._serve_hooks, args=(hooks, listener), name="tl-vllm-hooks", daemon=True).start()

    def call(self, request: Request[Value]) -> Value:
        try:
            if threading.current_thread() is threading.main_thread():
                return self._requests.submit(self._client.ask, request).result()
            return self._client.ask(request)
        except ConnectionError as error:
            raise EngineDeadError(f"The worker of rank {self.number} has died. Boot a new bridge.") from error

    def disconnect(self) -> None:
        self._commands.close()
        self._requests.shutdown(wait=False)

    def _serve_hooks(self, channel: SocketChannel, listener: RankListener) -> None:
        handlers: Handlers = {
            Question: listener.serve_hook,
            FailJob: partial(listener.fail_job, self.number),
            ReportCrash: self._note_crash,
        }
        with closing(channel):
            Server(handlers).serve(channel)

    def _note_crash(self, cause: str) -> None:
        self.failure = Crash(time.monotonic(), f"Rank {self.number}: {cause}")


Link = LocalRank | RemoteRank


def connect(core: Core, listener: RankListener, isolation: Isolation) -> list[Link]:
    """Check that our worker runs on every rank, and link to each."""
    hosts = _greet(core)
    executor = core.config.parallel_config.distributed_executor_backend
    if executor == "uni":
        rank, handlers = core.ask_workers("lens_rank")[0]
        return [LocalRank(rank, handlers, listener, isolation)]
    own_host = get_ip()
    on_this_host = [executor == "mp" or host == own_host for host in hosts]
    tcp_host = None if all(on_this_host) else own_host
    channels = sockets.accept(2 * len(hosts), tcp_host, partial(core.ask_workers, "lens_connect"))
    ranks = []
    for number in range(len(hosts)):
        commands = channels[Hello(number, "commands")]
        hooks = channels[Hello(number, "hooks")]
        ranks.append(RemoteRank(number, commands, hooks, listener))
    _find_shared_memory([rank for rank in ranks if on_this_host[rank.number]])
    return list(ranks)


def _greet(core: Core) -> list[str]:
    """Each rank's host."""
    try:
        greetings = sorted(core.ask_workers("lens_hello"))
    except Exception as error:
        raise RuntimeError(f"Our worker class never ran on some rank, so it has no hooks: {error}") from error
    for rank, version, problem, *_ in greetings:
        if version != __version__:
            raise RuntimeError(
                f"Rank {rank} runs transformer-lens-vllm {version} and this process runs {__version__}. "
                "Install the same version on every machine."
            )
        if problem:
            raise OverlayError(f"Rank {rank}: {problem}")
    return [greeting[3] for greeting in greetings]


def _find_shared_memory(ranks: list[RemoteRank]) -> None:
    secret = secrets.token_bytes(16)
    try:
        pages = Pages.shared(4096)
    except OSError:
        return
    try:
        pages.mapping[: len(secret)] = secret
        for rank in ranks:
            rank.shares_memory = rank.call(CanShare(pages.handle(), secret))
    finally:
        pages.close()


def _error_of(rank: int, failure: Failure) -> Exception:
    error = failure.exception()
    if isinstance(error, torch.OutOfMemoryError):
        return out_of_memory(rank, failure.message, "Pass fewer or shorter prompts, or drop earlier results")
    message = f"Rank {rank}: {failure.message}"
    if isinstance(error, NotImplementedError | MemoryError):
        return type(error)(message)
    return RuntimeError(message)
