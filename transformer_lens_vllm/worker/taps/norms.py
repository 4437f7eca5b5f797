"""Normalisation. Its inner values exist in no kernel, so they are recomputed from the norm's input."""

import torch

from ...protocol.overlay import OverlayError
from ...protocol.sites import NORM_LEAVES
from ...vllm_compat.worker.modules import bias_of, norm_epsilon
from ..layout import NamedModule
from ..step import Step
from .registry import TapRegistry

# In `Step.scratch`: the `hook_normalized` of the latest norm that has readers.
NORMALIZED = "normalized"


class Norm:
    """A norm module's arithmetic, in float32."""

    def __init__(self, taps: TapRegistry, name: str, named: NamedModule) -> None:
        eps = norm_epsilon(named.module)
        if eps is None:
            kind = type(named.module).__name__
            raise OverlayError(f"{name}.hook_normalized needs a norm, and {named.path!r} is a {kind}.")
        self.name = name
        self.named = named
        self.eps = float(eps)
        # The sites that start from its `hook_normalized`.
        self.readers: set[str] = set()
        self._stream_parts = taps.stream_parts
        self._kind = taps.conventions.norm
        self._is_offset = self._kind == "rms_offset" or type(named.module).__name__.endswith("LayerNorm1P")
        self._eps = torch.tensor(self.eps, dtype=torch.float32, device=taps.device)

    def input_of(self, inputs: list[torch.Tensor]) -> torch.Tensor:
        hidden, *residual = self._stream_parts(inputs)
        return hidden + residual[0] if residual else hidden

    def gain(self) -> torch.Tensor | None:
        weight = getattr(self.named.module, "weight", None)
        if weight is None:
            return None
        return weight.detach().float() + 1 if self._is_offset else weight.detach()

    def bias(self) -> torch.Tensor | None:
        return bias_of(self.named.module)

    def normalize(self, x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """`hook_normalized` and `hook_scale`, in few kernels: a cache of everything is bound by launching them."""
        if self._kind == "layer" and not x.requires_grad:
            normalized, _, inverse = torch.native_layer_norm(x.float(), x.shape[-1:], None, None, self.eps)
            return normalized, inverse.reciprocal_()
        if self._kind == "layer":
            x = x.float() - x.mean(dim=-1, keepdim=True, dtype=torch.float32)
        length = torch.linalg.vector_norm(x, dim=-1, keepdim=True, dtype=torch.float32)
        scale = torch.addcmul(self._eps, length, length, value=1 / x.shape[-1]).sqrt_()
        return x / scale, scale

    def finish(self, normalized: torch.Tensor) -> torch.Tensor:
        gain = self.gain()
        bias = self.bias()
        scaled = normalized if gain is None else normalized * gain
        return scaled if bias is None else scaled + bias

    def __call__(self, x: torch.Tensor) -> torch.Tensor:
        return self.finish(self.normalize(x)[0])


def tap_norm(taps: TapRegistry, norm: Norm, input_sites: list[str], output_site: bool = True) -> None:
    """`input_sites` are hooks on the norm's own copy of its input, which the stream does not see."""
    scale_site, normalized_site, out_site = (f"{norm.name}.{leaf}" for leaf in NORM_LEAVES)
    reader_site = f"{norm.name}.reader_input"
    taps.norm_eps[norm.name] = norm.eps
    taps.weights.add(f"{norm.name}.w", norm.named, norm.gain)
    taps.weights.add(f"{norm.name}.b", norm.named, norm.bias)
    taps.declare(scale_site, norm.named, (1,), torch.float32)
    for site in (normalized_site, reader_site):
        taps.declare(site, norm.named, (taps.d_model,), torch.float32)
    for site in input_sites:
        taps.declare(site, norm.named, (taps.d_model,))
    readers = frozenset(norm.readers)

    def before(step: Step, inputs: list[torch.Tensor]) -> tuple[torch.Tensor, torch.Tensor] | None:
        x = norm.input_of(inputs)
        own_x = x
        for site in input_sites:
            own_x = step.visit(site, own_x)
        normalized, scale = norm.normalize(own_x)
        own_scale = step.visit(scale_site, scale)
        normalized = normalized if own_scale is scale else normalized * (scale / own_scale)
        own_normalized = step.visit(normalized_site, normalized)
        if step.wants(readers):
            step.scratch[NORMALIZED] = own_normalized
        pairs = ((own_x, x), (own_scale, scale), (own_normalized, normalized))
        if all(own is given for own, given in pairs):
            return None
        return step.changed_rows(*pairs), norm.finish(step.visit(reader_site, own_normalized))

    def after(step: Step, output: torch.Tensor, recomputed: tuple[torch.Tensor, torch.Tensor] | None) -> None:
        if recomputed is None:
            return
        changed, value = recomputed
        output.copy_(torch.where(changed, value.to(output.dtype), output))

    taps.tap(norm.named.module, [scale_site, normalized_site, *input_sites, *readers], before, after)
    if output_site:
        taps.tap_output(out_site, norm.named)
