"""This package as it runs with FlashAttention 2 or FlashInfer, where prompts take piecewise graphs."""

from ..shapes import Shape
from . import ours


class Contender(ours.Contender):
    def __init__(self, model: str, shape: Shape) -> None:
        super().__init__(model, shape, compilation_config={"cudagraph_mode": "FULL_AND_PIECEWISE"})
