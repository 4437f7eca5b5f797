"""A first overlay. Hugging Face's forward pass shows what each module does, and vLLM's tree has the paths."""

import json
from collections.abc import Iterable
from tempfile import TemporaryDirectory
from typing import Any

import torch
from torch import nn

from ..engine.boot import options as engine_options
from ..protocol.overlay import BLOCK_ROLES, SCHEMA_VERSION
from ..protocol.sites import EMBED, POS_EMBED
from ..vllm_compat.engine.core import Core, make_config
from ..vllm_compat.engine.isolation import Isolation, undisturbed_process
from ..vllm_compat.loading.skeleton import empty_model, role_by_class
from .reference import BlockReading, final_norm, hook_values, norm_kind
from .tiny import load_config, options_for_copy, random_model, shrink
from .trace import Trace, same, trace

_PROBE = torch.arange(8, 19)[None]
_UNKNOWN = "FILL IN"
# Where vLLM fuses the layers on the right, it is the role on the left that has a module.
_FUSED = {"qkv": ("q", "k", "v"), "mlp_gate_in": ("mlp_gate", "mlp_in")}


def draft_overlay(checkpoint: str, options: dict[str, Any]) -> str:
    """The text of an overlay. No weights are read."""
    config = shrink(load_config(checkpoint, options))
    settings = config.get_text_config()
    remote = options.get("trust_remote_code", False)
    reference = random_model(config, attn_implementation="eager", trust_remote_code=remote)
    seen = trace(reference, _PROBE)
    readings = [BlockReading(events) for events in seen.blocks]
    with TemporaryDirectory() as folder:
        reference.save_pretrained(folder)
        model = _vllm_model(folder, options_for_copy(checkpoint, folder, options))
    stacks = [
        (path, module)
        for path, module in model.named_modules()
        if isinstance(module, nn.ModuleList) and len(module) == settings.num_hidden_layers
    ]
    if not stacks:
        raise NotImplementedError(f"vLLM's {type(model).__name__} keeps its blocks in no one list.")
    stack_path, blocks = stacks[0]
    tables = {
        "model": {"blocks": stack_path, **_model_roles(model, stack_path, seen)},
        "block": _block_roles(blocks, seen, readings),
        "conventions": _conventions(seen, readings, settings.to_dict()),
    }
    lines = [f"schema = {SCHEMA_VERSION}", f"model_types = {json.dumps([settings.model_type])}"]
    for name, table in tables.items():
        lines += ["", f"[{name}]", *(f"{key} = {json.dumps(value)}" for key, value in table.items())]
    lines += ["", "# The modules of the first block:"]
    lines += [f"#   {path}: {type(module).__name__}" for path, module in blocks[0].named_modules() if path]
    return "\n".join(lines) + "\n"


def _vllm_model(checkpoint: str, given: dict[str, Any]) -> nn.Module:
    engine_options.check_keywords(given)
    if engine_options.executor(given) != "uni":
        raise ValueError("new-overlay loads no weights and needs one process. Leave out the options for parallelism.")
    isolation = Isolation()
    with undisturbed_process(*engine_options.boot_environment(given)), isolation.entered():
        config = make_config(engine_options.engine_options(checkpoint, given)[0], fit_context=False)
        isolation.join()
        try:
            return empty_model(config)
        finally:
            Core(config).shut_down(keep_default_group=isolation.depart())


def _model_roles(model: nn.Module, stack_path: str, seen: Trace) -> dict[str, str]:
    outside = {
        path: module
        for path, module in model.named_modules(remove_duplicate=False)
        if not path.startswith(f"{stack_path}.")
    }
    # The text model's own modules come first, in a wrapper that holds others of the same names.
    paths = sorted(outside, key=lambda path: _parent(path) != _parent(stack_path))
    tables = [event for event in seen.before if event.kind == "embedding"]
    projections = [event for event in seen.after if event.kind == "linear"]
    embedded = hook_values(seen)
    events = {
        "embed": tables[0],
        "embed_projection": next(
            (e for e in seen.before if e.kind == "linear" and same(e.outputs[0], embedded[EMBED])), None
        ),
        "pos_embed": tables[-1] if POS_EMBED in embedded else None,
        "ln_final": final_norm(seen),
        "unembed_projection": projections[0] if len(projections) > 1 else None,
        "unembed": projections[-1],
    }
    return {
        role: _by_last_name(event.path, paths)
        or _first(p for p in paths if role_by_class(outside[p]) == role)
        or _UNKNOWN
        for role, event in events.items()
        if event
    }


def _block_roles(blocks: nn.ModuleList, seen: Trace, readings: list[BlockReading]) -> dict[str, str | list[str]]:
    # Role -> Hugging Face's path inside a block, from whichever layers have that role.
    by_layer = [
        {role: event.path.removeprefix(f"{events[-1].path}.") for role, event in reading.roles.items()}
        for events, reading in zip(seen.blocks, readings, strict=True)
    ]
    theirs = {role: path for own in by_layer for role, path in own.items()}
    if readings[0].conventions.get("one_branch"):
        layers = [_place_branch(dict(block.named_modules()), own) for block, own in zip(blocks, by_layer, strict=True)]
    else:
        layers = [_place_roles(dict(block.named_modules()), theirs) for block in blocks]
    roles: dict[str, str | list[str]] = {}
    for role in BLOCK_ROLES:
        # The empty path, for layers that lack the role, must come last.
        paths = sorted({layer.get(role, "") for layer in layers}, reverse=True)
        is_fused = any(role in parts and any(whole in layer for layer in layers) for whole, parts in _FUSED.items())
        if any(paths):
            roles[role] = paths if len(paths) > 1 else paths[0]
        elif role == "attn" or (role in theirs and not is_fused):
            roles[role] = _UNKNOWN
    return roles


def _place_roles(modules: dict[str, nn.Module], theirs: dict[str, str]) -> dict[str, str]:
    """The paths in one of vLLM's blocks."""
    by_class = {role_by_class(module): path for path, module in reversed(modules.items())}
    experts = by_class.get("experts")
    found = {"experts": experts}
    for role, path in theirs.items():
        found[role] = path if path in modules else _by_last_name(path, modules)
    if experts and _parent(found.get("mlp_out")).startswith(f"{_parent(experts)}."):
        # Those are a shared expert's layers.
        found |= dict.fromkeys(("mlp_gate_in", "mlp_gate", "mlp_in", "mlp_out"))
    if not experts:
        found["router"] = None
    outputs = [path for path, module in modules.items() if role_by_class(module) == "output"]
    attn = _parent(found.get("o") or by_class.get("core") or _first(outputs)).partition(".")[0]
    mlp = _parent(found.get("mlp_out") or experts or found.get("mlp_in") or by_class.get("mlp_gate_in"))
    for role, parent in (("o", attn), ("mlp_out", mlp)):
        if role in theirs and not found.get(role) and ("core" in by_class if role == "o" else not experts):
            found[role] = _first(path for path in outputs if _parent(path) == parent)
    for whole, parent in (("qkv", attn), ("mlp_gate_in", mlp)):
        fused = (path for path, module in modules.items() if role_by_class(module) == whole and _parent(path) == parent)
        found[whole] = found.get(whole) or _first(fused)
    if "core" not in by_class:
        # vLLM may enter linear attention by another method than `forward`, so its last layer stands for it.
        attn = _first(path for path in outputs if _parent(path) == attn) or attn
    return {role: path for role, path in (found | {"attn": attn, "mlp": mlp}).items() if path}


def _place_branch(modules: dict[str, nn.Module], theirs: dict[str, str]) -> dict[str, str]:
    """The paths in a block that has a norm and one branch."""
    found = _place_roles(modules, theirs)
    branch = next(path for path in modules if path and "." not in path and path != found.get("ln1"))
    own = {role: path for role, path in found.items() if role in theirs or role in ("qkv", "experts")}
    return own | {"attn": branch, "mlp": branch}


def _conventions(seen: Trace, readings: list[BlockReading], settings: dict[str, Any]) -> dict[str, Any]:
    reading = next((reading for reading in readings if "o" in reading.roles), readings[0])
    conventions = {key: value for each in readings for key, value in each.conventions.items() if value}
    if norm := next((event for role, event in reading.roles.items() if role.startswith("ln")), final_norm(seen)):
        conventions = {"norm": norm_kind(norm), **conventions}
    if any(event.kind == "norm" and same(event.outputs[0], seen.blocks[0][-1].inputs[0]) for event in seen.before):
        conventions["embed_norm"] = True
    values = reading.values
    unscaled = values.get("ln1_post.hook_out", values.get("attn.o.hook_out"))
    if unscaled is not None and "hook_attn_out" in values and not same(unscaled, values["hook_attn_out"]):
        factor = float(values["hook_attn_out"].norm() / unscaled.norm())
        keys = (key for key, value in settings.items() if isinstance(value, float) and abs(value / factor - 1) < 1e-4)
        conventions["branch_scale"] = _first(keys) or _UNKNOWN
    terms = [values[f"hook_{name}"] for name in ("resid_mid", "mlp_out", "per_layer_out") if f"hook_{name}" in values]
    if "residual" not in conventions and terms and not same(sum(terms[1:], terms[0]), values["hook_resid_post"]):
        conventions["scales_stream"] = True
    return conventions


def _by_last_name(path: str, paths: Iterable[str]) -> str | None:
    return _first(other for other in paths if other.rpartition(".")[2] == path.rpartition(".")[2])


def _parent(path: str | None) -> str:
    return (path or "").rpartition(".")[0]


def _first(paths: Iterable[str]) -> str | None:
    return next(iter(paths), None)
