"""Hooks that stand or fall together. A model may lack any group, and never the stream or the logits."""

from dataclasses import dataclass

from .sites import BLOCK_NORMS, FOLDED_INPUT, HEAD_INPUTS, NORM_LEAVES, split_site

# No group of hooks, but it is withheld as one is.
GRADIENTS = "gradients"


@dataclass(frozen=True)
class HookGroup:
    """Names are without their `blocks.N.`."""

    # Those that the manual lists.
    hooks: tuple[str, ...]
    # Other sites that are read from the same modules.
    sites: tuple[str, ...] = ()
    weights: tuple[str, ...] = ()
    # The groups that its values are computed from.
    needs: tuple[str, ...] = ()


def _inputs(*modules: str) -> tuple[str, ...]:
    return tuple(f"{module}.{leaf}" for module in modules for leaf in ("hook_in", FOLDED_INPUT))


def _norm(name: str, leaves: tuple[str, ...] = NORM_LEAVES) -> HookGroup:
    hooks = tuple(f"{name}.{leaf}" for leaf in leaves)
    return HookGroup(hooks, (f"{name}.hook_in", f"{name}.reader_input"), (f"{name}.w", f"{name}.b"))


def _weights(module: str, *letters: str) -> tuple[str, ...]:
    return tuple(f"{module}.{kind}_{letter}" for letter in letters for kind in "Wb")


GROUPS = {
    "attn_out": HookGroup(("hook_attn_out",), _inputs("attn")),
    "mid": HookGroup(("hook_resid_mid",)),
    "mlp_out": HookGroup(("hook_mlp_out",), _inputs("mlp")),
    "per_layer": HookGroup(("hook_per_layer_out",)),
    **{name: _norm(name) for name in BLOCK_NORMS},
    "ln_final": _norm("ln_final", NORM_LEAVES[:-1]),
    "qkv": HookGroup(
        ("attn.hook_q", "attn.hook_k", "attn.hook_v"),
        _inputs("attn.q", "attn.k", "attn.v"),
        _weights("attn", "Q", "K", "V"),
    ),
    "head_inputs": HookGroup(HEAD_INPUTS, needs=("ln1", "qkv")),
    "rot": HookGroup(("attn.hook_rot_q", "attn.hook_rot_k")),
    "pattern": HookGroup(("attn.hook_attn_scores", "attn.hook_pattern")),
    "z": HookGroup(
        ("attn.hook_z", "attn.hook_result", "attn.o.hook_out"),
        ("attn.hook_hidden_states", "attn.o.reader_input"),
        _weights("attn", "O"),
    ),
    "mlp_in": HookGroup(("hook_mlp_in",), needs=("ln2",)),
    "neurons": HookGroup(
        ("mlp.hook_pre", "mlp.hook_pre_linear", "mlp.hook_post"),
        ("mlp.out.hook_out", *_inputs("mlp.gate", "mlp.in")),
        _weights("mlp", "gate", "in", "out"),
    ),
    "router": HookGroup(("mlp.hook_router_logits", "mlp.hook_expert_weights", "mlp.hook_expert_indices")),
}
_GROUP_OF = {member: name for name, group in GROUPS.items() for member in (*group.hooks, *group.sites, *group.weights)}


def group_of(name: str) -> str | None:
    """Of a site or a weight."""
    return _GROUP_OF.get(split_site(name)[1])


def why_withheld(name: str, absent: dict[str, str]) -> str | None:
    """For a site or a weight, from an overlay's table of what is absent."""
    group = group_of(name)
    keys = [split_site(name)[1]]
    if group:
        keys += [group, *GROUPS[group].needs]
    return next((absent[key] for key in keys if key in absent), None)
