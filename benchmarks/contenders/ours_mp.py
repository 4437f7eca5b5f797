"""This package, with the worker in another process, as it is on several GPUs."""

from ..shapes import Shape
from ..work import Row, Work
from . import ours


class Contender(ours.Contender):
    def __init__(self, model: str, shape: Shape) -> None:
        super().__init__(model, shape, distributed_executor_backend="mp")

    def prepare(self, row: Row) -> Work | None:
        # Only the transport differs, so only the rows that move all layers.
        return super().prepare(row) if row.all_layers else None
