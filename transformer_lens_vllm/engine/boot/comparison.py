"""Having a family that our tests do not cover compared with Hugging Face's code, once for each config and version."""

import hashlib
import os
import subprocess
import sys
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import msgspec
from huggingface_hub import constants
from msgspec import Struct

from ..._utils.version import __version__
from ...protocol.overlay import Overlay
from ...vllm_compat.names import vllm_version
from . import limits, options

_PACKAGE = __name__.partition(".")[0]
# vLLM's options that decide which code runs, or where it is found.
_PASSED_ON = (
    "revision",
    "hf_token",
    "trust_remote_code",
    "model_impl",
    "model_class_overrides",
    "attention_backend",
    "moe_backend",
)


class Comparison(Struct):
    """What is to be compared."""

    checkpoint: str
    options: dict[str, Any]
    # None, to have one worked out.
    overlay: Overlay | None


class Verdict(Struct):
    """One of `overlay`, `refusal` and `obstacle` is set."""

    # Without the groups of hooks that failed.
    overlay: Overlay | None = None
    # Those that it passed with, where the usual ones failed.
    options: dict[str, str] = {}
    refusal: str | None = None
    # Why nothing could be compared.
    obstacle: str | None = None
    # Whether transformers has code of its own for this family.
    has_reference: bool = True


def verdict_on(checkpoint: str, given: dict[str, Any], overlay: Overlay | None) -> Verdict:
    comparison, file = planned(checkpoint, given, overlay)
    with suppress(OSError, msgspec.DecodeError):
        return msgspec.json.decode(file.read_bytes(), type=Verdict)
    verdict = _in_another_process(comparison)
    keep(verdict, file)
    return verdict


def planned(checkpoint: str, given: dict[str, Any], overlay: Overlay | None) -> tuple[Comparison, Path]:
    """The comparison, and the file that holds its verdict once it has been made."""
    settings, _ = options.read_config(checkpoint, given)
    passed = {name: getattr(given[name], "name", given[name]) for name in _PASSED_ON if given.get(name) is not None}
    passed["hf_overrides"] = limits.plain_overrides(settings, given.get("hf_overrides"))
    source = str(given.get("hf_config_path") or checkpoint)
    # A checkpoint that brings its own code is that code's only name.
    code = [source, settings.get("_commit_hash")] if passed.get("trust_remote_code") else None
    public = {key: value for key, value in settings.items() if not key.startswith("_")}
    deciding = {name: value for name, value in passed.items() if name not in ("revision", "hf_token")}
    versions = [__version__, vllm_version, version("transformers"), version("torch"), options.device_type()]
    identity = msgspec.json.encode([public, code, deciding, overlay, versions], order="sorted")
    if given.get("device_ids"):
        passed["device_ids"] = given["device_ids"][:1]
    if options.executor(given) == "ray":
        passed["distributed_executor_backend"] = "ray"
    folder = Path(constants.HF_ASSETS_CACHE) / _PACKAGE / "comparisons"
    return Comparison(source, passed, overlay), folder / f"{hashlib.sha256(identity).hexdigest()}.json"


def keep(verdict: Verdict, file: Path) -> None:
    """An obstacle may be gone by the next boot, as a lack of memory would be."""
    if verdict.obstacle is None or not verdict.has_reference:
        # A shared cache may be read-only.
        with suppress(OSError):
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_bytes(msgspec.json.encode(verdict))


def _in_another_process(comparison: Comparison) -> Verdict:
    """Untested kernels may crash, and vLLM's Transformers backend alters Hugging Face's classes."""
    with TemporaryDirectory() as folder:
        result = Path(folder) / "verdict.json"
        command = [sys.executable, "-P", "-m", f"{_PACKAGE}.authoring.judge", str(result)]
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
        process = subprocess.run(command, input=msgspec.json.encode(comparison), capture_output=True, env=environment)
        if result.exists():
            return msgspec.json.decode(result.read_bytes(), type=Verdict)
    last_words = process.stderr.decode(errors="replace").strip().rpartition("\n")[2]
    return Verdict(obstacle=f"the process that ran it ended with code {process.returncode}: {last_words}")
