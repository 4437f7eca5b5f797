"""Attaching and detaching SAEs: finding each one's place in the model, and checking it against that place."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import combinations
from math import prod
from typing import TYPE_CHECKING, Any, TypeAlias

import torch
from torch import Tensor

from ..._utils.checks import token_ids
from ..._utils.hints import nearest
from ..._utils.tensors import dtype_name
from ...protocol.sites import LOGITS, SiteInfo, all_sites, has_key_axis
from ...readouts.training import reads_context
from ..context import BridgeContext
from ..hooks.names import SAE_PREFIX, bridge_spelling
from .attached import AttachedSAE

if TYPE_CHECKING:
    from sae_lens import SAE

SAEs: TypeAlias = "SAE | Iterable[SAE]"


def attach(context: BridgeContext, sae: Any, use_error_term: bool | None, exclude_special_tokens: Any) -> None:
    context.hooks.saes.add(_placed(context, sae, use_error_term, exclude_special_tokens))


@contextmanager
def attached_for_block(
    context: BridgeContext,
    saes: Any,
    reset_saes_end: bool,
    use_error_term: bool | None,
    exclude_special_tokens: Any,
    is_private: bool = True,
) -> Iterator[None]:
    """All are checked before any is attached. A private block stands around one call."""
    # An SAE is itself iterable.
    if hasattr(saes, "cfg") or not isinstance(saes, Iterable):
        saes = [saes]
    placed = [_placed(context, sae, use_error_term, exclude_special_tokens) for sae in saes]
    for first, second in combinations(placed, 2):
        if second.replaces(first):
            raise ValueError(f"The SAE on {second.hook_name} would replace another of `saes`. Leave one out.")
    registry = context.hooks.saes
    if not reset_saes_end:
        for sae in placed:
            registry.add(sae)
        placed = []
    with registry.block(placed, is_private):
        yield


def detach(context: BridgeContext, act_names: str | list[str] | None) -> None:
    """None stands for all of them."""
    registry = context.hooks.saes
    attached = registry.attached()
    if act_names is None:
        registry.remove(attached)
        return
    if isinstance(act_names, str):
        act_names = [act_names]
    chosen: list[AttachedSAE] = []
    for name in act_names:
        named = [each for each in attached if each.hook_name == name]
        if not named:
            site = context.names.aliases.get(name, name)
            named = [each for each in attached if each.source == site]
        if not named:
            hint = nearest(str(name), [each.hook_name for each in attached])
            raise ValueError(f"No SAE is attached to {name!r}. {hint}".strip())
        chosen += named
    registry.remove(chosen)


def inner_hook_name(context: BridgeContext, sae: Any, internal: str) -> str:
    _, output_name = _hook_names(sae)
    site = context.names.site_of(output_name)
    spelling = bridge_spelling(output_name, context.names.of_site[site])
    return f"{spelling}.{internal}"


def _placed(context: BridgeContext, sae: Any, use_error_term: bool | None, exclude_special_tokens: Any) -> AttachedSAE:
    hook_name, output_name = _hook_names(sae)
    if use_error_term not in (None, True, False):
        raise TypeError(f"`use_error_term` is True, False or None, not {use_error_term!r}.")
    if use_error_term is None:
        use_error_term = sae.use_error_term
    use_error_term = bool(use_error_term)

    source, d_in = _site_and_width(context, hook_name)
    site, d_out = _site_and_width(context, output_name)
    order = all_sites(context.info.n_layers)
    if order.index(source) > order.index(site):
        raise ValueError(f"This transcoder reads {hook_name}, which comes after {output_name}, where it writes.")
    _check_width(hook_name, d_in, sae.cfg.d_in)
    _check_width(output_name, d_out, getattr(sae.cfg, "d_out", sae.cfg.d_in))
    excluded = _excluded_tokens(context, exclude_special_tokens)

    names = context.names.of_site[site]
    cached = list(dict.fromkeys([output_name, bridge_spelling(output_name, names)]))
    fired = _hooks_that_fire(sae, d_out, use_error_term)
    return AttachedSAE(
        sae=sae,
        hook_name=hook_name,
        source=source,
        site=site,
        use_error_term=use_error_term,
        excluded=excluded,
        reads_context=reads_context(sae),
        inner={f"{site}.{leaf}": info for leaf, info in fired.items()},
        spellings=list(dict.fromkeys([*cached, *names])),
        n_cached_spellings=len(cached),
    )


def _hook_names(sae: Any) -> tuple[str, str]:
    """The hook that an SAE reads, and the one that it writes."""
    from .internals import SAE

    if not isinstance(sae, SAE):
        raise TypeError(f"An SAE is one of SAELens', such as `SAE.from_pretrained(...)`, not a {type(sae).__name__}.")
    name = sae.cfg.metadata.hook_name
    if not name:
        raise ValueError("This SAE names no hook. Set `sae.cfg.metadata.hook_name`.")
    return name, sae.cfg.metadata.hook_name_out or name


def _site_and_width(context: BridgeContext, name: str) -> tuple[str, int]:
    """The site, and how many numbers a token has there."""
    site = context.names.site_of(name)
    info = context.info.sites.get(site)
    if info is None or site == LOGITS or has_key_axis(site) or "float" not in info.dtype or not info.writable:
        raise ValueError(f"An SAE cannot be attached to {name}. It needs a hook with a vector for each token.")
    return site, prod(info.shape)


def _check_width(name: str, of_model: int, of_sae: int) -> None:
    if of_model != of_sae:
        raise ValueError(
            f"{name} has {of_model} numbers for each token, and this SAE expects {of_sae}. "
            "Use an SAE that was trained on this model, and on all of that hook's heads."
        )


def _excluded_tokens(context: BridgeContext, exclude_special_tokens: Any) -> list[int]:
    from .internals import get_special_token_ids

    if exclude_special_tokens is True:
        return get_special_token_ids(context.text.require_tokenizer())
    if exclude_special_tokens is False:
        return []
    return token_ids("exclude_special_tokens", exclude_special_tokens, context.cfg.d_vocab)


@torch.no_grad()
def _hooks_that_fire(sae: "SAE", d_out: int, use_error_term: bool) -> dict[str, SiteInfo]:
    """Every SAE has the same hook points, and some kinds leave one unused. One token shows which."""
    from .internals import run_sae

    fired = {}

    def note(leaf: str, x: Tensor) -> Tensor:
        if leaf.startswith(SAE_PREFIX):
            fired[leaf] = SiteInfo(leaf, tuple(x.shape[2:]), dtype_name(x.dtype))
        return x

    weight = next(sae.parameters())
    source = weight.new_ones(1, 1, sae.cfg.d_in)
    replaced = weight.new_ones(1, 1, d_out)
    run_sae(sae, source, replaced, note, use_error_term, None, with_own_hooks=False)
    return fired
