"""`manifest.json`: how a harvest was made, and the shards that are safely on disk."""

import os
from pathlib import Path
from typing import Self

import msgspec
from msgspec import Struct

FORMAT = 1
# Its shards hold only chosen tokens, whose positions a reader of the first format would get wrong.
FORMAT_WITH_POSITIONS = 2
MANIFEST = "manifest.json"
LOCK = ".lock"
# A file has this suffix until it is whole.
PARTIAL = ".partial"


class Hook(Struct):
    """One entry's shape and dtype."""

    shape: list[int]
    dtype: str


class Settings(Struct, kw_only=True):
    """All that decides a harvest's values, apart from its input."""

    model: str
    revision: str | None
    dtype: str
    engine: dict[str, str]
    hooks: dict[str, Hook]
    processing: dict[str, bool]
    edits: list[str]
    pool: str | None
    pack: int | None
    max_length: int | None
    too_long: str
    prepend_bos: bool | None
    positions: str | None = None
    # Of the contents of what the fields above only name or sample. Early harvests have none.
    digests: dict[str, str] = {}


class Shard(Struct):
    """The manifest's entry for one finished file."""

    file: str
    n_prompts: int
    n_tokens: int
    n_bytes: int
    # Of its token ids, offsets and rows.
    prompts_sha256: str
    # Of the whole file. Early harvests have none.
    xxh128: str | None = None


class Manifest(Struct, kw_only=True):
    """What a harvest holds, and how it was made."""

    format: int = FORMAT
    written_by: str
    settings: Settings
    # None if the input could be read only once.
    input_sha256: str | None
    complete: bool = False
    shards: list[Shard] = []

    @classmethod
    def load(cls, folder: Path) -> Self:
        path = folder / MANIFEST
        if not path.is_file():
            raise FileNotFoundError(f"{folder} is not a harvest: it has no {MANIFEST}.")
        try:
            data = path.read_bytes()
            found = msgspec.json.decode(data, type=_Versioned).format
            if found not in (FORMAT, FORMAT_WITH_POSITIONS):
                raise ValueError(
                    f"{folder} has format {found}, and this release reads formats up to {FORMAT_WITH_POSITIONS}. "
                    "Upgrade transformer-lens-vllm."
                )
            manifest = msgspec.json.decode(data, type=cls)
        except msgspec.DecodeError as error:
            raise ValueError(f"{path} is damaged, or is not a harvest's manifest: {error}.") from None
        for number, shard in enumerate(manifest.shards):
            if shard.file != shard_name(number):
                raise ValueError(f"{path} is damaged: it lists {shard.file!r} in place of {shard_name(number)!r}.")
            file = folder / shard.file
            if not file.is_file() or file.stat().st_size != shard.n_bytes:
                raise ValueError(f"{file} is missing or has changed its size. Restore it, or harvest to a new folder.")
        return manifest

    def save(self, folder: Path) -> None:
        partial = folder / (MANIFEST + PARTIAL)
        partial.write_bytes(msgspec.json.format(msgspec.json.encode(self)) + b"\n")
        publish(partial, folder / MANIFEST)

    def add(self, shard: Shard, partial: Path) -> None:
        """Make a finished file the harvest's next shard."""
        publish(partial, partial.parent / shard.file)
        self.shards.append(shard)
        self.save(partial.parent)


class _Versioned(Struct):
    """The one field that the manifests of all formats share."""

    format: int


def check_folder(folder: Path) -> None:
    if folder.exists() and not (folder / MANIFEST).exists():
        if not folder.is_dir():
            raise NotADirectoryError(f"{folder} is a file. A harvest needs a folder.")
        if any(path.name not in (LOCK, MANIFEST + PARTIAL, "lost+found") for path in folder.iterdir()):
            raise FileExistsError(f"{folder} holds files and is not a harvest. Choose a new or empty folder.")


def shard_name(number: int) -> str:
    return f"shard-{number:06d}.safetensors"


def publish(partial: Path, path: Path) -> None:
    """Give a file its real name, once neither its bytes nor that name can be lost with the machine's power."""
    _sync(partial)
    partial.replace(path)
    _sync(partial.parent)


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def remove_partial_shards(folder: Path) -> None:
    for partial in folder.glob(f"shard-*{PARTIAL}"):
        partial.unlink()
