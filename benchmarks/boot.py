"""How long gpt2's shape takes to boot in a new process, with an empty cache of kernels and then with a full one.

python -m benchmarks.boot
"""

import os
import subprocess
import sys
import tempfile
import time
from importlib import import_module
from pathlib import Path

from .notebook.rows import SHAPES
from .turns import BOOT_SECONDS, environment_of


def time_boot(model: str) -> None:
    from transformer_lens_vllm import VLLMBridge

    started = time.perf_counter()
    import_module("transformer_lens_vllm.engine.backend")
    imported = time.perf_counter()
    bridge = VLLMBridge.from_pretrained(model, load_format="dummy")
    booted = time.perf_counter()
    bridge.generate("w5 w6", 8, verbose=False)
    seconds = f"importing vLLM {imported - started:.1f} s, the rest of from_pretrained {booted - imported:.1f} s"
    print(f"{seconds}, a first generation {time.perf_counter() - booted:.1f} s", flush=True)


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        SHAPES["gpt2"].save(model := Path(folder) / "model")
        caches = {"TRITON_CACHE_DIR": f"{folder}/triton", "VLLM_CACHE_ROOT": f"{folder}/vllm"}
        for state in ("cold", "warm"):
            print(f"{state}: ", end="", flush=True)
            command = [sys.executable, "-m", __spec__.name, str(model)]
            subprocess.run(command, env=environment_of("ours") | caches, check=True, timeout=BOOT_SECONDS)


if __name__ == "__main__":
    if sys.argv[1:]:
        time_boot(sys.argv[1])
        # An engine takes seconds to shut down.
        os._exit(0)
    main()
