"""Our kernels in place of the leaves that stock vLLM leaves to `torch.compile`: norms, activations and rotations."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from typing import Any, Protocol

from torch import Tensor, nn
from vllm import envs
from vllm.model_executor.custom_op import CustomOp
from vllm.model_executor.layers.activation import GeluAndMul, NewGELU, SiluAndMul
from vllm.model_executor.layers.layernorm import GemmaRMSNorm, RMSNorm
from vllm.model_executor.layers.rotary_embedding import RotaryEmbedding

from ..._utils.wrapping import replaced, wrap
from ...worker.cuda_graphs.tables import TapTables
from ...worker.kernels import elementwise
from ...worker.kernels.norms import Gain, rms_norm
from ...worker.kernels.pending import Pending, Work, settled
from ...worker.kernels.rotations import Rotations
from ...worker.kernels.taps import SiteRun
from ...worker.rows import token_rows
from ...worker.step import Step

# Ours cost the host more to launch, which a graph hides, and so does a step of more tokens than this.
_FEW_TOKENS = 1024


class _Taps(Protocol):
    """What the overrides read of the `TapRegistry` that holds them."""

    step: Step
    tables: TapTables | None


class KernelOverrides:
    """Chosen by a module's class, whatever its family. Make it before anything else wraps the modules."""

    def __init__(self, model: nn.Module, taps: _Taps) -> None:
        self._taps = taps
        self._is_graph_pass = False
        self._norms: set[nn.Module] = set()
        self._waiting: set[Work] = set()
        rotations = Rotations(self._pays_off, lambda: taps.step.trusted())
        for module in () if envs.VLLM_BATCH_INVARIANT else model.modules():
            rotations.install(module)
            override = self._override_of(module)
            if override:
                wrap(module, "_forward_method", override)

    def graph_pass(self) -> AbstractContextManager[None]:
        """Around a pass that a graph records, or that must give the bits of one."""
        return replaced(self, "_is_graph_pass", True)

    def tap_branch(self, tables: TapTables, sites: SiteRun, output: Tensor, scale: float) -> Tensor:
        """Visit a branch's output, or leave that to its first use. The model goes on with the result."""
        rows = token_rows(output)
        if not tables.fits(rows):
            return output
        if scale != 1.0 or not output.is_contiguous():
            tables.tap(sites, rows, None, scale)
            return output
        return Pending.of(output, Work(tables, self._waiting, sites._replace(branch=1), rows))

    def tap_stream(
        self, tables: TapTables, sites: SiteRun, hidden: Tensor, residual: Tensor | None, reader: nn.Module | None
    ) -> None:
        """Visit the stream, in one launch with any work that is pending on it, and with `reader` if that is a norm."""
        residual = settled(residual)
        is_taken = isinstance(hidden, Pending) and hidden.work.take(sites, residual)
        waits_for_norm = is_taken and reader in self._norms
        if not waits_for_norm:
            hidden = settled(hidden)
        if len(self._waiting) > waits_for_norm:
            raise RuntimeError("This model reads a branch in a kernel that no hook sees. Boot with enforce_eager=True.")
        if not is_taken and tables.fits(hidden):
            tables.tap(sites, hidden, residual, 1.0)

    def _override_of(self, module: Any) -> Callable[..., Any] | None:
        kind = type(module)
        method = getattr(getattr(module, "_forward_method", None), "__func__", None)
        if method is RotaryEmbedding.forward_cuda:
            return partial(self._rotate, module)
        if not isinstance(module, CustomOp) or method is not kind.forward_cuda:
            return None
        if kind is SiluAndMul:
            return partial(self._activate, "silu", True)
        if kind is NewGELU:
            return partial(self._activate, "gelu_tanh", False)
        if kind is GeluAndMul:
            return partial(self._activate, "gelu_tanh" if module.approximate == "tanh" else "gelu", True)
        is_offset = (method, kind.forward_native) == (GemmaRMSNorm.forward_cuda, GemmaRMSNorm.forward_native)
        is_plain = (method, kind.forward_native) == (RMSNorm.forward_cuda, RMSNorm.forward_native)
        if is_offset or (is_plain and module.has_weight and module.variance_size_override is None):
            self._norms.add(module)
            return partial(self._normalize, module, is_offset)
        return None

    def _pays_off(self, n_tokens: int) -> bool:
        return (self._is_graph_pass or n_tokens > _FEW_TOKENS) and not self._taps.step.gradients

    def _normalize(self, norm: Any, is_offset: bool, original: Any, x: Tensor, residual: Tensor | None = None) -> Any:
        gain = Gain(norm.weight, norm.variance_epsilon, is_offset)
        if isinstance(x, Pending):
            if self._is_graph_pass and x.work.is_input(residual) and gain.weight.shape == x.plain.shape[-1:]:
                output, stream = (each.view_as(x.plain) for each in x.work.normalize(gain))
                return output if residual is None else (output, stream)
            x = x.settle()
        rows = _without_batch_axis(x) if residual is None else x
        # For an offset gain, vLLM's own form is ten launches.
        if not (is_offset or self._pays_off(len(rows))) or gain.weight.shape != x.shape[-1:]:
            return original(x, residual)
        tables = self._taps.tables
        if self._is_graph_pass and tables is not None and tables.fits(rows) and x.is_contiguous():
            # The kernel that pending work would take, so that both lanes give the same bits.
            if residual is None:
                return tables.tap_and_norm(SiteRun(), None, rows, gain, rows)[0].view_as(x)
            if residual.is_contiguous() and residual.dtype == x.dtype:
                return tables.tap_and_norm(SiteRun(), x, residual, gain)
        if x.stride(-1) != 1 or not x.numel():
            return original(x, residual)
        if residual is None and rows.dim() in (2, 3):
            return rms_norm(gain, rows)[0].view_as(x)
        if residual is not None and x.dim() == 2 and residual.stride(-1) == 1:
            return rms_norm(gain, x, residual)
        return original(x, residual)

    def _activate(self, kind: elementwise.Activation, gated: bool, original: Any, x: Tensor) -> Tensor:
        if self._pays_off(len(token_rows(x))) and x.is_contiguous():
            return elementwise.activate(x, kind, gated)
        return original(x)

    def _rotate(self, module: Any, original: Any, positions: Tensor, query: Tensor, key: Tensor | None = None) -> Any:
        if key is None or not (self._pays_off(len(query)) and module.is_neox_style):
            return original(positions, query, key)
        table = module.cos_sin_cache
        is_plain = positions.is_contiguous() and table.is_contiguous() and table.device == query.device
        are_rows = all(x.shape[:-1] == positions.shape == (len(x),) and x.stride(-1) == 1 for x in (query, key))
        if not (is_plain and are_rows):
            return original(positions, query, key)
        cos, sin = table.chunk(2, dim=1)
        halves = elementwise.Pairs(cos.shape[1], step=1, gap=cos.shape[1], angle_step=1, angle_gap=0)
        query, key = (x.unflatten(1, (-1, module.head_size)) for x in (query, key))
        query, key = elementwise.rotate(query, key, cos, sin, halves, positions)
        return query.flatten(1), key.flatten(1)


def _without_batch_axis(x: Tensor) -> Tensor:
    """The Transformers backend puts one before the stream, and before the heads that some families normalise."""
    return x[0] if x.dim() > 2 and len(x) == 1 else x
