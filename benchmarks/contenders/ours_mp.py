"""This package, with the worker in another process, as it is on several GPUs."""

from ..work import Shape
from . import ours


class Contender(ours.Contender):
    def __init__(self, model: str, shape: Shape) -> None:
        super().__init__(model, shape, distributed_executor_backend="mp")
