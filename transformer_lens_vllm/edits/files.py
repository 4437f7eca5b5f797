"""Edits in a safetensors file: their tensors, and JSON in its metadata that names those."""

import math
import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct
from safetensors import SafetensorError, safe_open
from safetensors.torch import save as serialized
from torch import Tensor
from xxhash import xxh3_128

from .._utils.tensors import raw_bytes
from ..protocol.ops import Bounds, Condition, EditKind, map_directions
from ..spans.kinds import Span
from ..spans.parsing import parse_where, written_span
from .kinds import Edit, MaskAttention, PerPrompt, is_plain, make_edit

_FORMAT = "transformer-lens-vllm edits"
_VERSION = "1"
EditHooks = list[tuple[str | list[str], Edit | PerPrompt]]


class _Slice(Struct):
    """Positions that were given as a slice."""

    start: int | None
    stop: int | None
    step: int | None


# Any string but "prompt" and "generated" is a span.
_Where = int | list[int] | _Slice | str | None


class _Edit(Struct, tag="edit", omit_defaults=True, forbid_unknown_fields=True):
    """Tensors are given by their names in the file."""

    kind: EditKind
    value: str
    positions: _Where = None
    scale: float = 1.0
    part: tuple[int, ...] = ()
    min: float | None = None
    max: float | None = None
    read: str | None = None
    # Each `When`'s direction and threshold, from the outermost.
    when: tuple[tuple[str, float], ...] = ()


class _Mask(Struct, tag="mask_attention", forbid_unknown_fields=True):
    """The arguments of a `MaskAttention`."""

    keys: _Where
    queries: _Where
    heads: list[int] | None


class _PerPrompt(Struct, tag="per_prompt", forbid_unknown_fields=True):
    """An edit, or none, for each prompt of a batch."""

    edits: list[_Edit | _Mask | None]


_Saved = _Edit | _Mask | _PerPrompt
_Hooks = list[tuple[str | list[str], _Saved]]


def save(path: str | os.PathLike[str], fwd_hooks: Iterable[tuple[str | Sequence[str], Edit | PerPrompt]]) -> None:
    """Write edits to a safetensors file.

    Args:
        path: The file.
        fwd_hooks: Pairs of a hook's name, or a list of names, and an edit.

    Raises:
        TypeError: One is a Python hook, or has a function in place of a name. Nothing is written.

    Examples:
        >>> edits.save("steer.safetensors", [("blocks.6.hook_resid_pre", edits.Add(vector, scale=4.0))])
        >>> edits.load("steer.safetensors")
        [('blocks.6.hook_resid_pre', Add(shape (768,), positions=None))]
    """
    path = Path(path).expanduser()
    writer = _Writer()
    hooks = msgspec.json.encode(list(map(writer.hook, fwd_hooks))).decode()
    metadata = {"format": _FORMAT, "version": _VERSION, "hooks": hooks, "xxh128": _checksum(hooks, writer.tensors)}
    # The library's own `save_file` would let no other user, such as a server's, read the file.
    partial = path.with_name(f"{path.name}.partial")
    partial.write_bytes(serialized(writer.tensors, metadata))
    partial.replace(path)


def load(path: str | os.PathLike[str]) -> EditHooks:
    """Read the edits that `save` wrote, or a GGUF control vector.

    Args:
        path: The file. A control vector's `direction.N` becomes an `Add` at `blocks.N.hook_resid_post`.

    Returns:
        Pairs to pass as `fwd_hooks`, with their tensors on the CPU.

    Raises:
        ValueError: The file is damaged, is of another kind, or is from a later release.

    Examples:
        >>> edits.save("steer.safetensors", [("blocks.6.hook_resid_pre", edits.ProjectOut(vector))])
        >>> text = bridge.generate("The weather is", fwd_hooks=edits.load("steer.safetensors"))
    """
    path = Path(path).expanduser()
    with path.open("rb") as file:
        start = file.read(32)
    if start.startswith(b"GGUF"):
        # It imports much that no other call needs.
        from .control_vectors import load_control_vector

        return list(load_control_vector(path))
    if start.startswith(b"version https://git-lfs"):
        raise ValueError(f"{path} is a Git LFS pointer, and not the file itself. Run `git lfs pull`.")
    hooks, tensors = _read(path)
    try:
        return [(name, _built(saved, tensors)) for name, saved in msgspec.json.decode(hooks, type=_Hooks)]
    except (KeyError, TypeError, ValueError, msgspec.DecodeError) as error:
        raise ValueError(f"{path} holds an edit that cannot be built: {error!r}. Save it again.") from None


def _read(path: Path) -> tuple[str, dict[str, Tensor]]:
    try:
        with safe_open(path, framework="pt") as file:
            metadata = file.metadata() or {}
            if metadata.get("format") != _FORMAT:
                raise ValueError(
                    f"{path} holds tensors, and was not written by edits.save. "
                    "Read it with safetensors, and give its vector to an edit such as edits.Add."
                )
            if metadata.get("version") != _VERSION:
                raise ValueError(
                    f"{path} has version {metadata.get('version')}, and this release reads version {_VERSION}. "
                    "Upgrade transformer-lens-vllm."
                )
            # Copies, because the file is mapped and may be written again.
            tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
    except SafetensorError as error:
        raise ValueError(f"{path} is damaged, or is neither safetensors nor GGUF ({error}). Save it again.") from None
    hooks = metadata.get("hooks", "")
    if _checksum(hooks, tensors) != metadata.get("xxh128"):
        raise ValueError(f"{path} is damaged: it does not match its checksum. Restore it, or save it again.")
    return hooks, tensors


def _checksum(hooks: str, tensors: dict[str, Tensor]) -> str:
    state = xxh3_128(hooks.encode())
    for name, x in sorted(tensors.items()):
        state.update(f"{name} {x.dtype} {list(x.shape)}".encode())
        state.update(raw_bytes(x.reshape(-1)))
    return state.hexdigest()


class _Writer:
    """Describes edits, and keeps each of their tensors once."""

    def __init__(self) -> None:
        self.tensors: dict[str, Tensor] = {}
        # A tensor's hash is its identity.
        self._names: dict[Tensor, str] = {}

    def hook(self, pair: Any) -> tuple[str | list[str], _Saved]:
        if not (isinstance(pair, tuple | list) and len(pair) == 2):
            raise TypeError(f"fwd_hooks is a list of (name, edit) pairs, and holds {pair!r}.")
        name, edit = pair
        names = name if isinstance(name, tuple | list) else [name]
        if not all(isinstance(each, str) for each in names):
            raise TypeError(f"A file holds hooks by name, and cannot hold {name!r}. Give a name or a list of names.")
        if isinstance(edit, PerPrompt) and is_plain(edit):
            return name, _PerPrompt([None if each is None else self._edit(name, each) for each in edit.edits])
        return name, self._edit(name, edit)

    def _edit(self, name: str, edit: Any) -> _Edit | _Mask:
        if not (isinstance(edit, Edit) and is_plain(edit)):
            raise TypeError(f"The hook on {name} is Python code, which a file cannot hold. Use one of the edits.")
        if isinstance(edit, MaskAttention):
            return _Mask(_saved_where(edit.keys), _saved_where(edit.positions), edit.heads)
        scale = float(edit.scale.detach() if isinstance(edit.scale, Tensor) else edit.scale)
        if not math.isfinite(scale):
            raise ValueError(f"The edit on {name} has the scale {scale}. Give it a finite one.")
        value = self._name(edit.value)
        bounds, conditions = map_directions(self._name, edit.bounds, edit.conditions)
        read, low, high = bounds or Bounds(None, -math.inf, math.inf)
        return _Edit(
            edit.kind,
            value,
            _saved_where(edit.positions),
            scale,
            edit.part,
            min=None if math.isinf(low) else low,
            max=None if math.isinf(high) else high,
            read=read,
            when=conditions,
        )

    def _name(self, x: Tensor) -> str:
        if x not in self._names:
            self._names[x] = str(len(self._names))
            self.tensors[self._names[x]] = x.detach().to("cpu", copy=True).contiguous()
        return self._names[x]


def _saved_where(where: Any) -> _Where:
    if isinstance(where, Span):
        return written_span(where)
    if isinstance(where, slice):
        return _Slice(where.start, where.stop, where.step)
    return where


def _built_where(saved: _Where) -> Any:
    if isinstance(saved, str):
        return parse_where(saved)
    if isinstance(saved, _Slice):
        return slice(saved.start, saved.stop, saved.step)
    return saved


def _built(saved: _Saved, tensors: dict[str, Tensor]) -> Any:
    if isinstance(saved, _PerPrompt):
        return PerPrompt([None if each is None else _built(each, tensors) for each in saved.edits])
    if isinstance(saved, _Mask):
        return MaskAttention(_built_where(saved.keys), _built_where(saved.queries), saved.heads)
    return make_edit(
        saved.kind,
        tensors[saved.value],
        _built_where(saved.positions),
        scale=saved.scale,
        min=saved.min,
        max=saved.max,
        read=None if saved.read is None else tensors[saved.read],
        part=saved.part,
        conditions=[Condition(tensors[direction], above) for direction, above in saved.when],
    )
