"""Normalisation. Its inner values exist in no kernel, so they are recomputed from the norm's input."""

import torch

from ...protocol.overlay import OverlayError
from ...protocol.sites import NORM_LEAVES
from ..internals.modules import bias_of, norm_epsilon
from ..layout import NamedModule
from ..rows import changed_rows
from ..step import Step
from .registry import TapRegistry


def norm_input(inputs: list[torch.Tensor]) -> torch.Tensor:
    """A fused norm takes the stream in two halves."""
    return inputs[0] if len(inputs) == 1 else inputs[0] + inputs[1]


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
        self._kind = taps.conventions.norm

    def gain(self) -> torch.Tensor | None:
        weight = getattr(self.named.module, "weight", None)
        if weight is None:
            return None
        return weight.detach().float() + 1 if self._kind == "rms_offset" else weight.detach()

    def bias(self) -> torch.Tensor | None:
        return bias_of(self.named.module)

    def centre_and_scale(self, x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        x = x.float()
        if self._kind == "layer":
            x = x - x.mean(dim=-1, keepdim=True)
        return x, (x.square().mean(dim=-1, keepdim=True) + self.eps).sqrt()

    def finish(self, normalized: torch.Tensor) -> torch.Tensor:
        gain, bias = self.gain(), self.bias()
        scaled = normalized if gain is None else normalized * gain
        return scaled if bias is None else scaled + bias

    def __call__(self, x: torch.Tensor) -> torch.Tensor:
        centred, scale = self.centre_and_scale(x)
        return self.finish(centred / scale)


def tap_norm(taps: TapRegistry, norm: Norm, input_site: str | None = None, output_site: bool = True) -> None:
    """`input_site` is a hook on the norm's own copy of its input, which the stream does not see."""
    scale_site, normalized_site, out_site = (f"{norm.name}.{leaf}" for leaf in NORM_LEAVES)
    reader_site = f"{norm.name}.reader_input"
    taps.norm_eps[norm.name] = norm.eps
    taps.weights.add(f"{norm.name}.w", norm.named, norm.gain)
    taps.weights.add(f"{norm.name}.b", norm.named, norm.bias)
    taps.declare(scale_site, norm.named, (1,), torch.float32)
    for site in (normalized_site, reader_site):
        taps.declare(site, norm.named, (taps.d_model,), torch.float32)
    if input_site:
        taps.declare(input_site, norm.named, (taps.d_model,))

    def before(step: Step, inputs: list[torch.Tensor]) -> tuple[torch.Tensor, torch.Tensor] | None:
        x = norm_input(inputs)
        own_x = step.visit(input_site, x) if input_site else x
        centred, scale = norm.centre_and_scale(own_x)
        own_scale = step.visit(scale_site, scale)
        normalized = centred / own_scale
        own_normalized = step.visit(normalized_site, normalized)
        pairs = ((own_x, x), (own_scale, scale), (own_normalized, normalized))
        changes = [changed_rows(own, given) for own, given in pairs if own is not given]
        if not changes:
            return None
        changed = torch.stack(changes).any(dim=0)
        return changed, norm.finish(step.visit(reader_site, own_normalized))

    def after(step: Step, output: torch.Tensor, recomputed: tuple[torch.Tensor, torch.Tensor] | None) -> None:
        if recomputed is None:
            return
        changed, value = recomputed
        output.copy_(torch.where(changed, value.to(output.dtype), output))

    taps.tap(norm.named.module, [scale_site, normalized_site, *filter(None, [input_site])], before, after)
    if output_site:
        taps.declare(out_site, norm.named, (taps.d_model,))
        taps.tap(norm.named.module, [out_site], after=lambda step, output, _: step.rewrite(out_site, output))
