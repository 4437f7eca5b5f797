"""Which files a folder or a pattern stands for, and whether a folder is laid out as a Hugging Face dataset."""

import glob
import re
import warnings
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

from ..storage.manifest import LOCK, MANIFEST, shard_name
from . import files

_NOT_DATA = re.compile(
    r"\..*|__(macosx|pycache)__|thumbs\.db|desktop\.ini|(readme|licen[cs]e)(\.(md|rst|txt))?"
    r"|(config|dataset_infos?)\.json",
    re.IGNORECASE,
)
# The words from which the datasets library infers splits, and the names that it gives to uploaded shards.
_SPLIT = re.compile(
    r"(?<![^-._ /0-9])(?:(train(?:ing)?)|test(?:ing)?|val(?:id|idation)?|dev|eval(?:uation)?)[-._ /0-9]"
)
_UPLOADED = re.compile(r"data/[^/]+-\d{5}-of-\d{5}[^/]*")
_DATASET_SUFFIXES = {".arrow", ".zip", ".tar", ".xz", ".lz4"}
_MOST_NAMED = 10


@dataclass
class Listing:
    """The files at any depth, in the order of their paths. Extras are by their names not part of a corpus."""

    data: list[Path] = field(default_factory=list)
    extras: list[Path] = field(default_factory=list)

    @classmethod
    def of(cls, source: Path) -> "Listing":
        """Of a folder, or of what a pattern matches."""
        listing = cls()
        if source.is_dir():
            listing._add_folder(source, ())
        else:
            visible = set(glob.glob(str(source), recursive=True))
            for match in visible:
                listing._add(Path(match), ())
            listing.extras += map(Path, set(glob.glob(str(source), recursive=True, include_hidden=True)) - visible)
        return cls(sorted(set(listing.data), key=str), sorted(set(listing.extras), key=str))

    def _add(self, path: Path, above: tuple[Path, ...]) -> None:
        if _NOT_DATA.fullmatch(path.name) or _is_harvest(path):
            self.extras.append(path)
        elif path.is_dir():
            self._add_folder(path, above)
        else:
            self.data.append(path)

    def _add_folder(self, folder: Path, above: tuple[Path, ...]) -> None:
        real = folder.resolve()
        if real in above:
            raise ValueError(f"{folder} links to a folder that holds it. Remove the link.")
        for path in folder.iterdir():
            self._add(path, (*above, real))


def _is_harvest(path: Path) -> bool:
    """A harvest may be written inside the folder that it reads, and must find the same input when it resumes."""
    return (path / MANIFEST).exists() and any((path / name).exists() for name in (LOCK, shard_name(0)))


def is_saved_dataset(folder: Path) -> bool:
    return (folder / "dataset_dict.json").is_file() or all(
        (folder / name).is_file() for name in ("state.json", "dataset_info.json")
    )


def card_of(folder: Path) -> str:
    """The YAML at the top of a dataset's README."""
    readme = folder / "README.md"
    found = readme.is_file() and re.match(r"\s*---(.*?)\n---", readme.read_text("utf-8-sig", "replace"), re.DOTALL)
    return found[1] if found else ""


def is_dataset(folder: Path, data: list[Path]) -> bool:
    """Whether the datasets library should read it. It would take a lone `turing_test.txt` for the whole dataset."""
    if is_saved_dataset(folder) or card_of(folder):
        return True
    known = [path for path in data if files.format_of(path)]
    if not known:
        return any(path.suffix in _DATASET_SUFFIXES for path in data)
    if all(".json" in path.suffixes for path in known) and files.opens_array(known[0]):
        return True
    names = [path.relative_to(folder).as_posix() for path in known]
    # Splits stand side by side: `train/` and `test/`, or `wiki.train.txt` and `wiki.test.txt`.
    splits = {(name[: found.start()], bool(found[1])) for name in names for found in _SPLIT.finditer(name)}
    return any(map(_UPLOADED.fullmatch, names)) or any((start, False) in splits for start, train in splits if train)


def are_splits(folder: Path, paths: list[Path]) -> bool:
    return bool(paths) and all(
        _SPLIT.match(path.relative_to(folder).as_posix().removeprefix("data/")) for path in paths
    )


def named(paths: Iterable[Path]) -> str:
    names = list(map(str, paths))
    more = f" and {len(names) - _MOST_NAMED:,} more" if len(names) > _MOST_NAMED else ""
    return ", ".join(names[:_MOST_NAMED]) + more


def warn_left_out(paths: list[Path], why: str) -> None:
    if paths:
        warnings.warn(f"Left out {named(paths)}: {why}", stacklevel=2)
