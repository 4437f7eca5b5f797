"""Finding kernels that have no backward. The skip connection would carry a gradient past them, with no error."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ..._utils.wrapping import replaced
from ...protocol.sites import split_site
from ...vllm_compat.worker.dispatch import is_custom_op, tensors_in

# The ways in which a tensor's values leave the graph, or reach a kernel that torch does not see.
_EXITS = (Tensor.detach, Tensor.data_ptr, Tensor.numpy, Tensor.__dlpack__, Tensor.data.__get__)  # type: ignore[attr-defined]
_BRANCHES = ("hook_attn_out", "hook_mlp_out")


class KernelWatch(TorchFunctionMode):
    """While it is entered, it notes the first operation that takes a tensor out of the graph."""

    def __init__(self) -> None:
        super().__init__()
        self.finding: str | None = None
        self._is_on = True
        self._last_site = ""

    def paused(self) -> AbstractContextManager[None]:
        return replaced(self, "_is_on", False)

    def note_site(self, site: str, x: Tensor) -> None:
        self._last_site = site
        if split_site(site)[1] in _BRANCHES and not x.requires_grad:
            self.finding = self.finding or f"the kernel that computes {site} has no backward"

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        result = func(*args, **kwargs or {})
        if self._is_on and self.finding is None and any(x.requires_grad for x in tensors_in((args, kwargs))):
            is_unrecorded = not torch.is_grad_enabled() and any(x.is_floating_point() for x in tensors_in(result))
            if is_unrecorded or func in _EXITS or is_custom_op(func):
                name = getattr(func, "__name__", func)
                self.finding = f"after {self._last_site}, a kernel or operation (`{name}`) has no backward"
        return result
