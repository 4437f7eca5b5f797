"""What of a cache can be pooled, and its tensors from the totals that the ranks kept."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from ..._utils.tensors import dtype_named
from ...protocol.backend import JobResult
from ...protocol.pooling import COUNTS, PoolKind, finished
from ...protocol.readouts import ReadoutOp
from ...protocol.sites import LOGITS, has_key_axis
from ..context import BridgeContext
from ..hooks.names import NamesFilter, is_sae_hook, usable_sites
from .captures import NamedCapture
from .readouts import BoundReadout


def poolable_sites(
    context: BridgeContext, sites: dict[str, str], names_filter: NamesFilter, kind: PoolKind
) -> dict[str, str]:
    why_not = partial(why_no_pool, context, kind=kind)
    return usable_sites(sites, names_filter, why_not, "Leave it out, or use no pool")


def why_no_pool(context: BridgeContext, site: str, kind: PoolKind) -> str | None:
    if has_key_axis(site):
        return "has a different shape for each prompt"
    if site == LOGITS:
        return "holds the logits, which are not pooled"
    info = context.info.sites.get(site)
    if info and kind != "last" and not dtype_named(info.dtype).is_floating_point:
        return f"holds indices, which have no {kind}"
    return None


def poolable_readouts(readouts: Sequence[BoundReadout], kind: PoolKind | None) -> list[BoundReadout]:
    if kind in (None, "last"):
        return list(readouts)
    for readout in readouts:
        if getattr(readout.op, "kind", None) == "top_tokens":
            raise ValueError(
                f"Readout {readout.name!r} gives tokens, which have no {kind}. Use pool='last', or no pool."
            )
    if kind == "max":
        return [readout.off_the_engine() for readout in readouts]
    return [readout.with_all_features() for readout in readouts]


def ranks_can_pool(sites: dict[str, str], readouts: Sequence[BoundReadout], kind: PoolKind) -> bool:
    """They have nothing of what runs in the user's process, and only some of a token's features."""
    if any(map(is_sae_hook, sites.values())):
        return False
    return all(isinstance(each.op, ReadoutOp) and (each.op.kind == "linear" or kind == "last") for each in readouts)


def from_totals(named: NamedCapture, result: JobResult, lengths: list[int]) -> dict[str, Tensor]:
    """`lengths` say how many of its positions each prompt has reached."""
    running = named.capture.running
    assert running is not None
    counts = torch.tensor(lengths, device=named.device)
    rows = torch.arange(len(counts), device=named.device) * running.depth + counts % running.depth
    for number in (named.number, *named.readouts):
        buffers = result.captures[number]
        stored = buffers.pop(COUNTS, None)
        if stored is not None and ((stored[rows] != counts) & (counts > 0)).any():
            raise RuntimeError("The engine ran on too far past a reply's end to pool it. Please report this.")
        for name, x in buffers.items():
            buffers[name] = finished(running.kind, x[rows], counts)
    return named.hook_tensors(result) | named.readout_tensors(result)
