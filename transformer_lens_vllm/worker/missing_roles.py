"""Roles that a block needs and its overlay leaves out, where no value that the boot check compares would show it."""

from collections.abc import Iterator

from torch import nn

from ..protocol.sites import block_site
from ..vllm_compat.worker.attention import has_latent_attention
from .layout import Block
from .taps.registry import TapRegistry


def missing_roles(taps: TapRegistry, block: Block) -> Iterator[tuple[str, str]]:
    """Each hook that would be wrong, with the cause."""
    roles = block.roles
    core = block.attention() if "attn" in roles else None
    if taps.conventions.one_branch and "attn" in roles and core is None:
        # Whatever mixes tokens keeps something of the earlier ones.
        mixes_tokens = any(hasattr(each, "kv_cache") for each in roles["attn"].module.modules())
        if not mixes_tokens:
            yield block_site(block.layer, "hook_attn_out"), "this branch is an MLP; name its `mlp_out` or `experts`"
    shared_input = block_site(block.layer, "hook_attn_in")
    if core and shared_input in taps.sites and "qkv" not in roles and not core.kv_owner(taps.config):
        for role in _own_projections(roles["attn"].module):
            if role not in roles:
                yield shared_input, f"an edit here would miss a projection; name `{role}`"
    is_latent = has_latent_attention(taps.config)
    if core and not is_latent and roles.keys().isdisjoint(("qkv", "v")) and _may_have_value_bias(block):
        for site in (block_site(block.layer, f"attn.hook_{leaf}") for leaf in ("z", "result")):
            if site in taps.sites:
                yield site, "compatibility mode takes the values' bias out of it; name `qkv`, or `q`, `k` and `v`"


def _own_projections(attention: nn.Module) -> tuple[str, ...]:
    """Beside the queries'. In Gemma 4 a layer may reuse another's keys and values, or take its keys as values."""
    if getattr(attention, "is_kv_shared_layer", False):
        return ()
    return ("k",) if getattr(attention, "use_alternative_attention", False) else ("k", "v")


def _may_have_value_bias(block: Block) -> bool:
    """A bias of the norm before attention becomes one when it is folded."""
    roles = block.roles
    output = set(roles["o"].module.modules()) if "o" in roles else set()
    modules = [each for role in ("ln1", "attn") if role in roles for each in roles[role].module.modules()]
    return any(isinstance(getattr(each, "bias", None), nn.Parameter) for each in modules if each not in output)
