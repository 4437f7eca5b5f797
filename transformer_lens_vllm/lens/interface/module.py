"""`nn.Module`'s methods, for a model that cannot move, change its dtype or train."""

import warnings
from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor, nn
from transformer_lens.config import TransformerBridgeConfig

from ..context import BridgeContext
from ..sealed import SealedTable, refuse_change
from .refusals import Refusals, refusal

_MODULES = ("embed", "pos_embed", "hook_embed", "hook_pos_embed", "hook_unembed", "blocks", "ln_final", "unembed")


class FixedModule(Refusals):
    """The bridge's base class.

    A module of the user's may hold a bridge. Moving, saving or training that module leaves the bridge alone.
    """

    cfg: TransformerBridgeConfig
    training: bool
    _context: BridgeContext
    _modules: dict[str, nn.Module]

    # Without nn.Module's search of its tables. A module that the user attaches is a plain attribute.
    __getattr__ = object.__getattribute__

    def _mount(self, views: dict[str, nn.Module]) -> None:
        nn.Module.__init__(self)
        self.__dict__.update(views, _modules=SealedTable(views, "A bridge"))
        self.device = self._context.device()
        self.dtype = self.cfg.dtype
        self.eval()

    def __setattr__(self, name: str, value: Any) -> None:
        """The model's parts cannot be replaced."""
        if name in _MODULES:
            raise refuse_change(name)
        object.__setattr__(self, name, value)

    def __delattr__(self, name: str) -> None:
        if name in _MODULES:
            raise refuse_change(name)
        object.__delattr__(self, name)

    def to(
        self,
        device: str | torch.device | torch.dtype | Tensor | None = None,
        dtype: torch.dtype | None = None,
        non_blocking: bool = False,
        print_details: bool = True,
    ) -> Self:
        """Accepts the device and the dtype that the engine has, which cannot change."""
        if isinstance(device, Tensor):
            return self.to(device.device, device.dtype)
        if isinstance(device, torch.dtype):
            dtype = device
            device = None
        moves = self._context.device(device) != self._context.device()
        if moves or dtype not in (None, self.cfg.dtype):
            raise NotImplementedError(
                f"The engine stays on {self.cfg.device} in {self.cfg.dtype}. Boot another bridge."
            )
        return self

    def cpu(self) -> Self:
        """As `to`."""
        return self.to("cpu")

    def cuda(self, device: int | torch.device | None = None) -> Self:
        """As `to`."""
        if isinstance(device, int):
            return self.to(f"cuda:{device}")
        return self.to(device or "cuda")

    def type(self, dst_type: torch.dtype) -> Self:
        """As `to`."""
        return self.to(dtype=dst_type)

    def float(self) -> Self:
        """As `to`."""
        return self.to(torch.float32)

    def double(self) -> Self:
        """As `to`."""
        return self.to(torch.float64)

    def half(self) -> Self:
        """As `to`."""
        return self.to(torch.float16)

    def bfloat16(self) -> Self:
        """As `to`."""
        return self.to(torch.bfloat16)

    def train(self, mode: bool = True) -> Self:
        """Set `training`. The engine has no dropout, so that changes no result."""
        if not mode:
            return nn.Module.train(self, False)
        settings = self._context.backend.hf_config.get_text_config().to_dict()
        if any("drop" in key and isinstance(rate, float) and rate > 0 for key, rate in settings.items()):
            warnings.warn("This model trains with dropout, and the engine runs it without.", stacklevel=2)
        self.training = True
        return self

    def eval(self) -> Self:
        """As `train(False)`."""
        return self.train(False)

    def zero_grad(self, set_to_none: bool = True) -> None:
        """The weights are frozen, so they have no gradients to clear."""

    def state_dict(self, destination: Any = None, prefix: str = "", keep_vars: bool = False) -> Any:
        """Refused, except as part of a module that holds the bridge, to which it adds nothing."""
        if destination is None or not prefix:
            raise refusal("state_dict")
        return destination

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        return self
