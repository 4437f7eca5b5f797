"""The client's links to the ranks: direct calls to one in this process, private connections to others."""

import builtins
import secrets
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from multiprocessing import AuthenticationError
from multiprocessing.connection import Connection, Listener
from typing import Any, NamedTuple, Protocol

import msgspec
import torch
from vllm.utils.network_utils import get_ip

from .._utils.pages import Pages
from .._utils.version import __version__
from ..protocol import wire
from ..protocol.backend import EngineDeadError, Spans
from ..protocol.overlay import OverlayError
from .errors import out_of_memory
from .internals.core import Core
from .internals.isolation import Isolation


class Failure(NamedTuple):
    """Why a rank's step failed, which ends its process. The first to fail takes the others with it."""

    time: float
    cause: str


class RankListener(Protocol):
    """What a rank turns to in the middle of a step, and waits for."""

    def serve_hook(self, job: int, hook: int, spans: Spans, rows: torch.Tensor) -> Any: ...
    def fail_job(self, rank: int, job: int, error: str) -> None: ...


class LocalRank:
    """The one rank of an engine that runs in this process."""

    def __init__(self, rank: Any, listener: RankListener, isolation: Isolation) -> None:
        def ask_user(job: int, hook: int, spans: Spans, rows: torch.Tensor) -> Any:
            with isolation.suspended():
                return listener.serve_hook(job, hook, spans, rows)

        rank.ask_user, rank.direct.between_steps = ask_user, isolation.while_running
        rank.on_job_error = partial(listener.fail_job, 0)
        self.number = 0
        self.shares_memory = True
        self.failure: Failure | None = None
        self._rank = rank

    def call(self, method: str, *args: Any, returns: Any = None) -> Any:
        if self._rank is None:
            raise EngineDeadError("This bridge is closed.")
        return getattr(self._rank, method)(*args)

    def disconnect(self) -> None:
        self._rank = None


class RemoteRank:
    """A rank in another process."""

    def __init__(self, number: int, commands: Connection, hooks: Connection, listener: RankListener) -> None:
        self.number = number
        self.shares_memory = False
        self.failure: Failure | None = None
        self._commands = commands
        self._lock = threading.Lock()
        # Requests run on a thread of their own, so that Ctrl-C cannot leave a reply half read.
        self._requests = ThreadPoolExecutor(1, thread_name_prefix="tl-vllm-rank")
        threading.Thread(target=self._serve_hooks, args=(hooks, listener), name="tl-vllm-hooks", daemon=True).start()

    def call(self, method: str, *args: Any, returns: Any = None) -> Any:
        """`returns` names the Struct that the reply is, which arrives as plain data."""
        on_main_thread = threading.current_thread() is threading.main_thread()
        try:
            problem, reply = (
                self._requests.submit(self._ask, method, args).result() if on_main_thread else self._ask(method, args)
            )
        except (EOFError, OSError) as error:
            raise EngineDeadError(f"The worker of rank {self.number} has died. Boot a new bridge.") from error
        if problem == "OutOfMemoryError":
            raise out_of_memory(self.number, reply, "Pass fewer or shorter prompts, or drop earlier results")
        if problem:
            kind = getattr(builtins, problem) if problem in ("NotImplementedError", "MemoryError") else RuntimeError
            raise kind(f"Rank {self.number}: {reply}")
        return msgspec.convert(reply, returns) if returns else reply

    def _ask(self, method: str, args: tuple[Any, ...]) -> Any:
        with self._lock:
            wire.send(self._commands, (method, args))
            return wire.receive(self._commands)

    def _serve_hooks(self, connection: Connection, listener: RankListener) -> None:
        with connection, suppress(EOFError, OSError):
            while True:
                kind, *message = wire.receive(connection)
                if kind == "failure":
                    self.failure = Failure(time.monotonic(), f"Rank {self.number}: {message[0]}")
                elif kind == "job error":
                    listener.fail_job(self.number, *message)
                wire.send(connection, listener.serve_hook(*message) if kind == "hook" else None)
                del message

    def disconnect(self) -> None:
        self._commands.close()
        self._requests.shutdown(wait=False)


Link = LocalRank | RemoteRank


def connect(core: Core, listener: RankListener, isolation: Isolation) -> list[Link]:
    """Check that our worker runs on every rank, and link to each."""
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
    backend = core.config.parallel_config.distributed_executor_backend
    if backend == "uni":
        return [LocalRank(core.ask_workers("lens_rank")[0], listener, isolation)]
    own_host = get_ip()
    on_this_host = [backend == "mp" or greeting[3] == own_host for greeting in greetings]
    connections = _accept(core, len(greetings), None if all(on_this_host) else own_host)
    ranks = [
        RemoteRank(n, connections[n, "commands"], connections[n, "hooks"], listener) for n in range(len(greetings))
    ]
    _find_shared_memory([rank for rank, is_here in zip(ranks, on_this_host, strict=True) if is_here])
    return list(ranks)


def _accept(core: Core, n_ranks: int, host: str | None) -> dict[tuple[int, str], Connection]:
    """Listen only until every rank is in. The socket's folder is this user's alone, and both ends prove a fresh key."""
    key = secrets.token_bytes(32)
    connections: dict[tuple[int, str], Connection] = {}

    def accept_all(listener: Listener) -> None:
        while len(connections) < 2 * n_ranks:
            try:
                connection = listener.accept()
            except (AuthenticationError, EOFError, ConnectionError):
                continue
            except OSError:
                return
            wire.send_at_once(connection)
            rank, purpose = wire.receive(connection)
            connections[rank, purpose] = connection

    with (
        tempfile.TemporaryDirectory(prefix="tl-vllm-") as folder,
        Listener((host, 0) if host else f"{folder}/socket", backlog=2 * n_ranks, authkey=key) as listener,
    ):
        accepting = threading.Thread(target=accept_all, args=(listener,), daemon=True)
        accepting.start()
        core.ask_workers("lens_connect", listener.address, key)
        accepting.join()
    return connections


def _find_shared_memory(ranks: list[RemoteRank]) -> None:
    secret = secrets.token_bytes(16)
    try:
        pages = Pages.shared(4096)
    except OSError:
        return
    try:
        pages.mapping[: len(secret)] = secret
        for rank in ranks:
            rank.shares_memory = rank.call("can_share", pages.handle(), secret)
    finally:
        pages.close()
