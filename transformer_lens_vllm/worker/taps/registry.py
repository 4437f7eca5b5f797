"""What all taps share: the current step, the list of sites, and the way to wrap a module."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from ..._utils.hints import nearest
from ..._utils.tensors import dtype_name
from ..._utils.wrapping import wrap
from ...protocol.hook_groups import why_withheld
from ...protocol.overlay import Overlay, OverlayError
from ...protocol.sites import SiteInfo
from ...vllm_compat.names import VllmConfig
from ..layout import NamedModule
from ..projections import Projection
from ..rows import token_rows
from ..step import Lane, Step
from ..tensor_parallel import TensorParallel
from ..weights import Weights

if TYPE_CHECKING:
    from ...vllm_compat.worker.kernel_overrides import KernelOverrides
    from ..cuda_graphs.tables import TapTables

# (step, the module's `forward`, its arguments) -> its result.
Tap = Callable[..., Any]
Before = Callable[[Step, list[torch.Tensor]], Any]
After = Callable[[Step, torch.Tensor, Any], None]


def tensor_arguments(args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[torch.Tensor]:
    return [token_rows(x) for x in (*args, *kwargs.values()) if isinstance(x, torch.Tensor) and x.is_floating_point()]


def main_output(output: Any) -> torch.Tensor:
    """Modules return a tensor, or a tuple that starts with it."""
    return token_rows(output[0] if isinstance(output, tuple) else output)


def writable(x: Any) -> Any:
    """Copies of the activations in some arguments or an output. Taps write in place, and autograd may keep those."""
    if isinstance(x, tuple):
        return tuple(map(writable, x))
    if isinstance(x, dict):
        return {name: writable(each) for name, each in x.items()}
    return x.clone() if isinstance(x, torch.Tensor) and x.is_floating_point() else x


class TapRegistry:
    """The sites and weights that a rank's taps have declared, and the step that they serve."""

    def __init__(self, config: VllmConfig, overlay: Overlay, device: torch.device) -> None:
        self.config = config
        self.device = device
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
        self.kernels: KernelOverrides | None = None
        # No graph can be cut at the first. A write at one of the others changes which kernels run.
        self.uncut_sites: set[str] = set()
        self.uncut_writes: set[str] = set()
        self.lane = Lane.IDLE
        self._taps_of: dict[nn.Module, tuple[set[str], list[tuple[frozenset[str], Tap]]]] = {}
        # The step that is under way, or else the last one.
        self.step = Step([], {}, TensorParallel(), lambda *_: None)

    def stream_parts(self, inputs: list[torch.Tensor]) -> list[torch.Tensor]:
        """Of a norm's inputs. A fused norm takes the stream in two halves."""
        return inputs[: 1 if self.conventions.idle_residual else 2]

    def declare(
        self,
        site: str,
        named: NamedModule,
        shape: tuple[int, ...],
        dtype: torch.dtype | None = None,
        writable: bool = True,
    ) -> None:
        reason = why_withheld(site, self.overlay.absent)
        if reason:
            self.absent[site] = reason
        else:
            self.sites[site] = SiteInfo(named.path, shape, dtype_name(dtype or self.dtype), writable)

    def refuse(self, sites: Iterable[str], reason: str) -> None:
        for site in sites:
            self.sites.pop(site, None)
            self.absent.setdefault(site, why_withheld(site, self.overlay.absent) or reason)

    def intercept(self, module: nn.Module, sites: Iterable[str], tap: Tap) -> None:
        """In eager steps that want one of `sites`, run the module through `tap`. Later taps enclose earlier ones."""
        wanted = frozenset(site for site in sites if site in self.sites)
        if not wanted:
            return
        if module not in self._taps_of:
            self._taps_of[module] = set(), []
            # One wrapper for all of a module's taps, since most steps want none of them.
            wrap(module, "forward", partial(self._forward, *self._taps_of[module]))
        all_wanted, taps = self._taps_of[module]
        all_wanted.update(wanted)
        taps.append((wanted, tap))

    def _forward(
        self,
        all_wanted: set[str],
        taps: list[tuple[frozenset[str], Tap]],
        run: Callable[..., Any],
        /,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        step = self.step
        if self.lane is Lane.EAGER and not step.sites.isdisjoint(all_wanted):
            for wanted, tap in taps:
                run = partial(tap, step, run) if step.wants(wanted) else run
        return run(*args, **kwargs)

    def tap(
        self,
        module: nn.Module,
        sites: Iterable[str],
        before: Before | None = None,
        after: After | None = None,
        edits_inputs: bool = False,
    ) -> None:
        """`intercept`, to call `before(step, inputs)` and `after(step, output, its result)`, which write in place."""
        wanted = frozenset(sites)

        def run_before(step: Step, inputs: list[torch.Tensor]) -> None:
            result = before and before(step, list(map(step.unpadded, inputs)))
            if after:
                step.scratch[run_before] = result

        def run_after(step: Step, output: torch.Tensor) -> None:
            if after:
                after(step, step.unpadded(output), step.scratch.pop(run_before, None))

        def forward(step: Step, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
            if edits_inputs and step.gradients:
                args, kwargs = writable((args, kwargs))
            if before:
                step.guarded(wanted, run_before, tensor_arguments(args, kwargs))
            output = original(*args, **kwargs)
            if after:
                output = writable(output) if step.gradients else output
                step.guarded(wanted, run_after, main_output(output))
            return output

        self.intercept(module, wanted, forward)

    def tap_input(self, site: str, linear: nn.Module, total: int, d_head: int | None = None) -> None:
        """A site on what a linear layer is given: `total` neurons, or that many heads."""
        wanted = frozenset([site])

        def visit(step: Step, given: torch.Tensor) -> torch.Tensor | None:
            x = step.unpadded(token_rows(given))
            x = x if d_head is None else x.unflatten(-1, (-1, d_head))
            if not step.gradients:
                step.rewrite(site, x, total)
                return None
            return step.visit_shard(site, x, total).reshape(given.shape)

        def forward(step: Step, original: Callable[..., Any], x: torch.Tensor, /, *args: Any, **kwargs: Any) -> Any:
            edited = step.guarded(wanted, visit, x)
            return original(x if edited is None else edited, *args, **kwargs)

        self.intercept(linear, wanted, forward)

    def tap_output(self, site: str, named: NamedModule) -> None:
        """A module's output, as wide as the stream."""
        self.declare(site, named, (self.d_model,))
        self.tap(named.module, [site], after=lambda step, output, _: step.rewrite(site, output))

    def tap_projection(self, site: str, projection: Projection, shape: tuple[int, ...]) -> None:
        def after(step: Step, output: torch.Tensor, _: None) -> None:
            step.rewrite(site, projection.select(output), projection.total)

        self.declare(site, projection.named, shape)
        self.tap(projection.named.module, [site], after=after)
