"""The weights of vLLM's quantised layers, made one layer at a time, and only if they give what its kernel does."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor
from torch.nn import functional as F

from ..._utils.memory import host_bytes_free
from ..._utils.wrapping import replaced
from ...worker.dequantise import UnknownFormatError, dequantise
from ..loading.replay import SavedLayer

Tensors = dict[str, Tensor]

_N_PROBES = 4
# Some kernels round the weights once more as they load them. A wrong layout or zero point is off by far more.
_TOLERANCE = 0.05
# Times a fixed scale for the inputs, this is a code of both FP8 and INT8.
_EXACT_CODE = 16


class QuantisedLayer:
    """A layer's tensors in a known format: the kernel's own if it left them so, or else the checkpoint's."""

    def __init__(self, path: str, layer: Any, dtype: torch.dtype, device: torch.device, host_reserve: int) -> None:
        """What is read from the checkpoint stays on the host, while more than `host_reserve` bytes are free there."""
        self.why_unreadable: str | None = None
        self._name = f"`{path}` ({type(layer.quant_method).__name__})"
        self._layer = layer
        self._dtype = dtype
        self._device = device
        self._host_reserve = host_reserve
        self._block = getattr(layer, "weight_block_size", None)
        self._saved: SavedLayer | None = getattr(layer, "lens_saved", None)
        self._kept: Tensors | None = None
        self._source: Callable[[], Tensors] | None = None
        self._candidates: list[Callable[[], Tensors]] = []

    def look(self) -> None:
        """At boot: find which tensors may serve, by their shapes and dtypes alone."""
        if self._is_known(self._own()):
            self._candidates.append(self._own)
        if self._saved and self._is_known(self._saved.shapes()):
            self._candidates.append(self._reloaded)
        if not self._candidates:
            repacked = "" if self._saved else ", or its kernel has repacked weights that no safetensors file holds"
            self.why_unreadable = f"{self._name} is quantised in a format that cannot be read here{repacked}"

    def choose(self, error_of: Callable[[Tensors], float], tolerance: float) -> None:
        """Settle on the first tensors that give what the kernel does, or say why not."""
        if self._source or self.why_unreadable:
            return
        for candidate in self._candidates:
            try:
                error = error_of(candidate())
            except torch.OutOfMemoryError:
                raise
            except Exception as failure:
                # The model must still boot and run.
                reason = f"reading the weights of {self._name} failed ({str(failure).rstrip('.')})"
                continue
            if error <= tolerance:
                self._source = candidate
                return
            reason = f"the dequantised weights of {self._name} miss its kernel's output by {error:.0%}"
        self._kept = None
        self.why_unreadable = reason

    def tensors(self) -> Tensors:
        if self._source is None:
            raise NotImplementedError(f"The weights cannot be read: {self.why_unreadable}.")
        return self._source()

    def _check_shapes(self, tensors: Tensors) -> None:
        raise NotImplementedError

    def _is_known(self, tensors: Tensors) -> bool:
        try:
            self._check_shapes({name: x.to("meta") for name, x in tensors.items()})
        except Exception:
            # An unknown format may fail in any way.
            return False
        return True

    def _dequantised(self, tensors: Tensors, d_in: int) -> Tensor:
        here = {name: x if x.is_meta else x.to(self._device) for name, x in tensors.items()}
        return dequantise(here, d_in, self._dtype, self._block)

    def _own(self) -> Tensors:
        return {name: x.data for name, x in self._layer._parameters.items() if x is not None and x.numel()}

    def _reloaded(self) -> Tensors:
        assert self._saved is not None
        tensors = self._kept or self._saved.load()
        if self._kept is None and host_bytes_free() > self._host_reserve:
            self._kept = tensors
        return tensors


class QuantisedLinear(QuantisedLayer):
    """A linear layer. Its kernel runs only at boot, since it may share a workspace with the engine's steps."""

    bias: Tensor | None = None
    _shapes_only = False

    def look(self) -> None:
        layer = self._layer
        widths = (getattr(layer, name, None) for name in ("input_size_per_partition", "input_size", "embedding_dim"))
        self._d_in: int = next(filter(None, widths))
        try:
            self._probe()
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            self.why_unreadable = f"the kernel of {self._name} does not run by itself ({type(error).__name__}: {error})"
        else:
            super().look()

    def verify(self) -> str | None:
        """Why the weights cannot be read, after trying."""
        self.choose(self._error, _TOLERANCE)
        return self.why_unreadable

    def matrix(self) -> Float[Tensor, "d_out d_in"]:
        """This rank's, made anew."""
        if self._shapes_only:
            return torch.empty(self._outputs.shape[1], self._d_in, dtype=self._dtype, device="meta")
        self.verify()
        return self._matrix(self.tensors())

    def shapes_only(self) -> AbstractContextManager[None]:
        return replaced(self, "_shapes_only", True)

    def _inputs(self) -> Tensor:
        """Random signs: they meet every weight, and a kernel that rounds its inputs leaves them exact."""
        bits = torch.randint(2, (_N_PROBES, self._d_in), generator=torch.Generator().manual_seed(0), device="cpu")
        return (2 * bits - 1).to(self._device, self._dtype)

    @torch.no_grad()
    def _probe(self) -> None:
        layer = self._layer
        scale = getattr(layer, "input_scale", None)
        size = _EXACT_CODE * scale.max().item() if isinstance(scale, Tensor) and scale.numel() else 1.0
        inputs = self._inputs() * size
        self._outputs = layer.quant_method.apply(layer, inputs, bias=None).float().cpu() / size
        if getattr(layer, "bias", None) is not None:
            # Some kernels keep it in an order of their own.
            self.bias = layer.quant_method.apply(layer, torch.zeros_like(inputs), bias=layer.bias)[0].clone()

    def _matrix(self, tensors: Tensors) -> Tensor:
        scale = tensors.get("weight_scale")
        widths = getattr(self._layer, "logical_widths", None) or ()
        if scale is not None and len(widths) > 1 and scale.shape == (len(widths),):
            # A fused layer has one scale for each of its parts.
            parts = [each.expand(width) for each, width in zip(scale, widths, strict=True)]
            tensors = tensors | {"weight_scale": torch.cat(parts)}
        return self._dequantised(tensors, self._d_in)

    def _check_shapes(self, tensors: Tensors) -> None:
        if self._matrix(tensors).shape != (self._outputs.shape[1], self._d_in):
            raise UnknownFormatError

    def _error(self, tensors: Tensors) -> float:
        with torch.autocast(self._device.type, enabled=False):
            ours = F.linear(self._inputs().float(), self._matrix(tensors).float()).cpu()
        return relative_errors(ours.flatten(), self._outputs.flatten()).item()


class QuantisedExperts(QuantisedLayer):
    """This rank's experts of one layer. The first pass with gradients chooses their tensors."""

    def matrices(self, tensors: Tensors, experts: slice) -> list[tuple[Tensor, Tensor | None]]:
        """The weights `[expert, out, in]` and the biases, before the activation and after it."""
        config = self._layer.moe_config
        first = self._part(tensors, "w13_", experts, config.hidden_dim)
        d_mlp = first[0].shape[1] // (1 + config.is_act_and_mul)
        return [first, self._part(tensors, "w2_", experts, d_mlp)]

    def _part(self, tensors: Tensors, prefix: str, experts: slice, d_in: int) -> tuple[Tensor, Tensor | None]:
        own = {
            name.removeprefix(prefix): x[experts]
            for name, x in tensors.items()
            if name.startswith(prefix) and x.dim() > 0
        }
        bias = own.pop("bias", None)
        matrix = self._dequantised(own, d_in)
        return matrix, None if bias is None else bias.to(matrix)

    def _check_shapes(self, tensors: Tensors) -> None:
        (first, _), (second, _) = self.matrices(tensors, slice(1))
        if first.dim() != 3 or second.shape[1] != first.shape[2]:
            raise UnknownFormatError


def relative_errors(ours: Tensor, kernels: Tensor) -> Tensor:
    """Along the last axis. Anything that is not finite counts as wholly wrong."""
    errors = (ours.double() - kernels.double()).norm(dim=-1)
    sizes = kernels.double().norm(dim=-1).clamp(min=torch.finfo(torch.float32).tiny)
    return (errors / sizes).nan_to_num(nan=1.0)
