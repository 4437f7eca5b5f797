"""The engine's process: it starts the front ends, serves them, and ends when a signal comes or any part dies."""

import gc
import multiprocessing
import resource
import signal
import socket
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from multiprocessing.reduction import recv_handle
from tempfile import TemporaryDirectory
from threading import Thread

from ..protocol.backend import EngineDeadError
from ..protocol.serving import EngineBackend
from ..transport.server import Server
from ..transport.sockets import SocketChannel
from .connected.calls import serve_call
from .connected.requests import bridge_server
from .front_end import FrontEndPlan, run_front_end
from .jobs import Jobs
from .openai.runner import ChoiceRunner

_SECONDS_BETWEEN_CHECKS = 0.05
# For whoever watches /health to see it fail.
_SECONDS_AFTER_DEATH = 1.0
_SECONDS_TO_END = 10
# The engine's thread gives up the GIL at each of torch's operations. By Python's default, a thread that decodes a
# large request would then keep it for 5 ms.
_SWITCH_SECONDS = 0.0005


class FrontEnd:
    """A front end's process, and the engine's ends of its two connections."""

    def __init__(self, plan: FrontEndPlan, metrics_folder: str, earlier: list["FrontEnd"]) -> None:
        # It carries only sockets, one for each request of a connected bridge.
        self._door, door = multiprocessing.Pipe()
        self._stream, stream = socket.socketpair()
        self._channel = SocketChannel(self._stream)

        def run() -> None:
            # A connection ends only once no process holds its other end.
            for each in (*earlier, self):
                each._door.close()
                each._stream.close()
            run_front_end(plan, metrics_folder, door, stream)

        self.process = multiprocessing.get_context("fork").Process(target=run, name="tl-vllm-front-end", daemon=True)
        with door, stream:
            self.process.start()

    def start(self, config: bytes, jobs: Jobs, server: Server) -> None:
        Thread(target=self._take_calls, args=(jobs, server), name="tl-vllm-door", daemon=True).start()
        with suppress(ConnectionError):
            self._channel.send(config)

    def serve_when_ready(self, jobs: Jobs) -> None:
        try:
            problem = self._channel.receive(str | None)
        except ConnectionError:
            raise RuntimeError("A front end's process ended as it started.") from None
        if problem is not None:
            raise ValueError(problem)
        Thread(target=ChoiceRunner(self._channel, jobs).run, name="tl-vllm-choices", daemon=True).start()

    def hang_up(self) -> None:
        """It then fails any calls that it still has, and exits."""
        with suppress(OSError):
            self._stream.shutdown(socket.SHUT_RDWR)

    def _take_calls(self, jobs: Jobs, server: Server) -> None:
        with suppress(EOFError, ConnectionError):
            while True:
                # With too many open files, that one socket is lost, and its client is told.
                with suppress(RuntimeError):
                    stream = socket.socket(fileno=recv_handle(self._door))
                    Thread(target=serve_call, args=(stream, jobs, server), name="tl-vllm-call", daemon=True).start()


@contextmanager
def front_ends(plan: FrontEndPlan, count: int) -> Iterator[list[FrontEnd]]:
    """Enter it before the engine boots. They are forked, to share what is imported, and must inherit no engine."""
    _allow_open_files()
    started: list[FrontEnd] = []
    with ExitStack() as cleanup:
        folder = cleanup.enter_context(TemporaryDirectory(prefix="tl-vllm-", ignore_cleanup_errors=True))
        cleanup.callback(_end, started)
        # A collection in a child would touch every object, and so copy its page.
        gc.freeze()
        for _ in range(count):
            started.append(FrontEnd(plan, folder, started))
        # With no front end left, clients must be refused, and not wait.
        plan.listener.close()
        yield started


def serve(backend: EngineBackend, config: bytes, plan: FrontEndPlan, started: list[FrontEnd]) -> None:
    """`config` is vLLM's, for its routes. If the engine or a front end has died, this raises."""
    jobs = Jobs(backend, plan.settings, plan.catalogue.weights())
    server = bridge_server(jobs, plan.settings)
    for front_end in started:
        front_end.start(config, jobs, server)
    for front_end in started:
        front_end.serve_when_ready(jobs)
    signals: list[int] = []
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda number, _: signals.append(number))
    # What exists by now stays, and full collections would stall every stream to walk it.
    gc.freeze()
    sys.setswitchinterval(_SWITCH_SECONDS)
    # In one write, or a front end's log could land inside the line.
    print(f"Serving {plan.settings.model_name} at {plan.url}\n", end="", flush=True)
    try:
        _watch(jobs, started, signals, plan.settings.drain_seconds)
    except EngineDeadError:
        time.sleep(_SECONDS_AFTER_DEATH)
        raise
    finally:
        _end(started)


def _watch(jobs: Jobs, started: list[FrontEnd], signals: list[int], drain_seconds: float) -> None:
    def pause() -> None:
        time.sleep(_SECONDS_BETWEEN_CHECKS)
        jobs.backend.check_health()

    while not signals and all(each.process.is_alive() for each in started):
        pause()
    jobs.is_draining = True
    deadline = time.monotonic() + drain_seconds
    # Ctrl-C after another signal does not wait.
    while jobs.n_open() and time.monotonic() < deadline and signal.SIGINT not in signals[1:]:
        pause()
    if not signals:
        raise RuntimeError("A front end's process has died.")
    if signal.SIGINT in signals:
        raise KeyboardInterrupt


def _end(started: list[FrontEnd]) -> None:
    for each in started:
        each.hang_up()
    deadline = time.monotonic() + _SECONDS_TO_END
    for each in started:
        each.process.join(max(deadline - time.monotonic(), 0))
        each.process.kill()
        each.process.join()


def _allow_open_files() -> None:
    """The usual limit of 1,024 is less than one key's requests may need."""
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
