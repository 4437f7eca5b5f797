"""An SAE with its place in the model, checked against that place."""

from dataclasses import dataclass
from math import prod
from typing import TYPE_CHECKING, Any, NoReturn, Self

import torch
from torch import Tensor

from ..._utils.checks import token_ids
from ..._utils.tensors import dtype_name
from ...protocol.model_info import SiteInfo
from ...protocol.sites import LOGITS, all_sites, has_key_axis
from .names import PREFIX, bridge_spelling

if TYPE_CHECKING:
    from sae_lens import SAE

    from ..context import BridgeContext


@dataclass(frozen=True, eq=False)
class AttachedSAE:
    """An SAE or a transcoder. Among a call's hooks it stands as a Python hook on `site`."""

    sae: "SAE"
    # As the SAE's config spells the hook that it reads.
    hook_name: str
    # The site that it reads, and the one whose value it replaces.
    source: str
    site: str
    use_error_term: bool
    # The tokens at which the model keeps its own value.
    excluded: list[int]
    # Whether a token's features depend on the tokens before it.
    reads_context: bool
    # The sites inside it.
    inner: dict[str, SiteInfo]
    # The names of `site`: first the SAE's own spelling and TransformerBridge's, which an unfiltered cache has.
    spellings: list[str]
    n_cached_spellings: int

    @classmethod
    def of(cls, context: "BridgeContext", sae: Any, use_error_term: bool | None, exclude_special_tokens: Any) -> Self:
        from . import internals

        hook_name, output_name = hook_names(sae)
        if use_error_term not in (None, True, False):
            raise TypeError(f"`use_error_term` is True, False or None, not {use_error_term!r}.")
        use_error_term = bool(sae.use_error_term if use_error_term is None else use_error_term)
        (source, d_in), (site, d_out) = (_place(context, name) for name in (hook_name, output_name))
        order = all_sites(context.info.n_layers)
        if order.index(source) > order.index(site):
            raise ValueError(f"This transcoder reads {hook_name}, which comes after {output_name}, where it writes.")
        widths = (hook_name, d_in, sae.cfg.d_in), (output_name, d_out, getattr(sae.cfg, "d_out", sae.cfg.d_in))
        for name, models, own in widths:
            if models != own:
                raise ValueError(
                    f"{name} has {models} numbers for each token, and this SAE expects {own}. "
                    "Use an SAE that was trained on this model, and on all of that hook's heads."
                )
        if exclude_special_tokens is True:
            excluded = internals.get_special_token_ids(context.text.require_tokenizer())
        else:
            given = [] if exclude_special_tokens is False else exclude_special_tokens
            excluded = token_ids("exclude_special_tokens", given, context.cfg.d_vocab)
        names = context.names.of_site[site]
        cached = list(dict.fromkeys([output_name, bridge_spelling(output_name, names)]))
        return cls(
            sae=sae,
            hook_name=hook_name,
            source=source,
            site=site,
            use_error_term=use_error_term,
            excluded=excluded,
            reads_context=isinstance(sae, internals.TemporalSAE),
            inner={f"{site}.{leaf}": info for leaf, info in _hooks_that_fire(sae, d_out, use_error_term).items()},
            spellings=list(dict.fromkeys([*cached, *names])),
            n_cached_spellings=len(cached),
        )

    def __call__(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise NotImplementedError(f"This call cannot run the SAE on {self.hook_name}. Call bridge.reset_saes() first.")

    def names(self, only_cached: bool = False) -> dict[str, list[str]]:
        """Each inner site's."""
        spellings = self.spellings[: self.n_cached_spellings if only_cached else None]
        return {site: [each + site.removeprefix(self.site) for each in spellings] for site in self.inner}

    def replaces(self, other: "AttachedSAE") -> bool:
        return self.hook_name == other.hook_name or self.site == other.site


def hook_names(sae: Any) -> tuple[str, str]:
    """The hook that an SAE reads, and the one that it writes."""
    from .internals import SAE

    if not isinstance(sae, SAE):
        raise TypeError(f"An SAE is one of SAELens', such as `SAE.from_pretrained(...)`, not a {type(sae).__name__}.")
    if not (name := sae.cfg.metadata.hook_name):
        raise ValueError("This SAE names no hook. Set `sae.cfg.metadata.hook_name`.")
    return name, sae.cfg.metadata.hook_name_out or name


def _place(context: "BridgeContext", name: str) -> tuple[str, int]:
    """The site, and how many numbers a token has there."""
    site = context.names.site_of(name)
    info = None if site == LOGITS else context.info.sites.get(site)
    if info is None or has_key_axis(site) or "float" not in info.dtype or not info.writable:
        raise ValueError(f"An SAE cannot be attached to {name}. It needs a hook with a vector for each token.")
    return site, prod(info.shape)


@torch.no_grad()
def _hooks_that_fire(sae: "SAE", d_out: int, use_error_term: bool) -> dict[str, SiteInfo]:
    """Every SAE has the same hook points, and some kinds leave one unused. One token shows which."""
    from .internals import run_sae

    fired = {}

    def note(leaf: str, x: Tensor) -> Tensor:
        if leaf.startswith(PREFIX):
            fired[leaf] = SiteInfo(leaf, tuple(x.shape[2:]), dtype_name(x.dtype))
        return x

    source, replaced = (next(sae.parameters()).new_ones(1, 1, width) for width in (sae.cfg.d_in, d_out))
    run_sae(sae, source, replaced, note, use_error_term, None, with_own_hooks=False)
    return fired
