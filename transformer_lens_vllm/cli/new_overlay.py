"""`tl-vllm new-overlay`."""

import argparse
import sys
from pathlib import Path

from .arguments import add_model_arguments, checkpoint_of, token_only_options


def register(commands: argparse._SubParsersAction) -> None:
    parser = commands.add_parser("new-overlay", help="draft an overlay from the model's module tree")
    parser.set_defaults(run=_run)
    add_model_arguments(parser)
    parser.add_argument(
        "--output", "-o", metavar="FILE", type=Path, help="write the draft here and not to the terminal"
    )


def _run(arguments: argparse.Namespace) -> int:
    if arguments.output and arguments.output.exists():
        raise FileExistsError(f"{arguments.output} exists. Remove it, or name another file.")
    checkpoint = checkpoint_of(arguments.model)
    from ..authoring.draft import draft_overlay

    text = draft_overlay(checkpoint, token_only_options(arguments))
    if arguments.output:
        arguments.output.write_text(text, encoding="utf-8")
    else:
        print(text, end="")
    print(
        f"Next: tl-vllm check-overlay {arguments.model} --overlay {arguments.output or 'FILE'} --tiny", file=sys.stderr
    )
    return 0
