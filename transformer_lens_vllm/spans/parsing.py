"""A span from its `repr`, which is how files, requests and the command line give one. Nothing in it is run."""

import ast
import operator
from collections.abc import Callable
from typing import Any

from . import between, images, role, special, text
from .kinds import Span, as_span

_LEAVES: dict[str, Callable[..., Span]] = {
    "role": role,
    "text": text,
    "between": between,
    "special": special,
    "images": images,
}
_OPERATORS = {ast.BitOr: operator.or_, ast.BitAnd: operator.and_, ast.Sub: operator.sub}
_MOST_CHARACTERS = 20_000
_MOST_NODES = 400


def parse_span(written: str) -> Span:
    try:
        if len(written) > _MOST_CHARACTERS:
            raise ValueError(f"it has over {_MOST_CHARACTERS:,} characters")
        tree = ast.parse(written.strip(), mode="eval").body
        if sum(1 for _ in ast.walk(tree)) > _MOST_NODES:
            raise ValueError("it has too many parts")
        return _span(tree)
    # Python's parser raises the last two for deep nesting.
    except (SyntaxError, TypeError, ValueError, RecursionError, MemoryError) as error:
        raise ValueError(
            f"{written[:80]!r} is not a span: {str(error).rstrip('.')}. Write one as in Python, with "
            f"{', '.join(_LEAVES)}, 'prompt' and 'generated', such as role('assistant') - between('<a>', '</a>')."
        ) from None


def parse_where(written: str) -> Span | str:
    """A string that stands for `positions`."""
    return written if written in ("prompt", "generated") else parse_span(written)


def written_span(span: Span) -> str:
    """As `parse_span` reads it."""
    if span.has_mask():
        raise TypeError("A boolean mask belongs to one batch, and cannot be kept. Give indices or a span.")
    written = repr(span)
    parse_span(written)
    return written


def _span(node: ast.expr) -> Span:
    match node:
        case ast.Call(ast.Name(name) | ast.Attribute(ast.Name("spans"), name), arguments, keywords) if name in _LEAVES:
            options = {str(each.arg): _literal(each.value) for each in keywords}
            return _LEAVES[name](*map(_literal, arguments), **options)
        case ast.BinOp(first, sign, second) if type(sign) in _OPERATORS:
            return _OPERATORS[type(sign)](_span(first), _span(second))
        case ast.UnaryOp(ast.Invert(), span):
            return ~_span(span)
        case ast.Subscript(span, ast.Slice(start, stop, step)):
            return _span(span)[_literal(start) : _literal(stop) : _literal(step)]
        case ast.Subscript(span, index):
            return _span(span)[_literal(index)]
        case ast.Constant(side):
            return as_span(side)
    raise ValueError(f"it holds {ast.unparse(node)[:40]}")


def _literal(node: ast.expr | None) -> Any:
    match node:
        case None:
            return None
        case ast.Constant() | ast.UnaryOp(ast.USub(), ast.Constant(int())):
            return ast.literal_eval(node)
    raise ValueError("its arguments must be strings and whole numbers")
