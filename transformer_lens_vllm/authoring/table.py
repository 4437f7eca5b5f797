"""The manual's tables of families.

`python -m transformer_lens_vllm.authoring.table docs/families.md` renews those of the overlays.
"""

import html
import sys
from collections import Counter
from importlib.metadata import version
from pathlib import Path

from ..engine.boot.options import device_type
from ..protocol.hook_groups import GROUPS
from ..protocol.overlay import Overlay, known_overlays
from ..vllm_compat.names import vllm_version
from .census import Entry, Outcome
from .pages import with_section

_ALWAYS = ("hook_embed", "hook_resid_pre", "hook_resid_post", "unembed.hook_in")
_GROUPS = {"pos": ("hook_pos_embed",), **{name: group.hooks for name, group in GROUPS.items()}}


def hooks_of(overlay: Overlay) -> set[str]:
    """The hooks that this overlay can give, without their `blocks.N.`."""
    hooks = {*_ALWAYS, *(hook for group in _groups_of(overlay) for hook in _GROUPS[group])}
    if not any(path for role in ("mlp_gate_in", "mlp_gate") for path in overlay.block.get(role, ())):
        hooks.discard("mlp.hook_pre_linear")
    return hooks - overlay.absent.keys()


def renewed(page: str) -> str:
    overlays = known_overlays()
    lines = ["| Group | Hooks |", "|---|---|", f"| every family | {_quoted(_ALWAYS)} |"]
    lines += [f"| {group} | {_quoted(hooks)} |" for group, hooks in _GROUPS.items()]
    lines += ["", "| Overlay | `model_type` | Groups of hooks | Limits |", "|---|---|---|---|"]
    for overlay in overlays:
        when = "".join(f" with `{key}={value}`" for key, value in overlay.when.items())
        groups = ", ".join(group for group in _groups_of(overlay) if not group.endswith("_out"))
        lines.append(
            f"| `{overlay.name}` | {_quoted(tuple(overlay.model_types))}{when} | {groups} | {overlay.limits} |"
        )
    return with_section(page, "the overlays", "\n".join(lines))


def with_census(page: str, entries: list[Entry]) -> str:
    versions = f"vLLM {vllm_version} on the {device_type().replace('cuda', 'gpu').upper()}"
    lines = [f"With {versions}, and transformers {version('transformers')}. {census_summary(entries)}", ""]
    lines += ["| `model_type` | Result | Groups of hooks, or the cause |", "|---|---|---|"]
    for entry in entries:
        detail = html.escape(entry.detail, quote=False).replace("|", "&#124;").replace("[", "&#91;")
        lines.append(f"| `{entry.kind}` | {entry.outcome.value} | {detail} |")
    return with_section(page, "the census", "\n".join(lines))


def census_summary(entries: list[Entry]) -> str:
    counts = Counter(entry.outcome for entry in entries)
    n_runnable = len(entries) - counts[Outcome.UNRUNNABLE]
    return (
        f"Of {len(entries)} decoders, {n_runnable} run here. Of those, {counts[Outcome.RIGHT]} are right, "
        f"{counts[Outcome.NO_GRADIENTS]} are right and refuse gradients, {counts[Outcome.REFUSED]} are refused, and "
        f"{counts[Outcome.WRONG]} are wrong."
    )


def _groups_of(overlay: Overlay) -> list[str]:
    roles = {role for role, paths in (overlay.model | overlay.block).items() if any(paths)}
    conventions = overlay.conventions
    heads = "o" in roles and bool(roles & {"qkv", "q"})
    norms_first = conventions.residual != "post_ln"
    has = {
        "pos": "pos_embed" in roles,
        "attn_out": True,
        "mlp_out": True,
        "mid": conventions.residual != "parallel",
        "head_inputs": heads and norms_first and "ln1" in roles,
        "qkv": heads,
        "rot": heads and conventions.rotary,
        "pattern": "o" in roles,
        "z": "o" in roles,
        "mlp_in": norms_first and "ln2" in roles,
        "neurons": "mlp_out" in roles,
        "router": {"router", "experts"} <= roles,
        "per_layer": "per_layer_out" in roles,
    }
    return [group for group in _GROUPS if has.get(group, group in roles)]


def _quoted(names: tuple[str, ...]) -> str:
    return ", ".join(f"`{name}`" for name in names)


if __name__ == "__main__":
    file = Path(sys.argv[1])
    file.write_text(renewed(file.read_text(encoding="utf-8")), encoding="utf-8")
