"""From the readouts that a call names to its job's captures, and from their results to named tensors."""

from collections.abc import Mapping
from dataclasses import dataclass
from math import prod

import torch
from msgspec.structs import replace
from torch import Tensor

from ...protocol.backend import JobResult, TokenEvent
from ...protocol.model_info import B_U, ModelInfo
from ...protocol.ops import lengths_of
from ...protocol.padding import Padding
from ...protocol.readouts import INDICES, VALUES, ReadoutOp, pooled
from ...protocol.sites import LOGITS, is_hook
from ...protocol.spec import Capture
from ...readouts import Linear, Readout
from ...readouts.encoders import ModuleEncoder
from ..context import BridgeContext
from ..hooks.names import NamesFilter
from ..saes.names import is_sae_hook

Readouts = Mapping[str, Readout] | None


@dataclass(frozen=True)
class BoundReadout:
    """A readout that is known to fit the model, under the name that its results have."""

    name: str
    site: str
    op: ReadoutOp | ModuleEncoder
    # Part -> the name of its tensor.
    names: dict[str, str]

    @classmethod
    def of(cls, context: BridgeContext, name: str, readout: Readout) -> "BoundReadout":
        site, info = context.names.site_of(readout.hook), context.info
        if site == LOGITS or is_sae_hook(site):
            remedy = (
                "Use TopTokens or logit_tokens" if site == LOGITS else "Use Features on the hook that the SAE reads"
            )
            raise NotImplementedError(f"Readout {name!r} cannot read {readout.hook}, which the engine lacks. {remedy}.")
        site, op = context.actual_site(site), readout._lowered(info)
        # Of a module, only the width may be known.
        known = op if isinstance(op, ReadoutOp) else ReadoutOp("features", op.d_in or prod(info.sites[site].shape), 1)
        problem = info.why_no_readout(site, known)
        if known.kind == "top_tokens" and (added := {B_U, "ln_final.b"} & context.weights.edit_log.added.keys()):
            problem = f"{min(added)} was edited, and the engine has no such weight. Call reset_weights()"
        if problem:
            raise ValueError(f"Readout {name!r} cannot run: {problem}.")
        is_linear = isinstance(readout, Linear)
        return cls(
            name, site, op, {VALUES: name} if is_linear else {part: f"{name}.{part}" for part in (VALUES, INDICES)}
        )

    def outline(self, info: ModelInfo) -> ReadoutOp:
        """Its kind and sizes. A module shows them only by running."""
        if isinstance(self.op, ReadoutOp):
            return self.op
        x = torch.zeros(1, *info.sites[self.site].shape)
        parts, d_out = self.op.read(x)
        d_in = x.numel() * self.op.top_k // parts[VALUES].numel()
        return ReadoutOp("features", d_in, d_out, top_k=self.op.top_k)

    def capture(self, like: Capture, model_device: str) -> Capture:
        """With the positions, padding, device and reduction of `like`."""
        if isinstance(self.op, ReadoutOp):
            return replace(like, sites=[self.site], readout=self.op)
        return replace(like, sites=[self.site], device=model_device, reduction=None)


def bind_readouts(context: BridgeContext, readouts: Readouts) -> list[BoundReadout]:
    if readouts is None:
        return []
    if not isinstance(readouts, Mapping) or not all(isinstance(each, Readout) for each in readouts.values()):
        raise TypeError("`readouts` maps names to readouts, such as {'harm': readouts.Linear(hook, weight)}.")
    if not readouts:
        raise ValueError("`readouts` is empty. Name at least one, or leave it out.")
    for name in readouts:
        if not (isinstance(name, str) and name) or is_hook(name):
            raise ValueError(f"A readout needs a name that cannot be taken for a hook's, not {name!r}.")
    bound = [BoundReadout.of(context, name, readout) for name, readout in readouts.items()]
    names = [name for each in bound for name in each.names.values()]
    if len(set(names)) < len(names):
        raise ValueError(f"Two readouts have a result called {max(names, key=names.count)!r}. Rename one.")
    return bound


def select_beside(context: BridgeContext, names_filter: NamesFilter, readouts: list[BoundReadout]) -> dict[str, str]:
    """The hooks that are kept beside these readouts: with no filter, none."""
    return {} if readouts and names_filter is None else context.names.select(names_filter)


@dataclass(frozen=True)
class ReadoutRequest:
    """Some readouts of one job, by the numbers of their captures. All have the layout of `like`."""

    readouts: dict[int, BoundReadout]
    like: Capture

    def tensors(self, result: JobResult, filled: Padding | None = None) -> dict[str, Tensor]:
        """`filled` is as much of the padding as a generation reached."""
        tensors: dict[str, Tensor] = {}
        for number, readout in self.readouts.items():
            parts = result.captures[number]
            if isinstance(readout.op, ModuleEncoder):
                parts = self._encoded(readout.op, parts.pop(readout.site), filled or self.like.padding)
            tensors |= {name: parts[part].to(self.like.device) for part, name in readout.names.items()}
        return tensors

    def at(self, event: TokenEvent) -> dict[str, Tensor]:
        tensors: dict[str, Tensor] = {}
        for number, readout in self.readouts.items():
            if isinstance(readout.op, ModuleEncoder):
                parts = {part: x[0] for part, x in readout.op.read(event.activations[readout.site][None])[0].items()}
            else:
                parts = event.readouts[number]
            tensors |= {name: parts[part].to(self.like.device) for part, name in readout.names.items()}
        return tensors

    def _encoded(self, encoder: ModuleEncoder, x: Tensor, padding: Padding | None) -> dict[str, Tensor]:
        if padding is None:
            parts, d_out = encoder.read(x)
            return pooled(parts, torch.tensor(lengths_of(self.like.positions)), d_out) if self.like.reduction else parts
        real = padding.mask()
        parts = encoder.read(x[real])[0]
        return {part: y.new_zeros(*real.shape, *y.shape[1:]).index_put_((real,), y) for part, y in parts.items()}
