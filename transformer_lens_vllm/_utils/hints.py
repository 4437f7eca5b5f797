"""Pieces of messages that several layers share."""

from collections.abc import Iterable, Sequence
from difflib import get_close_matches


def nearest(word: str, choices: Iterable[str], count: int = 3) -> str:
    """A sentence that names the choices most like `word`."""
    matches = get_close_matches(word, list(choices), n=count, cutoff=0.0)
    return f"Nearest: {', '.join(map(repr, matches))}."


def readable_bytes(size: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB"):
        if size < 1024:
            return f"{size:.1f} {unit}"
        size /= 1024
    return f"{size:.1f} TiB"


def aligned(rows: Sequence[Sequence[str]]) -> str:
    """A table in plain text."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
