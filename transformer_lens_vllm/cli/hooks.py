"""`tl-vllm hooks`."""

import argparse

from .._utils.hints import aligned
from ..protocol.sites import any_layer, has_key_axis, split_site
from .arguments import add_model_arguments, add_overlay_argument, token_only_options


def register(commands: argparse._SubParsersAction) -> None:
    parser = commands.add_parser("hooks", help="list each hook with its module path and shape")
    parser.set_defaults(run=_run)
    add_model_arguments(parser)
    add_overlay_argument(parser)


def _run(arguments: argparse.Namespace) -> int:
    from ..bridge import VLLMBridge

    with VLLMBridge.from_pretrained(
        arguments.model, overlay=arguments.overlay, **token_only_options(arguments)
    ) as bridge:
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
