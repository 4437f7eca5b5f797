"""Our kernels in place of the leaves that stock vLLM leaves to `torch.compile`: norms, activations and rotations."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from vllm import envs
from vllm.model_executor.custom_op import CustomOp
from vllm.model_executor.layers.activation import GeluAndMul, NewGELU, SiluAndMul
from vllm.model_executor.layers.layernorm import GemmaRMSNorm, RMSNorm
from vllm.model_executor.layers.rotary_embedding import RotaryEmbedding

from ..._utils.wrapping import replaced, wrap
from ..graph import elementwise
from ..graph.kernels import SiteRun
from ..graph.norms import Gain, rms_norm
from ..taps.registry import TapRegistry

# Ours cost the host more to launch, which a graph hides, and so does a step of more tokens than this.
_FEW_TOKENS = 1024


class _Deferred(NamedTuple):
    """A visit to the stream that is left to the norm which takes these halves next."""

    norm: nn.Module
    sites: SiteRun
    hidden: Tensor
    residual: Tensor


class KernelOverrides:
    """Chosen by a module's class, whatever its family. Make it before anything else wraps the modules."""

    def __init__(self, model: nn.Module, taps: TapRegistry) -> None:
        self._taps = taps
        self._is_graph_pass = False
        self._takes_taps: set[nn.Module] = set()
        self._deferred: _Deferred | None = None
        for module in () if envs.VLLM_BATCH_INVARIANT else model.modules():
            if override := self._override_of(module):
                wrap(module, "_forward_method", override)

    @contextmanager
    def graph_pass(self) -> Iterator[None]:
        """Around a pass that a graph records, or that must give the bits of one."""
        with replaced(self, "_is_graph_pass", True):
            yield

    def defer(self, norm: nn.Module, sites: SiteRun, hidden: Tensor, residual: Tensor | None) -> bool:
        """Whether this norm's kernel will visit the sites."""
        self._drop_deferred()
        if residual is not None and norm in self._takes_taps and self._fits_tap_kernel(hidden, residual):
            self._deferred = _Deferred(norm, sites, hidden, residual)
        return self._deferred is not None

    def _drop_deferred(self) -> None:
        """The model did something else with the stream first. Each graph's warm-up pass finds that out."""
        if self._deferred is not None:
            self._takes_taps.remove(self._deferred.norm)
            self._deferred = None
            if torch.cuda.is_current_stream_capturing():
                raise RuntimeError("This model's graph differs from its warm-up pass. Boot with enforce_eager=True.")

    def _override_of(self, module: Any) -> Callable[..., Any] | None:
        kind, method = type(module), getattr(getattr(module, "_forward_method", None), "__func__", None)
        if method is RotaryEmbedding.forward_cuda:
            return partial(self._rotate, module)
        if not isinstance(module, CustomOp) or method is not kind.forward_cuda:
            return None
        if kind in (SiluAndMul, NewGELU):
            return partial(self._activate, "silu" if kind is SiluAndMul else "gelu_tanh", kind is SiluAndMul)
        if kind is GeluAndMul:
            return partial(self._activate, "gelu_tanh" if module.approximate == "tanh" else "gelu", True)
        is_offset = (method, kind.forward_native) == (GemmaRMSNorm.forward_cuda, GemmaRMSNorm.forward_native)
        is_plain = (method, kind.forward_native) == (RMSNorm.forward_cuda, RMSNorm.forward_native)
        if is_offset or (is_plain and module.has_weight and module.variance_size_override is None):
            self._takes_taps.add(module)
            return partial(self._normalize, module, is_offset)
        return None

    def _pays_off(self, x: Tensor) -> bool:
        return self._is_graph_pass or len(x) > _FEW_TOKENS

    def _fits_tap_kernel(self, x: Tensor, residual: Tensor) -> bool:
        tables, is_plain = self._taps.tables, x.is_contiguous() and residual.is_contiguous()
        return self._is_graph_pass and tables is not None and tables.fits(x) and is_plain and x.dtype == residual.dtype

    def _normalize(self, norm: Any, is_offset: bool, original: Any, x: Tensor, residual: Tensor | None = None) -> Any:
        sites = SiteRun()
        if (given := self._deferred) and given.norm is norm and given.hidden is x and given.residual is residual:
            sites, self._deferred = given.sites, None
        self._drop_deferred()
        # For an offset gain, vLLM's own form is ten launches.
        if not (is_offset or self._pays_off(x)) or norm.weight.shape != x.shape[-1:]:
            return original(x, residual)
        gain = Gain(norm.weight, norm.variance_epsilon, is_offset)
        if residual is not None and self._taps.tables is not None and self._fits_tap_kernel(x, residual):
            return self._taps.tables.tap_and_norm(sites, x, residual, gain)
        is_plain = x.dim() in (2, 3) if residual is None else x.dim() == 2 and residual.stride(-1) == 1
        # A grid's second axis is short, and behind a batch axis of one it would hold the tokens.
        if is_plain and x.stride(-1) == 1 and x.numel() and (x.dim() == 2 or x.shape[1] <= _FEW_TOKENS):
            return rms_norm(gain, x, residual)
        return original(x, residual)

    def _activate(self, kind: elementwise.Activation, gated: bool, original: Any, x: Tensor) -> Tensor:
        return elementwise.activate(x, kind, gated) if self._pays_off(x) and x.is_contiguous() else original(x)

    def _rotate(self, module: Any, original: Any, positions: Tensor, query: Tensor, key: Tensor | None = None) -> Any:
        if key is None or not (self._pays_off(query) and module.is_neox_style):
            return original(positions, query, key)
        table = module.cos_sin_cache
        is_plain = positions.is_contiguous() and table.is_contiguous() and table.device == query.device
        if not is_plain or not all(
            x.shape[:-1] == positions.shape == (len(x),) and x.stride(-1) == 1 for x in (query, key)
        ):
            return original(positions, query, key)
        elementwise.rotate(positions, query, key, module.head_size, table)
        return query, key
