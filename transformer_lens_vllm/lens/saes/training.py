"""Holding the processing that an SAE was trained under against the bridge's."""

from dataclasses import replace

from ...protocol.model_info import ModelInfo
from ...protocol.sites import EMBED, HEAD_INPUTS, NORMS, POS_EMBED, STREAM_SITES, block_site, split_site
from ..context import BridgeContext
from ..weights.processing import Processing

_HEAD_OUTPUTS = ("attn.hook_result", "attn.o.hook_out", "attn.hook_hidden_states")
# The roles whose values each step changes.
_CENTRED = (
    *(EMBED, POS_EMBED, *STREAM_SITES, *HEAD_INPUTS, *_HEAD_OUTPUTS, "hook_mlp_in", "mlp.out.hook_out"),
    *(f"{norm}.hook_in" for norm in NORMS),
)
_WITH_VALUE_BIAS = ("attn.hook_v", "attn.hook_z", "attn.hook_result")
_REFACTORED = ("attn.hook_q", "attn.hook_k", *_WITH_VALUE_BIAS)


def unmet_steps(context: BridgeContext, site: str, steps: dict[str, bool]) -> dict[str, bool]:
    """Those of an SAE's `steps` that the bridge has the other way, and that change this site's value."""
    if not steps:
        return {}
    own = context.processing
    wanted = replace(own, **steps).possible_on(context.info, context.architecture, warn=False)
    differing = [flag for flag in steps if getattr(wanted, flag) != getattr(own, flag)]
    return {flag: steps[flag] for flag in differing if _changes(flag, site, context.info)}


def centring_suffices(unmet: dict[str, bool], site: str, info: ModelInfo) -> bool:
    """Whether the value that the SAE expects is the bridge's, less its mean."""
    # A norm would give a mean to what was centred before it.
    norms_writes = info.overlay.conventions.embed_norm or block_site(0, "ln1_post") in info.norm_eps
    return unmet == {"center_writing_weights": True} and info.sites[site].shape == (info.d_model,) and not norms_writes


def refuse_unmet(unmet: dict[str, bool], hook: str) -> ValueError:
    flags = ", ".join(f"{flag}={on}" for flag, on in unmet.items())
    return ValueError(
        f"This SAE's config says that it was trained with {flags}, and {hook} has other values here. Call "
        f"`bridge.enable_compatibility_mode({flags})`, or boot with "
        "`from_pretrained_no_processing(name, **sae.cfg.metadata.model_from_pretrained_kwargs)`."
    )


def _changes(flag: str, site: str, info: ModelInfo) -> bool:
    layer, role = split_site(site)
    if flag == "fold_ln":
        return Processing(fold_ln=True).folded_site(site, info) != site
    if flag == "center_writing_weights":
        return role in _CENTRED
    if flag == "fold_value_biases":
        # Folding a norm's bias makes one.
        has_bias = f"blocks.{layer}.attn.b_V" in info.weights or f"blocks.{layer}.ln1.b" in info.weights
        return has_bias and role in _WITH_VALUE_BIAS
    return role in _REFACTORED
