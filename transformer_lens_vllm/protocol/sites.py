"""Hook names. A site is a point in the model, named as HookedTransformer names it."""

import re

from msgspec import Struct

EMBED = "hook_embed"
POS_EMBED = "hook_pos_embed"
FINAL = "unembed.hook_in"
LOGITS = "unembed.hook_out"
# No hook: it is where logits processors run. It has one row per request, where every other site has one per token.
SAMPLER = "sampler"
NORM_LEAVES = ("hook_scale", "hook_normalized", "hook_out")
HEAD_INPUTS = ("hook_attn_in", "hook_q_input", "hook_k_input", "hook_v_input")
# No hook: it is what a `hook_in` beside it means once the norm before it is folded.
FOLDED_INPUT = "normalized_input"
BLOCK_NORMS = ("ln1", "ln1_post", "ln2", "ln2_post")
NORMS = (*BLOCK_NORMS, "ln_final")
_READERS = ("attn", "attn.q", "attn.k", "attn.v", "mlp", "mlp.gate", "mlp.in")
# TransformerBridge's hooks around modules, at points that HookedTransformer has no name for.
MODULE_HOOKS = frozenset(
    [
        *(f"{module}.hook_in" for module in ("embed", "pos_embed", *NORMS, *_READERS)),
        "attn.hook_hidden_states",
        "mlp.out.hook_out",
    ]
)


def _norm(name: str) -> tuple[str, ...]:
    # `reader_input` is no hook: it is where processed weights re-centre an edited `hook_normalized`.
    return tuple(f"{name}.{leaf}" for leaf in ("hook_in", "hook_scale", "hook_normalized", "reader_input", "hook_out"))


def _inputs(branch: str) -> tuple[str, ...]:
    return tuple(f"{name}.{leaf}" for name in _READERS if name.startswith(branch) for leaf in ("hook_in", FOLDED_INPUT))


# In the order of HookedTransformer's cache.
BLOCK_SITES = (
    "hook_resid_pre",
    *HEAD_INPUTS,
    *_norm("ln1"),
    *_inputs("attn"),
    "attn.hook_q",
    "attn.hook_k",
    "attn.hook_v",
    "attn.hook_rot_q",
    "attn.hook_rot_k",
    "attn.hook_attn_scores",
    "attn.hook_pattern",
    "attn.hook_z",
    # No hook: it is where refactored weights bring `hook_z` back to the basis that the output projection reads.
    "attn.o.reader_input",
    "attn.hook_result",
    "attn.o.hook_out",
    "attn.hook_hidden_states",
    *_norm("ln1_post"),
    "hook_attn_out",
    "hook_resid_mid",
    "hook_mlp_in",
    *_norm("ln2"),
    *_inputs("mlp"),
    "mlp.hook_router_logits",
    "mlp.hook_expert_weights",
    "mlp.hook_expert_indices",
    "mlp.hook_pre",
    "mlp.hook_pre_linear",
    "mlp.hook_post",
    "mlp.out.hook_out",
    *_norm("ln2_post"),
    "hook_mlp_out",
    "hook_per_layer_out",
    "hook_resid_post",
)
STREAM_SITES = tuple(
    "hook_resid_pre hook_attn_out hook_resid_mid hook_mlp_out hook_per_layer_out hook_resid_post".split()
)
ID_SITES = ("embed.hook_in", "pos_embed.hook_in")
BEFORE_BLOCKS = (ID_SITES[0], EMBED, ID_SITES[1], POS_EMBED)
_AFTER_BLOCKS = (*_norm("ln_final")[:-1], FINAL, LOGITS)

# TransformerLens 4's names for the same points.
_BLOCK_ALIASES = {
    "hook_resid_pre": "hook_in",
    **{role: f"attn.{role}" for role in HEAD_INPUTS},
    "attn.hook_q": "attn.q.hook_out",
    "attn.hook_k": "attn.k.hook_out",
    "attn.hook_v": "attn.v.hook_out",
    "attn.hook_z": "attn.o.hook_in",
    "hook_attn_out": "attn.hook_out",
    "hook_resid_mid": "ln2.hook_in",
    "mlp.hook_pre_linear": "mlp.in.hook_out",
    "mlp.hook_post": "mlp.out.hook_in",
    "mlp.hook_expert_weights": "mlp.gate.hook_expert_weights",
    "mlp.hook_expert_indices": "mlp.gate.hook_expert_indices",
    "hook_mlp_out": "mlp.hook_out",
    "hook_resid_post": "hook_out",
}
# Its names in a block that has one branch, which it calls the mixer.
_MIXER_ALIASES = {
    **{f"ln1.{leaf}": [f"norm.{leaf}"] for leaf in ("hook_in", "hook_scale", "hook_normalized")},
    "ln1.hook_out": ["norm.hook_out", "mixer.hook_in", "hook_mixer_in"],
    "hook_attn_out": ["mixer.hook_out", "hook_mixer_out"],
    "hook_mlp_out": ["mixer.hook_out", "hook_mixer_out"],
}
_MODEL_ALIASES = {EMBED: "embed.hook_out", POS_EMBED: "pos_embed.hook_out", LOGITS: "hook_unembed"}

# Hooks that are off until a flag of `cfg` turns them on.
FLAGS = {
    "hook_attn_in": "use_attn_in",
    "hook_q_input": "use_split_qkv_input",
    "hook_k_input": "use_split_qkv_input",
    "hook_v_input": "use_split_qkv_input",
    "attn.hook_result": "use_attn_result",
    "hook_mlp_in": "use_hook_mlp_in",
}

_IN_BLOCK = re.compile(r"blocks\.(\d+)\.(.+)")


class SiteInfo(Struct, frozen=True):
    """One token's value at a site. In scores and patterns, a key axis of the job's width follows `shape`."""

    path: str
    shape: tuple[int, ...]
    dtype: str
    writable: bool = True

    def token_shape(self, site: str, n_keys: int) -> tuple[int, ...]:
        return (*self.shape, n_keys) if has_key_axis(site) else self.shape


def block_site(layer: int, role: str) -> str:
    return f"blocks.{layer}.{role}"


def split_site(site: str) -> tuple[int | None, str]:
    """The layer, or None outside the blocks, and the rest of the name."""
    match = _IN_BLOCK.fullmatch(site)
    return (int(match[1]), match[2]) if match else (None, site)


def any_layer(site: str) -> str:
    layer, role = split_site(site)
    return site if layer is None else f"blocks.N.{role}"


def all_sites(n_layers: int) -> list[str]:
    """Every site that a model of this depth could have, in order."""
    in_blocks = [block_site(layer, role) for layer in range(n_layers) for role in BLOCK_SITES]
    return [*BEFORE_BLOCKS, *in_blocks, *_AFTER_BLOCKS]


def has_key_axis(name: str) -> bool:
    """Whether users see this hook as `[batch, head, query, key]` and not as `[batch, pos, ...]`."""
    return name.endswith(("hook_attn_scores", "hook_pattern"))


def pad_value(site: str) -> float:
    # Scales are divided by.
    return 1.0 if site.endswith("hook_scale") else 0.0


def is_hook(site: str) -> bool:
    return "hook_" in site


def is_module_hook(site: str) -> bool:
    return split_site(site)[1] in MODULE_HOOKS


def is_legacy(site: str) -> bool:
    """Whether HookedTransformer has this hook, so that a cache with no filter holds it."""
    return is_hook(site) and not is_module_hook(site) and (site == LOGITS or not site.endswith(".hook_out"))


def layer_of(site: str, n_layers: int) -> int:
    """The block that a site is in. Those before the blocks count to the first, and those after them have `n_layers`."""
    layer, _ = split_site(site)
    if layer is None:
        return 0 if site in BEFORE_BLOCKS else n_layers
    return layer


def depth_of(site: str, n_layers: int) -> int | None:
    """How many blocks must run for this site to have its value; None if the whole model must."""
    layer, role = split_site(site)
    if layer is None:
        return 0 if site in BEFORE_BLOCKS else None
    depth = layer if role == "hook_resid_pre" else layer + 1
    return depth if depth < n_layers else None


def aliases_of(sites: set[str]) -> dict[str, str]:
    """TransformerLens 4's names for those of `sites` that it names otherwise."""
    aliases = {alias: site for site, alias in _MODEL_ALIASES.items() if site in sites}
    if "ln_final.hook_scale" in sites:
        aliases["ln_final.hook_out"] = FINAL
    for site in sorted(sites):
        layer, role = split_site(site)
        if layer is None:
            continue
        if role in _MIXER_ALIASES and not {block_site(layer, f"hook_{each}_out") for each in ("attn", "mlp")} <= sites:
            aliases |= {block_site(layer, name): site for name in _MIXER_ALIASES[role]}
        alias = _BLOCK_ALIASES.get(role)
        if role == "mlp.hook_pre":
            gated = block_site(layer, "mlp.hook_pre_linear") in sites
            alias = "mlp.gate.hook_out" if gated else "mlp.in.hook_out"
        if role == "mlp.hook_router_logits" and block_site(layer, "mlp.hook_pre") not in sites:
            alias = "mlp.gate.hook_out"
        # Behind a post-norm, a branch's own output is not what it adds to the stream.
        post_norm = {"hook_attn_out": "ln1_post", "hook_mlp_out": "ln2_post"}.get(role)
        if post_norm and block_site(layer, f"{post_norm}.hook_scale") in sites:
            site = block_site(layer, f"{post_norm}.hook_in")
        if alias and site in sites and block_site(layer, alias) not in sites:
            aliases[block_site(layer, alias)] = site
    return aliases
