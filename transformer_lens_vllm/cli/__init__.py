"""The `tl-vllm` command. Each subcommand imports torch and vLLM only once it runs, so that `--help` is quick."""

import argparse
import sys
from collections.abc import Sequence

from .._utils.version import __version__
from . import census, check_overlay, harvest, hooks, new_overlay, serve


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="tl-vllm", description="TransformerLens' hooks on vLLM's engine.")
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for command in (hooks, new_overlay, check_overlay, census, harvest, serve):
        command.register(commands)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    arguments = make_parser().parse_args(argv)
    try:
        return arguments.run(arguments)
    except (ValueError, TypeError, OSError, ImportError, MemoryError, RuntimeError) as error:
        print(f"tl-vllm: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
