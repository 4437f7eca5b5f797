"""The manual's table of families. `python -m transformer_lens_vllm.authoring.table docs/families.md` renews it."""

import sys
from pathlib import Path

from ..protocol.overlay import Overlay, known_overlays
from ..protocol.sites import BLOCK_NORMS, HEAD_INPUTS, NORM_LEAVES

_START, _END = "<!-- Generated from the overlays: start -->", "<!-- Generated from the overlays: end -->"
_ALWAYS = ("hook_embed", "hook_resid_pre", "hook_attn_out", "hook_mlp_out", "hook_resid_post", "unembed.hook_in")
_GROUPS = {
    "pos": ("hook_pos_embed",),
    "mid": ("hook_resid_mid",),
    **{norm: tuple(f"{norm}.{leaf}" for leaf in NORM_LEAVES) for norm in BLOCK_NORMS},
    "ln_final": ("ln_final.hook_scale", "ln_final.hook_normalized"),
    "head inputs": HEAD_INPUTS,
    "qkv": ("attn.hook_q", "attn.hook_k", "attn.hook_v"),
    "rot": ("attn.hook_rot_q", "attn.hook_rot_k"),
    "pattern": ("attn.hook_attn_scores", "attn.hook_pattern"),
    "z": ("attn.hook_z", "attn.hook_result", "attn.o.hook_out"),
    "mlp_in": ("hook_mlp_in",),
    "neurons": ("mlp.hook_pre", "mlp.hook_post"),
    "gated": ("mlp.hook_pre_linear",),
    "router": ("mlp.hook_router_logits", "mlp.hook_expert_weights", "mlp.hook_expert_indices"),
    "per-layer": ("hook_per_layer_out",),
}


def hooks_of(overlay: Overlay) -> set[str]:
    """The hooks that this overlay can give, without their `blocks.N.`."""
    return {*_ALWAYS, *(hook for group in _groups_of(overlay) for hook in _GROUPS[group])} - overlay.absent.keys()


def renewed(page: str) -> str:
    overlays = known_overlays()
    lines = ["| Group | Hooks |", "|---|---|", f"| every family | {_quoted(_ALWAYS)} |"]
    lines += [f"| {group} | {_quoted(hooks)} |" for group, hooks in _GROUPS.items()]
    lines += ["", "| Overlay | `model_type` | Groups of hooks | Limits |", "|---|---|---|---|"]
    for overlay in overlays:
        when = "".join(f" with `{key}={value}`" for key, value in overlay.when.items())
        groups = ", ".join(_groups_of(overlay))
        lines.append(
            f"| `{overlay.name}` | {_quoted(tuple(overlay.model_types))}{when} | {groups} | {overlay.limits} |"
        )
    return "\n".join([page[: page.index(_START)] + _START, "", *lines, "", page[page.index(_END) :]])


def _groups_of(overlay: Overlay) -> list[str]:
    roles = {role for role, paths in (overlay.model | overlay.block).items() if any(paths)}
    conventions = overlay.conventions
    heads = "o" in roles and bool(roles & {"qkv", "q"})
    norms_first = conventions.residual != "post_ln"
    has = {
        "pos": "pos_embed" in roles,
        "mid": conventions.residual != "parallel",
        "head inputs": heads and norms_first and "ln1" in roles,
        "qkv": heads,
        "rot": heads and conventions.rotary,
        "pattern": "o" in roles,
        "z": "o" in roles,
        "mlp_in": norms_first and "ln2" in roles,
        "neurons": "mlp_out" in roles,
        "gated": bool(roles & {"mlp_gate_in", "mlp_gate"}),
        "router": {"router", "experts"} <= roles,
        "per-layer": "per_layer_out" in roles,
    }
    return [group for group in _GROUPS if has.get(group, group in roles)]


def _quoted(names: tuple[str, ...]) -> str:
    return ", ".join(f"`{name}`" for name in names)


if __name__ == "__main__":
    file = Path(sys.argv[1])
    file.write_text(renewed(file.read_text(encoding="utf-8")), encoding="utf-8")
