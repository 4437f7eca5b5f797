"""`tl-vllm serve` on loopback, with a bridge that is connected to it."""

import base64
from typing import Any

import torch

from transformer_lens_vllm import VLLMBridge

from ..shapes import Shape
from .ours import OnBridge
from .stock_server import StockServer


class OurServer(OnBridge, StockServer):
    """With the default of one front end."""

    def __init__(self, model: str, shape: Shape) -> None:
        super().__init__(model, shape)
        self.bridge = VLLMBridge.connect(self.url, self.keys[0])

    def command(self, model: str) -> list[str]:
        main = "import sys; from transformer_lens_vllm.cli import main; sys.exit(main())"
        keys = [f"--api-key={key}" for key in self.keys]
        options = [f"--vllm={name}={value}" for name, value in self.shape.engine_options().items()]
        return ["-c", main, "serve", model, *keys, *options]

    def fields(self, vector: torch.Tensor, probe: torch.Tensor) -> dict[str, Any]:
        hook = f"blocks.{self.shape.n_layers // 2}.hook_resid_post"
        edit = {"hook": hook, "op": "add", "value": _encoded(vector)}
        readout = {"kind": "linear", "hook": hook, "weight": _encoded(probe)}
        return {"lens": {"edits": [edit], "readouts": {"probe": readout}}}

    def probed(self, chunks: list[dict[str, Any]]) -> torch.Tensor:
        choices = [choice for chunk in chunks for choice in chunk["choices"] if "lens" in choice]
        pieces = [base64.b64decode(choice["lens"]["activations"]["probe"]["data"]) for choice in choices]
        return torch.frombuffer(bytearray().join(pieces), dtype=torch.float32)


class OurServerOfFour(OurServer):
    """With four front ends."""

    def command(self, model: str) -> list[str]:
        return [*super().command(model), "--api-server-count=4"]


def _encoded(x: torch.Tensor) -> dict[str, Any]:
    return {"dtype": "float32", "shape": list(x.shape), "data": base64.b64encode(x.numpy()).decode()}
