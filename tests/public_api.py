"""The public signatures as text. `python -m tests.public_api > tests/fixtures/public_api.txt` renews the snapshot."""

import argparse
import contextlib
import inspect
import re
from importlib import import_module

import transformer_lens_vllm
from transformer_lens_vllm.cli import main


def _parameters(function):
    """Without annotations, which may be made more exact, and without private parameters."""
    signature = inspect.signature(function)
    kept = [each.replace(annotation=each.empty) for name, each in signature.parameters.items() if name[0] != "_"]
    return signature.replace(parameters=kept, return_annotation=signature.empty)


def _describe(path, value):
    if not inspect.isclass(value):
        yield f"{path}{_parameters(value)}" if callable(value) else path
        return
    # A bridge is made by `from_pretrained`.
    yield path if hasattr(value, "from_pretrained") else f"{path}{_parameters(value)}"
    for name, member in inspect.getmembers(value):
        if name[0] != "_" or (
            name in ("__call__", "__getitem__", "__len__", "__iter__") and inspect.isfunction(member)
        ):
            yield f"{path}.{name}{_parameters(member) if inspect.isroutine(member) else ''}"


def _flags():
    parsers, parse = [], argparse.ArgumentParser.parse_args
    argparse.ArgumentParser.parse_args = lambda parser, argv: parsers.append(parser) or parser.exit()
    try:
        with contextlib.suppress(SystemExit):
            main([])
    finally:
        argparse.ArgumentParser.parse_args = parse
    for command, parser in parsers[0]._subparsers._group_actions[0].choices.items():
        for action in parser._actions:
            yield f"tl-vllm {command} {'/'.join(action.option_strings) or action.dest} default={action.default}"


def public_api():
    lines = [*_describe("VLLMBridge", transformer_lens_vllm.VLLMBridge), *_flags()]
    for name in ("edits", "harvest", "patching", "readouts", "spans"):
        module = import_module(f"transformer_lens_vllm.{name}")
        lines += [line for each in module.__all__ for line in _describe(f"{name}.{each}", getattr(module, each))]
    # A function that is a default shows its address.
    return sorted(re.sub(r" at 0x[0-9a-f]+", "", line) for line in lines)


if __name__ == "__main__":
    print("\n".join(public_api()))
