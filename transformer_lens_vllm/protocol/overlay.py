"""Overlays: data files that say where a model family keeps its modules, and which conventions it follows."""

import tomllib
from collections.abc import Collection
from importlib.metadata import entry_points
from pathlib import Path
from typing import Any, Literal, get_args

import msgspec
from msgspec import Struct
from msgspec.structs import asdict

from .._utils.hints import nearest
from .hook_groups import GRADIENTS, GROUPS
from .sites import BLOCK_SITES, STREAM_SITES, is_hook

SCHEMA_VERSION = 1
ENTRY_POINT_GROUP = "transformer_lens_vllm.overlays"
# The name of an overlay that a boot worked out.
INFERRED = "<inferred>"

MODEL_ROLES = ("blocks", "embed", "embed_projection", "pos_embed", "ln_final", "unembed_projection", "unembed")
BLOCK_ROLES = tuple(
    """ln1 attn qkv q k v o ln1_post attn_end
    ln2 mlp mlp_gate_in mlp_gate mlp_in mlp_out router experts ln2_post per_layer_out""".split()
)
_REQUIRED_ROLES = ("blocks", "embed", "unembed")
# Without these, folding and centring still know every layer that they must change.
_NO_PART_IN_PROCESSING = (GRADIENTS, "head_inputs", "rot", "pattern", "mlp_in", "router")


class OverlayError(ValueError):
    """An overlay is malformed, or does not describe the model that was loaded."""


class Conventions(Struct, forbid_unknown_fields=True):
    """How a family computes, where its module tree does not show that."""

    norm: Literal["layer", "rms", "rms_offset"] = "layer"
    residual: Literal["sequential", "parallel", "post_ln"] = "sequential"
    rotary: bool = False
    # Order of a fused projection's outputs where vLLM keeps the checkpoint's own.
    qkv_layout: Literal["chunks", "per_head"] = "chunks"
    # The config key of a factor on both branches' outputs.
    branch_scale: str = ""
    # The embedding is normalised before the first block.
    embed_norm: bool = False
    # In the query projection's output, each head's query is followed by as many gates.
    gated_q: bool = False
    # Each block ends by multiplying the stream by one learned number.
    scales_stream: bool = False
    # A parallel block that has only one of its branches: the MLP where it has neurons or experts, else attention.
    one_branch: bool = False
    # vLLM hands the blocks and norms a `residual` that is no part of the stream.
    idle_residual: bool = False
    # The blocks are handed the embedding too, beside the stream.
    rereads_embedding: bool = False
    # The embedding has a factor that the config does not name.
    hidden_embed_scale: bool = False

    def without_defaults(self) -> dict[str, Any]:
        usual = asdict(Conventions())
        return {key: value for key, value in asdict(self).items() if value != usual[key]}


class Overlay(Struct, kw_only=True, forbid_unknown_fields=True):
    """A role maps to dot-paths, of which the first that exists is used. The path "" lets the role be missing."""

    schema: int
    name: str = ""
    model_types: list[str] = []
    when: dict[str, bool | int | str] = {}
    # For the manual's table.
    limits: str = ""
    model: dict[str, list[str]] = {}
    block: dict[str, list[str]] = {}
    conventions: Conventions = msgspec.field(default_factory=Conventions)
    # Hook, or group of hooks -> why it is withheld.
    absent: dict[str, str] = {}

    def applies_to(self, config: object) -> bool:
        return all(getattr(config, key, None) == value for key, value in self.when.items())

    def why_incomplete(self) -> str | None:
        """Why the weights cannot be processed, nor a branch run alone."""
        groups = [group for group in GROUPS if group in self.absent and group not in _NO_PART_IN_PROCESSING]
        return f"this model lacks the hooks of the group `{groups[0]}`: {self.absent[groups[0]]}" if groups else None


_TABLE_KEYS = {
    "model": MODEL_ROLES,
    "block": BLOCK_ROLES,
    "conventions": Conventions.__struct_fields__,
    "absent": (*(site for site in BLOCK_SITES if is_hook(site) and site not in STREAM_SITES), *GROUPS, GRADIENTS),
}
_FILE_KEYS = ("extends", *(key for key in Overlay.__struct_fields__ if key != "name"))


def overlay_files() -> dict[str, Path]:
    """The shipped overlays by name, and those in the folders of packages that register our entry point."""
    package = Path(__file__).parents[1]
    # The wheel holds the folder inside the package; a checkout holds it beside the package.
    folders = [package / "overlays" if (package / "overlays").is_dir() else package.parent / "overlays"]
    for point in entry_points(group=ENTRY_POINT_GROUP):
        folders += map(Path, point.load().__path__)
    return {file.stem: file for folder in folders for file in sorted(folder.glob("*.toml"))}


def known_overlays() -> list[Overlay]:
    files = overlay_files()
    return [_build(file, files) for file in files.values()]


def overlay_for(kinds: Collection[str], text_config: object) -> Overlay | None:
    """The known one for any of these model types. Another package's comes after ours, and wins."""
    claiming = [each for each in known_overlays() if not set(each.model_types).isdisjoint(kinds)]
    return next((each for each in reversed(claiming) if each.applies_to(text_config)), None)


def load_overlay(source: str | Path) -> Overlay:
    """Read an overlay from a file, or by the name of a known one."""
    files = overlay_files()
    return _build(_locate(str(source), Path(), files), files)


def _locate(source: str, folder: Path, files: dict[str, Path]) -> Path:
    path = folder / Path(source).expanduser()
    if path.is_file():
        return path
    if source in files:
        return files[source]
    raise OverlayError(f"{source!r} is neither a file nor the name of a known overlay. {nearest(source, files)}")


def _build(file: Path, files: dict[str, Path]) -> Overlay:
    data = _inherit(file, files, ())
    for role in _REQUIRED_ROLES:
        if not any(data.get("model", {}).get(role, ())):
            raise OverlayError(f"{file}: `model.{role}` is required.")
    named = {role for role, paths in data.get("block", {}).items() if any(paths)} | data.get("absent", {}).keys()
    if named.isdisjoint(("attn", "attn_out")):
        raise OverlayError(f"{file}: `block.attn` is required.")
    if named.isdisjoint(("mlp", "mlp_out")):
        raise OverlayError(f"{file}: `block.mlp` or `block.mlp_out` is required.")
    overlay = msgspec.convert({**data, "name": file.stem}, Overlay)
    if overlay.conventions.one_branch and overlay.conventions.residual != "parallel":
        raise OverlayError(f'{file}: `conventions.one_branch` needs `residual = "parallel"`.')
    return overlay


def _inherit(file: Path, files: dict[str, Path], children: tuple[Path, ...]) -> dict[str, Any]:
    if file.resolve() in children:
        raise OverlayError(f"{file}: `extends` leads back to this file.")
    data = _read(file)
    if "extends" not in data:
        return data
    parent = _inherit(_locate(str(data.pop("extends")), file.parent, files), files, (*children, file.resolve()))
    # Which models an overlay claims is never inherited.
    merged = {key: value for key, value in parent.items() if key not in ("model_types", "when", "limits")}
    for key, value in data.items():
        merged[key] = {**merged.get(key, {}), **value} if isinstance(value, dict) else value
    return merged


def _read(file: Path) -> dict[str, Any]:
    try:
        data = tomllib.loads(file.read_text(encoding="utf-8-sig"))
    except (tomllib.TOMLDecodeError, UnicodeDecodeError) as error:
        raise OverlayError(f"{file} is not valid TOML in UTF-8: {error}") from None
    _check_keys(file, "", data, _FILE_KEYS)
    if data.get("schema") != SCHEMA_VERSION:
        found = f"`schema = {data['schema']!r}`" if "schema" in data else "no `schema` key"
        raise OverlayError(f"{file} has {found}; this release reads `schema = {SCHEMA_VERSION}`.")
    for table, keys in _TABLE_KEYS.items():
        if not isinstance(data.get(table, {}), dict):
            raise OverlayError(f"{file}: `{table}` must be a table, written [{table}].")
        if table == "absent" and table in data:
            data[table] = _undot(data[table])
        _check_keys(file, f"{table}.", data.get(table, {}), keys)
    for table in ("model", "block"):
        for role, paths in data.get(table, {}).items():
            paths = data[table][role] = [paths] if isinstance(paths, str) else paths
            if not (paths and isinstance(paths, list) and all(isinstance(path, str) for path in paths)):
                raise OverlayError(f"{file}: `{table}.{role}` must be a module path in quotes, or a list of them.")
    for key, value in data.get("conventions", {}).items():
        choices = get_args(Conventions.__annotations__[key])
        if choices and value not in choices:
            raise OverlayError(f"{file}: `conventions.{key}` cannot be {value!r}. {nearest(str(value), choices)}")
    try:
        msgspec.convert({key: value for key, value in data.items() if key != "extends"}, Overlay)
    except msgspec.ValidationError as error:
        raise OverlayError(f"{file}: {error}") from None
    return data


def _undot(table: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    """TOML reads a hook name with no quotes around it as nested tables."""
    flat: dict[str, Any] = {}
    for key, value in table.items():
        flat |= _undot(value, f"{prefix}{key}.") if isinstance(value, dict) else {prefix + key: value}
    return flat


def _check_keys(file: Path, prefix: str, table: dict[str, Any], valid: tuple[str, ...]) -> None:
    for key in table:
        if key not in valid:
            raise OverlayError(f"{file}: unknown key `{prefix}{key}`. {nearest(key, valid, count=1)}")
