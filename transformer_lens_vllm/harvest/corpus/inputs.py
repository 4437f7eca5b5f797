"""The prompts in files or in a Hugging Face dataset."""

import codecs
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from os import PathLike
from pathlib import Path
from typing import Any

import pyarrow
from pyarrow import parquet

from . import files, folders
from .rows import Blank, find_column, row_of, same_name

FORMATS = ("text", "jsonl", "csv", "parquet", "dataset")
_WITH_LINES = ("text", "jsonl", "csv")
_FORMATS_WITH = {
    "column": ("jsonl", "csv", "parquet", "dataset"),
    "encoding": _WITH_LINES,
    "subset": ("dataset",),
    "split": ("dataset",),
}


class Texts:
    """The prompts in text, JSON Lines, CSV or Parquet files, or in a Hugging Face dataset, read as they are needed.

    Args:
        source: A file, a folder, a pattern such as "books/*.txt", a dataset's name, or a list of those.
        column: The column or field that holds the prompts.
        format: The files' format, where their suffix does not say it.
        encoding: The files' encoding, if it is not UTF-8.
        subset: A dataset's configuration.
        split: A dataset's split.

    Examples:
        >>> bridge.harvest(Texts("reviews.csv", column="body"), "out/", names_filter="blocks.6.hook_resid_post")
    """

    def __init__(
        self,
        source: str | Path | Sequence[str | Path],
        column: str | None = None,
        *,
        format: str | None = None,
        encoding: str | None = None,
        subset: str | None = None,
        split: str | None = None,
    ) -> None:
        if format not in (None, *FORMATS):
            raise ValueError(f"`format` must be one of {FORMATS}, not {format!r}.")
        try:
            codecs.lookup(encoding or "utf-8")
        except LookupError:
            raise ValueError(f"There is no encoding {encoding!r}. Try utf-8, utf-16 or cp1252.") from None
        names = [str(source)] if isinstance(source, str | PathLike) else list(map(str, source))
        sources = [_Source(name, format or "", column or "text", encoding, subset, split) for name in names]
        self._sources = [part for source in sources for part in source.parts()]
        if not self._sources:
            raise ValueError("The list of sources is empty. Pass at least one file.")
        self.is_local = all(source.path.exists() for source in self._sources)
        formats = sorted({source.format for source in self._sources})
        # The datasets library gives the lines of a folder's text files as the column "text".
        lines_by_name = same_name(column or "", "text") and not any(source.path.is_file() for source in sources)
        given = {"column": None if lines_by_name else column, "encoding": encoding, "subset": subset, "split": split}
        for option, value in given.items():
            if value is not None and not set(formats) & set(_FORMATS_WITH[option]):
                raise ValueError(
                    f"{', '.join(names)} is read as {' and '.join(formats)}, which has no `{option}`. Leave it out."
                )

    def __iter__(self) -> Iterator[Any]:
        for source, number, value in self._rows():
            row = row_of(value)
            if not isinstance(row, str | list | Blank):
                raise ValueError(f"{source.place(number)} holds {value!r:.60}, not text, token ids or a chat.")
            yield row

    def place_of(self, row: int) -> str:
        """Where a row, counted from 0 through all files, is in its own."""
        if len(self._sources) == 1 and self._sources[0].format not in _WITH_LINES:
            return self._sources[0].place(row)
        source, number, _ = next(islice(self._rows(), row, None))
        return source.place(number)

    def _rows(self) -> Iterator[tuple["_Source", int, Any]]:
        return ((source, number, value) for source in self._sources for number, value in source.rows())


@dataclass(frozen=True)
class _Source:
    """One file or dataset of an input, and how to read it."""

    name: str
    # Empty until it is known.
    format: str
    column: str
    encoding: str | None
    subset: str | None
    split: str | None

    @property
    def path(self) -> Path:
        return Path(self.name).expanduser()

    def parts(self) -> list["_Source"]:
        """The files or the dataset that this names, each with its format."""
        path = self.path
        if self.format == "dataset":
            return [self]
        if path.is_dir() or (not path.exists() and re.search(r"[*?[]", self.name)):
            return self._contents()
        if not (self.format or files.format_of(path) or path.exists()):
            if path.is_absolute() or len(path.parts) > 2:
                raise FileNotFoundError(f"There is no file or folder {path}.")
            return [replace(self, format="dataset")]
        return [self._file(self.name)]

    def _contents(self) -> list["_Source"]:
        folder = self.path
        listing = folders.Listing.of(self.path)
        if folder.is_dir() and not self.format:
            if self.subset is not None or self.split is not None or folders.is_dataset(folder, listing.data):
                return [replace(self, format="dataset")]
            known = list(filter(files.format_of, listing.data))
            if folders.are_splits(folder, known):
                listing = folders.Listing(known, sorted({*listing.extras, *listing.data} - set(known)))
        if not listing.data:
            only = f", only {folders.named(listing.extras)}" if listing.extras else ""
            raise FileNotFoundError(f"There are no files to read in {self.name}{only}.")
        parts = [self._file(str(path)) for path in listing.data]
        folders.warn_left_out(listing.extras, "such files are not taken for data. To read one, name it.")
        return parts

    def _file(self, name: str) -> "_Source":
        file = replace(self, name=name, format=self.format or files.format_of(Path(name)) or "")
        if not file.path.is_file():
            raise FileNotFoundError(f"There is no regular file {name}.")
        if not file.format:
            choice = "" if name == self.name else " To leave it out, choose files with a pattern such as 'books/*.txt'."
            raise ValueError(
                f"The name of {name} does not say how to read it. Save it as .txt, .jsonl, .csv or .parquet, or give "
                f"its `format` (--format).{choice}"
            )
        return file

    def place(self, number: int) -> str:
        return (
            f"Line {number} of {self.name}" if self.format in _WITH_LINES else f"Row {number} (from 0) of {self.name}"
        )

    def rows(self) -> files.Rows:
        if self.format == "text":
            return files.read_text(self.path, self.encoding)
        if self.format == "jsonl":
            return files.read_json_lines(self.path, self.encoding, self.column)
        if self.format == "csv":
            return files.read_csv(self.path, self.encoding, self.column)
        return enumerate(self._parquet() if self.format == "parquet" else self._dataset())

    def _parquet(self) -> Iterator[Any]:
        try:
            with parquet.ParquetFile(self.path, pre_buffer=False, buffer_size=2**20) as file:
                column = find_column(file.schema_arrow.names, self.column, self.name)
                for batch in file.iter_batches(batch_size=256, columns=[column]):
                    yield from batch.column(0).to_pylist()
        except pyarrow.ArrowInvalid as error:
            raise ValueError(f"{self.name} cannot be read as Parquet: {error}") from None

    def _dataset(self) -> Iterator[Any]:
        import datasets

        split = self.split
        builder = None
        if folders.is_saved_dataset(self.path):
            if self.subset is not None:
                raise ValueError(f"{self.name} was saved with save_to_disk, so it has no `subset`. Leave it out.")
            data = datasets.load_from_disk(str(self.path))
        elif self.path.is_dir():
            builder = datasets.load_dataset_builder(str(self.path), self.subset)
            data = builder.as_streaming_dataset()
        else:
            data = datasets.load_dataset(self.name, self.subset, streaming=True)
        if isinstance(data, dict):
            split = split or (next(iter(data)) if len(data) == 1 else "train")
            if split not in data:
                raise ValueError(f"{self.name} has the splits {list(data)}. Choose one with `split` (--split).")
            data = data[split]
        elif split is not None:
            raise ValueError(f"{self.name} has no splits. Leave out `split`.")
        if builder is not None:
            self._account_for_files(builder.config.data_files, str(split))
        column = find_column(data.column_names or next(iter(data), ()), self.column, self.name)
        return (record[column] for record in data.select_columns([column]).with_format(None))

    def _account_for_files(self, of_split: dict[str, list[str]], split: str) -> None:
        """The library says nothing of the files that it passes over, for their names or for a second format."""
        taken = {name: {Path(file).resolve() for file in paths} for name, paths in of_split.items()}
        others = [path for path in folders.Listing.of(self.path).data if path.resolve() not in taken[split]]
        in_any = set().union(*taken.values())
        strays = [path for path in others if files.format_of(path) and path.resolve() not in in_any]
        if strays and not (self.split or self.subset or "configs:" in folders.card_of(self.path)):
            raise ValueError(
                f"{self.name} is laid out as a dataset, whose splits {list(taken)} leave out {folders.named(strays)}. "
                f"Choose one with `split` (--split), or read every file with the pattern '{self.path / '*'}'."
            )
        folders.warn_left_out(others, f"{self.name} is read as a dataset, and only its split {split!r}.")
