"""The prompts in a file or in a Hugging Face dataset."""

import codecs
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

import pyarrow
from pyarrow import parquet

from . import files
from .prompts import Blank

FORMATS = ("text", "jsonl", "csv", "parquet", "dataset")
_SUFFIXES = {
    **dict.fromkeys((".txt", ".text"), "text"),
    **dict.fromkeys((".jsonl", ".ndjson", ".json"), "jsonl"),
    **dict.fromkeys((".csv", ".tsv"), "csv"),
    **dict.fromkeys((".parquet", ".pq"), "parquet"),
}
_COMPRESSED = (".gz", ".bz2", ".zst")


class Texts:
    """The prompts in a text, JSON Lines, CSV or Parquet file, or in a Hugging Face dataset, read as they are needed.

    >>> bridge.harvest(Texts("reviews.csv", column="body"), "out/", names_filter="blocks.6.hook_resid_post")
    """

    def __init__(
        self,
        source: str | Path,
        column: str | None = None,
        *,
        format: str | None = None,
        encoding: str | None = None,
        subset: str | None = None,
        split: str | None = None,
    ) -> None:
        self._source, self._path = str(source), Path(source).expanduser()
        self._format = format or _format_of(self._path)
        self.is_local = self._path.exists()
        if self._format not in FORMATS:
            raise ValueError(f"`format` must be one of {FORMATS}, not {format!r}.")
        if self._format != "dataset" and not self._path.is_file():
            raise FileNotFoundError(f"There is no regular file {source}.")
        unused = {
            "column": column is not None and self._format == "text",
            "encoding": encoding is not None and self._format in ("parquet", "dataset"),
            "subset": subset is not None and self._format != "dataset",
            "split": split is not None and self._format != "dataset",
        }
        if name := next(filter(unused.get, unused), None):
            raise ValueError(f"{source} is read as {self._format}, which has no `{name}`. Leave it out.")
        try:
            codecs.lookup(encoding or "utf-8")
        except LookupError:
            raise ValueError(f"There is no encoding {encoding!r}. Try utf-8, utf-16 or cp1252.") from None
        self._column, self._encoding, self._subset, self._split = column or "text", encoding, subset, split

    def __iter__(self) -> Iterator[Any]:
        for number, value in self._rows():
            if value is None or value == [] or (isinstance(value, str) and not value.strip()):
                yield Blank.ROW
            elif isinstance(value, str | list):
                yield value
            else:
                raise ValueError(f"{self._place(number)} holds {value!r:.60}, not text, token ids or a chat.")

    def place_of(self, row: int) -> str:
        """Where a row, counted from 0, is in the source."""
        return self._place(next(islice(self._rows(), row, None))[0] if self._has_lines() else row)

    def _has_lines(self) -> bool:
        return self._format in ("text", "jsonl", "csv")

    def _place(self, number: int) -> str:
        return f"Line {number} of {self._source}" if self._has_lines() else f"Row {number} (from 0) of {self._source}"

    def _rows(self) -> files.Rows:
        if self._format == "text":
            return files.read_text(self._path, self._encoding)
        if self._format == "jsonl":
            return files.read_json_lines(self._path, self._encoding, self._column)
        if self._format == "csv":
            return files.read_csv(self._path, self._encoding, self._column)
        return enumerate(self._parquet() if self._format == "parquet" else self._dataset())

    def _parquet(self) -> Iterator[Any]:
        try:
            with parquet.ParquetFile(self._path, pre_buffer=False, buffer_size=2**20) as file:
                column = files.find_column(file.schema_arrow.names, self._column, self._source)
                for batch in file.iter_batches(batch_size=256, columns=[column]):
                    yield from batch.column(0).to_pylist()
        except pyarrow.ArrowInvalid as error:
            raise ValueError(f"{self._source} cannot be read as Parquet: {error}") from None

    def _dataset(self) -> Iterator[Any]:
        import datasets

        if any((self._path / name).is_file() for name in ("state.json", "dataset_dict.json")):
            if self._subset is not None:
                raise ValueError(f"{self._source} was saved with save_to_disk, so it has no `subset`. Leave it out.")
            data = datasets.load_from_disk(str(self._path))
        else:
            data = datasets.load_dataset(
                str(self._path) if self.is_local else self._source, self._subset, streaming=True
            )
        if isinstance(data, dict):
            split = self._split or (next(iter(data)) if len(data) == 1 else "train")
            if split not in data:
                raise ValueError(f"{self._source} has the splits {list(data)}. Choose one with `split` (--split).")
            data = data[split]
        elif self._split is not None:
            raise ValueError(f"{self._source} has no splits. Leave out `split`.")
        column = files.find_column(data.column_names or next(iter(data), ()), self._column, self._source)
        return (record[column] for record in data.select_columns([column]).with_format(None))


def _format_of(path: Path) -> str:
    suffix = (path.with_suffix("") if path.suffix in _COMPRESSED else path).suffix.lower()
    if suffix in _SUFFIXES and not path.is_dir():
        return _SUFFIXES[suffix]
    if path.is_dir() or not (path.exists() or path.is_absolute() or len(path.parts) > 2):
        return "dataset"
    if not path.exists():
        raise FileNotFoundError(f"There is no file or folder {path}.")
    raise ValueError(
        f"The name of {path} does not say how to read it. Save it as .txt, .jsonl, .csv or .parquet, or give its "
        "`format` (--format)."
    )
