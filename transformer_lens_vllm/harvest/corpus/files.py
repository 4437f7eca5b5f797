"""Text, JSON Lines and CSV files as people save them. Each reader yields (line number, the row's value)."""

import codecs
import csv
import io
import json
import re
import warnings
from collections.abc import Generator, Iterator
from contextlib import closing
from itertools import chain, islice
from pathlib import Path
from typing import Any

import pyarrow

from .rows import find_column, same_name

_SUFFIXES = {
    **dict.fromkeys((".txt", ".text"), "text"),
    **dict.fromkeys((".jsonl", ".ndjson", ".json"), "jsonl"),
    **dict.fromkeys((".csv", ".tsv"), "csv"),
    **dict.fromkeys((".parquet", ".pq"), "parquet"),
}
_COMPRESSED = (".gz", ".bz2", ".zst")
# UTF-32's little-endian mark begins with UTF-16's.
_MARKS = {
    codecs.BOM_UTF8: "utf-8",
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
_UNDECODED = re.compile("[\ud800-\udfff]")
_DELIMITERS = ",;\t|"
_QUOTED = re.compile(f'(?<![^{_DELIMITERS} ])"[^"]*(""[^"]*)*"')
_LINES_BEFORE_HEADER = 50
Rows = Iterator[tuple[int, Any]]


def format_of(path: Path) -> str | None:
    return _SUFFIXES.get((path.with_suffix("") if path.suffix in _COMPRESSED else path).suffix.lower())


def opens_array(path: Path) -> bool:
    """Whether a JSON file is one array of records, as opposed to JSON Lines."""
    with pyarrow.input_stream(path) as stream:
        return bool(re.match(rb'\s*\[\s*\{(?!\s*"role")', stream.read(4096).removeprefix(codecs.BOM_UTF8)))


def _lines(path: Path, encoding: str | None, newline: str | None = None) -> Generator[str, None, None]:
    """Decoded. `newline` is as in `open`."""
    with pyarrow.input_stream(path) as stream:
        start = stream.read(4)
    marked = next((name for mark, name in _MARKS.items() if start.startswith(mark)), None)
    chosen = encoding or marked or "utf-8"
    with io.TextIOWrapper(pyarrow.input_stream(path), chosen, errors="surrogateescape", newline=newline) as file:
        number = 0
        try:
            for number, line in enumerate(file, start=1):
                if "\0" in line:
                    raise ValueError(
                        f"Line {number} of {path} holds a NUL character. Remove it or, if the file is UTF-16 without "
                        "a byte-order mark, set `encoding` (--encoding) to utf-16-le."
                    )
                if _UNDECODED.search(line):
                    number -= 1
                    raise UnicodeError
                # Files that were joined have a mark at the start of each part.
                yield line.removeprefix("\ufeff")
        except UnicodeError:
            raise ValueError(
                f"Line {number + 1} of {path} is not {chosen} text. Save the file as UTF-8, or give its `encoding` "
                "(--encoding), such as cp1252."
            ) from None


def read_text(path: Path, encoding: str | None) -> Rows:
    for number, line in enumerate(_lines(path, encoding), start=1):
        if line.strip():
            yield number, line.removesuffix("\n")


def read_json_lines(path: Path, encoding: str | None, column: str) -> Rows:
    for number, line in read_text(path, encoding):
        where = f"Line {number} of {path}"
        if line.strip() == "[":
            raise ValueError(f"{where} opens an array. JSON Lines has one object on each line.")
        try:
            record = json.loads(line)
        except json.JSONDecodeError as error:
            raise ValueError(
                f"{where} is not JSON: {error.msg}, at character {error.colno}. JSON Lines has one object on each line."
            ) from None
        if isinstance(record, list) and record and isinstance(record[0], dict) and "role" not in record[0]:
            raise ValueError(f"{where} is an array of objects. JSON Lines has one object on each line.")
        yield number, record[find_column(record, column, where)] if isinstance(record, dict) else record


def read_csv(path: Path, encoding: str | None, column: str) -> Rows:
    # The default limit is shorter than many documents.
    csv.field_size_limit(2**31 - 1)
    with closing(_lines(path, encoding, newline="")) as source:
        top = list(islice(source, _LINES_BEFORE_HEADER))
        n_skipped, dialect = _find_header(top, column, path)
        # The file's own line end becomes a newline. Any other kind, inside quotes, is part of a prompt.
        end = top[n_skipped][len(top[n_skipped].rstrip("\r\n")) :] or "\n"
        lines = (line[: -len(end)] + "\n" if line.endswith(end) else line for line in chain(top[n_skipped:], source))
        reader = csv.reader(lines, strict=True, **dialect)
        number = n_skipped + 1
        try:
            header = next(reader)
            place = header.index(find_column(header, column, str(path)))
            n_named = max(index for index, name in enumerate(header) if name.strip()) + 1
            number = n_skipped + reader.line_num + 1
            # Records of nothing but delimiters are rows, unless they only trail the table, as in a spreadsheet's.
            empty: list[int] = []
            gap = 0
            has_warned = False
            for cells in reader:
                is_filled = bool("".join(cells).strip())
                if not is_filled and len(cells) > 1:
                    empty.append(number)
                elif not is_filled and (not cells or len(header) > 1):
                    gap = gap or number
                elif cells != header or n_named == 1:
                    if len(cells) < n_named or "".join(cells[n_named:]).strip():
                        raise ValueError(
                            f"Line {number} of {path} should have {n_named} cells and has {len(cells)}. Put "
                            f"quotes around text that holds {dialect['delimiter']!r} or a line break, and remove notes."
                        )
                    if gap and len(header) == 1 and not has_warned:
                        has_warned = True
                        warnings.warn(
                            f'Line {gap} of {path} is blank, so it is not a row. If it is an empty cell, write "" '
                            "there, and the rows after it keep their numbers.",
                            stacklevel=2,
                        )
                    yield from ((line, "") for line in empty)
                    empty.clear()
                    yield number, cells[place]
                number = n_skipped + reader.line_num + 1
        except csv.Error as error:
            raise ValueError(
                f"The row at line {number} of {path} is not valid CSV ({error}). Close its quotes, and write each "
                "quote inside them twice."
            ) from None


def _find_header(top: list[str], column: str, path: Path) -> tuple[int, dict[str, Any]]:
    """The number of lines above the header, and the dialect in which that line names the column."""
    if not "".join(top).strip():
        raise ValueError(f"{path} is empty, or begins with nothing but blank lines.")
    if top[0].startswith("```"):
        raise ValueError(f"{path} begins with a Markdown fence. Remove it, and the one at the end.")
    for number, line, delimiter in _readings(top):
        cells = _filled_cells(line, delimiter)
        if not any(same_name(cell, column) for cell in cells):
            continue
        if number and 1 < len(cells) <= len(_filled_cells(top[number - 1], delimiter)):
            raise ValueError(
                f"Line {number + 1} of {path} holds {column!r}, but the line above it is as wide, so it may be data. "
                "Choose a column with `column` (--column), or remove what stands above the header."
            )
        # With one column there is nothing to separate, and a comma belongs to the text.
        _, *others = _QUOTED.sub("q", line).split(delimiter)
        is_spaced = bool(others) and all(cell.startswith(" ") for cell in others)
        return number, {"delimiter": delimiter if others else "\0", "skipinitialspace": is_spaced}
    widest = max(top[:5], key=lambda line: sum(map(line.count, _DELIMITERS))).strip()
    raise ValueError(
        f"{path} has no header with a column {column!r}; its first lines include {widest[:80]!r}. "
        "Choose a column with `column` (--column), or add a header."
    )


def _readings(top: list[str]) -> Iterator[tuple[int, str, str]]:
    """Each line with each delimiter, and first with those that it holds outside quotes."""
    for number, line in enumerate(top):
        bare = _QUOTED.sub("", line)
        for delimiter in sorted(_DELIMITERS, key=lambda delimiter: delimiter not in bare):
            yield number, line, delimiter


def _filled_cells(line: str, delimiter: str) -> list[str]:
    return [cell for cell in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), []) if cell.strip()]
