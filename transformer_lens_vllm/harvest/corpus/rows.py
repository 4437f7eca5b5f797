"""The rows of an input: what may be one, and taking them from a table."""

import json
from collections.abc import Iterable, Iterator, Mapping, Sized
from enum import Enum
from typing import Any, Literal

from ..._utils.checks import surrogate_problem


class Blank(Enum):
    """A row of a table that has no text. It makes no prompt, and the rows after it keep their numbers."""

    ROW = "blank"


class RowError(ValueError):
    """What is wrong with one row of an input."""

    def __init__(self, row: int, problem: str) -> None:
        super().__init__(row, problem)
        self.row = row
        self.problem = problem

    def __str__(self) -> str:
        return f"Row {self.row} (counting from 0) {self.problem}"


def find_column(
    names: Iterable[Any], column: str, where: str, remedy: str = "Choose one with `column` (--column)."
) -> str:
    """The name that is `column`: exactly, or else in any letter case."""
    names = list(names)
    found = [name for name in names if name == column] or [name for name in names if same_name(str(name), column)]
    if not found:
        raise ValueError(f"{where} has no column {column!r}, only {names}. {remedy}")
    if len(found) > 1:
        raise ValueError(f"{where} has several columns named {column!r}: {found}. Rename one, or name it exactly.")
    return found[0]


def same_name(name: str, column: str) -> bool:
    return name.strip().casefold() == column.strip().casefold()


def row_of(cell: Any) -> Any:
    is_empty = not cell.strip() if isinstance(cell, str) else cell is None or (isinstance(cell, list) and not cell)
    return Blank.ROW if is_empty else cell


def is_table(texts: Any) -> bool:
    return hasattr(texts, "column_names") or hasattr(texts, "columns")


def rows_of(texts: Any) -> Iterable[Any]:
    """A table's text column, because iterating the table itself gives its records or the names of its columns."""
    if not is_table(texts):
        return texts
    return _SizedColumn(texts) if isinstance(texts, Sized) else _Column(texts)


class _Column:
    """Of a DataFrame, an Arrow table or a Hugging Face dataset."""

    def __init__(self, table: Any) -> None:
        self._table = table.with_format(None) if hasattr(table, "with_format") else table
        # A streamed dataset may not know its columns.
        names = (table.column_names or next(iter(table), ())) if hasattr(table, "column_names") else table.columns
        self._name = find_column(names, "text", f"This {type(table).__name__}", "Pass one column, as table[name].")

    def __iter__(self) -> Iterator[Any]:
        cells = self._table[self._name]
        if hasattr(cells, "notna"):
            cells = (cell if filled else None for cell, filled in zip(cells, cells.notna(), strict=True))
        for cell in cells:
            if hasattr(cell, "as_py"):
                cell = cell.as_py()
            elif hasattr(cell, "tolist"):
                cell = cell.tolist()
            yield row_of(cell)


class _SizedColumn(_Column):
    """A column of a table that knows its length."""

    def __len__(self) -> int:
        return len(self._table)


def checked_kind(number: int, row: Any) -> Literal["text", "chat", "ids"]:
    """What a row is, after the checks that need no model."""
    if isinstance(row, str):
        _check_characters(number, row)
        return "text"
    if not (isinstance(row, list | tuple | range) or getattr(row, "ndim", 0) > 0):
        remedy = "Pass one column, such as dataset['text']" if isinstance(row, Mapping) else "Fill it, or leave it out"
        raise RowError(number, f"is a {type(row).__name__}, not text, a list of token ids or a chat. {remedy}.")
    if not (len(row) and isinstance(row[0], dict)):
        return "ids"
    for place, message in enumerate(row):
        if not isinstance(message, dict) or not isinstance(message.get("role"), str):
            found = f"has the keys {list(message)}" if isinstance(message, dict) else f"is a {type(message).__name__}"
            raise RowError(
                number,
                f"is a chat whose message {place} {found}. Give each message a 'role', such as 'user' or 'assistant', "
                "and a 'content'.",
            )
        # A template would write a missing content as nothing, or as "None".
        if not isinstance(message.get("content"), str | list) and message.get("tool_calls") is None:
            raise RowError(number, f"is a chat whose message {place} has no text as its 'content'. Give it some.")
    _check_characters(number, json.dumps(list(row), ensure_ascii=False, default=str))
    return "chat"


def _check_characters(number: int, text: str) -> None:
    problem = surrogate_problem(text)
    if problem:
        raise RowError(number, problem)
