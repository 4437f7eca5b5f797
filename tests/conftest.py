import gc
import os
import signal
import sys
from functools import cache
from tempfile import TemporaryDirectory

os.environ.update(VLLM_NO_USAGE_STATS="1", VLLM_HOST_IP="127.0.0.1", HF_HUB_DISABLE_PROGRESS_BARS="1")
if "TESTS_SERVERS" in os.environ:
    sys.modules["vllm"] = None
if "TESTS_ASSETS" not in os.environ:
    # Verdicts on untested families go by the package's version, and would outlast a change to its code.
    _assets = TemporaryDirectory()
    os.environ.update(TESTS_ASSETS="1", HF_ASSETS_CACHE=_assets.name)

import huggingface_hub
import pytest
import torch
from hypothesis import settings

from .support import HAS_GPU, SERVERS, STARTUP, TINY_CONFIGS, boot_oracle, python_path, restored, save_tiny_model
from .support.ranks import prepare_ranks

os.environ["PYTHONPATH"] = python_path(STARTUP)

settings.register_profile("seeded", derandomize=True, max_examples=60, deadline=None, database=None)
settings.load_profile("seeded")

# A run that a shell started in the background ignores Ctrl-C, which some tests send.
signal.signal(signal.SIGINT, signal.default_int_handler)

if not hasattr(torch.accelerator, "empty_host_cache"):
    # vLLM calls this as it shuts down, and torch has it from 2.12 on.
    torch.accelerator.empty_host_cache = lambda: None


# These files take longest. Begun last, one would leave the other processes idle.
LONG_FILES = [f"test_{name}.py" for name in "families parity ray connect manual demos process".split()]


def pytest_collection_modifyitems(items):
    if "PYTEST_XDIST_WORKER" in os.environ:
        items.sort(key=lambda item: (item.path.name not in LONG_FILES, item.path.name))
    for item in items:
        if item.get_closest_marker("gpu") and not HAS_GPU:
            item.add_marker(pytest.mark.skip(reason="needs a CUDA device"))
        if item.get_closest_marker("triton") and not HAS_GPU and os.environ.get("TRITON_INTERPRET") != "1":
            item.add_marker(pytest.mark.skip(reason="needs a CUDA device, or TRITON_INTERPRET=1"))
        download = item.get_closest_marker("download")
        if download and huggingface_hub.is_offline_mode() and not _are_cached(download.args):
            item.add_marker(pytest.mark.skip(reason="needs the Hugging Face Hub, and HF_HUB_OFFLINE is set"))


def _are_cached(models):
    return bool(models) and all(huggingface_hub.try_to_load_from_cache(name, "config.json") for name in models)


@pytest.fixture(scope="module", autouse=True)
def frozen_imports(request):
    """Collections pass over what was there before this file began. A close would walk it all, for about a second."""
    # Frozen garbage would keep its memory on a GPU, and its files in /dev/shm.
    if HAS_GPU or request.node.get_closest_marker("alone"):
        yield
        return
    gc.collect()
    gc.freeze()
    with pytest.MonkeyPatch.context() as patch:
        # A boot freezes everything, and then unfreezes everything.
        patch.setattr(gc, "freeze", lambda: None)
        patch.setattr(gc, "unfreeze", lambda: None)
        patch.setenv("TESTS_FREEZE_IMPORTS", "1")
        yield


@pytest.fixture(scope="module")
def ranks():
    """Several ranks can boot, also on a machine with one GPU."""
    with pytest.MonkeyPatch.context() as patch:
        prepare_ranks(patch)
        yield


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """The folder of a tiny random checkpoint, by its key in TINY_CONFIGS."""
    return cache(lambda family: save_tiny_model(TINY_CONFIGS[family](), tmp_path_factory.mktemp(family)))


def _boot_or_connect(tiny, family, **options):
    from transformer_lens_vllm import VLLMBridge

    if family in SERVERS:
        return VLLMBridge.connect(SERVERS[family])
    return VLLMBridge.from_pretrained(tiny(family), **options)


@pytest.fixture(scope="session")
def _llama(tiny):
    with _boot_or_connect(tiny, "llama", block_size=32) as bridge:
        yield bridge


@pytest.fixture
def llama(_llama):
    """A bridge on the tiny Llama, shared by all tests."""
    with restored(_llama):
        yield _llama


@pytest.fixture(scope="session")
def llama_oracle(tiny):
    """TransformerLens on the same checkpoint."""
    return boot_oracle(tiny("llama"))


@pytest.fixture(scope="module")
def _gpt2(tiny):
    with _boot_or_connect(tiny, "gpt2") as bridge:
        yield bridge


@pytest.fixture
def gpt2(_gpt2):
    """A bridge on the tiny GPT-2, which has LayerNorm, biases and tied embeddings. A file's tests share it."""
    with restored(_gpt2):
        yield _gpt2
