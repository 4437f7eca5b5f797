"""Importing vLLM: that it is there, that we know its version, and that it leaves the environment alone."""

import importlib
import logging
import os
import warnings
from importlib.util import find_spec

from packaging.version import Version

from ..._utils.memory import collector_paused

# By the kind of build: the oldest release that we support, and the first that we have not tested.
SUPPORTED = {"cuda": (Version("0.35"), Version("0.37")), "cpu": (Version("0.32"), Version("0.33"))}
_HOW_TO_INSTALL = """From a clone of transformer-lens-vllm, run one of these:
  with an NVIDIA GPU:  pip install ".[cuda]"
  without one:         pip install uv && uv pip install --override cpu-overrides.txt ".[cpu]\""""


def import_vllm() -> None:
    if find_spec("vllm") is None:
        raise ImportError(f"vLLM is not installed. {_HOW_TO_INSTALL}")
    variables = dict(os.environ)
    disabled = logging.root.manager.disable
    if "VLLM_LOGGING_LEVEL" not in variables:
        logging.disable(logging.WARNING)
    try:
        # The imports make many objects and little garbage.
        with collector_paused():
            version = importlib.import_module("vllm").__version__
            is_cpu = importlib.import_module("vllm.platforms").current_platform.is_cpu()
            check_release(version, "cpu" if is_cpu else "cuda")
            importlib.import_module("...vllm_compat.engine.core", __package__)
            importlib.import_module("...vllm_compat.names", __package__)
    finally:
        logging.disable(disabled)
        restore_environment(variables)


def check_release(version: str, build: str) -> None:
    oldest, untested = SUPPORTED[build]
    release = Version(Version(version).base_version)
    if release < oldest:
        raise ImportError(
            f"vLLM {version} is too old: this package needs {oldest} or later, and Model Runner V2 on a GPU. "
            f"{_HOW_TO_INSTALL}"
        )
    if release >= untested:
        warnings.warn(f"vLLM {version} is newer than any that was tested; relying on the boot check.", stacklevel=4)


def restore_environment(variables: dict[str, str]) -> None:
    for name in os.environ.keys() - variables.keys():
        del os.environ[name]
    os.environ.update(variables)
