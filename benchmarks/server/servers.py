"""The servers that are compared: how each is started, asked for a steered reply with a probe, and read."""

import base64
import json
import socket
import subprocess
import time
import urllib.request
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

from ..shapes import Shape
from ..turns import BOOT_SECONDS, environment_of, kill_group, python_of
from ..work import NO_WARM_UP

# Ours takes these, and the clients of a load use them in turn.
KEYS = [f"key{number}" for number in range(64)]
_TEMPLATE = "{% for message in messages %}{{ message.content }}{% endfor %}"


class Stock:
    """`vllm serve` as it comes. It steers and probes nothing."""

    name = "stock"
    probes_reply = True

    def __init__(self, model: Path, shape: Shape, flags: Sequence[str] = ()) -> None:
        self.layer = shape.n_layers // 2
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = free.getsockname()[1]
        self.url, self.log = f"http://127.0.0.1:{port}", model.parent / f"{self.name}.log"
        shared = [str(model), "--host", "127.0.0.1", "--port", str(port), "--chat-template", _TEMPLATE]
        with self.log.open("w") as log:
            self.process = subprocess.Popen(
                [python_of(self.name), *self.command(shared, shape.engine_options()), *flags],
                stdout=log,
                stderr=log,
                env=environment_of(self.name),
                start_new_session=True,
            )

    def command(self, shared: list[str], options: dict[str, Any]) -> list[str]:
        # What `vllm serve` runs. That command itself does not start on the CPU build.
        flags = [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]
        return ["-m", "vllm.entrypoints.launchers.api_server.entry", "--model", *shared, *flags]

    def extras(self, vector: torch.Tensor, probe: torch.Tensor) -> dict[str, Any]:
        return {}

    def probed(self, chunks: list[dict[str, Any]], probe: torch.Tensor) -> torch.Tensor | None:
        """The probe's value at each position."""
        return None

    def wait_for_boot(self) -> None:
        deadline, direct = time.monotonic() + BOOT_SECONDS, urllib.request.build_opener(urllib.request.ProxyHandler({}))
        while self.process.poll() is None and time.monotonic() < deadline:
            with suppress(OSError), direct.open(f"{self.url}/health", timeout=5):
                return
            time.sleep(0.5)
        raise RuntimeError(f"{self.name} did not start:\n{self.log.read_text(errors='replace')[-2500:]}")

    def close(self) -> None:
        kill_group(self.process.pid)
        self.process.wait()


class Ours(Stock):
    name = "ours"

    def command(self, shared: list[str], options: dict[str, Any]) -> list[str]:
        main = "import sys; from transformer_lens_vllm.cli import main; sys.exit(main())"
        keys = [f"--api-key={key}" for key in KEYS]
        return ["-c", main, "serve", *shared, *keys, *(f"--vllm={name}={value}" for name, value in options.items())]

    def extras(self, vector: torch.Tensor, probe: torch.Tensor) -> dict[str, Any]:
        def encoded(x):
            return {"dtype": "float32", "shape": list(x.shape), "data": base64.b64encode(x.numpy()).decode()}

        hook = f"blocks.{self.layer}.hook_resid_post"
        readout = {"kind": "linear", "hook": hook, "weight": encoded(probe)}
        return {"lens": {"edits": [{"hook": hook, "op": "add", "value": encoded(vector)}], "readouts": {"p": readout}}}

    def probed(self, chunks: list[dict[str, Any]], probe: torch.Tensor) -> torch.Tensor:
        found = [each["lens"]["activations"]["p"] for chunk in chunks for each in chunk["choices"] if "lens" in each]
        return torch.frombuffer(bytearray().join(base64.b64decode(x["data"]) for x in found), dtype=torch.float32)


class VllmLens(Stock):
    """It has no probes, so it sends the layer's stream after the last token, and the client multiplies."""

    name = "vllm_lens"
    # It captures every position, and in a stream then cuts them to the prompt and the last chunk.
    probes_reply = False

    def command(self, shared: list[str], options: dict[str, Any]) -> list[str]:
        return super().command(shared, options | {"kernel_config": json.dumps(NO_WARM_UP)})

    def extras(self, vector: torch.Tensor, probe: torch.Tensor) -> dict[str, Any]:
        from vllm_lens import SteeringVector

        steering = SteeringVector(activations=vector[None].bfloat16(), layer_indices=[self.layer]).model_dump()
        asked = {"output_residual_stream": [self.layer], "apply_steering_vectors": [steering]}
        return {"vllm_xargs": {name: json.dumps(value) for name, value in asked.items()}}

    def probed(self, chunks: list[dict[str, Any]], probe: torch.Tensor) -> torch.Tensor:
        from vllm_lens import deserialize_tensor

        return deserialize_tensor(chunks[-1]["activations"]["residual_stream"])[0].float() @ probe


SERVERS = {each.name: each for each in (Stock, Ours, VllmLens)}
