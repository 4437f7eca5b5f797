"""The subcommands for overlays."""

import argparse
from typing import Any

from ..arguments import add_model_arguments, boot_options


def register(commands: Any) -> None:
    hooks = commands.add_parser("hooks", help="list each hook with its module path and shape")
    add_model_arguments(hooks)
    hooks.add_argument("--overlay", metavar="FILE")
    hooks.set_defaults(run=_list_hooks)


def _list_hooks(arguments: argparse.Namespace) -> int:
    from ..bridge import VLLMBridge

    with VLLMBridge.from_pretrained(arguments.model, overlay=arguments.overlay, **boot_options(arguments)) as bridge:
        for hook in bridge.coverage:
            site = bridge.coverage.sites[hook]
            print(hook, site.path, site.shape)
    return 0
