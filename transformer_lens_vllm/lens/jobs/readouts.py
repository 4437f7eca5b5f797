"""From the readouts that a call names to its job's captures, and from their results to named tensors."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import accumulate
from math import prod

import torch
from msgspec.structs import replace
from torch import Tensor

from ...protocol.backend import TokenEvent
from ...protocol.model_info import ModelInfo
from ...protocol.ops import Positions, lengths_of
from ...protocol.readouts import INDICES, VALUES, ReadoutOp
from ...protocol.sites import LOGITS, is_hook
from ...protocol.spec import Capture
from ...protocol.tokens import Padding
from ...readouts import Features, Linear, Readout
from ...readouts.encoders import Encoder, ModuleEncoder, as_module
from ..context import BridgeContext
from ..hooks.names import is_sae_hook
from ..saes.training import centring_suffices, refuse_unmet, unmet_steps

Readouts = Mapping[str, Readout] | None


@dataclass(frozen=True)
class BoundReadout:
    """A readout that is known to fit the model, under the name that its results have."""

    name: str
    site: str
    op: Encoder
    # Part -> the name of its tensor.
    names: dict[str, str]

    @classmethod
    def of(cls, context: BridgeContext, name: str, readout: Readout, as_in_0_2: bool = False) -> "BoundReadout":
        site = context.names.site_of(readout.hook)
        info = context.info
        if site == LOGITS or is_sae_hook(site):
            remedy = "Use Features on the hook that the SAE reads"
            if site == LOGITS:
                remedy = "Use TopTokens or logit_tokens"
            raise NotImplementedError(f"Readout {name!r} cannot read {readout.hook}, which the engine lacks. {remedy}.")
        op = readout._lowered(info)
        if isinstance(readout, Features) and not as_in_0_2:
            op = _as_trained(context, site, readout)
        elif isinstance(op, ModuleEncoder):
            op = dataclasses.replace(op, as_in_0_2=True)
        site = context.actual_site(site)
        # Of a module, only the width may be known.
        known = op if isinstance(op, ReadoutOp) else ReadoutOp("features", op.d_in or prod(info.sites[site].shape), 1)
        problem = info.why_no_readout(site, known)
        if problem:
            raise ValueError(f"Readout {name!r} cannot run: {problem}.")
        if isinstance(readout, Linear):
            return cls(name, site, op, {VALUES: name})
        return cls(name, site, op, {part: f"{name}.{part}" for part in (VALUES, INDICES)})

    def outline(self, info: ModelInfo) -> ReadoutOp:
        """Its kind and sizes. A module shows them only by running."""
        if isinstance(self.op, ReadoutOp):
            return self.op
        shape = info.sites[self.site].shape
        *heads, d_out = self.op.shape_of_features(torch.zeros(1, *shape, device=info.device))
        return ReadoutOp("features", prod(shape) // prod(heads), d_out, top_k=self.op.top_k)

    def with_all_features(self) -> "BoundReadout":
        """For work that sums or ranks over tokens, where a feature that one token's `top_k` drops still counts."""
        if isinstance(self.op, ReadoutOp) and self.op.may_drop_features():
            return dataclasses.replace(self, op=as_module(self.op))
        return self

    def off_the_engine(self) -> "BoundReadout":
        """With any SAE as a module in the user's process, where all of its features are at hand."""
        if isinstance(self.op, ReadoutOp) and self.op.kind == "features":
            return dataclasses.replace(self, op=as_module(self.op))
        return self

    def check_context(self, pooled: list[Positions]) -> None:
        if isinstance(self.op, ModuleEncoder) and _lacks_context(self.op, pooled):
            raise NotImplementedError(
                f"Readout {self.name!r} reads each token's whole context, so only whole prompts can be pooled. "
                "Leave out `pool` or `positions`."
            )

    def capture(self, like: Capture, model_device: str) -> Capture:
        """With the positions, padding, device and reduction of `like`."""
        if isinstance(self.op, ReadoutOp):
            return replace(like, sites=[self.site], readout=self.op)
        capture = replace(like, sites=[self.site], device=model_device, reduction=None)
        if self.op.reads_context and like.streamed:
            raise NotImplementedError(
                f"Readout {self.name!r} reads each token's whole context, and a stream carries one token at a time. "
                "Use `generate` with return_cache=True."
            )
        if like.reduction:
            self.check_context(like.positions)
        if _lacks_context(self.op, like.positions):
            return replace(capture, positions=[Positions(0, each.stop) for each in like.positions], padding=None)
        return capture

    def tensors(self, captured: dict[str, Tensor], like: Capture, filled: Padding | None) -> dict[str, Tensor]:
        """By name, from the result of `capture(like)`. `filled` is as much of the padding as a generation reached."""
        parts = captured
        if isinstance(self.op, ModuleEncoder):
            parts = _encoded(self.op, captured.pop(self.site), like, filled or like.padding)
        return self.named(parts, like.device)

    def at(self, event: TokenEvent, number: int, device: str) -> dict[str, Tensor]:
        """By name, at one streamed token. `number` is that of its capture."""
        if not isinstance(self.op, ModuleEncoder):
            return self.named(event.readouts[number], device)
        parts = self.op.read(event.activations[self.site][None], [1])
        return self.named({part: x[0] for part, x in parts.items()}, device)

    def named(self, parts: dict[str, Tensor], device: str) -> dict[str, Tensor]:
        return {name: parts[part].to(device) for part, name in self.names.items()}


def _encoded(encoder: ModuleEncoder, x: Tensor, like: Capture, padding: Padding | None) -> dict[str, Tensor]:
    """The parts of a readout that the engine cannot run, from the activations that it reads."""
    lengths = lengths_of(like.positions) if padding is None else padding.lengths
    if like.reduction:
        return encoder.pooled(like.reduction, x, lengths)
    if _lacks_context(encoder, like.positions):
        parts = _read_in_context(encoder, x, like.positions)
    elif padding is None:
        parts = encoder.read(x, lengths)
    else:
        parts = encoder.read(x[padding.mask()], lengths)
    if padding is None:
        return parts
    real = padding.mask()
    return {part: y.new_zeros(*real.shape, *y.shape[1:]).index_put_((real,), y) for part, y in parts.items()}


def _read_in_context(encoder: ModuleEncoder, x: Tensor, positions: list[Positions]) -> dict[str, Tensor]:
    """`x` has each prompt up to its last position that is kept."""
    lengths = [each.stop for each in positions]
    kept = []
    for first, own in zip(accumulate(lengths, initial=0), positions, strict=False):
        kept += [first + position for position in own.below(own.stop)]
    return {part: y[kept] for part, y in encoder.read(x, lengths).items()}


def _as_trained(context: BridgeContext, site: str, readout: Features) -> Encoder:
    """Its encoder, given the activations that its SAE's config asks for."""
    steps, head = readout._training
    encoder = readout._lowered(context.info)
    unmet = unmet_steps(context, site, steps)
    if unmet:
        if not centring_suffices(unmet, site, context.info):
            raise refuse_unmet(unmet, readout.hook)
        encoder = readout._centring
    if head is None:
        return encoder
    shape = context.info.sites[site].shape
    if len(shape) != 2 or shape[1] != encoder.d_in or not 0 <= head < shape[0]:
        raise ValueError(f"This SAE reads head {head}, and {readout.hook} has the shape {shape} at each token.")
    return dataclasses.replace(as_module(encoder), head=head)


def _lacks_context(encoder: ModuleEncoder, kept: list[Positions]) -> bool:
    """Whether it needs tokens that come before those that are kept."""
    return encoder.reads_context and any(each.start or each.picks for each in kept)


def bind_readouts(context: BridgeContext, readouts: Readouts, as_in_0_2: bool = False) -> list[BoundReadout]:
    """`as_in_0_2` gives SAEs the values that they had in that release, to finish a harvest that it began."""
    if readouts is None:
        return []
    if not isinstance(readouts, Mapping) or not all(isinstance(each, Readout) for each in readouts.values()):
        raise TypeError("`readouts` maps names to readouts, such as {'harm': readouts.Linear(hook, weight)}.")
    if not readouts:
        raise ValueError("`readouts` is empty. Name at least one, or leave it out.")
    for name in readouts:
        if not (isinstance(name, str) and name) or is_hook(name):
            raise ValueError(f"A readout needs a name that cannot be taken for a hook's, not {name!r}.")
    bound = [BoundReadout.of(context, name, readout, as_in_0_2) for name, readout in readouts.items()]
    names = [name for each in bound for name in each.names.values()]
    if len(set(names)) < len(names):
        raise ValueError(f"Two readouts have a result called {max(names, key=names.count)!r}. Rename one.")
    return bound
