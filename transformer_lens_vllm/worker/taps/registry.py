"""What all taps share: the current step, the list of sites, and the way to wrap a module."""

from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

import torch
from torch import nn
from vllm.config import VllmConfig

from ..._utils.hints import nearest
from ..._utils.tensors import dtype_name
from ..._utils.wrapping import wrap
from ...protocol.model_info import SiteInfo
from ...protocol.overlay import Overlay, OverlayError
from ...protocol.sites import split_site
from ..layout import NamedModule
from ..projections import Projection
from ..step import Lane, Step
from ..tensor_parallel import TensorParallel
from ..weights import Weights

if TYPE_CHECKING:
    from ..graph.tables import TapTables

Before = Callable[[Step, list[torch.Tensor]], Any]
After = Callable[[Step, torch.Tensor, Any], None]


def token_rows(x: torch.Tensor) -> torch.Tensor:
    """A view with one row for each token. The Transformers backend has a leading batch axis of one."""
    return x[0] if x.dim() == 3 and len(x) == 1 else x


def tensor_arguments(args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[torch.Tensor]:
    return [token_rows(x) for x in (*args, *kwargs.values()) if isinstance(x, torch.Tensor) and x.is_floating_point()]


def main_output(output: Any) -> torch.Tensor:
    """Modules return a tensor, or a tuple that starts with it."""
    return token_rows(output[0] if isinstance(output, tuple) else output)


class TapRegistry:
    """The sites and weights that a rank's taps have declared, and the step that they serve."""

    def __init__(self, config: VllmConfig, overlay: Overlay) -> None:
        self.config = config
        self.overlay = overlay
        self.conventions = overlay.conventions
        self.dtype: torch.dtype = config.model_config.dtype
        self.d_model: int = config.model_config.get_hidden_size()
        key = overlay.conventions.branch_scale
        settings = config.model_config.hf_text_config
        if key and not hasattr(settings, key):
            raise OverlayError(
                f"Overlay {overlay.name!r}: `conventions.branch_scale` names {key!r}, which is not in the model's "
                f"config. {nearest(key, settings.to_dict())}"
            )
        self.branch_scale = float(getattr(settings, key)) if key else 1.0
        self.sites: dict[str, SiteInfo] = {}
        self.absent: dict[str, str] = {}
        self.table_sites: set[str] = set()
        self.norm_eps: dict[str, float] = {}
        self.weights = Weights()
        self.tables: TapTables | None = None
        self.lane = Lane.IDLE
        # The step that is under way, or else the last one.
        self.step = Step([], {}, TensorParallel(), lambda *_: None)

    def declare(
        self,
        site: str,
        named: NamedModule,
        shape: tuple[int, ...],
        dtype: torch.dtype | None = None,
        writable: bool = True,
    ) -> None:
        reason = self.overlay.absent.get(split_site(site)[1])
        if reason:
            self.absent[site] = reason
        else:
            self.sites[site] = SiteInfo(named.path, shape, dtype_name(dtype or self.dtype), writable)

    def refuse(self, sites: Iterable[str], reason: str) -> None:
        for site in sites:
            self.sites.pop(site, None)
            self.absent.setdefault(site, self.overlay.absent.get(split_site(site)[1], reason))

    def tap(
        self, module: nn.Module, sites: Iterable[str], before: Before | None = None, after: After | None = None
    ) -> None:
        """In eager steps that want one of `sites`, call `before(step, inputs)` and `after(step, output, its result)`.

        A module's later taps enclose its earlier ones.
        """
        wanted = frozenset(site for site in sites if site in self.sites)
        if not wanted:
            return

        def forward(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            step = self.step
            if self.lane is not Lane.EAGER or not step.wants(wanted):
                return original(*args, **kwargs)
            state = before and step.guarded(wanted, before, list(map(step.unpadded, tensor_arguments(args, kwargs))))
            output = original(*args, **kwargs)
            if after:
                step.guarded(wanted, after, step.unpadded(main_output(output)), state)
            return output

        wrap(module, "forward", forward)

    def tap_projection(self, site: str, projection: Projection, shape: tuple[int, ...]) -> None:
        def after(step: Step, output: torch.Tensor, _: None) -> None:
            step.rewrite(site, projection.select(output), projection.total)

        self.declare(site, projection.named, shape)
        self.tap(projection.named.module, [site], after=after)
