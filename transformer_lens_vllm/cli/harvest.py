"""`tl-vllm harvest`."""

import argparse
from collections import Counter
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from importlib.util import find_spec
from itertools import islice
from math import prod
from pathlib import Path
from typing import TYPE_CHECKING

from .arguments import add_model_arguments, boot_options

if TYPE_CHECKING:
    from ..bridge import VLLMBridge
    from ..harvest.corpus.inputs import Texts
    from ..harvest.harvester import BridgeHarvester, Harvester

_READING = ("column", "format", "encoding", "subset", "split")
_PARALLEL_SIZES = ("tensor_parallel_size", "pipeline_parallel_size", "n_devices")


def register(commands: argparse._SubParsersAction) -> None:
    parser = commands.add_parser(
        "harvest",
        help="write a corpus' activations to disk",
        description="Write a corpus' activations to safetensors shards. The same command resumes a harvest.",
    )
    parser.set_defaults(run=_run)
    add_model_arguments(parser)
    add = parser.add_argument
    add("input", metavar="INPUT", nargs="+", help=".txt, .jsonl, .csv or .parquet files, a folder, or a dataset")
    add("out", metavar="OUT", type=Path, help="a new folder, or a harvest to resume")
    add("--hook", action="append", required=True, metavar="NAME", help="such as blocks.6.hook_resid_post; repeatable")
    add("--overlay", metavar="FILE", help="an overlay for a model that has none")
    add("--lora", metavar="ADAPTER", help="a LoRA adapter's folder or name")
    add("--compatibility-mode", action="store_true", help="use HookedTransformer's processed weights")
    add("--replicas", type=_count, metavar="N", help="run N engines, on this machine or its Ray cluster")
    add("--quiet", action="store_true", help="show no estimate and no progress bar")

    add = parser.add_argument_group("reading INPUT").add_argument
    add("--column", metavar="NAME", help="the column of prompts (default: text, in any letter case)")
    add("--format", choices=("text", "jsonl", "csv", "parquet", "dataset"), help="(default: by the file's suffix)")
    add("--encoding", metavar="NAME", help="such as cp1252 (default: by the byte-order mark, or UTF-8)")
    add("--subset", metavar="NAME", help="a dataset's configuration")
    add("--split", metavar="NAME", help="a dataset's split (default: train)")

    add = parser.add_argument_group("what to keep").add_argument
    add("--positions", metavar="SPAN", help="such as \"role('assistant') - special()\" (default: every token)")
    add("--missing", choices=("refuse", "skip"), default="refuse", help="for a row without them (default: refuse)")
    add("--pool", choices=("last", "mean", "max"), help="one vector for each prompt (default: one for each token)")
    add("--pack", type=_count, metavar="N", help="join the rows, and cut them into contexts of N tokens")
    add("--max-length", type=_count, metavar="N", help="the most tokens in a prompt (default: the context limit)")
    add("--too-long", choices=("refuse", "truncate", "split", "skip"), default="refuse", help="(default: refuse)")
    add("--prepend-bos", action=argparse.BooleanOptionalAction, help="(default: TransformerLens' rule for the model)")
    add("--batch-tokens", type=_count, metavar="N", help="the most tokens in a batch")
    add("--shard-tokens", type=_count, metavar="N", help="the most tokens in a shard")


def _count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from 1 up")
    return int(text)


def _run(arguments: argparse.Namespace) -> int:
    from ..harvest.corpus.inputs import Texts
    from ..harvest.corpus.rows import RowError

    texts = Texts(arguments.input, **{name: getattr(arguments, name) for name in _READING})
    try:
        _harvest(texts, arguments)
    except RowError as error:
        raise ValueError(f"{texts.place_of(error.row)} {error.problem}") from None
    return 0


def _harvest(texts: "Texts", arguments: argparse.Namespace) -> None:
    from ..harvest.corpus.rows import Blank, checked_kind
    from ..harvest.storage.manifest import check_folder

    # A mistake in the input should not have to wait for a model to load.
    if arguments.positions is not None:
        from ..spans.parsing import parse_where

        arguments.positions = parse_where(arguments.positions)
    rows = enumerate(islice(texts, None if texts.is_local else 1))
    kinds = Counter(row if row is Blank.ROW else checked_kind(number, row) for number, row in rows)
    n_blank = kinds.pop(Blank.ROW, 0)
    if texts.is_local and not kinds:
        raise ValueError(f"{', '.join(arguments.input)} holds no prompts.")
    folder = arguments.out.expanduser()
    check_folder(folder)

    from ..harvest.writer import write_harvest

    start = _replicas if arguments.replicas else _one_engine
    with start(arguments) as harvester:
        harvest = write_harvest(harvester, texts, folder, arguments.shard_tokens, not arguments.quiet)
    note = f" Rows without text: {n_blank:,}." if texts.is_local and n_blank else ""
    print(f"{arguments.out} holds {harvest.n_prompts:,} prompts and {harvest.n_tokens:,} tokens.{note}")


@contextmanager
def _one_engine(arguments: argparse.Namespace) -> Iterator["Harvester"]:
    with _boot(arguments) as bridge:
        yield _harvester(bridge, arguments)


def _replicas(arguments: argparse.Namespace) -> AbstractContextManager["Harvester"]:
    from .._utils.checks import check_int

    options = boot_options(arguments)
    if options.get("distributed_executor_backend") == "ray":
        raise ValueError("A replica stays on one machine. Leave out distributed_executor_backend, or --replicas.")
    if find_spec("ray") is None:
        raise ImportError('--replicas needs Ray: pip install "transformer-lens-vllm[ray]".')
    n_ranks = prod(check_int(name, options.get(name, 1), 1) for name in _PARALLEL_SIZES)

    from ..harvest.replicas import replicas

    # A replica has another working directory.
    for name in ("model", "overlay", "lora"):
        given = getattr(arguments, name)
        if given and Path(given).exists():
            setattr(arguments, name, str(Path(given).absolute()))
    return replicas(lambda: _harvester(_boot(arguments), arguments), arguments.replicas, n_ranks)


def _boot(arguments: argparse.Namespace) -> "VLLMBridge":
    from ..bridge import VLLMBridge

    options = boot_options(arguments)
    if arguments.lora:
        options.setdefault("enable_lora", True)
    return VLLMBridge.from_pretrained(arguments.model, overlay=arguments.overlay, **options)


def _harvester(bridge: "VLLMBridge", arguments: argparse.Namespace) -> "BridgeHarvester":
    from ..harvest.corpus.choice import TokenChoice
    from ..harvest.corpus.tokenization import Tokenization
    from ..harvest.harvester import BridgeHarvester
    from ..harvest.stream import ActivationStream
    from ..protocol.sites import FLAGS, split_site

    if arguments.compatibility_mode:
        bridge.enable_compatibility_mode()
    for flag in filter(None, (FLAGS.get(split_site(name)[1]) for name in arguments.hook)):
        getattr(bridge, f"set_{flag}")(True)
    context = bridge._context
    stream = ActivationStream(
        context, arguments.hook, None, arguments.pool, arguments.batch_tokens, "cpu", arguments.lora
    )
    cutting = (arguments.prepend_bos, arguments.max_length, arguments.too_long, arguments.pack)
    choice = TokenChoice.of(context, arguments.positions, arguments.missing)
    return BridgeHarvester(stream, Tokenization(context.text, *cutting, choice=choice))
