"""Which of vLLM's modules have a faster kernel in `elementwise`, for CUDA graphs to record in place of their own."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import nn
from vllm.model_executor.layers.activation import SiluAndMul
from vllm.model_executor.layers.rotary_embedding import RotaryEmbedding

from ..._utils.wrapping import replaced
from ..graph import elementwise


def kernel_overrides(model: nn.Module) -> Callable[[], AbstractContextManager[None]]:
    """They win part of what `torch.compile` would. Steps too large for a graph keep vLLM's kernels."""
    overrides: dict[object, Callable[..., Any]] = {
        SiluAndMul.forward_cuda: _silu_and_mul,
        RotaryEmbedding.forward_cuda: _rotate,
    }
    swaps = []
    for module in model.modules():
        original = getattr(module, "_forward_method", None)
        if override := overrides.get(getattr(original, "__func__", None)):
            swaps.append((module, partial(override, original)))

    @contextmanager
    def in_place() -> Iterator[None]:
        with ExitStack() as stack:
            for module, override in swaps:
                stack.enter_context(replaced(module, "_forward_method", override))
            yield

    return in_place


def _silu_and_mul(original: Any, x: torch.Tensor) -> torch.Tensor:
    is_plain = x.is_contiguous() and type(original.__self__) is SiluAndMul
    return elementwise.silu_and_mul(x) if is_plain else original(x)


def _rotate(original: Any, positions: torch.Tensor, query: torch.Tensor, key: torch.Tensor | None = None) -> Any:
    module = original.__self__
    table = module.cos_sin_cache
    if (
        key is None
        or not module.is_neox_style
        or not (positions.is_contiguous() and table.is_contiguous() and table.device == query.device)
        or not all(x.shape[:-1] == positions.shape == (len(x),) and x.stride(-1) == 1 for x in (query, key))
    ):
        return original(positions, query, key)
    elementwise.rotate(positions, query, key, module.head_size, table)
    return query, key
