"""A span is a tree. Its leaves ask a prompt where something is, and its other nodes combine their answers."""

from collections.abc import Iterator
from dataclasses import dataclass, fields
from typing import Any, Protocol, TypeVar

import numpy as np

from .._utils.checks import check_int

# Whether a token is in a span. It is MAYBE if that depends on tokens that are yet to be generated.
NO, MAYBE, YES = range(3)
# One of those for each position.
Flags = np.ndarray
_T = TypeVar("_T")


class PromptView(Protocol):
    """One prompt and any reply, as a span sees them."""

    n_prompt: int
    # With the reply's tokens that exist, and with all that may come.
    n_known: int
    n_total: int
    # Whether it matters that the reply may end at any token, which then is no part of its message.
    minds_stop_token: bool

    def find(self, string: str, start: int) -> int:
        """As `str.find` in their text. A match lies in the prompt or in the reply."""
        ...

    def tokens_in(self, start: int, stop: int | None) -> slice:
        """Those that overlap these characters."""
        ...

    def turns_of(self, role: str) -> list[int]: ...

    def tokens_of(self, turn: int) -> slice: ...

    def special_tokens(self) -> np.ndarray:
        """A flag for each token that exists."""
        ...

    def image_tokens(self) -> np.ndarray:
        """A flag for each token of the prompt."""
        ...

    def own_part(self, mask: np.ndarray) -> np.ndarray:
        """The prompt's, of a `[batch, pos]` mask."""
        ...


class Span:
    """Some tokens of each prompt. `spans.role` and its like make one.

    `a | b` has the tokens of either, `a & b` those of both, `a - b` those of `a` alone, and `~a` all others. One side
    may be "prompt", "generated" or a boolean mask `[batch, pos]`. `a[-1]` and `a[:5]` count among the span's tokens.

    Examples:
        >>> (spans.text("Paris") | spans.text("Rome"))[0] & "prompt"
        (text('Paris') | text('Rome'))[0] & 'prompt'
    """

    # Else NumPy would combine each entry of a mask with the span.
    __array_ufunc__ = None
    # Else `[]` would make it a sequence without end.
    __iter__ = None

    def __or__(self, other: Any) -> "Span":
        return Either(self, as_span(other))

    def __ror__(self, other: Any) -> "Span":
        return Either(as_span(other), self)

    def __and__(self, other: Any) -> "Span":
        return Both(self, as_span(other))

    def __rand__(self, other: Any) -> "Span":
        return Both(as_span(other), self)

    def __sub__(self, other: Any) -> "Span":
        return self & ~as_span(other)

    def __rsub__(self, other: Any) -> "Span":
        return as_span(other) & ~self

    def __invert__(self) -> "Span":
        return Others(self)

    def __bool__(self) -> bool:
        raise TypeError("Combine spans with |, & and ~, and not with `or`, `and` and `not`.")

    def __getitem__(self, index: int | slice) -> "Span":
        if not isinstance(index, slice):
            first = check_int("a span's index", index)
            return Part(self, first, first + 1 or None, None)
        parts = (index.start, index.stop, index.step)
        start, stop, step = (None if part is None else check_int("a span's index", part) for part in parts)
        if step is not None and step < 1:
            raise ValueError(f"A span takes slices that run forwards, not {index!r}.")
        return Part(self, start, stop, step)

    def flags(self, prompt: PromptView) -> Flags:
        raise NotImplementedError

    def has_mask(self) -> bool:
        """Whether it belongs to one batch."""
        members = (getattr(self, field.name) for field in fields(self))  # type: ignore[arg-type]
        return any(member.has_mask() for member in members if isinstance(member, Span))

    def as_operand(self) -> str:
        """Its `repr`, fit to stand beside an operator."""
        return repr(self)


@dataclass(frozen=True, repr=False)
class Role(Span):
    """See `spans.role`."""

    name: str
    turn: int | None

    def __repr__(self) -> str:
        return _call("role", self.name, turn=self.turn)

    def flags(self, prompt: PromptView) -> Flags:
        flags = _none(prompt)
        for turn in _nth(prompt.turns_of(self.name), self.turn):
            flags[prompt.tokens_of(turn)] = YES
        return flags


class _Found(Span):
    """Stretches of text, or one of them."""

    occurrence: int | None

    def stretches(self, prompt: PromptView) -> Iterator[tuple[int, int | None]]:
        """In characters. The last may have no end."""
        raise NotImplementedError

    def flags(self, prompt: PromptView) -> Flags:
        flags = _none(prompt)
        found = list(self.stretches(prompt))
        chosen = _nth(found, self.occurrence)
        if prompt.n_known < prompt.n_total and self.occurrence is not None and self.occurrence < 0:
            # The reply may bring more, so any later one may turn out to be meant.
            for start, stop in found[self.occurrence :]:
                flags[prompt.tokens_in(start, stop)] = MAYBE
            flags[prompt.n_known :] = MAYBE
            return flags
        for start, stop in chosen:
            flags[prompt.tokens_in(start, stop)] = YES
        if self.occurrence is None or not chosen or chosen[0][1] is None:
            flags[prompt.n_known :] = MAYBE
        return flags


@dataclass(frozen=True, repr=False)
class Text(_Found):
    """See `spans.text`."""

    string: str
    occurrence: int | None

    def __repr__(self) -> str:
        return _call("text", self.string, occurrence=self.occurrence)

    def stretches(self, prompt: PromptView) -> Iterator[tuple[int, int | None]]:
        start = prompt.find(self.string, 0)
        while start >= 0:
            stop = start + len(self.string)
            yield start, stop
            start = prompt.find(self.string, stop)


@dataclass(frozen=True, repr=False)
class Between(_Found):
    """See `spans.between`."""

    start: str
    end: str
    occurrence: int | None

    def __repr__(self) -> str:
        return _call("between", self.start, self.end, occurrence=self.occurrence)

    def stretches(self, prompt: PromptView) -> Iterator[tuple[int, int | None]]:
        start = prompt.find(self.start, 0)
        while start >= 0:
            end = prompt.find(self.end, start + len(self.start))
            if end < 0:
                yield start, None
                return
            stop = end + len(self.end)
            yield start, stop
            start = prompt.find(self.start, stop)


@dataclass(frozen=True, repr=False)
class Special(Span):
    """See `spans.special`."""

    def __repr__(self) -> str:
        return "special()"

    def flags(self, prompt: PromptView) -> Flags:
        flags = _none(prompt)
        flags[: prompt.n_known] = YES * prompt.special_tokens()
        flags[prompt.n_known :] = MAYBE
        return flags


@dataclass(frozen=True, repr=False)
class Images(Span):
    """See `spans.images`."""

    def __repr__(self) -> str:
        return "images()"

    def flags(self, prompt: PromptView) -> Flags:
        flags = _none(prompt)
        flags[: prompt.n_prompt] = YES * prompt.image_tokens()
        return flags


@dataclass(frozen=True, repr=False)
class Side(Span):
    """The prompt, or what is generated."""

    name: str

    def __repr__(self) -> str:
        return repr(self.name)

    def flags(self, prompt: PromptView) -> Flags:
        flags = _none(prompt)
        flags[slice(prompt.n_prompt) if self.name == "prompt" else slice(prompt.n_prompt, None)] = YES
        return flags


@dataclass(frozen=True, repr=False, eq=False)
class Mask(Span):
    """The tokens at which a `[batch, pos]` mask is True."""

    mask: np.ndarray

    def __repr__(self) -> str:
        return f"<mask of shape {self.mask.shape}>"

    def flags(self, prompt: PromptView) -> Flags:
        flags = _none(prompt)
        own = prompt.own_part(self.mask)
        flags[: len(own)] = YES * own
        return flags

    def has_mask(self) -> bool:
        return True


@dataclass(frozen=True, repr=False)
class Either(Span):
    """`a | b`."""

    first: Span
    second: Span

    def __repr__(self) -> str:
        first = repr(self.first) if isinstance(self.first, Either) else self.first.as_operand()
        return f"{first} | {self.second.as_operand()}"

    def flags(self, prompt: PromptView) -> Flags:
        return np.maximum(self.first.flags(prompt), self.second.flags(prompt))

    def as_operand(self) -> str:
        return f"({self!r})"


@dataclass(frozen=True, repr=False)
class Both(Span):
    """`a & b`."""

    first: Span
    second: Span

    def __repr__(self) -> str:
        first = repr(self.first) if isinstance(self.first, Both) else self.first.as_operand()
        return f"{first} & {self.second.as_operand()}"

    def flags(self, prompt: PromptView) -> Flags:
        return np.minimum(self.first.flags(prompt), self.second.flags(prompt))

    def as_operand(self) -> str:
        return f"({self!r})"


@dataclass(frozen=True, repr=False)
class Others(Span):
    """`~a`."""

    span: Span

    def __repr__(self) -> str:
        return f"~{self.span.as_operand()}"

    def flags(self, prompt: PromptView) -> Flags:
        flags = YES - self.span.flags(prompt)
        if prompt.minds_stop_token:
            flags[prompt.n_known :] = np.maximum(flags[prompt.n_known :], MAYBE)
        return flags


@dataclass(frozen=True, repr=False)
class Part(Span):
    """`a[start:stop:step]`."""

    span: Span
    start: int | None
    stop: int | None
    step: int | None

    def __repr__(self) -> str:
        whole = f"({self.span!r})" if isinstance(self.span, Others) else self.span.as_operand()
        if self.start is not None and (self.stop, self.step) == (self.start + 1 or None, None):
            return f"{whole}[{self.start}]"
        bounds = ":".join("" if each is None else str(each) for each in (self.start, self.stop, self.step))
        return f"{whole}[{bounds.removesuffix(':')}]"

    def flags(self, prompt: PromptView) -> Flags:
        whole = self.span.flags(prompt)
        members = np.flatnonzero(whole)
        counts_from_end = min(self.start or 0, self.stop or 0) < 0
        if counts_from_end and whole[prompt.n_known :].any():
            # Nobody knows yet where the reply ends.
            return np.minimum(whole, MAYBE)
        unsure = np.flatnonzero(whole[members] == MAYBE)
        # How many members are known to have their place among them all.
        n_counted = len(members)
        if len(unsure):
            n_counted = 0 if counts_from_end else unsure[0]
        flags = _none(prompt)
        flags[members[:n_counted][self.start : self.stop : self.step]] = YES
        if counts_from_end or self.stop is None or self.stop > n_counted:
            flags[members[n_counted:]] = MAYBE
        return flags


def is_mask(given: Any) -> bool:
    return getattr(given, "ndim", None) == 2 and "bool" in str(given.dtype)


def as_span(given: Any) -> Span:
    if isinstance(given, Span):
        return given
    if is_mask(given):
        return Mask(np.asarray(given.cpu() if hasattr(given, "cpu") else given).copy())
    if isinstance(given, str) and given in ("prompt", "generated"):
        return Side(given)
    raise TypeError(f"Expected a span, 'prompt', 'generated' or a boolean mask [batch, pos], not {given!r}.")


def _none(prompt: PromptView) -> Flags:
    return np.zeros(prompt.n_total, dtype=np.int8)


def _nth(items: list[_T], index: int | None) -> list[_T]:
    """All of them, or the one with this index if there is one."""
    if index is None:
        return items
    return [items[index]] if -len(items) <= index < len(items) else []


def _call(function: str, *arguments: str, **options: int | None) -> str:
    given = [f"{name}={value}" for name, value in options.items() if value is not None]
    return f"{function}({', '.join([*map(repr, arguments), *given])})"
