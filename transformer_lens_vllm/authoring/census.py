"""The census: a tiny random copy of every decoder, booted as a user would and held against Hugging Face."""

import multiprocessing
import os
import re
import textwrap
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum
from multiprocessing.connection import Connection
from tempfile import TemporaryDirectory, gettempdir
from typing import Any

from ..bridge import VLLMBridge
from ..engine.backend import LocalBackend
from ..engine.boot import options
from ..engine.boot.comparison import keep, planned
from ..engine.boot.config_keys import is_audited
from ..engine.errors import summary
from ..protocol.hook_groups import GROUPS, group_of
from ..protocol.overlay import overlay_for
from ..protocol.sites import EMBED
from ..vllm_compat.engine.stock import MODULES_OF_A_BOOT, generate_with_stock
from .census_configs import census_config
from .check import GRADIENT, compare, context_for
from .judge import judge
from .tiny import load_config, random_model, shrink

# Not the seed of a boot's own comparison, so that the weights and the prompt are others.
_SEED = 1
_SECONDS = 900
_SECONDS_TO_END = 5
_LONGEST_CAUSE = 200


class Outcome(Enum):
    """What became of one decoder, in the table's words."""

    RIGHT = "right"
    NO_GRADIENTS = "right, with no gradients"
    WRONG = "wrong"
    REFUSED = "refused"
    UNRUNNABLE = "stock vLLM cannot run it here"


@dataclass
class Entry:
    """One line of the census."""

    kind: str
    outcome: Outcome
    # The groups of hooks that it has, or else the cause.
    detail: str


def survey(kind: str) -> Entry:
    """Each step has a process of its own, so that a crash ends nothing else."""
    with TemporaryDirectory() as folder:
        failure = _isolated(_save, kind, folder)
        if failure:
            return Entry(kind, Outcome.REFUSED, f"no tiny copy could be made: {failure}")
        if not is_audited(kind):
            _isolated(_compare_beforehand, folder)
        result = _isolated(_boot_and_compare, kind, folder)
        if isinstance(result, Entry):
            return result
        outcome = Outcome.UNRUNNABLE if _isolated(_run_stock, folder) else Outcome.REFUSED
    return Entry(kind, outcome, _cause(result))


def _cause(message: str) -> str:
    """Without what every refusal says, and without temporary paths."""
    cause = message.rpartition("cannot be served. ")[2].rpartition("because ")[2]
    return textwrap.shorten(re.sub(rf"{gettempdir()}\S*\w", "the copy", cause), _LONGEST_CAUSE)


def _save(kind: str, folder: str) -> None:
    random_model(shrink(census_config(kind)), seed=_SEED).save_pretrained(folder)


def _compare_beforehand(folder: str) -> None:
    """The boot would do just this, in a process that would first have to import everything."""
    config = load_config(folder, {})
    comparison, file = planned(folder, {}, overlay_for([config.model_type], config))
    keep(judge(comparison), file)


def _boot_and_compare(kind: str, folder: str) -> Entry:
    config = load_config(folder, {})
    with VLLMBridge.from_pretrained(folder, skip_tokenizer_init=True, n_ctx=context_for(config)) as bridge:
        present = set(map(group_of, bridge.coverage))
        rows = compare(bridge, folder, seed=_SEED, config=config)
    groups = ", ".join(group for group in GROUPS if group in present) or "the stream alone"
    gradient = GRADIENT + EMBED
    judged = [row for row in rows if row.name == gradient or not (group_of(row.hook) or row.name.startswith(GRADIENT))]
    for row in judged:
        if not row.passed:
            return Entry(kind, Outcome.WRONG, f"{row.name}: relative error {row.error}")
        if row.refusal:
            return Entry(kind, Outcome.NO_GRADIENTS, f"{groups}. {textwrap.shorten(row.refusal, _LONGEST_CAUSE)}")
    return Entry(kind, Outcome.RIGHT, groups)


def _run_stock(folder: str) -> None:
    defaults, fixed = options.boot_environment({})
    os.environ.update(defaults | fixed)
    generate_with_stock(folder, context_for(load_config(folder, {})))


def _isolated(function: Callable[..., Any], *args: Any) -> Any:
    """Its result, or the text of its failure."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([__name__, LocalBackend.__module__, *MODULES_OF_A_BOOT])
    receiver, sender = context.Pipe(duplex=False)
    process = context.Process(target=_answer, args=(sender, function, *args))
    process.start()
    sender.close()
    try:
        return receiver.recv() if receiver.poll(_SECONDS) else f"it took over {_SECONDS} seconds"
    except EOFError:
        return "its process crashed"
    finally:
        process.join(_SECONDS_TO_END)
        process.kill()
        process.join()


def _answer(sender: Connection, function: Callable[..., Any], *args: Any) -> None:
    warnings.simplefilter("ignore")
    with open(os.devnull, "w") as nowhere:
        for stream in (1, 2):
            os.dup2(nowhere.fileno(), stream)
    try:
        sender.send(function(*args))
    except Exception as error:
        sender.send(summary(error).removeprefix("NotImplementedError: "))
