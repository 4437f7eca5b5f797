"""A shorter first boot for models whose kernels tune themselves, as those of linear attention and Mamba do."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any

import triton
from triton.runtime.autotuner import Autotuner

from ..._utils.wrapping import replaced


@contextmanager
def quick_tuning() -> Iterator[None]:
    """Triton would compile about a hundred candidates, one after another. Have it compile fewer, side by side."""
    prune = Autotuner.prune_configs
    bench = Autotuner._bench

    def prune_further(tuner: Autotuner, kwargs: dict[str, Any]) -> list[triton.Config]:
        return fewest_stages(prune(tuner, kwargs))

    def compile_then_bench(tuner: Autotuner, *args: Any, config: triton.Config, **kwargs: Any) -> Any:
        # A candidate that fails to compile raises in its own turn, where the tuner passes over it.
        with ThreadPoolExecutor() as pool, triton.AsyncCompileMode(pool, ignore_errors=True):
            for candidate in tuner.prune_configs(kwargs):
                tuner.fn.run(*args, **kwargs | candidate.all_kwargs() | {"warmup": True})
        return bench(tuner, *args, config=config, **kwargs)

    with replaced(Autotuner, "prune_configs", prune_further), replaced(Autotuner, "_bench", compile_then_bench):
        yield


def fewest_stages(candidates: list[triton.Config]) -> list[triton.Config]:
    """One for each tile and count of warps. vLLM tunes on one chunk of tokens, too few to tell depths of pipeline."""
    kept: dict[object, triton.Config] = {}
    for candidate in sorted(candidates, key=lambda each: each.num_stages):
        kept.setdefault((*sorted(candidate.kwargs.items()), candidate.num_warps), candidate)
    return list(kept.values())
