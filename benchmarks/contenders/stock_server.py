"""`vllm serve` as it comes, on loopback. It steers and probes nothing."""

import socket
import subprocess
import sys
import time
import urllib.request
from contextlib import suppress
from typing import Any

import torch
import vllm

from ..shapes import Shape

BOOT_SECONDS = 360
_TEMPLATE = "{% for message in messages %}{{ message.content }}{% endfor %}"


class StockServer:
    """The server is a child of this process, which is its client."""

    version = f"vLLM {vllm.__version__}"
    # The clients use them in turn.
    keys = tuple(f"key{number}" for number in range(64))

    def __init__(self, model: str, shape: Shape) -> None:
        self.shape = shape
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = free.getsockname()[1]
        self.url = f"http://127.0.0.1:{port}"
        flags = ["--host", "127.0.0.1", "--port", str(port), "--chat-template", _TEMPLATE]
        self.process = subprocess.Popen([sys.executable, *self.command(model), *flags], stdin=subprocess.DEVNULL)
        self._wait_for_boot()

    def command(self, model: str) -> list[str]:
        flags = [f"--{name.replace('_', '-')}={value}" for name, value in self.shape.engine_options().items()]
        # What `vllm serve` runs. That command itself does not start on the CPU build.
        return ["-m", "vllm.entrypoints.launchers.api_server.entry", "--model", model, *flags]

    def fields(self, vector: torch.Tensor, probe: torch.Tensor) -> dict[str, Any]:
        """Those of a request that is steered and probed."""
        return {}

    def probed(self, chunks: list[dict[str, Any]]) -> torch.Tensor | None:
        """The probe's value at each position."""
        return None

    def _wait_for_boot(self) -> None:
        deadline = time.monotonic() + BOOT_SECONDS
        without_proxy = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        while self.process.poll() is None and time.monotonic() < deadline:
            with suppress(OSError), without_proxy.open(f"{self.url}/health", timeout=5):
                return
            time.sleep(0.5)
        self.process.terminate()
        raise RuntimeError("The server did not start.")
