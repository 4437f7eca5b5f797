"""The `tl-vllm` command. Each subcommand imports torch and vLLM only once it runs, so that `--help` is quick."""

import argparse
import sys
from collections.abc import Sequence

from .authoring import commands as authoring
from .harvest import command as harvest
from .plan.version import __version__


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="tl-vllm", description="TransformerLens' hooks on vLLM's engine.")
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    authoring.register(commands)
    harvest.register(commands)
    arguments = parser.parse_args(argv)
    try:
        return arguments.run(arguments)
    except (ValueError, TypeError, OSError, ImportError, MemoryError, RuntimeError) as error:
        print(f"tl-vllm: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
