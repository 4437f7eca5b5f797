"""The disk's limit for the harvest row: as many bytes, already in memory, written and synced by four threads."""

import os
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from ..shapes import Shape
from ..work import ONCE, Row, Work

N_FILES = 32


class Contender:
    def __init__(self, model: str, shape: Shape) -> None:
        self.shape = shape

    def prepare(self, row: Row) -> Work | None:
        if row.extra != "harvest":
            return None
        data = os.urandom(row.n_prompts * row.length * self.shape.d_model * 2 // N_FILES)

        def write(path):
            with path.open("wb") as file:
                file.write(data)
                file.flush()
                os.fsync(file.fileno())

        def run(tokens):
            folder = tempfile.TemporaryDirectory()
            with ThreadPoolExecutor(4) as threads:
                list(threads.map(write, (Path(folder.name, str(number)) for number in range(N_FILES))))
            return folder

        return Work(run, None, **ONCE)
