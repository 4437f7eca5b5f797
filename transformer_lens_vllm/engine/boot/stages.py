"""The stages of a boot, shown to someone who waits for it."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from enum import Enum

from tqdm.auto import tqdm


class Stage(Enum):
    """In their order."""

    CONFIG = "Reading the config"
    COMPARISON = "Comparing a small copy with Hugging Face, this one time"
    WEIGHTS = "Loading the weights"
    CACHE = "Making the KV cache"
    WARM_UP = "Warming up; a first boot compiles kernels"
    CHECK = "Checking the hooks"


@contextmanager
def showing_stages() -> Iterator[Callable[[Stage], None]]:
    """One line in a terminal or a notebook, which goes when the boot ends. Logs get nothing."""
    if not (sys.stderr.isatty() or "ipykernel" in sys.modules):
        yield lambda stage: None
        return
    with tqdm(total=len(Stage), desc=Stage.CONFIG.value, bar_format="{desc} {bar:10}", leave=False) as bar:

        def begin(stage: Stage) -> None:
            bar.n = list(Stage).index(stage)
            bar.set_description_str(stage.value)

        yield begin
