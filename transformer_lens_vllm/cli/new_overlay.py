"""`tl-vllm new-overlay`."""

import argparse
import sys
from pathlib import Path

from .arguments import add_model_arguments, boot_options, checkpoint_of


def register(commands: argparse._SubParsersAction) -> None:
    parser = commands.add_parser("new-overlay", help="write down the overlay that a boot works out")
    parser.set_defaults(run=_run)
    add_model_arguments(parser)
    parser.add_argument("--output", "-o", metavar="FILE", type=Path, help="write it here and not to the terminal")


def _run(arguments: argparse.Namespace) -> int:
    if arguments.output and arguments.output.exists():
        raise FileExistsError(f"{arguments.output} exists. Remove it, or name another file.")
    checkpoint = checkpoint_of(arguments.model)
    from ..authoring.writing import inferred_overlay, overlay_text

    text = overlay_text(inferred_overlay(checkpoint, boot_options(arguments)))
    if arguments.output:
        arguments.output.write_text(text, encoding="utf-8")
    else:
        print(text, end="")
    print(
        f"Next: tl-vllm check-overlay {arguments.model} --overlay {arguments.output or 'FILE'} --tiny", file=sys.stderr
    )
    return 0
