"""`tl-vllm census`."""

import argparse
import random
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from .._utils.checks import check_int
from .._utils.hints import nearest


def register(commands: argparse._SubParsersAction) -> None:
    parser = commands.add_parser("census", help="compare a tiny copy of every decoder with Hugging Face")
    parser.set_defaults(run=_run)
    parser.add_argument("types", metavar="MODEL_TYPE", nargs="*", help="only these, such as falcon; by default all")
    parser.add_argument("--sample", metavar="N", type=int, help="only so many of them, chosen at random")
    parser.add_argument("--seed", type=int, default=0, help="of that choice")
    parser.add_argument("--jobs", metavar="N", type=int, default=1, help="how many models to try at once")
    parser.add_argument("--page", metavar="FILE", type=Path, help="renew the census's table in this Markdown file")


def _run(arguments: argparse.Namespace) -> int:
    n_jobs = check_int("--jobs", arguments.jobs, 1)
    if arguments.page and (arguments.types or arguments.sample is not None):
        raise ValueError("--page writes the table of all decoders. Leave out --sample and the types.")
    from ..authoring.census import Outcome, survey
    from ..authoring.census_configs import census_types
    from ..authoring.table import census_summary, with_census

    if arguments.page:
        # A page with no place for the table shows before the long wait.
        with_census(arguments.page.read_text(encoding="utf-8"), [])
    known = census_types()
    kinds = arguments.types or known
    for kind in kinds:
        if kind not in known:
            raise ValueError(f"{kind!r} is no decoder that both transformers and vLLM know. {nearest(kind, known)}")
    if arguments.sample is not None:
        kinds = random.Random(arguments.seed).sample(kinds, check_int("--sample", arguments.sample, 1, len(kinds)))
    entries = []
    pool = ThreadPoolExecutor(n_jobs)
    try:
        for entry in pool.map(survey, kinds):
            print(f"{entry.kind}: {entry.outcome.value} ({entry.detail})", flush=True)
            entries.append(entry)
    finally:
        pool.shutdown(cancel_futures=True)
    print(census_summary(entries))
    if arguments.page:
        arguments.page.write_text(with_census(arguments.page.read_text(encoding="utf-8"), entries), encoding="utf-8")
    return int(any(entry.outcome is Outcome.WRONG for entry in entries))
