"""The overlay that a boot works out, as a file."""

import json
from typing import Any

import msgspec

from ..engine.boot.comparison import verdict_on
from ..engine.boot.options import check_keywords
from ..protocol.overlay import Overlay


def inferred_overlay(checkpoint: str, options: dict[str, Any]) -> Overlay:
    """No weights are read."""
    check_keywords(options)
    verdict = verdict_on(checkpoint, options, overlay=None)
    if verdict.overlay is None:
        raise NotImplementedError(verdict.refusal or f"No overlay can be worked out, because {verdict.obstacle}.")
    limits = ", ".join(f"{key}={value!r}" for key, value in verdict.options.items())
    return msgspec.structs.replace(verdict.overlay, limits=limits and f"Boot it with {limits}.")


def overlay_text(overlay: Overlay) -> str:
    tables = {
        "model": overlay.model,
        "block": overlay.block,
        "conventions": overlay.conventions.without_defaults(),
        "absent": overlay.absent,
    }
    lines = [f"schema = {overlay.schema}", f"model_types = {json.dumps(overlay.model_types)}"]
    if overlay.limits:
        lines.append(f"limits = {json.dumps(overlay.limits)}")
    for name, table in tables.items():
        if table:
            lines += ["", f"[{name}]", *(f"{key} = {_value_text(value)}" for key, value in table.items())]
    return "\n".join(lines) + "\n"


def _value_text(value: Any) -> str:
    is_one_path = isinstance(value, list) and len(value) == 1
    return json.dumps(value[0] if is_one_path else value)
