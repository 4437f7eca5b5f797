"""What of a cache can be pooled."""

from collections.abc import Sequence

from ..._utils.tensors import dtype_named
from ...protocol.pooling import PoolKind
from ...protocol.sites import LOGITS, has_key_axis
from ..context import BridgeContext
from ..hooks.names import NamesFilter
from .readouts import BoundReadout


def poolable_sites(
    context: BridgeContext, sites: dict[str, str], names_filter: NamesFilter, kind: PoolKind
) -> dict[str, str]:
    """A hook that cannot be pooled is refused if the filter names it, and else left out."""
    reasons = {name: why_no_pool(context, site, kind) for name, site in sites.items()}
    refused = {name: why for name, why in reasons.items() if why}
    is_named = names_filter is not None and not callable(names_filter)
    if refused and (is_named or len(refused) == len(sites)):
        name = next(iter(refused))
        raise ValueError(f"{name} {refused[name]}. Leave it out, or use no pool.")
    return {name: site for name, site in sites.items() if name not in refused}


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
