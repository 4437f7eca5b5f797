"""The work that is timed. Each row comes with the check that a contender really did it."""

from collections.abc import Callable
from typing import Any, Protocol

# Not timed. It raises if the work was not done, and may give further figures.
Check = Callable[[], dict[str, float] | None]
# Timed.
Work = Callable[[], Check]


class Row(Protocol):
    """One line of a table."""

    @property
    def title(self) -> str: ...

    def prepare(self, contender: Any, brief: bool) -> Work | None:
        """One call on fresh prompts, or None if the contender cannot do it. A brief one is a small job of its kind."""
