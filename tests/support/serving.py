"""A real `tl-vllm serve` process on a free loopback port."""

import base64
import re
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import httpx
import numpy as np
import psutil
import torch

from . import ROOT

_BOOT_SECONDS = 600
_MAIN = """
import sys, torch
vars(torch.accelerator).setdefault("empty_host_cache", lambda: None)  # As in conftest.py.
from transformer_lens_vllm.cli import main
sys.exit(main())
"""


@dataclass
class Server:
    process: subprocess.Popen
    log_file: Path
    url: str = ""

    @property
    def log(self):
        return self.log_file.read_text(errors="replace")

    def metric(self, name, key="one"):
        text = httpx.get(f"{self.url}/metrics", headers={"Authorization": f"Bearer {key}"}).text
        return sum(map(float, re.findall(rf"^{name}{{.*}} (\S+)$", text, re.MULTILINE)))

    def front_ends(self):
        """They are forked, so they have the server's own command line."""
        process = psutil.Process(self.process.pid)
        return [child for child in process.children() if child.cmdline() == process.cmdline()]

    @contextmanager
    def only_front_end(self, number):
        """New connections go to this one, since the others are stopped."""
        others = self.front_ends()
        chosen = others.pop(number)
        for each in others:
            each.suspend()
        try:
            wait_until(lambda: all(each.status() == psutil.STATUS_STOPPED for each in others))
            yield chosen
        finally:
            for each in others:
                each.resume()

    def wait_until_idle(self, seconds=20):
        names = ("tl_vllm:open_requests", "vllm:num_requests_running", "vllm:kv_cache_usage_perc")
        wait_until(lambda: not any(map(self.metric, names)), seconds)


def wait_until(condition, seconds=20):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def have_ended(processes):
    def has_ended(process):
        with suppress(psutil.NoSuchProcess):
            return process.status() == psutil.STATUS_ZOMBIE
        return True

    return all(map(has_ended, processes))


def encoded(x):
    return {"dtype": "float32", "shape": list(x.shape), "data": base64.b64encode(x.numpy().tobytes()).decode()}


def decoded(x):
    return torch.from_numpy(np.frombuffer(base64.b64decode(x["data"]), x["dtype"]).reshape(x["shape"]).copy())


@contextmanager
def running_server(model, *flags, env=None, before=""):
    """`before` is Python that the server's process runs first."""
    command = [sys.executable, "-c", f"{before}\n{_MAIN}", "serve", str(model), "--port", "0", *map(str, flags)]
    with tempfile.NamedTemporaryFile(suffix=".log") as log:
        process = subprocess.Popen(command, stdout=log, stderr=log, env=env, cwd=ROOT)
        server = Server(process, Path(log.name))
        try:
            server.url = _wait_for_url(server)
            yield server
        finally:
            _stop(process)
            # pytest shows this for a test that fails in its set-up or its end.
            print(server.log[-8000:])


def _wait_for_url(server):
    deadline = time.monotonic() + _BOOT_SECONDS
    while not (found := re.search(r"^Serving .* at (http\S+)\n", server.log, re.MULTILINE)):
        assert server.process.poll() is None and time.monotonic() < deadline, server.log[-8000:]
        time.sleep(0.2)
    return found[1]


def _stop(process):
    if process.poll() is not None:
        return
    children = psutil.Process(process.pid).children(recursive=True)
    process.terminate()
    try:
        process.wait(90)
    except subprocess.TimeoutExpired:
        for each in (process, *children):
            with suppress(psutil.NoSuchProcess):
                each.kill()
        process.wait()
