"""How long a shape takes to boot in a new process, with an empty cache of kernels and then with a full one.

python -m benchmarks.boot --shape qwen3.5-4b
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from importlib import import_module
from pathlib import Path

from .shapes import SHAPES
from .turns import BOOT_SECONDS, environment_of


def time_boot(model: str) -> None:
    """With every default, but for the random weights."""
    from transformer_lens_vllm import VLLMBridge

    started = time.perf_counter()
    import_module("transformer_lens_vllm.engine.backend")
    imported = time.perf_counter()
    bridge = VLLMBridge.from_pretrained(model, load_format="dummy")
    booted = time.perf_counter()
    bridge.generate("w5 w6", 8, verbose=False)
    seconds = f"importing vLLM {imported - started:.1f} s, the rest of from_pretrained {booted - imported:.1f} s"
    print(f"{seconds}, a first generation {time.perf_counter() - booted:.1f} s", flush=True)
    # An engine takes seconds to shut down.
    os._exit(0)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--shape", choices=SHAPES, default="gpt2")
    shape = SHAPES[parser.parse_args().shape]
    with tempfile.TemporaryDirectory() as folder:
        model = Path(folder) / "model"
        shape.save(model)
        caches = {"TRITON_CACHE_DIR": f"{folder}/triton", "VLLM_CACHE_ROOT": f"{folder}/vllm"}
        command = [sys.executable, "-c", f"from {__spec__.name} import time_boot; time_boot({str(model)!r})"]
        for state in ("cold", "warm"):
            print(f"{state}: ", end="", flush=True)
            subprocess.run(command, env=environment_of("ours") | caches, check=True, timeout=BOOT_SECONDS)


if __name__ == "__main__":
    main()
