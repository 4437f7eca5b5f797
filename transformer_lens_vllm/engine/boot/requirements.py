"""Importing vLLM: that it is there, that we know its version, and that it leaves the environment alone."""

import importlib
import logging
import os
import warnings
from importlib.util import find_spec

from packaging.specifiers import SpecifierSet
from packaging.version import Version

from ..._utils.memory import collector_paused

SUPPORTED = SpecifierSet(">=0.30,<0.36")
_HOW_TO_INSTALL = """vLLM is not installed. From a clone of transformer-lens-vllm, run one of these:
  with an NVIDIA GPU:  pip install ".[cuda]"
  without one:         pip install uv && uv pip install --override cpu-overrides.txt ".[cpu]\""""


def import_vllm() -> None:
    if find_spec("vllm") is None:
        raise ImportError(_HOW_TO_INSTALL)
    variables, disabled = dict(os.environ), logging.root.manager.disable
    if "VLLM_LOGGING_LEVEL" not in variables:
        logging.disable(logging.WARNING)
    try:
        # The imports make many objects and little garbage.
        with collector_paused():
            version = importlib.import_module("vllm").__version__
            if not SUPPORTED.contains(Version(version).base_version):
                message = f"vLLM {version} is outside the tested range ({SUPPORTED}); relying on the boot check."
                warnings.warn(message, stacklevel=3)
            importlib.import_module("..internals.core", __package__)
    finally:
        logging.disable(disabled)
        restore_environment(variables)


def restore_environment(variables: dict[str, str]) -> None:
    for name in os.environ.keys() - variables.keys():
        del os.environ[name]
    os.environ.update(variables)
