"""The subcommands for overlays. Each imports torch and vLLM only once it runs."""

import argparse
import sys
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from ..arguments import add_model_arguments, boot_options
from ..plan.messages import aligned
from ..plan.overlay import load_overlay
from ..plan.sites import any_layer, has_key_axis, split_site


def register(commands: Any) -> None:
    hooks = commands.add_parser("hooks", help="list each hook with its module path and shape")
    new = commands.add_parser("new-overlay", help="draft an overlay from the model's module tree")
    check = commands.add_parser("check-overlay", help="compare every hook with Hugging Face")
    for parser, run in ((hooks, _list_hooks), (new, _draft_overlay), (check, _check_overlay)):
        add_model_arguments(parser)
        parser.set_defaults(run=run)
    for parser in (hooks, check):
        parser.add_argument("--overlay", metavar="FILE", help="use this overlay and not the one that fits best")
    check.add_argument("--tiny", action="store_true", help="shrink the config and use random weights")
    new.add_argument("--output", "-o", metavar="FILE", type=Path, help="write the draft here and not to the terminal")


def _list_hooks(arguments: argparse.Namespace) -> int:
    from ..bridge import VLLMBridge

    with VLLMBridge.from_pretrained(arguments.model, overlay=arguments.overlay, **_options(arguments)) as bridge:
        coverage = bridge.coverage
    rows = [("hook", "module", "shape", "")]
    for hook in coverage:
        site = coverage.sites[hook]
        axes = ("batch", *site.shape, "pos", "pos") if has_key_axis(hook) else ("batch", "pos", *site.shape)
        rows.append((hook, site.path, f"[{', '.join(map(str, axes))}]", "" if site.writable else "read-only"))
    print(f"Overlay: {coverage.overlay}\n\n{aligned(rows)}\n\nAbsent:")
    layers: dict[tuple[str, str], list[int | None]] = {}
    for hook, reason in coverage.absent.items():
        layers.setdefault((any_layer(hook), reason), []).append(split_site(hook)[0])
    for (hook, reason), numbers in layers.items():
        some = "" if None in numbers or len(numbers) == bridge.cfg.n_layers else f" for N in {numbers}"
        print(f"{hook}{some}: {reason}")
    return 0


def _draft_overlay(arguments: argparse.Namespace) -> int:
    if arguments.output and arguments.output.exists():
        raise FileExistsError(f"{arguments.output} exists. Remove it, or name another file.")
    # This imports the bridge, which imports vLLM with the care that it needs.
    checkpoint = _checkpoint(arguments.model)
    from .draft import draft_overlay

    text = draft_overlay(checkpoint, _options(arguments))
    if arguments.output:
        arguments.output.write_text(text, encoding="utf-8")
    else:
        print(text, end="")
    print(
        f"Next: tl-vllm check-overlay {arguments.model} --overlay {arguments.output or 'FILE'} --tiny", file=sys.stderr
    )
    return 0


def _check_overlay(arguments: argparse.Namespace) -> int:
    if arguments.overlay:
        # A mistake in the file shows before the slow imports.
        load_overlay(arguments.overlay)
    from ..bridge import VLLMBridge
    from .check import CONTEXT, compare
    from .tiny import hub_options, load_config, options_for_copy, save_tiny

    options, checkpoint = _options(arguments), _checkpoint(arguments.model)
    config = load_config(checkpoint, options)
    with ExitStack() as stack:
        if arguments.tiny:
            folder = stack.enter_context(TemporaryDirectory())
            options = options_for_copy(checkpoint, folder, options)
            checkpoint = save_tiny(config, folder, options.get("trust_remote_code", False))
            config = load_config(checkpoint, options)
        options.setdefault("max_model_len", min(CONTEXT, getattr(config, "max_position_embeddings", CONTEXT)))
        bridge = stack.enter_context(VLLMBridge.from_pretrained(checkpoint, overlay=arguments.overlay, **options))
        rows = compare(bridge, checkpoint, config=config, **hub_options(options))

    # Of each hook's layers, the first that fails or else the one nearest to its limit.
    shown = {}
    for name in dict.fromkeys(any_layer(row.name) for row in rows):
        own = [row for row in rows if any_layer(row.name) == name]
        failing = [row for row in own if not row.passed]
        shown[name] = failing[0] if failing else max(own, key=lambda row: (row.error or 0) / row.limit)
    table = [("hook", "layer", "relative error", "limit", "")]
    for name, row in shown.items():
        layer, error = split_site(row.name)[0], "not found in Hugging Face" if row.error is None else f"{row.error:.1e}"
        verdict = "ok" if row.passed else "MISMATCH"
        table.append((name, "" if layer is None else str(layer), error, f"{row.limit:.1e}", verdict))
    n_passed = sum(row.passed for row in rows)
    print(
        f"{aligned(table)}\n\nOverlay {bridge.coverage.overlay!r}: {n_passed} of {len(rows)} values match Hugging Face."
    )
    return 0 if n_passed == len(rows) else 1


def _options(arguments: argparse.Namespace) -> dict[str, Any]:
    """These commands use token ids only, but the Transformers backend reads a multimodal wrapper's tokenizer."""
    from .tiny import load_config

    options = boot_options(arguments)
    config = load_config(_checkpoint(arguments.model), options)
    needs_tokenizer = options.get("model_impl") == "transformers" and config.get_text_config() is not config
    return {"skip_tokenizer_init": not needs_tokenizer, **options}


def _checkpoint(model: str) -> str:
    from ..bridge import official_name

    return official_name(model)
