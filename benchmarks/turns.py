"""Contenders take turns call by call, so that a slow spell of the host slows them all."""

import random
import statistics
from collections.abc import Mapping

from .contenders import CONTENDERS
from .process import ContenderError, ContenderProcess, release_memory
from .rows import Row
from .timing import Figures, time_call

LEAST_CALLS = 3
MOST_CALLS = 25
LEAST_SECONDS = 1.0
# A peer that has been timed for this long needs no more calls.
PEER_SECONDS = 3.0


def take_turns(
    processes: Mapping[str, ContenderProcess], row: Row, brief: bool
) -> tuple[dict[str, Figures], dict[str, ContenderError]]:
    """The median figures of each contender that can do the row, and the errors of those that failed."""
    calls: dict[str, list[Figures]] = {name: [] for name in processes}
    errors = {}
    for turn in range(1 + MOST_CALLS):
        # No engine has seen these prompts, so no call gains from the prefix cache.
        seed = random.getrandbits(63)
        waiting = [name for name, own in calls.items() if not _is_enough(name, own[1:], brief)]
        for name in reversed(waiting) if turn % 2 else waiting:
            is_brief = brief or (turn == 0 and CONTENDERS[name].is_peer)
            try:
                figures = processes[name].call(time_call, row, seed, is_brief)
            except ContenderError as error:
                figures = None
                errors[name] = error
            if figures is None:
                del calls[name]
            else:
                calls[name].append(figures)
    for name in calls:
        processes[name].call(release_memory)
    return {name: _summary(name, own) for name, own in calls.items()}, errors


def _is_enough(name: str, timed: list[Figures], brief: bool) -> bool:
    seconds = sum(figures["seconds"] for figures in timed)
    if CONTENDERS[name].is_peer and seconds >= PEER_SECONDS:
        return True
    return len(timed) >= LEAST_CALLS and (brief or seconds >= LEAST_SECONDS)


def _summary(name: str, calls: list[Figures]) -> Figures:
    first, *timed = calls
    summary = {key: statistics.median(figures[key] for figures in timed) for key in timed[0]}
    if not CONTENDERS[name].is_peer:
        summary["first_seconds"] = first["seconds"]
    # No figure is good for more digits.
    return {key: float(f"{value:.4g}") for key, value in summary.items()} | {"calls": len(timed)}
