"""`tl-vllm check-overlay`."""

import argparse
import re
from contextlib import ExitStack
from tempfile import TemporaryDirectory

from .._utils.hints import aligned
from ..protocol.overlay import load_overlay
from .arguments import add_model_arguments, add_overlay_argument, checkpoint_of, token_only_options

_LAYER = re.compile(r"(?<=blocks\.)\d+")


def register(commands: argparse._SubParsersAction) -> None:
    parser = commands.add_parser("check-overlay", help="compare every hook and its gradient with Hugging Face")
    parser.set_defaults(run=_run)
    add_model_arguments(parser)
    add_overlay_argument(parser)
    parser.add_argument("--tiny", action="store_true", help="shrink the config and use random weights")


def _run(arguments: argparse.Namespace) -> int:
    # A mistake in the file shows before the slow imports.
    overlay = load_overlay(arguments.overlay) if arguments.overlay else None
    from ..authoring.check import compare, context_for
    from ..authoring.judge import boot_uncompared
    from ..authoring.tiny import hub_options, load_config, options_for_copy, save_tiny

    options = token_only_options(arguments)
    checkpoint = checkpoint_of(arguments.model)
    config = load_config(checkpoint, options)
    with ExitStack() as stack:
        if arguments.tiny:
            folder = stack.enter_context(TemporaryDirectory())
            options = options_for_copy(checkpoint, folder, options)
            checkpoint = save_tiny(config, folder, options.get("trust_remote_code", False))
            config = load_config(checkpoint, options)
        options.setdefault("max_model_len", context_for(config))
        bridge = stack.enter_context(boot_uncompared(checkpoint, overlay, **options))
        rows = compare(bridge, checkpoint, config=config, **hub_options(options))

    refused = [row for row in rows if row.refusal]
    rows = [row for row in rows if not row.refusal]
    # Of each hook's layers, the first that fails or else the one nearest to its limit.
    shown = {}
    for name in dict.fromkeys(_LAYER.sub("N", row.name) for row in rows):
        own = [row for row in rows if _LAYER.sub("N", row.name) == name]
        failing = [row for row in own if not row.passed]
        shown[name] = failing[0] if failing else max(own, key=lambda row: (row.error or 0) / row.limit)
    table = [("hook", "layer", "relative error", "limit", "")]
    for name, row in shown.items():
        layer = _LAYER.search(row.name)
        error = "not found in Hugging Face" if row.error is None else f"{row.error:.1e}"
        verdict = "ok" if row.passed else "MISMATCH"
        table.append((name, layer[0] if layer else "", error, f"{row.limit:.1e}", verdict))
    table += [(row.name, "", "", "", f"refused: {row.refusal}") for row in refused]
    n_passed = sum(row.passed for row in rows)
    print(
        f"{aligned(table)}\n\nOverlay {bridge.coverage.overlay!r}: {n_passed} of {len(rows)} values match Hugging Face."
    )
    return 0 if n_passed == len(rows) else 1
