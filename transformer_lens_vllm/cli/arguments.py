"""Command-line arguments that every subcommand which boots a model has."""

import argparse
import json
from typing import Any


def add_model_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a Hugging Face name, a TransformerLens short name or a folder")
    parser.add_argument("--dtype", help="float32 (the default), bfloat16 or float16")
    parser.add_argument(
        "--vllm",
        action="append",
        default=[],
        type=_option,
        metavar="KEY=VALUE",
        help="an option for vLLM, such as tensor_parallel_size=4; may be repeated",
    )


def add_overlay_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--overlay", metavar="FILE", help="use this overlay, and not the family's own or an inferred one"
    )


def token_only_options(arguments: argparse.Namespace) -> dict[str, Any]:
    """The overlay commands use token ids only, but the Transformers backend reads a multimodal wrapper's tokenizer."""
    from ..authoring.tiny import load_config

    options = boot_options(arguments)
    config = load_config(checkpoint_of(arguments.model), options)
    needs_tokenizer = options.get("model_impl") == "transformers" and config.get_text_config() is not config
    return {"skip_tokenizer_init": not needs_tokenizer, **options}


def checkpoint_of(model: str) -> str:
    from ..lens.config import official_name

    return official_name(model)


def boot_options(arguments: argparse.Namespace) -> dict[str, Any]:
    """Keywords for `VLLMBridge.from_pretrained`."""
    return {"dtype": arguments.dtype, **dict(arguments.vllm)}


def _option(text: str) -> tuple[str, Any]:
    key, equals, value = text.partition("=")
    if not equals:
        raise argparse.ArgumentTypeError(f"{text!r} is not of the form KEY=VALUE")
    try:
        return key.replace("-", "_"), json.loads(value.lower() if value in ("True", "False") else value)
    except json.JSONDecodeError:
        return key.replace("-", "_"), value
